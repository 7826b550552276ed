"""A real engine with a real model: what kvpool costs when it cannot help, and a hit against vLLM's own."""

import ctypes
import time
from collections import defaultdict
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmarks import MODEL
from benchmarks.figures import in_turns, note, report, require
from benchmarks.relay import Relay
from tests.support.harness import Engine, connector, prompt
from tests.support.node_server import node_server
from tests.support.servers import Valkey

DELAY = 0.05
RUNNING = 4
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def _start(stack: ExitStack, model: str, **settings: Any) -> Engine:
    config = connector(**settings, decline_slow_hits=True) if settings else None
    sizes = {"max_num_seqs": RUNNING, "kv_cache_memory_bytes": 512 << 20}
    engine = stack.enter_context(Engine(model, kv_transfer_config=config, **sizes))
    engine.run(_keep_freed_memory)
    engine.run(_count_steps)
    return engine


def _keep_freed_memory(_: object) -> None:
    """As the tcmalloc that vLLM asks for on a CPU does. Or each step faults its tensors in anew."""
    for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1)):
        ctypes.CDLL(None).mallopt(option, value)


def _timed(engine: Engine, prompts: list[list[int]], max_tokens: int) -> tuple[float, list[Any]]:
    started = time.perf_counter()
    outputs = engine.generate_all(prompts, max_tokens=max_tokens)
    return time.perf_counter() - started, outputs


def _count_steps(llm: Any) -> None:
    """`llm.steps` gets the CPU time that the engine's thread took for each step that computed."""
    core, llm.steps = llm.llm_engine.engine_core.engine_core, []
    step = core.step_fn

    def counted() -> Any:
        started, result = time.thread_time(), step()
        llm.steps += [time.thread_time() - started] * result[1]
        return result

    core.step_fn = counted


def never_repeating(model: str, plain: Engine, prompts: int, rounds: int) -> None:
    seconds, steps, waiting = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        relay = stack.enter_context(Relay(stack.enter_context(Valkey()).port, DELAY))
        pooled = _start(stack, model, backend="valkey", valkey={"url": f"valkey://127.0.0.1:{relay.port}"})
        for counts, number, engine in in_turns([pooled, plain], rounds):
            batch = [
                prompt(256, seed=1 + number * prompts + n) for n in range(prompts if counts else RUNNING)
            ]
            engine.run(lambda llm: llm.steps.clear())
            spent, outputs = _timed(engine, batch, 4)
            require(not any(output.pooled or output.cached for output in outputs), "a prompt repeated")
            engine.drain()
            if counts:
                computing = engine.run(lambda llm: llm.steps)
                seconds[engine].append(spent)
                steps[engine].append(len(computing))
                waiting[engine].append(1 - sum(computing) / spent)
        saved = pooled.metric("vllm:kvpool_saved_tokens")
        require(saved == 256 * (RUNNING + rounds * prompts), f"only {saved:g} tokens were saved")
    case = f"no prompt repeats, store delayed {DELAY * 1000:g} ms"
    report("throughput, against no connector", case, seconds[pooled], seconds[plain], 0.98)
    for what, values, form in (("steps", steps, "g"), ("time not spent computing a step", waiting, ".1%")):
        note(what, case, " against ".join(format(median(values[each]), form) for each in (pooled, plain)))


def first_token(model: str, plain: Engine, length: int, rounds: int) -> None:
    seconds, answers, tokens, hit = defaultdict(list), set(), prompt(length), (length - 1) // 64 * 64
    with ExitStack() as stack:
        pooled = _start(stack, model, **stack.enter_context(node_server("512MiB")).settings)
        for engine in (pooled, plain):
            engine.generate(tokens, max_tokens=1)
        for counts, _, engine in in_turns([pooled, plain], rounds):
            if engine is pooled:
                engine.forget()
            spent, (output,) = _timed(engine, [tokens], 1)
            require((output.pooled if engine is pooled else output.cached) == hit, "the hit fell short")
            seconds[engine] += [spent] * counts
            answers.update(output.tokens)
        require(len(answers) == 1, "the two hits gave different tokens")
    case = f"hit in the local pool, {length:,} tokens"
    report("time to first token, against vLLM's own hit", case, seconds[pooled], seconds[plain], 1 / 1.1)


def main(small: bool = False) -> None:
    model = "llama" if small else MODEL
    with ExitStack() as stack:
        plain = _start(stack, model)
        never_repeating(model, plain, *(RUNNING, 1) if small else (32, 5))
        first_token(model, plain, *(200, 1) if small else (2000, 15))
