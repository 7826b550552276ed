# Engines that use a cluster directly, over RDMA, and lend it the memory. See docs/guides/clusters.md.
backend: mooncake
mooncake:
  master_server_address: mooncake-master:50051
  metadata_server: P2PHANDSHAKE
  protocol: rdma
  device_name: ""              # Mooncake chooses; or name them, as in mlx5_0,mlx5_1
  global_segment_size: 16GiB   # per rank, so TP 8 lends 128 GiB
