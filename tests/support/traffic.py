"""Made-up requests for a node server's counts, and `kvpool record` in a process of its own."""

import hashlib
import itertools
import random
import signal
import subprocess
from contextlib import contextmanager

from kvpool.traffic import ReportedModel, RequestReport
from kvpool.traffic.report import MAX_BATCH_REPORTS, ReportBatch
from tests.support.node_server import KVPOOL


def model(name="m", chunk_tokens=64, chunk_bytes=2**16):
    return ReportedModel(name, hashlib.sha256(name.encode()).digest()[:12], chunk_tokens, chunk_bytes)


def report(model, blocks, prompt_tokens=None, **fields):
    """The report of a request whose chunks have these names."""
    ids = b"".join(
        hashlib.blake2s(f"{model.name} {name}".encode(), digest_size=8).digest() for name in blocks
    )
    tokens = len(blocks) * model.chunk_tokens if prompt_tokens is None else prompt_tokens
    return RequestReport(model, ids, tokens, **fields)


def conversations(requests, live, turn_chunks, seed=0):
    """Yields the turns of so many live conversations: its number, and the chunks of its prompt and answer."""
    rng, names, numbers = random.Random(seed), itertools.count(), itertools.count()

    def new(most):
        return list(itertools.islice(names, rng.randint(1, most)))

    system = [*new(turn_chunks), *new(turn_chunks)]
    talks = [(next(numbers), system) for _ in range(live)]
    for _ in range(requests):
        number, earlier = talks[at := rng.randrange(live)]
        prompt, answer = earlier + new(turn_chunks), new(2)
        yield number, prompt, answer
        talks[at] = (next(numbers), system) if rng.random() < 0.1 else (number, prompt + answer)


def send(store, reports):
    for start in range(0, len(reports), MAX_BATCH_REPORTS):
        store.call("report", ReportBatch(reports[start : start + MAX_BATCH_REPORTS]))


class Recorder:
    def __init__(self, server, path, *flags):
        command = [*KVPOOL, "record", path, "-c", server.config, *flags]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def stop(self, number=signal.SIGINT):
        """Returns what it has printed."""
        self.process.send_signal(number)
        output = self.process.communicate(timeout=120)[0]
        assert self.process.returncode == 0, output
        return output


@contextmanager
def recording(server, path, *flags):
    recorder = Recorder(server, path, *flags)
    with recorder.process:
        try:
            assert "Recording to" in (line := recorder.process.stdout.readline()), line
            yield recorder
        finally:
            recorder.process.kill()
