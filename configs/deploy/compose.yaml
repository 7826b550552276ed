# MODEL=Qwen/Qwen3-8B docker compose -f configs/deploy/compose.yaml up --build
# The pool has a container of its own: inside the engine's, it would die with the engine.
name: kvpool

services:
  pool:
    build: {context: ../.., dockerfile: configs/deploy/Dockerfile, target: pool}
    user: "10001:10001"
    volumes:
      - ./kvpool.yaml:/etc/kvpool/kvpool.yaml:ro
      - socket:/run/kvpool
      - disk:/var/lib/kvpool
    # local.memory, and room for the index and for staging. The pool does not use /dev/shm.
    mem_limit: 18g
    ulimits: {memlock: -1}
    healthcheck:
      test: [CMD, kvpool, status]
      interval: 10s
      timeout: 10s
      start_period: 1m
    # Longer than local.flush_timeout.
    stop_grace_period: 90s
    restart: unless-stopped

  engine:
    build: {context: ../.., dockerfile: configs/deploy/Dockerfile, target: engine}
    entrypoint: [vllm, serve]
    command:
      - ${MODEL:?Set MODEL to the model to serve}
      - --shutdown-timeout=60
      - --kv-transfer-config
      - >-
        {"kv_connector": "KVPoolConnector", "kv_role": "kv_both", "kv_connector_extra_config":
        {"local": {"socket": "/run/kvpool/node.sock", "autostart": false}}}
    # The socket's group. Any client of the socket can read and change the whole pool.
    group_add: ["10001"]
    volumes:
      - socket:/run/kvpool:ro
      - models:/root/.cache/huggingface
    ports: ["127.0.0.1:8000:8000"]
    shm_size: 8g
    ulimits: {memlock: -1}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
    # It would run without the pool too. This order makes the pool the last to stop.
    depends_on:
      pool: {condition: service_healthy}
    stop_grace_period: 90s
    restart: unless-stopped

volumes:
  socket:
  disk:
  models:
