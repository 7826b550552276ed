"""kvpool as a storage backend of SGLang's HiCache. This is the only package that imports SGLang."""

from kvpool.sglang.storage import KVPoolStorage

__all__ = ["KVPoolStorage"]
