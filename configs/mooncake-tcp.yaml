# Engines that use a cluster directly, over TCP, with no node server. See docs/guides/clusters.md.
backend: mooncake
mooncake:
  master_server_address: mooncake-master:50051
  metadata_server: P2PHANDSHAKE
  protocol: tcp
  global_segment_size: 0   # what each rank lends to the cluster
