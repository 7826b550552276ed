# Valkey or Redis: one server, or any node of a cluster. docs/guides/valkey.md has the server's flags, and Sentinel.
backend: valkey
valkey:
  url: valkey://valkey:6379   # with a password and TLS: valkeys://user:password@host:6379
  expiry: 24h                 # after an object's last use; leave it out for never
