"""The project's goals for speed, the figures that decide each, and why one is missed."""

from dataclasses import dataclass

AGENTS_REUSE_RATIO, AGENTS_FIRST_TOKEN_RATIO, COLD_RATIO = 1.5, 1.3, 0.98
LOCAL_HIT_RATIO, LOCAL_COPY_RATIO, MOONCAKE_RATIO = 1.5, 0.95, 1

# The names of the race's ratios.
AGENTS_REUSE = "tokens reused under pressure, against the best other"
AGENTS_FIRST_TOKEN = "first token under pressure, against the best other"
FIRST_TOKEN, THROUGHPUT = "first token, against the best other", "throughput, against the best other"
REUSE = "tokens reused, against the best other"
COLD_FIRST_TOKEN, COLD_THROUGHPUT = "first token, against no connector", "throughput, against no connector"
ANSWERS = "answers that agree with no connector's"

EXTRA_COPY = (
    "TCP keeps both cores busy. The other side moves KV straight from its cache, while kvpool copies "
    "each byte once more and checks it."
)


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
        "Under the most pressure, LMCache reuses nearly as much. kvpool starts out as LRU, and spends "
        "part of so short a race on learning. Under half the pressure, LRU itself does well.",
    ),
    Goal(
        "Agent traffic under memory pressure: mean time to first token",
        f"{AGENTS_FIRST_TOKEN_RATIO} times better than the best other connector",
        ("race",),
        (AGENTS_FIRST_TOKEN,),
        "The lead in reuse is small, and with prompts this short a request's fixed cost hides most of it.",
    ),
    Goal(
        "Any workload of the race",
        "never behind the best other connector by more than noise",
        ("race",),
        (REUSE, FIRST_TOKEN, THROUGHPUT),
        "The documents follow the agents, whose prompts kvpool keeps for a while longer than LRU would, "
        "so it reuses less. On cold traffic, the rounds differ by more than the loss, and by more than the "
        "5% that count as noise.",
    ),
    Goal(
        "Cold traffic",
        f"{COLD_RATIO} of no connector",
        ("race",),
        (COLD_FIRST_TOKEN, COLD_THROUGHPUT),
        "Without an accelerator, each save's copy takes a core from the model. The stand-in NPU also runs "
        "the model's operators on the thread that waits for them, where they contend for the GIL.",
    ),
    Goal(
        "A local hit",
        f"{LOCAL_HIT_RATIO} times `MooncakeStoreConnector` with embedded memory",
        ("connectors", "long_prompts"),
        ("hit, local pool",),
        "Both connectors make one copy in host memory, so where the other's pieces are large, only the "
        "lookup and the second core are left to gain.",
    ),
    Goal(
        "A local save and load",
        f"{LOCAL_COPY_RATIO} of a plain copy on all cores",
        ("local",),
        ("save, against memcpy on all cores", "load, against memcpy on all cores"),
        "The plain copy pins a thread to each core. kvpool leaves its threads to the kernel, which at "
        "times runs both on one core, and each batch also waits for the node server.",
    ),
    Goal(
        "Every save and load over Mooncake",
        "at least the speed of `MooncakeStoreConnector`",
        ("connectors", "long_prompts"),
        ("hit, Mooncake", "save, Mooncake"),
        EXTRA_COPY,
    ),
    Goal(
        "Saves and loads under SGLang",
        "at least the speed of SGLang's own Mooncake backend",
        ("sglang",),
        ("SGLang save", "SGLang load"),
        EXTRA_COPY,
    ),
)
