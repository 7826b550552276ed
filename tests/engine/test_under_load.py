"""Bursts on a real engine: a stuck store costs no steps, and a prefix that requests share is loaded once."""

import math
import random
import time
from dataclasses import dataclass, field

import pytest
import valkey

from tests.support.harness import Engine, connector, prompt, saved, wait_until
from tests.support.servers import Valkey, private_network

pytestmark = pytest.mark.engine

IDLE_PAUSE = 0.1
"""Seconds after a step that computed nothing, so that a lookup on a busy machine takes few such steps."""


@dataclass
class Burst:
    tokens: dict[int, list[list[int]]] = field(default_factory=dict)
    """The completions of each request that has ended, by its number."""
    steps: int = 0
    idle_steps: int = 0
    """The steps among them that computed nothing."""
    peak_blocks: int = 0


def serve(engine, requests, most_steps=math.inf):
    """Adds pairs of a prompt and its sampling options at once, and steps until all have ended."""

    def run(llm):
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        core, burst = llm.llm_engine.engine_core.engine_core, Burst()
        blocks = core.scheduler.kv_cache_manager.block_pool
        common = {"temperature": 0, "ignore_eos": True, "output_kind": RequestOutputKind.FINAL_ONLY}
        for number, (tokens, options) in enumerate(requests):
            sampling = SamplingParams(**common | options)
            llm.llm_engine.add_request(str(number), {"prompt_token_ids": tokens}, sampling)
        while llm.llm_engine.has_unfinished_requests() and burst.steps <= most_steps:
            computed = core.num_executed_steps
            for output in llm.llm_engine.step():
                burst.tokens[int(output.request_id)] = [list(each.token_ids) for each in output.outputs]
            burst.steps += 1
            in_use = blocks.num_gpu_blocks - 1 - blocks.get_num_free_blocks()  # One is the null block.
            burst.peak_blocks = max(burst.peak_blocks, in_use)
            if core.num_executed_steps == computed:
                burst.idle_steps += 1
                time.sleep(IDLE_PAUSE)
        return vars(burst)

    return Burst(**engine.run(run))


def test_a_store_that_takes_no_writes_costs_a_full_engine_no_steps():
    lengths = random.Random(0)
    requests = [
        (prompt(lengths.randint(70, 130), seed), {"max_tokens": lengths.randint(10, 28)})
        for seed in range(20)
    ]
    small_cache = {"num_gpu_blocks_override": 88, "max_model_len": 256, "max_num_seqs": 20}
    with Engine(**small_cache) as engine:
        alone = serve(engine, requests)
        assert engine.metric("vllm:num_preemptions") > 0, "The requests should outgrow the cache"
    most_steps = 1.05 * alone.steps + 5

    with private_network(), Valkey() as server, valkey.Valkey(port=server.port) as admin:
        config = connector(backend="valkey", valkey={"url": server.url}, staging_memory="16MiB")
        engine = Engine(kv_transfer_config=config, **small_cache)
        try:
            known = saved(engine, prompt(200, seed=100))
            assert engine.generate(known, max_tokens=1).pooled == 192
            engine.forget()
            admin.client_pause(600_000, all=False)  # It still answers lookups.

            pooled = serve(engine, requests, most_steps)

            assert pooled.steps <= most_steps, (
                f"{len(pooled.tokens)} of {len(requests)} requests had ended after {pooled.steps} steps, "
                f"{pooled.idle_steps} of them idle. Without a connector all end in {alone.steps}."
            )
            assert pooled.tokens == alone.tokens
            wait_until(
                lambda: admin.info("clients")["blocked_clients"], "a save to be stuck in the store", 20
            )
        finally:
            engine.kill()  # An orderly end would wait for the saves.


DOCUMENT_TOKENS = 1536
"""96 blocks. The one further block of each of 8 requests adds less than a tenth to them."""
DOCUMENTS = [prompt(DOCUMENT_TOKENS, seed) for seed in (201, 202, 203)]
ROOMY = {"num_gpu_blocks_override": 2400, "max_num_seqs": 24}
"""Every request could have its own copy, so the size of the cache does not limit the peak."""


def questions(count, **options):
    """`count` different questions about each document, with the documents in turn."""
    return [
        (document + prompt(6, seed=300 + number), {"max_tokens": 4} | options)
        for number in range(count)
        for document in DOCUMENTS
    ]


@pytest.fixture(scope="module")
def no_connector():
    with Engine(**ROOMY) as engine:
        yield engine


@pytest.fixture(scope="module")
def with_documents():
    """An engine whose local pool has the documents."""
    with Engine(kv_transfer_config=connector(), **ROOMY) as engine:
        for document in DOCUMENTS:
            saved(engine, document)
        yield engine


def serve_from_pool(engine, requests):
    """Returns the burst, the bytes that it loaded, and its prompt tokens by where they came from."""

    def counters():
        sources = ("external_kv_transfer", "local_cache_hit")
        tokens = [engine.metric("vllm:prompt_tokens_by_source", source=source) for source in sources]
        return engine.metric("vllm:kvpool_bytes", direction="load"), *tokens

    engine.forget()
    before, burst = counters(), serve(engine, requests)
    engine.drain()
    return burst, *(now - then for now, then in zip(counters(), before, strict=True))


@pytest.mark.parametrize(
    "requests",
    [questions(8), questions(1, n=8, temperature=1, seed=1)],
    ids=["8 requests", "n=8"],
)
def test_requests_that_share_a_pooled_document_share_its_load(requests, with_documents, no_connector):
    all_documents = len(DOCUMENTS) * DOCUMENT_TOKENS
    _, bytes_for_one, pooled, cached = serve_from_pool(with_documents, questions(1))
    assert bytes_for_one > 0 and (pooled, cached) == (all_documents, 0)
    blocks_for_one = len(DOCUMENTS) * (DOCUMENT_TOKENS // 16 + 1)

    burst, loaded_bytes, pooled, cached = serve_from_pool(with_documents, requests)

    assert burst.tokens == serve(no_connector, requests).tokens
    assert pooled >= all_documents and pooled + cached == 8 * all_documents, "A document was computed"
    shares = {"bytes": loaded_bytes / bytes_for_one, "blocks": burst.peak_blocks / blocks_for_one}
    assert max(shares.values()) <= 1.1, f"Against one request for each document, it took {shares}"
