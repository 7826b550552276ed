"""Starts hollow engines, each in a process of its own, and the stores that they use."""

import json
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.hollow.served import Served
from benchmarks.models import Model
from benchmarks.serving import PEER_TUNING
from kvpool_backends.mooncake.options import TUNING
from tests.support.harness import Engine, connector
from tests.support.node_server import node_server
from tests.support.process import Process
from tests.support.released_kvpool import TimedReleasedEngine
from tests.support.servers import Master, StorageNode

T = TypeVar("T")

MOONCAKE, PEER = "Mooncake", "peer"
"""kvpool and vLLM's `MooncakeStoreConnector`, each with its KV on a storage node, across TCP."""
LOCAL, EMBEDDED_PEER = "local pool", "embedded peer"
"""The same two, each with its KV in this machine's memory, which is the default of both."""
RELEASED = "released kvpool"
"""The local pool, with the connector of the last release."""
K = 1024
STEP_TOKENS = 8 * K
LEAST_POOL = 2**29
"""A client cuts its batches to an eighth of the pool, so a tiny one would be slower than any real one."""


def patient_master() -> Master:
    """A Mooncake master with a long lease, within which the peer must end a whole load in one call."""
    return Master("--default_kv_lease_ttl=300000")


@contextmanager
def cluster(size: int) -> Iterator[Master]:
    """A Mooncake master and one storage node, each in its own process."""
    with patient_master() as master, StorageNode(master, str(size), env=TUNING):
        yield master


def peer_files(master: Master, own_memory: int = 0) -> dict[str, Any]:
    """The variables that point the peer to this master. With memory of its own, its mode is `embedded`."""
    directory = Path(tempfile.mkdtemp(dir=master.directory))
    network = {"metadata_server": "P2PHANDSHAKE", "protocol": "tcp", **master.section}
    mode = "embedded" if own_memory else "standalone-store"
    sizes = {"mode": mode, "global_segment_size": own_memory, "local_buffer_size": 2**24}
    (directory / "mooncake.json").write_text(json.dumps(network | sizes))
    return {"MOONCAKE_CONFIG_PATH": directory / "mooncake.json", "VLLM_RPC_BASE_PATH": directory}


class Hollow:
    """A hollow engine with room for `tokens`. `call(f, ...)` runs `f(bench, ...)` in its process."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

        def attach(child: Any) -> None:
            from benchmarks.hollow.bench import Bench

            child.bench, child.idle = Bench(child.engine.llm), lambda: False

        engine.execute(attach)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        result: T = self._engine.execute(lambda child: function(child.bench, *arguments))
        return result

    def save(self, seed: int, tokens: int) -> Served:
        return self.call(lambda bench: bench.save(seed, tokens))

    def load(self, seed: int, tokens: int, saved: Served) -> Served:
        return self.call(lambda bench: bench.load(seed, tokens, saved))

    def end_turn(self) -> None:
        self.call(lambda bench: (bench.empty_store(), bench.pages.drop()))


class Stage(ExitStack):
    """Engines for one model and block size, with room for `tokens` in each cache and store."""

    def __init__(self, model: Model, block_tokens: int, tokens: int) -> None:
        super().__init__()
        self._model, self._block_tokens, self._tokens = model, block_tokens, tokens
        self._bytes = (tokens + 512) * model.token_bytes
        self._segment_bytes = int(1.15 * self._bytes) // 2**21 * 2**21 + 2**26
        self._master: Master | None = None
        self._load_format = "dummy"
        self._directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        (self._directory / "config.json").write_text(json.dumps(model.config))

    def write_weights(self) -> None:
        """Lets later engines share with each other, which kvpool does not allow on dummy weights."""
        directory = self._directory

        def write(_: Any) -> None:
            from transformers import AutoConfig, AutoModelForCausalLM

            AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(directory)).save_pretrained(directory)

        with Process() as process:
            process.execute(write)
        self._load_format = "auto"

    def start(self, contender: str, env: dict[str, Any] | None = None, **settings: Any) -> Hollow:
        """`settings` are kvpool's, or the peer's extra config. `env` is for the peer."""
        if contender == PEER:
            return self._peer(settings, peer_files(self._cluster()) | (env or {}))
        if contender == EMBEDDED_PEER:  # Its master has no storage node, so no object can land across TCP.
            files = peer_files(self.enter_context(patient_master()), self._segment_bytes)
            return self._peer(settings, files | (env or {}))
        if contender == MOONCAKE:
            return self.kvpool(backend="mooncake", mooncake=self._cluster().section, **settings)
        server = self.enter_context(node_server(max(int(1.05 * self._bytes), LEAST_POOL)))
        kind = TimedReleasedEngine if contender == RELEASED else Engine
        return self.kvpool(kind, **server.settings, **settings)

    def kvpool(self, kind: type[Engine] = Engine, **settings: Any) -> Hollow:
        # A cache that one prompt fills, and no compute to pace it, would meet the bound on held blocks.
        given = {"byte_format": "canonical", "max_held_fraction": 1, "job_timeout": 300} | settings
        return Hollow(self.engine(connector(**given), kind=kind))

    def _peer(self, extra: dict[str, Any], env: dict[str, Any]) -> Hollow:
        config = {"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"}
        extra |= {"lookup_timeout_s": 30}
        return Hollow(self.engine(config | {"kv_connector_extra_config": extra}, PEER_TUNING | env))

    def _cluster(self) -> Master:
        self._master = self._master or self.enter_context(cluster(self._segment_bytes))
        return self._master

    def engine(
        self,
        kv_transfer_config: dict[str, Any] | None,
        env: dict[str, Any] | None = None,
        kind: type[Engine] = Engine,
    ) -> Engine:
        """An engine with the hollow worker, which nothing drives yet."""
        engine = kind(
            self._directory,
            env={"VLLM_KV_CACHE_LAYOUT": self._model.layout} | (env or {}),
            worker_cls="benchmarks.hollow.worker.Worker",
            load_format=self._load_format,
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
        return engine
