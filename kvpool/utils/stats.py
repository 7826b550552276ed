"""Collects one process's counters, samples and gauges between two reports."""

import threading
from collections import defaultdict
from typing import Any


class StatsRecorder:
    """A thread-safe record of metrics, each with a name and at most one label value.

    Its data is plain, so that it can travel from a worker to the engine's front end.
    """

    MAX_SAMPLES = 4096
    """Samples kept per histogram between two reports, for processes that nobody polls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        self._counters: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(int))
        self._samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._gauges: dict[str, dict[str, float]] = defaultdict(dict)

    def count(self, name: str, amount: float = 1, label: str = "") -> None:
        if amount:
            with self._lock:
                self._counters[name][label] += amount

    def observe(self, name: str, value: float, label: str = "") -> None:
        with self._lock:
            samples = self._samples[name][label]
            if len(samples) < self.MAX_SAMPLES:
                samples.append(value)

    def set(self, name: str, value: float, label: str = "") -> None:
        with self._lock:
            self._gauges[name][label] = value

    def take(self) -> dict[str, Any]:
        """Returns `{kind: {name: {label: value}}}` and clears the record. Empty kinds are left out."""
        with self._lock:
            if not (self._counters or self._samples or self._gauges):
                return {}
            kinds: dict[str, Any] = {
                "counters": self._counters,
                "samples": self._samples,
                "gauges": self._gauges,
            }
            self._clear()
        return {kind: {name: dict(v) for name, v in found.items()} for kind, found in kinds.items() if found}
