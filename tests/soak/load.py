"""Concurrent requests to `vllm serve` instances, each checked against the reference.

Each client thread appends to the shared lists and adds to the counts under one lock.
"""

import random
import threading
import time
from collections import Counter
from contextlib import contextmanager

from tests.support.harness import prompt, reference

LENGTHS = (130, 200, 330)
HANG_SECONDS = 60
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "return_token_ids": True}


class Load:
    """Sends about `rate` requests a second to `engines`, a dict by name that may change meanwhile.

    Prompts share prefixes, and their salts move on, so that there are always new objects to save and evict.
    """

    def __init__(self, engines, rate, seed=0, families=8, clients=6):
        self.engines = engines
        self.prompts = [prompt(length, family) for family in range(families) for length in LENGTHS]
        self._expected = [reference("llama", tokens) for tokens in self.prompts]
        self.answered = Counter()
        self.interrupted = 0
        """Requests to an engine that was being killed."""
        self.problems = []
        self.slowest = 0.0
        self._pause = clients / rate
        self._lock = threading.Condition()
        self._under_way = Counter()
        self._away, self._doomed = set(), set()
        self._stopping = threading.Event()
        self._threads = [
            threading.Thread(target=self._client, args=[random.Random(f"{seed} {number}")], daemon=True)
            for number in range(clients)
        ]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *error):
        self._stopping.set()
        for thread in self._threads if error[0] is None else ():
            thread.join()

    @contextmanager
    def without(self, name, drain):
        """Sends an engine no more requests. Without `drain`, those under way may be lost."""
        with self._lock:
            self._away.add(name)
            if drain:
                self._lock.wait_for(lambda: not self._under_way[name])
            else:
                self._doomed.add(self.engines[name])
        yield
        with self._lock:
            self._away.remove(name)

    def ask(self, name, number, salt):
        """Checks one completion, and returns how many of its prompt's tokens were cached."""
        engine, started = self.engines[name], time.monotonic()
        try:
            reply = engine.post(
                "/v1/completions", GREEDY | {"prompt": self.prompts[number], "cache_salt": salt}
            )
            tokens = reply["choices"][0]["token_ids"]
        except Exception as error:
            with self._lock:
                if engine in self._doomed:
                    self.interrupted += 1
                else:
                    self.problems.append(f"A request to the engine {name} failed: {error!r}")
            return 0
        with self._lock:
            self.answered[name] += 1
            self.slowest = max(self.slowest, seconds := time.monotonic() - started)
            if seconds > HANG_SECONDS:
                self.problems.append(f"A request to the engine {name} took {seconds:.0f} s.")
            if tokens != self._expected[number]:
                self.problems.append(f"The engine {name} gave {tokens}, not {self._expected[number]}.")
        return (reply["usage"].get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def _client(self, chance):
        while not self._stopping.wait(chance.expovariate(1 / self._pause)):
            with self._lock:
                name = chance.choice(sorted(self.engines.keys() - self._away))
                self._under_way[name] += 1
                salt = self.answered.total() // 64 + chance.randrange(2)
            try:
                self.ask(name, chance.randrange(len(self.prompts)), f"load-{salt}")
            finally:
                with self._lock:
                    self._under_way[name] -= 1
                    self._lock.notify_all()
