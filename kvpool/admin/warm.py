"""Sends a folder of documents through an engine, and confirms what the pool has of each."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from kvpool.admin.operations import ListPins, LookUpPrompt, PinPrompt, PoolAccess, Report
from kvpool.errors import ConfigError, KVPoolError, StoreError
from kvpool.namespace.registry import CHECK_SECONDS
from kvpool.tools.prompts.engine import EngineRequestError
from kvpool.tools.prompts.files import NotTextError, TooLongError
from kvpool.tools.prompts.model import NoRecordError
from kvpool.tools.prompts.source import EmptyPromptError, PromptSource, TokenisedPrompt

SAVE_SECONDS = 10.0
"""Saves end after their requests do. Warming waits until none has arrived for this long."""
_POLL_SECONDS = 0.1
_RECORD_POLL_SECONDS = 0.5
_NOT_SAVED = (
    "The engine computed it, but the pool has only {:,} of its tokens. The pool or the tenant's quota may be "
    "too small for all the documents, or the engine may save to another pool. After `kvpool clear`, reset "
    "the engine's prefix cache first."
)


class WarmOutcome(StrEnum):
    """What became of a document."""

    POOLED = "pooled"
    TOO_SHORT = "too short"
    NOT_TEXT = "not text"
    TOO_LONG = "too long"
    UNREADABLE = "unreadable"
    REFUSED = "refused"
    NOT_SAVED = "not saved"
    NOT_PINNED = "not pinned"

    @property
    def is_failure(self) -> bool:
        """Whether a document that could have been wanted in the pool is not there as asked."""
        return self not in (WarmOutcome.POOLED, WarmOutcome.TOO_SHORT, WarmOutcome.NOT_TEXT)


_OUTCOMES: dict[type[KVPoolError], WarmOutcome] = {
    EmptyPromptError: WarmOutcome.TOO_SHORT,
    NotTextError: WarmOutcome.NOT_TEXT,
    TooLongError: WarmOutcome.TOO_LONG,
    EngineRequestError: WarmOutcome.REFUSED,
}


@dataclass
class _Document:
    path: Path
    name: str
    outcome: WarmOutcome = WarmOutcome.NOT_SAVED
    cause: str = ""
    prompt: TokenisedPrompt | None = None
    found: Report = field(default_factory=dict)
    pin: str | None = None

    def as_json(self) -> Report:
        return {
            "file": self.name,
            "outcome": self.outcome,
            "cause": self.cause,
            "prompt_tokens": len(self.prompt.tokens) if self.prompt else 0,
            "tokens": self.found.get("prefix_tokens", 0),
            "pin": self.pin,
        }


def documents_in(folder: Path) -> list[Path]:
    """Returns the files in a folder and in those below it, other than hidden ones."""

    def refuse(error: OSError) -> None:
        raise ConfigError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    paths = []
    for directory, below, names in os.walk(folder, onerror=refuse):
        below[:] = [name for name in below if not name.startswith(".")]
        paths += [Path(directory, name) for name in names if not name.startswith(".")]
    # Reading a pipe or a device could wait forever. A broken link is kept, to be reported.
    if not (paths := sorted(path for path in paths if os.path.isfile(path) or not os.path.exists(path))):
        raise ConfigError(f"The folder {folder} has no documents.")
    return paths


class FolderWarmer:
    """One run of `kvpool warm`. Each document belongs to one thread until it has been computed."""

    def __init__(self, pool: PoolAccess, source: PromptSource, pins: bool = False) -> None:
        self._pool, self._source, self._pins = pool, source, pins
        self._recorded: set[str | None] = set()
        self._finding = threading.Lock()

    def run(
        self, folder: Path, paths: Sequence[Path], parallel: int, on_sent: Callable[[], object] = lambda: None
    ) -> Report:
        if self._pins:
            with suppress(StoreError):  # The engine's first request may start the server.
                self._pool.run(ListPins())  # A store without pins is refused before any work.
        documents = [_Document(path, str(path.relative_to(folder))) for path in paths]
        threads = ThreadPoolExecutor(parallel, "kvpool-warm")
        try:
            for sent in as_completed([threads.submit(self._send, document) for document in documents]):
                sent.result()
                on_sent()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        self._confirm([each for each in documents if each.outcome is WarmOutcome.NOT_SAVED])
        pooled = [each for each in documents if each.found.get("pooled")]
        return {
            "documents": [document.as_json() for document in documents],
            "pooled": len(pooled),
            "tokens": sum(each.found["prefix_tokens"] for each in pooled),
            "failed": sum(each.outcome.is_failure for each in documents),
        }

    def _send(self, document: _Document) -> None:
        assert self._source.engine is not None
        try:
            prompt = document.prompt = self._source.read(document.path)
            if not len(prompt.tokens):
                raise EmptyPromptError("It has no tokens before the question.")
            self._source.engine.compute(prompt.tokens, prompt.model or "", prompt.tenant)
        except KVPoolError as error:
            document.outcome, document.cause = _OUTCOMES.get(type(error), WarmOutcome.UNREADABLE), str(error)
            return
        self._await_record(prompt)  # If the pool does not know this engine, the rest would be sent in vain.
        if self._pins:
            self._pin(document)  # At once, or later documents could evict it.

    def _confirm(self, documents: Sequence[_Document]) -> None:
        waiting, progress_at = list(documents), time.monotonic()
        while waiting and time.monotonic() < progress_at + SAVE_SECONDS:
            if any([self._look_up(document) for document in waiting]):  # noqa: C419
                progress_at = time.monotonic()
            if waiting := [each for each in waiting if not (each.found["pooled"] or each.found["too_short"])]:
                time.sleep(_POLL_SECONDS)
        for document in documents:
            self._look_up(document)  # The last saves may have evicted what was there.
            self._conclude(document)

    def _look_up(self, document: _Document) -> bool:
        """Returns whether the pool has more of a document than when it was last asked."""
        prompt = document.prompt
        assert prompt is not None
        before = document.found.get("prefix_tokens", 0)
        document.found = self._pool.run(LookUpPrompt(*self._source.fields_of(prompt)))
        return bool(document.found["prefix_tokens"] > before)

    def _conclude(self, document: _Document) -> None:
        found = document.found
        if found["too_short"]:
            document.outcome = WarmOutcome.TOO_SHORT
            document.cause = (
                f"It has {found['prompt_tokens']} tokens, and the pool keeps whole chunks of "
                f"{found['chunk_tokens']}."
            )
        elif not found["pooled"]:
            document.cause = _NOT_SAVED.format(found["prefix_tokens"])
        elif self._pins and not self._pin(document):  # Again, for just what was stored.
            document.outcome = WarmOutcome.NOT_PINNED
        else:
            document.outcome, document.cause = WarmOutcome.POOLED, ""

    def _pin(self, document: _Document) -> bool:
        prompt = document.prompt
        assert prompt is not None
        try:
            document.pin = self._pool.run(PinPrompt(*self._source.fields_of(prompt), document.name))["id"]
        except KVPoolError as error:
            document.cause = str(error)
            return False
        return True

    def _await_record(self, prompt: TokenisedPrompt) -> None:
        """Waits until the pool knows the engine's model.

        An engine looks after its record only when a request comes, and at most every `CHECK_SECONDS`.
        """
        assert self._source.engine is not None
        give_up = time.monotonic() + CHECK_SECONDS + SAVE_SECONDS
        with self._finding:
            while prompt.model not in self._recorded:
                try:
                    found = self._pool.run(LookUpPrompt(*self._source.fields_of(prompt)))
                    if found["model"] is None:
                        raise NoRecordError(*found["warnings"])
                    self._recorded.add(prompt.model)
                except (NoRecordError, StoreError):
                    if time.monotonic() > give_up:
                        raise
                    self._source.engine.compute(prompt.tokens[:1], prompt.model or "", prompt.tenant)
                    time.sleep(_RECORD_POLL_SECONDS)
