"""The KV connector's side on each rank. It hands the scheduler's jobs to the transfer threads."""

from kvpool.utils.released_paths import keep_released_names

keep_released_names(__name__)
