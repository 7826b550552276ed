"""The encoder cache: encodings of images, audio and video, shared through the same pool as KV."""
