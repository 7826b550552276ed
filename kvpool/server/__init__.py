"""The node server: one process that owns a machine's shared memory, over optional lower tiers."""
