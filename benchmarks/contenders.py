"""Starts hollow engines, each in a process of its own, and the stores that they use."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kvpool_mooncake.options import TUNING
from tests.engine.harness import Engine, connector, wait_until
from tests.local.server import NodeServer, node_server
from tests.stores.servers import Master, StorageNode

T = TypeVar("T")

PEER, MOONCAKE, LOCAL, TIERED = "peer", "Mooncake", "local pool", "local over Mooncake"
K = 1024
STEP_TOKENS = 8 * K
LEAST_POOL = 2**29
"""A client cuts its batches to an eighth of the pool, so a tiny one would be slower than any real one."""

_NARROW = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "max_position_embeddings": 2**18}
"""Everything that does not shape the cache is as small as can be."""


@dataclass(frozen=True)
class Model:
    name: str
    token_bytes: int
    config: dict[str, Any]


def _gqa(name: str, layers: int, heads: int, width: int, **more: Any) -> Model:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": layers}
    config |= {"num_attention_heads": heads, "num_key_value_heads": heads, "head_dim": width}
    return Model(name, layers * heads * width * 4, config | more)


LLAMA = _gqa("Llama TP 1", 32, 8, 128)
LLAMA_TP8 = _gqa("Llama TP 8", 32, 1, 128)
THIN = _gqa("thin", 32, 8, 2)
"""As many layers, blocks and keys as Llama-3.1-8B, with a 64th of the bytes."""
SHALLOW = _gqa("shallow", 2, 8, 16)
"""As many blocks and keys. With 32 layers, the peer's load of 128 K in 16-token blocks overflows Mooncake."""
WINDOW = _gqa(
    "window hybrid",
    24,
    8,
    64,
    model_type="gemma3_text",
    architectures=["Gemma3ForCausalLM"],
    sliding_window=128,
    layer_types=["sliding_attention", "full_attention"] * 12,
)
DEEPSEEK = Model(
    "DeepSeek-V3",
    61 * 576 * 2,
    {
        "model_type": "deepseek_v2",
        "architectures": ["DeepseekV2ForCausalLM"],
        "num_hidden_layers": 61,
        "first_k_dense_replace": 61,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "num_experts_per_tok": 2,
    },
)


@contextmanager
def cluster(size: int) -> Iterator[Master]:
    """A Mooncake master and one storage node, each in its own process."""
    # The peer makes one call of a whole load, which must end within the lease.
    with Master("--default_kv_lease_ttl=300000") as master, StorageNode(master, str(size), env=TUNING):
        yield master


def peer_environment(master: Master) -> dict[str, Any]:
    directory = Path(tempfile.mkdtemp(dir=master.directory))
    network = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", **master.section}
    sizes = {"mode": "standalone-store", "global_segment_size": 0, "local_buffer_size": 2**24}
    (directory / "mooncake.json").write_text(json.dumps(network | sizes))
    paths = {"MOONCAKE_CONFIG_PATH": directory / "mooncake.json", "VLLM_RPC_BASE_PATH": directory}
    queue = {"MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": 65535, "MC_TCP_ADMISSION_TIMEOUT_MS": 60000}
    return TUNING | queue | paths


@dataclass
class Served:
    """What became of one request. Times are in seconds from its arrival."""

    hit: int
    tables: list[list[int]]
    ready: float
    """Until its first step reached the model."""
    done: float
    """Until the engine had nothing left to do, saves included."""
    in_scheduler: float
    in_model: float
    """What the connector took of these two threads meanwhile."""


class Hollow:
    """A hollow engine with room for `tokens`. `call(f, ...)` runs `f(bench, ...)` in its process."""

    server: NodeServer | None = None

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

        def attach(child: Any) -> None:
            from benchmarks.hollow import Bench

            child.bench, child.idle = Bench(child.engine.llm), lambda: False

        engine.execute(attach)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = self._engine.execute(lambda child: function(child.bench, *arguments))
        return result

    def save(self, seed: int, tokens: int) -> Served:
        """Also waits, off the clock, until a node server has written to its tiers."""
        saved = self.call(lambda bench: bench.save(seed, tokens))
        if server := self.server:
            tiers = lambda: server.status()["tiers"].values()  # noqa: E731
            wait_until(lambda: not any(tier.get("backlog_objects") for tier in tiers()), "the tiers' writes")
        return saved

    def load(self, seed: int, tokens: int, saved: Served) -> Served:
        return self.call(lambda bench: bench.load(seed, tokens, saved))

    def end_turn(self) -> None:
        self.call(lambda bench: (bench.empty_store(), bench.drop_pages()))


class Stage(ExitStack):
    """Engines for one model and block size, with room for `tokens` in each cache and store."""

    def __init__(self, model: Model, block_tokens: int, tokens: int) -> None:
        super().__init__()
        self._model, self._block_tokens, self._tokens = model, block_tokens, tokens
        self._bytes = (tokens + 512) * model.token_bytes
        self._master: Master | None = None
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        (self._directory / "config.json").write_text(json.dumps(_NARROW | model.config))

    def start(self, contender: str, **settings: Any) -> Hollow:
        """`settings` are kvpool's, or the peer's extra config."""
        if contender == PEER:
            return self._peer(settings)
        if contender == MOONCAKE:
            return self.kvpool(backend="mooncake", mooncake=self._cluster().section, **settings)
        below = (
            {"local": {"tiers": ["mooncake"]}, "mooncake": self._cluster().section}
            if contender == TIERED
            else {}
        )
        server = self.enter_context(node_server(max(int(1.05 * self._bytes), LEAST_POOL), **below))
        hollow = self.kvpool(**server.settings, **settings)
        hollow.server = server
        return hollow

    def kvpool(self, **settings: Any) -> Hollow:
        # A cache that one prompt fills, and no compute to pace it, would meet the bound on held blocks.
        given = {"byte_format": "canonical", "max_held_fraction": 1, "job_timeout": 300} | settings
        return self._engine(connector(**given))

    def _peer(self, extra: dict[str, Any]) -> Hollow:
        config = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
        extra |= {"lookup_timeout_s": 30}
        return self._engine(config | {"kv_connector_extra_config": extra}, peer_environment(self._cluster()))

    def _cluster(self) -> Master:
        self._master = self._master or self.enter_context(cluster(int(1.15 * self._bytes) + 2**26))
        return self._master

    def _engine(self, kv_transfer_config: dict[str, Any], env: dict[str, Any] | None = None) -> Hollow:
        engine = Engine(
            self._directory,
            env=env,
            worker_cls="benchmarks.hollow.Worker",
            load_format="dummy",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            block_size=self._block_tokens,
            additional_config={"block_tokens": self._block_tokens},
            max_model_len=min(self._tokens + 128, 2**18),
            max_num_seqs=256,
            max_num_batched_tokens=STEP_TOKENS,
            kv_cache_memory_bytes=self._bytes,
            kv_transfer_config=kv_transfer_config,
        )
        self.callback(engine.kill)
        return Hollow(engine)
