# One machine: its engines share the memory of a node server, which the first of them starts.
# See docs/guides/single-node.md.
backend: local
local:
  memory: 16GiB   # for the whole machine, not per rank
