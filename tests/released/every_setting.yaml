# Each key of kvpool 0.1.0, with a value other than its default, as `kvpool config` shows it.
backend: disk
namespace: blue
weights_id: step-1000
chunk_tokens: 256
layerwise: true
byte_format: opaque
load: false
save_decode: true
decline_slow_hits: false
switch_failure_policy: false
timeout: 11
lookup_timeout: 12
job_timeout: 13
hold_timeout: 14
handover_timeout: 15
hold_memory: 16000000
staging_memory: 17000000
max_held_fraction: 0.25
threads: 3
encoder:
  resident_memory: 18000000
  wait_timeout: 19
local:
  socket: /run/kvpool-test/node.sock
  autostart: true
  memory: 20000000
  tiers: [disk, valkey]
  tier_wait: 2
  backlog: 21000000
  flush_timeout: 22
  idle_timeout: 23
  expiry: 24
  namespaces:
    0123456789abcdef01234567: {quota: 1000000, expiry: 25, pinned: true}
  huge_pages: "off"
  numa: [0]
  socket_mode: "660"
  socket_group: "1000"
  metrics_port: 9400
  metrics_host: localhost
disk:
  path: /var/lib/kvpool-test
  capacity: 26000000000
  direct_reads: true
mooncake:
  master_server_address: master.invalid:50051
  metadata_server: etcd://etcd.invalid:2379
  protocol: rdma
  device_name_per_gpu: [mlx5_0, mlx5_1]  # It excludes device_name, which the test sets by itself.
  global_segment_size: 27000000
  mode: embedded
  local_hostname: node.invalid
  transfer: direct
  replica_num: 2
  preferred_segment: true
  prefer_alloc_in_same_node: false
  tenant_id: blue
  enable_ssd_offload: true
  ssd_offload_path: /var/lib/mooncake-test
  local_buffer_size: 28000000
  enable_offload: true
  enable_ssd_prefetch: true
  ssd_prefetch_cooldown_sec: 29
  ssd_prefetch_dedup_ttl_sec: 30
  use_ascend_direct: true
valkey:
  url: valkey://valkey.invalid:6380/1
  expiry: 31  # The password is never shown, so the test sets it by itself.
