# For an encoder instance (ec_role: ec_producer) and the prefill instances (ec_role: ec_consumer) that take
# its encodings from the pool. All use this file, and a prefill instance's KV connector can too.
# See docs/guides/encoder-cache.md. On one machine, `backend: local` will do.
backend: mooncake
mooncake:
  master_server_address: mooncake-master:50051
  protocol: tcp
encoder:
  wait_timeout: 10s       # cover the encoder instance's queue as well as its encoder
  resident_memory: 2GiB   # per rank, for loaded encodings; on a producer, for those waiting to be saved
