"""Prompts by name: what `kvpool lookup`, `prefetch`, `pin`, `unpin` and `forget` do, for any program.

Each function takes an open store and token ids, and returns JSON data.
"""

from kvpool.tools.prompts.operations import forget, list_pins, lookup, pin, prefetch, unpin, unpin_by_id

__all__ = ["forget", "list_pins", "lookup", "pin", "prefetch", "unpin", "unpin_by_id"]
