# A directory: on a local disk, or on a file system that several machines share. See docs/guides/disk.md.
backend: disk
disk:
  path: /var/cache/kvpool   # or a list, with a directory on each drive
  # capacity: 100GiB        # for all engines together. Unset: 100GiB, or what a larger pool has
