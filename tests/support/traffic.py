"""Made-up requests for a node server's counts, and `kvpool record` in a process of its own."""

import hashlib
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
