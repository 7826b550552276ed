"""Traces of many shapes. A workload yields requests, each the list of its block ids."""

import itertools
import random

from kvpool.tools.simulate.trace import RequestTrace, TraceRequest

BLOCK = 512
WORKLOADS = {}


def workload(function):
    WORKLOADS[function.__name__] = function
    return function


def generate(name, blocks, seed=0):
    """A trace of about this many blocks in all."""
    requests, ids = [], itertools.count()
    for path in WORKLOADS[name](random.Random(seed), lambda count: list(itertools.islice(ids, count))):
        requests.append(TraceRequest(len(path) * BLOCK, path))
        if (blocks := blocks - len(path)) <= 0:
            return RequestTrace(requests, BLOCK)


def zipf(rng, items, skew=1.0):
    weights = list(itertools.accumulate((rank + 1) ** -skew for rank in range(len(items))))
    while True:
        yield rng.choices(items, cum_weights=weights)[0]


@workload
def no_reuse(rng, new):
    while True:
        yield new(rng.randint(1, 20))


@workload
def loop(rng, new):
    yield from itertools.cycle([new(8) for _ in range(60)])


@workload
def moving_loop(rng, new):
    while True:
        yield from [new(6) for _ in range(rng.randint(5, 60))] * rng.randint(2, 6)


@workload
def uniform(rng, new):
    documents = [new(rng.randint(1, 16)) for _ in range(150)]
    while True:
        yield rng.choice(documents)


@workload
def popular_documents(rng, new):
    for document in zipf(rng, [new(rng.randint(2, 16)) for _ in range(500)]):
        yield document + new(1)


@workload
def hot_set_and_scans(rng, new):
    hot = [new(8) for _ in range(12)]
    while True:
        yield from rng.choices(hot, k=40)
        yield from (new(8) for _ in range(80))


@workload
def shifting_popularity(rng, new):
    while True:
        yield from itertools.islice(zipf(rng, [new(rng.randint(2, 10)) for _ in range(80)]), 300)


@workload
def drifting_popularity(rng, new):
    documents = [new(6) for _ in range(100)]
    while True:
        documents.append(new(6))
        yield from (documents[-1 - min(int(rng.expovariate(1 / 20)), 99)] for _ in range(4))


@workload
def exactly_twice(rng, new):
    """A reused prompt is the one that never returns, so favouring reuse is wrong."""
    waiting = []
    while True:
        waiting.append(new(5))
        yield waiting[-1]
        if len(waiting) > 20:
            yield waiting.pop(rng.randrange(4))


@workload
def bursts_then_stragglers(rng, new):
    """What is reused at once is dead, and what was seen once returns late."""
    waiting = []
    while True:
        yield from [new(4)] * 5
        waiting.append(new(4))
        yield waiting[-1]
        if len(waiting) > 12:
            yield waiting.pop(0)


@workload
def chat(rng, new):
    system = list(itertools.islice(zipf(rng, [new(rng.randint(1, 4)) for _ in range(8)]), 100))
    talks = [rng.choice(system) for _ in range(30)]
    while True:
        turn = rng.randrange(len(talks))
        talks[turn] = talks[turn] + new(rng.randint(1, 3))
        yield talks[turn]
        if rng.random() < 0.25:
            talks[turn] = rng.choice(system)


@workload
def chat_in_rounds(rng, new):
    while True:
        talks = [new(3) for _ in range(15)]
        for _ in range(5):
            talks = [talk + new(2) for talk in talks]
            yield from talks


@workload
def system_prompts(rng, new):
    for system in zipf(rng, [new(rng.randint(4, 12)) for _ in range(20)]):
        yield system + new(rng.randint(1, 12))


@workload
def branching_agents(rng, new):
    recent = [new(4)]
    while True:
        source = rng.choice(recent) if rng.random() < 0.9 else []
        recent = [*recent[-30:], source[: rng.randint(0, 40)] + new(rng.randint(1, 4))]
        yield recent[-1]


@workload
def short_and_huge(rng, new):
    yield from zipf(rng, [new(rng.choice([1, 1, 2, 3, 150])) for _ in range(100)], 0.7)


@workload
def overlapping_windows(rng, new):
    """Its ids do not stand for prefixes, as in a trace that was made up carelessly."""
    blocks = new(400)
    for start in itertools.cycle(range(0, 390, 3)):
        yield blocks[start : start + 8]


@workload
def agents(rng, new):
    """Long conversations that come back each at its own pace, pause now and then, and end."""
    due = [(rng.uniform(0, 40), rng.uniform(5, 40), new(rng.randint(5, 20))) for _ in range(24)]
    while True:
        due.sort()
        now, pace, talk = due.pop(0)
        yield talk
        if rng.random() < 0.04:
            pace, talk = rng.uniform(5, 40), new(rng.randint(5, 20))
        wait = pace * rng.uniform(0.7, 1.3) * (8 if rng.random() < 0.1 else 1)
        due.append((now + wait, pace, talk + new(rng.randint(0, 1))))


@workload
def everything_in_turn(rng, new):
    sources = [
        make(rng, new) for make in WORKLOADS.values() if make not in (everything_in_turn, overlapping_windows)
    ]
    while True:
        yield from itertools.islice(rng.choice(sources), rng.randint(30, 400))
