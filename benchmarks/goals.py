"""The project's goals for speed, the figures that decide each, and why one is missed."""

from dataclasses import dataclass

AGENTS_REUSE_RATIO, AGENTS_FIRST_TOKEN_RATIO, COLD_RATIO = 1.5, 1.3, 0.98
LOCAL_HIT_RATIO, LOCAL_COPY_RATIO, MOONCAKE_RATIO = 1.5, 0.95, 1

# The names of the race's ratios.
AGENTS_REUSE = "tokens reused under pressure, against the best other"
AGENTS_FIRST_TOKEN = "first token under pressure, against the best other"
FIRST_TOKEN, THROUGHPUT = "first token, against the best other", "throughput, against the best other"
COLD_FIRST_TOKEN, COLD_THROUGHPUT = "first token, against no connector", "throughput, against no connector"
ANSWERS = "answers that agree with no connector's"


@dataclass(frozen=True)
class Goal:
    """It is met if every figure of these benchmarks and works meets its own goal."""

    title: str
    target: str
    benchmarks: tuple[str, ...]
    works: tuple[str, ...]
    cause: str = ""
    """Why it is missed, as far as that has been measured. The page shows it only while the goal is missed."""


GOALS = (
    Goal("Answers in the race", "all the same as with no connector", ("race",), (ANSWERS,)),
    Goal(
        "Agent traffic under memory pressure: tokens reused",
        f"{AGENTS_REUSE_RATIO} times the best other connector",
        ("race",),
        (AGENTS_REUSE,),
    ),
    Goal(
        "Agent traffic under memory pressure: mean time to first token",
        f"{AGENTS_FIRST_TOKEN_RATIO} times better than the best other connector",
        ("race",),
        (AGENTS_FIRST_TOKEN,),
    ),
    Goal(
        "Any workload of the race",
        "never behind the best other connector by more than noise",
        ("race",),
        (FIRST_TOKEN, THROUGHPUT),
    ),
    Goal("Cold traffic", f"{COLD_RATIO} of no connector", ("race",), (COLD_FIRST_TOKEN, COLD_THROUGHPUT)),
    Goal(
        "A local hit",
        f"{LOCAL_HIT_RATIO} times `MooncakeStoreConnector` with embedded memory",
        ("connectors", "long_prompts"),
        ("hit, local pool",),
    ),
    Goal(
        "A local save and load",
        f"{LOCAL_COPY_RATIO} of a plain copy on all cores",
        ("local",),
        ("save, against memcpy on all cores", "load, against memcpy on all cores"),
    ),
    Goal(
        "Every save and load over Mooncake",
        "at least the speed of `MooncakeStoreConnector`",
        ("connectors", "long_prompts"),
        ("hit, Mooncake", "save, Mooncake"),
    ),
)
