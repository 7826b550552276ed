"""The server's calls about named prompts: peek, prefetch, pin, retain and forget.

A client turns a prompt into keys, so the server never sees a token. Everything here runs on the event loop.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvpool.config import Settings
from kvpool.errors import StoreError
from kvpool.keys import split_keys
from kvpool.server.calls import Call, NoArguments
from kvpool.server.pins import JoinedKeys, PinId, PinnedPrompt, PinTable
from kvpool.server.refill import Refiller
from kvpool.server.removal_plan import StoredPrompt, keys_in, plan_removal
from kvpool.server.saved_state import SavedState
from kvpool.server.settings import LocalSettings
from kvpool.server.tiers import TierChain
from kvpool.utils.log import RateLimitedLogger
from kvpool_native._index import Index

log = RateLimitedLogger(__name__)

_STEP = 2**12
"""Other requests get in after so many objects."""
_REMOVE_SECONDS = 600.0

_Name = Annotated[str, msgspec.Meta(max_length=256)]


class _Retain(JoinedKeys):
    name: _Name
    seconds: Annotated[float, msgspec.Meta(gt=0, le=86400)]


class _Release(msgspec.Struct):
    name: _Name


class _Unpin(msgspec.Struct):
    id: PinId


class _Forget(msgspec.Struct):
    prompts: list[StoredPrompt]
    keep: Annotated[int, msgspec.Meta(ge=0)] | None = None


class PromptService:
    """Answers those calls, and restores pins and memory when the server starts."""

    def __init__(
        self,
        settings: Settings,
        index: Index,
        memory: NDArray[np.uint8],
        chain: TierChain,
        remove: Callable[[bytes, float], Any],
    ) -> None:
        """`remove` is the cache's, which reaches every tier."""
        local: LocalSettings = settings.section("local")
        self._index, self._chain, self._remove, self._timeout = index, chain, remove, settings.timeout
        capacity = index.usage()["capacity"]
        # Loads and saves need room that they can evict.
        budget = capacity // 4 if local.pin_memory is None else min(local.pin_memory, capacity * 3 // 4)
        self._state = SavedState(settings)
        self.pins = PinTable(index, budget, settings.max_age, self._on_unpinned)
        self._refiller = Refiller(settings, index, memory, chain, self.pins, self._state)
        self._restoring: asyncio.Task[None] | None = None
        self.calls = {
            "peek": Call(JoinedKeys, self._peek),
            "prefetch": Call(JoinedKeys, self._prefetch),
            "pin": Call(PinnedPrompt, self._pin),
            "unpin": Call(_Unpin, self._unpin),
            "pins": Call(NoArguments, self._list_pins),
            "retain": Call(_Retain, self._retain),
            "release": Call(_Release, lambda given: {"released": self.pins.release(given.name)}),
            "forget": Call(_Forget, self._forget),
        }

    async def restore(self) -> None:
        """Reads what the last server left on file. If its disk hangs, that goes on in the background."""
        self._restoring = asyncio.create_task(self._restore())
        await asyncio.wait([self._restoring], timeout=self._timeout)

    def start_refill(self) -> None:
        self._refiller.start()

    async def close(self) -> None:
        self._refiller.stop()
        self.pins.close()
        await self._state.close()

    def held_bytes(self) -> int:
        return self.pins.held_bytes

    def awaits(self, keys: bytes) -> bool:
        """Returns whether a pin waits for any of these objects, which memory must then not decline."""
        return self.pins.held_bytes < self.pins.pinned_bytes and self.pins.has_any(split_keys(keys))

    def on_committed(self, keys: bytes) -> None:
        if self.pins.held_bytes < self.pins.pinned_bytes:
            self.pins.check(split_keys(keys))

    def on_erased(self, whose: bytes, before: float = math.inf) -> None:
        """Ends the pins that were made before an erasure of a namespace, a tenant, or with b"" everything."""
        self.pins.drop(whose, before)
        self._refiller.drop_list()

    # Pins

    async def _restore(self) -> None:
        prompts = []
        for data in await self._state.read("*.pin"):
            try:
                prompts.append(msgspec.msgpack.decode(data, type=PinnedPrompt))
            except (msgspec.DecodeError, UnicodeError):
                log.fault("A pin's file is damaged, so that prompt is no longer pinned.")
        prompts.sort(key=lambda prompt: prompt.pinned_at)
        if left_out := [self.pins.restore(prompt) for prompt in prompts].count(False):
            log.warning("%d pins hold nothing, since local.pin_memory has no room for them.", left_out)
        await self._refiller.read_list()

    async def _pin(self, prompt: PinnedPrompt) -> dict[str, Any]:
        prompt.pinned_at = time.time()
        self.pins.pin(prompt)
        writing = self._state.write(f"{prompt.id}.pin", msgspec.msgpack.encode(prompt))
        return self.pins.usage() | {"not_saved": await self._state.written(writing)}

    async def _unpin(self, given: _Unpin) -> dict[str, Any]:
        was_pinned = self.pins.unpin(given.id)
        problem = await self._state.written(self._state.write(f"{given.id}.pin", None))
        return self.pins.usage() | {"was_pinned": was_pinned, "not_saved": problem}

    def _on_unpinned(self, prompt: PinnedPrompt) -> None:
        log.info("The pin %s has ended.", prompt.id)
        self._state.write(f"{prompt.id}.pin", None)

    async def _list_pins(self, _: NoArguments) -> dict[str, Any]:
        pins = []
        for name in self.pins.names():
            pins.append(self.pins.describe(name))
            await asyncio.sleep(0)
        return self.pins.usage() | {"pins": list(filter(None, pins))}

    def _retain(self, given: _Retain) -> dict[str, int]:
        return {"objects": self.pins.retain(given.name, given.keys, given.seconds)}

    # Objects

    async def _peek(self, given: JoinedKeys) -> dict[str, Any]:
        """Answers as a lookup does, unseen by the policy and the counts, and waits for a slow tier."""
        found = bytearray(self._index.peek(given.keys))
        problem = await self._chain.locate(given.keys, found, self._timeout, remember=False)
        return {"found": bytes(found), "problem": problem and str(problem)}

    async def _prefetch(self, given: JoinedKeys) -> dict[str, Any]:
        self._index.lookup(given.keys)  # What memory has of it must not make room for the rest.
        try:
            await self._refiller.prefetch(split_keys(given.keys))
        except StoreError as error:
            return {"problem": str(error)}
        return {"problem": None}

    async def _forget(self, given: _Forget) -> dict[str, Any]:
        stored, unlisted = await self._list([prompt.namespace for prompt in given.prompts])
        pinned = [prompt.keys for prompt in self.pins.prompts()]
        plan = await asyncio.to_thread(
            lambda: plan_removal(given.prompts, b"".join(stored), pinned, given.keep)
        )
        # Tails go first, so that a removal which is cut short leaves no orphan.
        for end in range(len(plan.keys), 0, -_STEP):
            keys = plan.keys[max(end - _STEP, 0) : end]
            removal = self._remove(b"".join(keys), _REMOVE_SECONDS)
            self.pins.check(keys)
            await (asyncio.sleep(0) if isinstance(removal, bytes) else removal)
        self._refiller.drop_list()
        return plan.as_json() | {"unlisted": unlisted}

    async def _list(self, namespaces: Sequence[bytes]) -> tuple[list[bytes], list[str]]:
        """Returns the keys of these namespaces, in pieces, and the tiers that cannot tell theirs."""
        stored, unlisted = [], []
        for namespace in namespaces:
            position = 1
            while position:
                piece, position = self._index.keys_some(namespace, position, _STEP)
                stored.append(piece)
                await asyncio.sleep(0)
        for tier in self._chain.tiers:
            try:
                keys = await tier.run_after_writes(partial(keys_in, namespaces))
            except StoreError as error:
                raise StoreError(f"The node server removed nothing, because {error}") from None
            stored += [keys or b""]
            unlisted += [tier.name] if keys is None else []
        return stored, unlisted
