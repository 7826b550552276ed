"""The KV connector's side in the scheduler's process. It decides, and moves no bytes."""

from kvpool.utils.released_paths import keep_released_names

keep_released_names(__name__)
