"""Plays the same multi-turn conversations to `vllm serve` with each connector, on your hardware and model.

    python -m benchmarks.ab MODEL [OPTIONS] [-- FLAGS FOR VLLM SERVE]

One server runs at a time, and each round starts them all anew, in a rotating order and with new prompts. A
pool helps only if the conversations together outgrow the engine's own cache. kvpool reads KVPOOL_CONFIG and
MOONCAKE_CONFIG_PATH as usual; `mooncake` needs the latter. It exits with 1 if kvpool was compared with none.
"""

import argparse
import json
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, fields
from http.client import HTTPException
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.figures import duration, in_turns, note, report
from benchmarks.serving import LOADED, TOKEN_IDS, ServerError, complete, prompt_tokens, serve
from kvpool.config import format_size, load_settings
from kvpool.errors import ConfigError

CONNECTORS = {
    "kvpool": "KVPoolConnector",
    "none": None,
    "mooncake": "MooncakeStoreConnector",
    "offloading": "OffloadingConnector",
}
NO_HITS = "the conversations fit in the engine's cache, or outgrow the pool"


def _option(default: int, description: str) -> Any:
    return field(default=default, metadata={"help": description})


@dataclass(frozen=True)
class Workload:
    conversations: int = _option(64, "conversations, which take turns")
    turns: int = _option(5, "turns of each")
    first_tokens: int = _option(8192, "tokens of a first message")
    turn_tokens: int = _option(256, "tokens of each later message")
    answer_tokens: int = _option(64, "tokens of each answer")
    concurrency: int = _option(8, "requests under way at once")
    rounds: int = _option(3, "runs with each connector")


def play(url: str, work: Workload, seed: str) -> dict[str, float]:
    queue = deque((random.Random(f"{seed} {number}"), [], 0) for number in range(work.conversations))
    waits, ended = [], threading.Event()

    def converse(_: int) -> None:
        with suppress(IndexError):
            while not ended.is_set():
                words, history, turn = queue.popleft()
                history += words.choices(TOKEN_IDS, k=work.turn_tokens if turn else work.first_tokens)
                wait, answer = complete(url, history, work.answer_tokens)
                if turn:
                    waits.append(wait)
                if turn + 1 < work.turns:
                    queue.append((words, history + answer, turn + 1))

    complete(url, list(TOKEN_IDS[:8]), 2)  # An engine's first request pays for its warm-up.
    started = time.perf_counter()
    with ThreadPoolExecutor(work.concurrency) as threads:
        try:
            list(threads.map(converse, range(work.concurrency)))
        finally:
            ended.set()
    whole, tokens = time.perf_counter() - started, prompt_tokens(url)
    return {"whole": whole, "wait": mean(waits), "pooled": tokens[LOADED] / (tokens.total() or 1)}


def _flags(name: str, memory: int) -> list[str]:
    extra = {"cpu_bytes_to_use": memory} if name == "offloading" else {}
    config = {"kv_connector": CONNECTORS[name], "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return ["--kv-transfer-config", json.dumps(config)] if CONNECTORS[name] else []


def compare(arguments: Sequence[str], names: Sequence[str], work: Workload) -> list[str]:
    """Publishes the figures, and returns the connectors that ran. `arguments` are those of `vllm serve`."""
    settings, logs = load_settings(), Path(tempfile.mkdtemp(prefix="kvpool-ab-"))
    memory = settings.section("local").memory
    print(
        f"kvpool's backend is {settings.backend}. OffloadingConnector gets as much as its local.memory, "
        f"{format_size(memory)}. The servers' logs go to {logs}.",
        file=sys.stderr,
    )
    runs: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in names}
    salt = os.urandom(8).hex()  # The pool may outlive this command.
    for _, number, name in in_turns(names, work.rounds, warm_up=0):
        if name in runs:
            print(f"Round {number + 1} of {work.rounds}: {name}", file=sys.stderr)
            try:
                with serve([*arguments, *_flags(name, memory)], logs / f"{name}-{number + 1}.log") as url:
                    for measure, value in play(url, work, f"{salt} {number}").items():
                        runs[name][measure].append(value)
            except (ServerError, OSError, HTTPException) as error:
                note("left out", name, str(error))
                del runs[name]
    for name, run in runs.items():
        pooled = mean(run["pooled"])
        text = f"{pooled:.0%} of prompt tokens loaded, all turns in {duration(mean(run['whole']))}"
        if CONNECTORS[name] and pooled < 0.01:
            text += f"; {NO_HITS}"
        note("on average", name, text)
    for measure, label in (("wait", "time to first token of later turns"), ("whole", "throughput")):
        for name in runs if "kvpool" in runs else ():
            if name != "kvpool":
                report(label, f"kvpool against {name}", runs["kvpool"][measure], runs[name][measure])
    return list(runs)


def main(arguments: list[str]) -> int:
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        "python -m benchmarks.ab", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--connectors", nargs="+", choices=CONNECTORS, default=list(CONNECTORS))
    for option in fields(Workload):
        described = f"{option.metadata['help']} (default {option.default})"
        parser.add_argument(
            f"--{option.name.replace('_', '-')}", type=int, default=option.default, help=described
        )
    options = vars(parser.parse_args(arguments[:split]))
    model, names = options.pop("model"), list(dict.fromkeys(options.pop("connectors")))
    if min(options.values()) < 1 or options["turns"] < 2:
        parser.error("every number must be at least 1, and --turns at least 2")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        ran = compare([model, *arguments[split + 1 :]], names, Workload(**options))
    except ConfigError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        return 130
    return 0 if "kvpool" in ran and len(ran) > 1 else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
