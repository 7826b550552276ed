"""The errors that kvpool raises on purpose. Each message names the cause and, if it can, the remedy."""


class KVPoolError(Exception):
    """An error that is shown to the user as one message, without a traceback."""


class ConfigError(KVPoolError, ValueError):
    """Settings or input that cannot be used."""


class UnsupportedError(KVPoolError):
    """An engine, model or cache that kvpool cannot serve correctly."""


class StoreError(KVPoolError):
    """A store call failed or ran out of time. The caller treats it as a miss or a dropped save."""


class StoreBusyError(StoreError):
    """Raised by a backend's call that failed on a sound connection, as when the store throttles it.

    The call has ended and touches no buffer any more. kvpool fails that call alone, and keeps the client.
    """


class BuffersInUseError(StoreError):
    """Raised by `Backend.disconnect` while a failed transfer may still touch its buffers.

    kvpool then keeps those buffers out of use and the breaker open, and calls `disconnect` again later.
    """
