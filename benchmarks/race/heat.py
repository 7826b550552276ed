"""One contender's turn: its store and two replicas serve every workload, and restart where one says so."""

import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

import psutil

from benchmarks.race.contenders import Contender, Store, Venue
from benchmarks.race.traffic import REPLICAS, Request, Scale, Workload
from benchmarks.serving import TOKEN_IDS, complete, prompt_tokens

SETTLE_SECONDS = 0.2
"""After the last answer, for the saves to end and vLLM to count the request."""


@dataclass
class Outcome:
    """How one contender served one workload. The restart is in none of the times."""

    seconds: float = 0
    cpu_seconds: float = 0
    """Of the replicas and the store."""
    first_tokens: list[float] = field(default_factory=list)
    answers: list[list[int]] = field(default_factory=list)
    tokens: Counter[str] = field(default_factory=Counter)
    """vLLM's count of the prompt tokens, by where they came from."""


def run_heat(contender: Contender, venue: Venue, workloads: Sequence[Workload]) -> dict[str, Outcome]:
    outcomes, starts = {}, itertools.count(1)
    with ExitStack() as stores, ExitStack() as replicas:
        store = stores.enter_context(contender.start(venue))
        urls = replicas.enter_context(_Replicas(venue, store, next(starts))).urls
        for workload in workloads:
            outcomes[workload.name] = outcome = Outcome()
            for restarts, part in enumerate(workload.parts):
                if restarts:
                    replicas.close()
                    # A master would list the memory of the ended replicas for longer than this restart takes.
                    if not contender.outlives_replicas:
                        stores.close()
                        store = stores.enter_context(contender.start(venue))
                    urls = replicas.enter_context(_Replicas(venue, store, next(starts))).urls
                _measure(part, urls, venue.platform.scale, outcome)
    return outcomes


class _Replicas:
    """The replicas, which start and stop side by side."""

    def __init__(self, venue: Venue, store: Store, number: int) -> None:
        self._venue, self._store, self._number = venue, store, number
        self._stacks = [ExitStack() for _ in range(REPLICAS)]

    def __enter__(self) -> "_Replicas":
        try:
            with ThreadPoolExecutor(REPLICAS) as threads:
                self.urls = list(threads.map(self._start, range(REPLICAS)))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with ThreadPoolExecutor(REPLICAS) as threads:
            list(threads.map(ExitStack.close, self._stacks))

    def _start(self, replica: int) -> str:
        venue, stack = self._venue, self._stacks[replica]
        # Some peers' schedulers ask a worker through a socket, which every engine would put in one place.
        sockets = {"VLLM_RPC_BASE_PATH": stack.enter_context(tempfile.TemporaryDirectory(prefix="race-"))}
        log = venue.logs / f"replica-{replica}-start-{self._number}.log"
        env = venue.env | self._store.env | sockets
        url = stack.enter_context(venue.platform.serve(replica, self._store.flags, env, log))
        complete(url, TOKEN_IDS[:8], 2)  # An engine's first request pays for its warm-up.
        return url


def _measure(requests: Sequence[Request], urls: Sequence[str], scale: Scale, outcome: Outcome) -> None:
    def counts() -> Counter[str]:
        time.sleep(SETTLE_SECONDS)
        return sum(map(prompt_tokens, urls), Counter())

    tokens, cpu_seconds, started = counts(), _cpu_seconds(), time.perf_counter()
    replies = replay(requests, urls, scale)
    outcome.seconds += time.perf_counter() - started
    outcome.cpu_seconds += _cpu_seconds() - cpu_seconds
    outcome.tokens += counts() - tokens
    outcome.first_tokens += [seconds for seconds, _ in replies]
    outcome.answers += [answer for _, answer in replies]


def replay(requests: Sequence[Request], urls: Sequence[str], scale: Scale) -> list[tuple[float, list[int]]]:
    """Returns each request's time to the first token, and its answer.

    Whenever there is room, it sends the earliest request whose topic has none under way.
    """
    waiting, running, replies = dict(enumerate(requests)), {}, {}
    with ThreadPoolExecutor(scale.in_flight) as threads:
        while waiting or running:
            busy = {requests[number].topic for number in running.values()}
            ready = next((number for number, request in waiting.items() if request.topic not in busy), None)
            if ready is not None and len(running) < scale.in_flight:
                request = waiting.pop(ready)
                url = urls[request.replica]
                running[threads.submit(complete, url, request.prompt, scale.answer_tokens)] = ready
            else:
                for ended in wait(running, return_when=FIRST_COMPLETED).done:
                    replies[running.pop(ended)] = ended.result()
    return [replies[number] for number in range(len(requests))]


def _cpu_seconds() -> float:
    """Returns the CPU time of all that this process has started and that still runs."""
    seconds = 0.0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:2])
    return seconds
