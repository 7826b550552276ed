"""Replays a request through an index that holds no bytes, for `kvpool simulate` and the live estimate."""

from kvpool.keys import KEY_BYTES
from kvpool_native._index import Index


def replay_request(index: Index, keys: bytes, now: float, loadable: range, saved: int) -> int:
    """Looks up, loads and saves as an engine does, and returns how many leading chunks the index had.

    `keys` are joined, one for each chunk, and `now` is in seconds. The engine's own cache has the chunks
    before `loadable`, and no hit goes past its end. The first `saved` chunks are written.
    """
    index.expire(now)
    hit = (index.lookup(keys[: loadable.stop * KEY_BYTES]) + b"\0").index(0)
    index.release(index.acquire(keys[loadable.start * KEY_BYTES : hit * KEY_BYTES])[1])
    index.commit(index.reserve(keys[: saved * KEY_BYTES], may_decline=True)[1])
    index.take_evicted()
    return hit
