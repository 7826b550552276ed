# For a prefill instance (kv_role: kv_producer) and a decode instance (kv_role: kv_consumer) that hand a
# prompt over through the pool. Both use this file. See docs/guides/prefill-decode.md.
backend: mooncake
mooncake:
  master_server_address: mooncake-master:50051
  protocol: tcp
handover_timeout: 10s   # how long a decode waits for the prefill's saves before it computes the rest itself
save_decode: true       # the decode instance saves what it generates, so the next turn's prefill hits on it
