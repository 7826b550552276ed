# A node server that a service manager runs: for kvpool.service and compose.yaml.
# An engine needs only `local: {socket: /run/kvpool/node.sock, autostart: false}`.
backend: local
local:
  socket: /run/kvpool/node.sock
  autostart: false
  # The server's group may connect. Any client of the socket can read and change the whole pool.
  socket_mode: 660
  memory: 16GiB
  tiers: [disk]
  flush_timeout: 60s
  metrics_port: 9470
disk:
  path: /var/lib/kvpool
  capacity: 200GiB
