"""What decides the bytes of KV: the weights, vLLM's settings, adapters and media."""

from kvpool.utils.released_paths import keep_released_names

keep_released_names(__name__)
