"""A Mooncake cluster in one command per machine: its master, a node that joins, and its figures."""
