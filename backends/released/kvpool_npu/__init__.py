"""The name that `kvpool_backends.npu` had in 0.1.0."""

from kvpool.utils.released_paths import keep_released_names

keep_released_names(__name__)
