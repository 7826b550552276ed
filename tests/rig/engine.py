"""An engine's loop, as `EngineCore` runs it, around vLLM's scheduler and the ranks."""

import copy
import itertools
import pickle
import random
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from functools import partial
from types import SimpleNamespace

import numpy as np
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.model_executor.layers.mamba.checkpoint import compute_mamba_prefill_checkpoints
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvpool.keys import CHUNK, NAMESPACE_BYTES
from kvpool.sharing.chunk_ids import ChunkChain, PromptContext
from kvpool.transfer.tails import tail_key
from tests.rig.model import Sampler, Text
from tests.rig.rank import Rank, Stream
from tests.rig.setups import VOCABULARY, altered, plan


def pool(role="kv_both", **settings):
    """A `--kv-transfer-config` for kvpool with these settings."""
    return {
        "kv_connector": "KVPoolConnector",
        "kv_connector_module_path": "kvpool.connector",
        "kv_role": role,
        "kv_connector_extra_config": {"byte_format": "canonical", **settings},
    }


def prompt(length, seed=0):
    """Prompts of one seed are prefixes of one another."""
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@dataclass(eq=False)
class Result:
    request: Request
    text: Text
    cache_groups: object
    """Those of the engine's kvpool connector, if it has one."""
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None
    """`length`, `abort` or `error`; None while it runs."""
    local: int = 0
    external: int = 0
    """Prompt tokens that vLLM's own cache and the connector supplied, as vLLM counts them."""
    params: dict | None = None
    """The `kv_transfer_params` of the response."""
    first_token_at: float | None = None
    """On the simulation's clock."""

    @property
    def chunk_ids(self):
        """What the request's keys have at `CHUNK`, by chunk. It must have no adapter and no media."""
        return [key[CHUNK] for key in self._chunk_keys()]

    @property
    def tail_ids(self):
        """The same for every partial tail that it could have, by the token at which that ends."""
        groups, keys, tokens = (
            self.cache_groups,
            self._chunk_keys(),
            np.array(list(self.request.all_token_ids)),
        )
        ids, size, ahead = {}, groups.chunk_tokens, groups.lookahead_tokens
        for end in range(0, len(tokens) - ahead + 1, groups.hash_tokens) if groups.can_have_tails else ():
            if end % size:
                start, previous = end - end % size, keys[end // size - 1] if end > size else None
                key = tail_key(
                    bytes(NAMESPACE_BYTES), self._context, previous, start, tokens[start : end + ahead]
                )
                ids[end] = key[CHUNK]
        return ids

    @property
    def _context(self):
        return PromptContext(self.request.cache_salt or "", lookahead=self.cache_groups.lookahead_tokens)

    def _chunk_keys(self):
        chain = ChunkChain(bytes(NAMESPACE_BYTES), self.cache_groups.chunk_tokens, self._context)
        return chain.extend(np.array(list(self.request.all_token_ids)))


class Engine:
    def __init__(self, setup, connector=None, *, model=True, stream=Stream, hosts=None):
        """`hosts` has, for each rank, the settings of kvpool's in which its host differs."""
        self.setup, planned = setup, plan(setup)
        transfer = KVTransferConfig(**copy.deepcopy(connector)) if connector else None
        config = self.config = altered(planned.config, kv_transfer_config=transfer)
        # Each process of a real engine has its own copy, and a connector may change it.
        transfers = [copy.copy(transfer) for _ in range(setup.ranks)]
        for own, settings in zip(transfers, hosts or (), strict=bool(hosts)):
            own.kv_connector_extra_config = own.kv_connector_extra_config | settings
        self.ranks = [
            Rank(setup, planned, altered(config, kv_transfer_config=own), n, stream(), model)
            for n, own in enumerate(transfers)
        ]
        self.scheduler = (AsyncScheduler if setup.async_scheduling else Scheduler)(
            config,
            copy.copy(planned.scheduler_cache),
            StructuredOutputManager(config),
            planned.block_tokens,
            planned.hash_tokens,
            collect_stats=True,
        )
        self.connector = self.scheduler.connector
        children = getattr(self.connector, "_connectors", [self.connector])
        self._cache_groups = next(
            (c.pool_config.cache_groups for c in children if hasattr(c, "pool_config")), None
        )
        self.blocks = self.scheduler.kv_cache_manager.block_pool
        if self.connector:
            self._aggregator = KVOutputAggregator.from_connector(self.connector, setup.ranks)
            self.handshake()
        hash_function = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_function)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            planned.hash_tokens, hash_function, config.num_hash_lookahead_tokens
        )
        self.results = {}
        self.counters = Counter()
        """kvpool's counters, by name and by `(name, label)`."""
        self.loads_ended, self.loads_failed = Counter(), Counter()
        """How often vLLM has heard so, by request id."""
        self.steps = self.tokens_computed = 0
        self._ids = itertools.count()
        checkpoints = partial(
            compute_mamba_prefill_checkpoints,
            hash_block_size=planned.hash_tokens,
            mamba_block_size=setup.block_size,
            checkpoint_alignment=1,
            cache_hit_alignment_tokens=planned.scheduler_cache.cache_hit_alignment_tokens,
            num_hash_lookahead_tokens=config.num_hash_lookahead_tokens,
        )
        self._sampler = Sampler(checkpoints if setup.state_checkpoints else None)
        self._batches = deque()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def in_flight(self):
        return bool(self._batches)

    @property
    def busy(self):
        return self.in_flight or self.scheduler.has_requests()

    def add(self, tokens, max_tokens=1, *, params=None, flavour="", sampling=None, **fields):
        """`params` are `kv_transfer_params` and `fields` go to `Request`. Each `flavour` has other KV."""
        extra = None if params is None else {"kv_transfer_params": params}
        options = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra, **sampling or {})
        number = next(self._ids)
        request = Request(
            f"r{number}",
            list(tokens),
            options,
            None,
            arrival_time=number,
            block_hasher=self._hasher,
            **fields,
        )
        # A salt does not change real KV, but here it does, so that a hit across salts shows as wrong bytes.
        text = self._sampler.texts[request.request_id] = Text(tokens, flavour + (request.cache_salt or ""))
        result = self.results[request.request_id] = Result(request, text, self._cache_groups)
        self.scheduler.add_request(request)
        return result

    def abort(self, result):
        if self.scheduler.finish_requests(result.request.request_id, RequestStatus.FINISHED_ABORTED):
            result.finish = "abort"

    def step(self):
        """Schedules a batch, and takes the oldest output of a full queue. Returns the tokens scheduled."""
        tokens, scheduled = 0, self.scheduler.should_schedule()
        if scheduled:
            output = self.scheduler.schedule()
            tokens = output.total_num_scheduled_tokens
            self._on_scheduled(output)
            rows, sampled = self._sampler.step(output)
            metadata, shared = pickle.dumps(output.kv_connector_metadata), {}
            pending = [rank.execute(output, metadata, rows, shared) for rank in self.ranks]
            self._batches.append((output, sampled, pending))
            self.steps += 1
        if len(self._batches) >= (self.config.max_concurrent_batches if scheduled else 1):
            self._collect(*self._batches.popleft())
        return tokens

    def run(self, until=None, timeout=60.0):
        """Steps until the condition holds; by default, until the engine would go idle."""
        deadline = time.monotonic() + timeout
        while not until() if until else self.busy:
            assert time.monotonic() < deadline, f"The engine was not done after {timeout:g} s."
            if not self.step():
                time.sleep(0.001)

    def generate(self, tokens, max_tokens=1, **options):
        result = self.add(tokens, max_tokens, **options)
        self.run()
        return result

    def forget(self):
        assert self.scheduler.reset_prefix_cache(), "Some blocks are still in use."

    def reload_weights(self, weights):
        """Replaces the weights through the executor, as `collective_rpc("reload_weights")` does."""
        executor = UniProcExecutor.__new__(UniProcExecutor)
        executor.vllm_config = self.config
        executor.driver_worker = SimpleNamespace(
            reload_weights=lambda: [rank.load_weights(weights) for rank in self.ranks]
        )
        executor.collective_rpc("reload_weights")

    def handshake(self):
        """At start-up and on every wake. Like vLLM, it keeps one of the ranks that differ only in PCP."""
        setup, content = self.setup, {}
        for rank in self.ranks:
            if (metadata := rank.connector.get_handshake_metadata()) is not None:
                key = rank.stage, rank.tp_rank + (rank.pcp_rank * setup.tp if setup.dcp > 1 else 0)
                content[key] = pickle.loads(pickle.dumps(metadata))
        if content:
            self.connector.set_xfer_handshake_metadata_pp_aware(content)

    def close(self):
        for rank in self.ranks if self.connector else ():
            rank.connector.shutdown()
        self.scheduler.shutdown()

    def _on_scheduled(self, output):
        self.tokens_computed += output.total_num_scheduled_tokens

    def _collect(self, output, sampled, pending):
        results = [collect() for collect in pending]
        result = self._aggregator.aggregate(results) if self.connector else results[0]
        result.req_ids, result.sampled_token_ids = list(output.num_scheduled_tokens), sampled
        if (transfers := result.kv_connector_output) and transfers.finished_recving:
            # The order of a set of strings differs between processes, and it decides which block is reused.
            transfers.finished_recving = dict.fromkeys(sorted(transfers.finished_recving)).keys()
            self.loads_ended.update(transfers.finished_recving)
            self.loads_failed.update(transfers.failed_recving)
        drafted = []
        for outputs in self.scheduler.update_from_output(output, result).values():
            drafted += [each.request_id for each in outputs.outputs if each.new_token_ids]
            for each in outputs.outputs:
                self._record(self.results[each.request_id], each)
            stats = outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats
            for name, values in (stats or {}).get("counters", {}).items():
                for label, value in values.items():
                    self.counters.update({name: value, (name, label): value})
        if self.setup.drafts and not self.setup.async_scheduling:
            drafts = [[0] * self.setup.drafts for _ in drafted]
            self.scheduler.update_draft_token_ids(DraftTokenIds(drafted, drafts))

    def _record(self, result, output):
        result.tokens += output.new_token_ids
        if stats := output.prefill_stats:
            result.local, result.external = stats.num_local_cached_tokens, stats.num_external_cached_tokens
        if output.finish_reason is not None:
            result.finish, result.params = str(output.finish_reason), output.kv_transfer_params
