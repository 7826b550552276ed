# Makes the machine of compose.yaml a node of the cluster whose master is at $MASTER.
# docs/guides/deployment.md has the commands.
services:
  pool:
    command: [kvpool, serve, --join, "${MASTER:?Set MASTER to the address of the master}", --lend, 16GiB]
    # The other nodes reach the lent memory at this machine's address.
    network_mode: host
    # local.memory, what it lends, and room for the index and for staging.
    mem_limit: 34g

  master:
    profiles: [master]
    build: {context: ../.., dockerfile: configs/deploy/Dockerfile, target: pool}
    command: [kvpool, master]
    network_mode: host
    restart: unless-stopped
