"""Engines whose ranks reach different pools, as when each host has its own node server or disk.

Every rank saves into its own host's pool and loads from there, so no KV crosses between the hosts. The
scheduler asks one rank of each other host what that pool has.
"""
