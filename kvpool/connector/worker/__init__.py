"""The KV connector's side on each rank. It hands the scheduler's jobs to the transfer threads."""
