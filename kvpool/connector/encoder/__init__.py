"""The encoder cache: encodings of images, audio and video, shared through the same pool as KV."""

from kvpool.utils.released_paths import keep_released_names

keep_released_names(__name__)
