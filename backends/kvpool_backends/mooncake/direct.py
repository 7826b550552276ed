"""`transfer: direct`: Mooncake reads and writes the KV cache itself. An object is its bare pages."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvpool.backend import Backend
from kvpool.errors import StoreError
from kvpool.keys import Key
from kvpool.remote import RemoteStore
from kvpool.remote.batches import BatchedWork
from kvpool.remote.periods import PeriodNames
from kvpool.remote.turns import CallKind
from kvpool.store import DirectStore
from kvpool_backends.mooncake.codes import NOT_FOUND, NOT_READY, describe
from kvpool_backends.mooncake.in_process import InProcessClient


class DirectMooncakeStore(RemoteStore, DirectStore):
    """A `RemoteStore` that can also have Mooncake move KV pages, with no staging and no checksum."""

    def __init__(
        self,
        backend: Backend,
        names: PeriodNames,
        call: Callable[..., Any],
        explain_refusal: Callable[[Sequence[int]], str],
        client: InProcessClient | None,
    ) -> None:
        """`call` reaches the backend's session. A scheduler moves no pages, and so has no `client`."""
        super().__init__(backend)
        self._names = names
        self._call, self._explain_refusal = call, explain_refusal
        self._in_process_client = client

    def register(self, spans: Sequence[tuple[int, int]]) -> None:
        if self._in_process_client:
            try:
                self._in_process_client.register(spans)
            except (MemoryError, RuntimeError) as error:
                raise StoreError(f"{error}. Set mooncake.transfer to staged.") from error

    def put_pages(self, keys: Sequence[Key], addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> int:
        lacking = [index for index, found in enumerate(self.exists(keys)) if not found]
        if lacking:
            codes = self._transfer_pages("put", [keys[index] for index in lacking], addresses[lacking], sizes)
            if refused := np.count_nonzero(codes):
                self.backend.client.stats.count("store_errors", label="put")
                cause = self.supervisor.call("status", lambda: self._explain_refusal(codes))
                raise StoreError(f"Mooncake refused {refused} of {len(lacking)} objects. {cause}")
        return len(lacking)

    def get_pages(self, keys: Sequence[Key], addresses: NDArray[np.int64], sizes: NDArray[np.int64]) -> None:
        if not keys:
            return
        codes = self._transfer_pages("get", keys, addresses, sizes)
        failed = {key: code for key, code in zip(keys, codes, strict=True) if code != sizes.sum()}
        if not failed:
            return
        if not set(failed.values()) <= {NOT_FOUND, NOT_READY}:
            self.backend.client.stats.count("store_errors", label="get")
        if damaged := [key for key, length in failed.items() if length >= 0]:
            with suppress(StoreError):
                self.remove(damaged)
        cause = "some have another length" if damaged else describe(min(failed.values()))
        raise StoreError(f"Mooncake did not deliver {len(failed)} of {len(keys)} objects: {cause}.")

    def _transfer_pages(
        self, method: str, keys: Sequence[Key], addresses: NDArray[np.int64], sizes: NDArray[np.int64]
    ) -> list[int]:
        """Puts or gets the pieces, and returns Mooncake's code for each key.

        After a failure it waits until Mooncake can no longer touch the pages, however long that takes.
        """
        kind = CallKind.READ if method == "get" else CallKind.WRITE
        scratch = None
        if not addresses.all():
            # The pieces that are thrown away all land on one spot of the staging memory.
            scratch = self.staging.allocate([int(sizes.max())], False, self.backend.client.settings.timeout)
            if scratch is None:
                raise StoreError("The staging memory is all leased. If this recurs, raise staging_memory.")
            addresses = np.where(addresses == 0, self.staging.arena.address + scratch.starts[0], addresses)
        names_of = self._names.to_read if method == "get" else self._names.to_write
        piece_sizes, size = sizes.tolist(), int(sizes.sum())

        def move(batch: slice) -> list[int]:
            pieces = addresses[batch].tolist()
            codes: list[int] = self._call(method, names_of(keys[batch]), pieces, [piece_sizes] * len(pieces))
            return codes

        ends = range(0, (len(keys) + 1) * size, size)
        work = BatchedWork(self._sizers[method], keys, ends, move, has_moved=lambda code: code >= 0)
        pages_free = threading.Event()
        try:
            return self._call_in_batches(method, work, kind, pages_free.set)
        except StoreError:
            pages_free.wait()
            raise
        finally:
            if scratch:
                self.staging.release(scratch)
