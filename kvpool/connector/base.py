"""What the KV connector and the encoder connector share."""

from weakref import WeakSet

LOOKUP_THREADS = 4

waiting_for_encodings: WeakSet[object] = WeakSet()
"""The requests that the encoder connector defers. The KV connector must not take them for lacking room."""
