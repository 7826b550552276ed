"""What a process and its descendants use, and whether that grows."""

from collections import Counter
from contextlib import suppress
from statistics import median

import psutil

ALLOWANCE = {"memory MiB": 48, "threads": 12, "descriptors": 16, "sockets to dead peers": 64, "processes": 1}
"""Growth that is no leak: pools of threads and connections start on demand, up to their bounds.

A Mooncake client keeps its sockets to a node that has gone until the client is replaced. Their number rises
and falls with the order of the faults, so they are counted apart from the other descriptors.
"""


def family(pid):
    process = psutil.Process(pid)
    return [process, *process.children(recursive=True)]


def measure(pid):
    total = Counter()
    for process in family(pid):
        with suppress(psutil.NoSuchProcess):
            dead = sum(each.status == psutil.CONN_CLOSE_WAIT for each in process.net_connections("tcp"))
            total.update(
                {
                    "memory MiB": process.memory_info().rss / 2**20,
                    "threads": process.num_threads(),
                    "descriptors": process.num_fds() - dead,
                    "sockets to dead peers": dead,
                    "processes": 1,
                }
            )
    return total


def trend(samples):
    """By resource, the medians of the second and the last quarter of the samples. The first is warm-up."""
    quarter = max(len(samples) // 4, 1)
    early, late = samples[quarter : 2 * quarter], samples[-quarter:]
    return {
        what: [round(median(each[what] for each in part)) for part in (early, late)] for what in ALLOWANCE
    }


def leaks(name, samples):
    return [
        f"The {name} grew from {early} to {late} {what}."
        for what, (early, late) in trend(samples).items()
        if late - early > ALLOWANCE[what]
    ]
