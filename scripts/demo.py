"""Asks real vLLM about a long document, restarts it, and asks again: the prefix comes from the pool.

The demo has a node server of its own, so it is cold each time and leaves nothing running.
It exits with 1 unless the restarted engine hits and gives the same answer.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torchcpu

QUESTION = "What is the name of this document? Answer in one sentence."
MAX_TOKENS = 4096
ANSWER_TOKENS = 24
CONNECTOR = {
    "kv_connector": "KVPoolConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"local": {"memory": "1GiB"}},
}


def ask(llm, tokens, answer_tokens=ANSWER_TOKENS):
    from vllm import SamplingParams

    engine, first_token = llm.llm_engine, None
    started = time.perf_counter()
    sampling = SamplingParams(temperature=0, max_tokens=answer_tokens)
    engine.add_request(str(started), {"prompt_token_ids": tokens}, sampling)
    while engine.has_unfinished_requests():
        for result in engine.step():
            first_token = first_token or time.perf_counter()
            answer, reused = result.outputs[0], result.num_cached_tokens
    return {
        "seconds": first_token - started,
        "prompt": len(tokens),
        "reused": reused,
        "tokens": list(answer.token_ids),
        "text": answer.text.strip(),
    }


def run_engine(options):
    """One life of the engine, in a process of its own. It writes its answers to a file."""
    from vllm import LLM

    # In 16 bits, a CPU without the instructions for them is several times slower.
    on_cpu = {"dtype": "float32", "kv_cache_memory_bytes": 512 << 20, "enforce_eager": True}
    llm = LLM(
        options.model,
        max_model_len=MAX_TOKENS,
        kv_transfer_config=CONNECTOR,
        **{"gpu_memory_utilization": 0.5} if torchcpu.has_accelerator() else on_cpu,
    )
    tokenizer = llm.get_tokenizer()
    document = tokenizer.encode(options.document.read_text(errors="replace"), add_special_tokens=False)
    message = f"{tokenizer.decode(document[: MAX_TOKENS - 256])}\n\n{QUESTION}"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": message}]
        message = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    tokens = tokenizer.encode(message, add_special_tokens=False)

    ask(llm, tokens[:-9:-1], 2)  # An engine's first request pays for its warm-up.
    answers = [ask(llm, tokens) for _ in range(options.asks)]
    options.answers.write_text(json.dumps(answers))
    llm.llm_engine.engine_core.shutdown()


def start_engine(options, directory, env, asks):
    answers, log = directory / "answers.json", directory / "engine.log"
    command = [sys.executable, __file__, f"--model={options.model}", f"--document={options.document}"]
    with log.open("w") as output:
        code = subprocess.call(
            [*command, f"--asks={asks}", f"--answers={answers}"], env=env, stdout=output, stderr=output
        )
    lines = log.read_text(errors="replace").splitlines()
    if code:
        print(*lines[-30:], sep="\n", file=sys.stderr)
        sys.exit(f"demo: vLLM ended with status {code}. Above is the end of its log.")
    for line in lines:
        if "kvpool backend:" in line:
            print(f"  {line[line.index('kvpool backend:') :]}", flush=True)
    return json.loads(answers.read_text())


def report(cold, own, pooled):
    print(f"\nA prompt of {cold['prompt']:,} tokens.\n\n{'':34}{'first token':>12}{'tokens reused':>16}")
    rows = {"cold": cold, "again, from vLLM's own cache": own, "after the restart, from kvpool": pooled}
    for name, answer in rows.items():
        print(f"{name:34}{answer['seconds']:10.3f} s{answer['reused']:16,}")
    print(f"\nCold answer:   {cold['text']!r}\nPooled answer: {pooled['text']!r}\n")

    # In 16 bits, even vLLM's own hit may round differently from a cold run.
    matched = pooled["tokens"] in (cold["tokens"], own["tokens"])
    whose = "" if pooled["tokens"] == cold["tokens"] else ", that of vLLM's own cache"
    print(f"Output matched: {f'yes{whose}' if matched else 'NO'}")
    if not pooled["reused"]:
        sys.exit("demo: nothing came from the pool. A document needs at least a few hundred tokens.")
    if cold["reused"] or not matched:
        sys.exit("demo: the first run was not cold." if matched else "demo: the outputs differ.")
    print(f"Time to first token, cold over pooled: {cold['seconds'] / pooled['seconds']:.1f}x")


def main():
    parser = argparse.ArgumentParser(prog="scripts/demo", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument(
        "--document",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "LICENSE",
        help=f"a text file, cut to fit {MAX_TOKENS} tokens; default: the project's licence",
    )
    parser.add_argument("--asks", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--answers", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.document.is_file():
        parser.error(f"{options.document} is not a file")
    if options.answers:
        return run_engine(options)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="kvpool-demo-") as directory:
        env = os.environ | {"XDG_RUNTIME_DIR": directory, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        for name in ("KVPOOL_CONFIG", "MOONCAKE_CONFIG_PATH"):
            env.pop(name, None)
        if not torchcpu.has_accelerator():
            env |= torchcpu.ENVIRONMENT | {"OMP_NUM_THREADS": str(min(len(os.sched_getaffinity(0)), 8))}
        try:
            print(f"Starting vLLM with {options.model} and an empty pool.", flush=True)
            cold, own = start_engine(options, Path(directory), env, asks=2)
            print("That engine has exited. Starting another.", flush=True)
            (pooled,) = start_engine(options, Path(directory), env, asks=1)
        except KeyboardInterrupt:
            sys.exit(130)
        finally:
            subprocess.run([Path(sys.executable).with_name("kvpool"), "stop"], env=env, capture_output=True)
    report(cold, own, pooled)


if __name__ == "__main__":
    main()
