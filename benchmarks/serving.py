"""Starts `vllm serve`, sends it requests, and reads its counts."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from kvpool_backends.mooncake.options import TUNING

TOKEN_IDS = range(16, 256)
"""Every vocabulary has these."""
PATIENCE = 3600
START_SECONDS = 1800
PEER_TUNING = TUNING | {
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "60000",
}
"""kvpool's own defaults for Mooncake, and room for the whole load that the peer passes in one call."""
COMPUTED, CACHED, LOADED = "local_compute", "local_cache_hit", "external_kv_transfer"
"""vLLM's names for where a prompt's tokens came from."""

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    """A server did not start, or failed a request."""


def _open(url: str, body: dict[str, Any] | None = None) -> Any:
    request = urllib.request.Request(
        url, body and json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        return _OPENER.open(request, timeout=PATIENCE)
    except urllib.error.HTTPError as error:
        raise ServerError(f"it answered {error.code}: {error.read().decode(errors='replace')}") from None


def complete(url: str, prompt: Sequence[int], tokens: int) -> tuple[float, list[int]]:
    """Returns the time to the first token, and the greedy answer."""
    body = {"prompt": list(prompt), "max_tokens": tokens, "temperature": 0}
    body |= dict.fromkeys(("stream", "ignore_eos", "return_token_ids"), True)
    started, first, answer = time.perf_counter(), 0.0, []
    with _open(f"{url}/v1/completions", body) as events:
        for line in events:
            if line.startswith(b"data: {"):
                first = first or time.perf_counter() - started
                for choice in json.loads(line[6:]).get("choices", ()):
                    answer += choice["token_ids"] or ()
    if len(answer) != tokens:
        raise ServerError(f"an answer ended after {len(answer)} of {tokens} tokens")
    return first, answer


def prompt_tokens(url: str) -> Counter[str]:
    """Returns vLLM's count of the prompt tokens that it has served, by where they came from."""
    with _open(f"{url}/metrics") as page:
        lines = re.findall(r"^vllm:prompt_tokens_by_source_total.*", page.read().decode(), re.MULTILINE)
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families("\n".join(lines)):
        for sample in family.samples:
            counts[sample.labels["source"]] += int(sample.value)
    return counts


@contextmanager
def serve(arguments: Sequence[str], log: Path, env: Mapping[str, str] | None = None) -> Iterator[str]:
    """Runs `vllm serve`, and yields its URL. `env` is added to this process's variables."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", *arguments]
    command += ["--host=127.0.0.1", f"--port={port}"]
    env, deadline = {**PEER_TUNING, **os.environ, **(env or {})}, time.monotonic() + START_SECONDS
    with log.open("w") as output:
        server = subprocess.Popen(command, env=env, stdout=output, stderr=output, start_new_session=True)
        try:
            while not is_healthy(url):
                if server.poll() is not None or time.monotonic() > deadline:
                    raise ServerError(cause_in(log.read_text(errors="replace")))
                time.sleep(0.2)
            yield url
        finally:
            server.terminate()
            with suppress(subprocess.TimeoutExpired):
                server.wait(60)
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def is_healthy(url: str) -> bool:
    with suppress(OSError, HTTPException, ServerError), _open(f"{url}/health"):
        return True
    return False


def cause_in(log: str) -> str:
    """The last error that says more than that the engine's process failed."""
    errors = re.findall(r"\b\w*(?:Error|Exception|error): .*", log)
    telling = [error for error in errors if "initialization failed" not in error]
    return f"it did not start: {(telling or log.strip().splitlines() or ['no output'])[-1]}"
