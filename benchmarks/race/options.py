"""The race's part of the command line."""

import argparse
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.race import agent_traces
from benchmarks.race.contenders import CONTENDERS, KVPOOL, NONE, contenders_on
from benchmarks.race.platforms import OwnHardware, Platform
from benchmarks.race.traffic import REPLICAS, Scale
from kvpool.config import format_size, parse_size
from kvpool.errors import ConfigError
from kvpool.tools.simulate.model_size import bytes_per_token

SHRINK, ANSWER_TOKENS, MIN_MEMORY = 4, 64, 2**25
USAGE = "python -m benchmarks race [OPTIONS] [--model MODEL [-- FLAGS FOR VLLM SERVE]]"
DESCRIPTION = """Plays agent conversations, document questions and cold traffic to two replicas of
`vllm serve`, with kvpool and with each other connector. Without --model, a small model runs on the CPU and on
a stand-in NPU."""


def parse(arguments: list[str], small: bool = False) -> argparse.Namespace:
    """Returns the options, with the `platforms` and the agents' `requests`. Bad ones end the program."""
    split = arguments.index("--") if "--" in arguments else len(arguments)
    parser = _parser()
    options, flags = parser.parse_args(arguments[:split]), arguments[split + 1 :]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.model and (flags or options.devices or options.shrink or options.mooncake_protocol):
        parser.error("--devices, --shrink, --mooncake-protocol and flags for vLLM need --model")
    if options.devices and len({devices.count(",") for devices in options.devices}) > 1:
        parser.error("--devices must give each replica as many devices as the other")
    try:
        memory = None if options.memory is None else parse_size(options.memory)
    except ValueError as error:
        parser.error(f"--memory: {error}")
    if memory is not None and memory < MIN_MEMORY:
        parser.error(f"--memory must be at least {format_size(MIN_MEMORY)}")
    try:
        options.requests = agent_traces.read(options.trace) if options.trace else agent_traces.made_up()
    except ConfigError as error:
        parser.error(str(error))
    if not options.requests:
        parser.error(f"the trace has no request of {agent_traces.BLOCK_TOKENS} tokens or more")
    try:
        platforms = [_own_hardware(options, flags, memory)] if options.model else _stand_ins(small, memory)
    except ConfigError as error:
        parser.error(str(error).replace("--bytes-per-token", "--memory"))
    chosen = set(options.contenders or CONTENDERS)
    if absent := chosen.difference(*map(contenders_on, platforms)) if options.contenders else ():
        parser.error(f"{min(absent)} does not run on this hardware")
    rivals = chosen - {NONE, KVPOOL}
    options.platforms = [each for each in platforms if rivals & {*contenders_on(each)}] or platforms[:1]
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks race", USAGE, DESCRIPTION)
    add = parser.add_argument
    add("--trace", type=Path, help="agent traffic, in the format of `kvpool simulate`; default: made up")
    add("--rounds", type=int, default=3, help="turns of each contender (default: 3)")
    add("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"of {', '.join(CONTENDERS)}")
    add("--memory", help="host memory for each contender's KV (default: that of 8 of the longest prompts)")
    add("--keep-docs", action="store_true", help="only print the figures, as a run with --model does")
    add = parser.add_argument_group("on your own hardware").add_argument
    add("--model", help="a directory or a name on Hugging Face")
    add("--devices", nargs=REPLICAS, metavar="IDS", help="of each replica, such as 0,1 2,3 (default: 0 1)")
    add(
        "--shrink",
        type=int,
        choices=[2**power for power in range(8)],
        metavar="FACTOR",
        help=f"divides every length and size; at 1, a prompt has up to 128,000 tokens (default: {SHRINK})",
    )
    add("--mooncake-protocol", choices=("tcp", "rdma"), help="for MooncakeStoreConnector (default: tcp)")
    return parser


def _own_hardware(options: argparse.Namespace, flags: list[str], memory: int | None) -> Platform:
    devices = options.devices or ["0", "1"]
    scale = Scale(agent_traces.BLOCK_TOKENS // (options.shrink or SHRINK), ANSWER_TOKENS)
    return OwnHardware(
        options.model,
        scale,
        memory or scale.pool_tokens * bytes_per_token(options.model, element_bytes=2),
        is_ascend=find_spec("vllm_ascend") is not None,
        ranks=devices[0].count(",") + 1,
        mooncake_protocol=options.mooncake_protocol or "tcp",
        model=options.model,
        flags=flags,
        devices=devices,
    )


def _stand_ins(small: bool, memory: int | None) -> list[Platform]:
    from benchmarks.race import stand_ins  # It needs the tests' CPU platform, which a user may lack.

    return [replace(each, memory=memory or each.memory) for each in stand_ins.platforms(small)]
