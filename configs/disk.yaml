# A directory: on a local disk, or on a file system that several machines share. See docs/stores.md.
backend: disk
disk:
  path: /var/cache/kvpool
  capacity: 100GiB   # for the directory, however many engines use it
