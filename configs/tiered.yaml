# One node server per machine: memory, then its disk, then a Mooncake cluster. Start it with
# `kvpool serve -c configs/tiered.yaml`, and give engines the same file. See docs/guides/single-node.md.
backend: local
local:
  socket: /run/kvpool/node.sock   # with a socket named, engines do not start a server themselves
  memory: 64GiB
  tiers: [disk, mooncake]         # nearest first
  metrics_port: 9470              # /metrics and /health, on loopback
disk:
  path: /var/cache/kvpool
  capacity: 1TiB
mooncake:
  master_server_address: mooncake-master:50051
  protocol: tcp
