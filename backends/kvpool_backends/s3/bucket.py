"""The requests to the bucket, with their counts and the pause after throttling.

Any thread may call. One lock guards the counts, the pauses and the helper threads.
"""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from kvpool.errors import StoreBusyError, StoreError
from kvpool.remote.call_threads import CallThreads
from kvpool.utils.threads import Backoff
from kvpool_backends.s3.access import Access
from kvpool_backends.s3.errors import NoSuchObjectError, WrongSizeError, explain
from kvpool_backends.s3.settings import S3Settings

if TYPE_CHECKING:
    from obstore.store import S3Store

T = TypeVar("T")
U = TypeVar("U")

PAGE = 1000
"""How many names S3 lists or deletes in one request."""
REQUESTS_PER_CALL = 16
"""How many requests one call has under way."""
PIECE_BYTES = 2**18
"""An answer is copied in pieces of about this size, which show the adapter that a slow load goes on."""
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0


class Listed(NamedTuple):
    """An object, as a listing shows it."""

    name: str
    size: int
    modified: float


class Bucket:
    """The pool's part of a bucket. Every method raises `StoreError` alone.

    obstore repeats a throttled request a few times. If that is not enough, requests of its kind fail at once
    for a pause, which doubles until one succeeds.
    """

    def __init__(self, settings: S3Settings, timeout: float) -> None:
        self._settings, self._timeout = settings, timeout
        self._access: Access | None = None
        self._lock = threading.Lock()
        self._helpers: CallThreads | None = CallThreads("kvpool-s3-request")
        self._requests = Counter[str]()
        self._pauses: dict[str, tuple[Backoff, float]] = {}
        """For each kind of request that was throttled: its pauses, and the end of the latest."""

    def connect(self) -> None:
        """Looks for credentials anew, and checks that they may list the bucket."""
        self._access = Access(self._settings, self._timeout)
        with suppress(StoreBusyError):
            list(self.listing("nothing"))

    def disconnect(self) -> None:
        """Fails the requests that have not begun."""
        self._access = None

    @property
    def is_connected(self) -> bool:
        return self._access is not None

    def close(self) -> None:
        with self._lock:
            if self._helpers:
                self._helpers.close()
            self._helpers = None

    def request_counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._requests)

    def each(self, work: Callable[[T], U], items: Iterable[T]) -> list[U]:
        """Does the work for each item, side by side. An error is raised once what has begun has ended."""
        queue = deque(enumerate(items))
        results: list[Any] = [None] * len(queue)
        errors: list[Exception] = []

        def drain() -> None:
            while not errors:
                try:
                    index, item = queue.popleft()
                except IndexError:
                    return
                try:
                    results[index] = work(item)
                except Exception as error:
                    errors.append(error)

        with self._lock:
            helpers, wanted = self._helpers, range(1, min(len(queue), REQUESTS_PER_CALL))
            helping = [helpers.submit(drain) for _ in wanted if helpers and not helpers.full]
        drain()
        for helper in helping:
            helper.result()
        if errors:
            raise errors[0]
        return results

    def subfolders(self, prefix: str) -> list[str]:
        with self._request("list") as client:
            return list(client.list_with_delimiter(prefix)["common_prefixes"])

    def listing(self, prefix: str) -> Iterator[Listed]:
        with self._request("list") as client:
            for number, page in enumerate(client.list(prefix, chunk_size=PAGE)):
                with self._lock:
                    self._requests["list"] += number > 0
                for each in page:
                    yield Listed(each["path"], each["size"], each["last_modified"].timestamp())

    def read(self, name: str) -> bytes | None:
        with suppress(NoSuchObjectError), self._request("get") as client:
            return bytes(client.get(name).bytes())
        return None

    def read_into(self, name: str, size: int, start: int, buffers: Sequence[memoryview]) -> None:
        """Fills the buffers with the bytes from `start` on of an object, which must have this size."""
        with self._request("get") as client:
            answer = client.get(name, options={"range": (start, start + sum(map(len, buffers)))})
            if answer.meta["size"] != size:
                raise WrongSizeError(name)
            unfilled = deque(buffers)
            for received in answer.stream(PIECE_BYTES):
                piece = memoryview(received)
                while piece:
                    target = unfilled.popleft()
                    if len(target) > len(piece):
                        unfilled.appendleft(target[len(piece) :])
                        target = target[: len(piece)]
                    target[:], piece = piece[: len(target)], piece[len(target) :]
            if unfilled:
                raise StoreError("an answer ended early")

    def write(self, name: str, data: bytes | memoryview = b"") -> None:
        with self._request("put") as client:
            client.put(name, data, use_multipart=False)

    def delete(self, names: Sequence[str]) -> None:
        for at in range(0, len(names), PAGE):
            # Garage reports an absent name as an error, and deletes the request's other names all the same.
            with suppress(NoSuchObjectError), self._request("delete") as client:
                client.delete(names[at : at + PAGE])

    @contextmanager
    def _request(self, kind: str) -> Iterator["S3Store"]:
        from obstore.exceptions import BaseError

        if (access := self._access) is None:
            raise StoreError("the connection was shut")
        with self._lock:
            if kind in self._pauses and time.monotonic() < self._pauses[kind][1]:
                raise StoreBusyError("the server throttles requests, so this client pauses")
            self._requests[kind] += 1
        try:
            yield access.client()
        except (BaseError, OSError) as error:
            explained = explain(error, self._settings.bucket_name, access.region, is_write=kind == "put")
            if isinstance(explained, StoreBusyError):
                self._pause(kind)
            raise explained from None
        with self._lock:
            self._pauses.pop(kind, None)

    def _pause(self, kind: str) -> None:
        with self._lock:
            backoff, end = self._pauses.get(kind) or (Backoff(FIRST_PAUSE, LONGEST_PAUSE), 0.0)
            if (now := time.monotonic()) >= end:  # Requests that fail together count once.
                self._pauses[kind] = backoff, now + backoff.next_pause()
                self._requests["throttled"] += 1
