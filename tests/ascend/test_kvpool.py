"""kvpool under real vllm-ascend, with the node server as its store."""

import threading

import pytest

from tests.ascend.engines import BLOCK, HIT, NEW_TOKENS, PROMPT, RELEASES, AscendEngine
from tests.compat.releases import on
from tests.engine.faults import evict_one_object, generate_with
from tests.support.harness import Engine, check, connector, prompt, reference, saved

pytestmark = [
    pytest.mark.engine,
    pytest.mark.usefixtures("runtime_dir"),
    pytest.mark.parametrize("release", RELEASES),
]

RECOMPUTES = "kvpool has set kv_load_failure_policy to recompute"
CANONICAL, OPAQUE = "at any TP size and block size", "keep this engine's own byte order"


def pool(**settings):
    return connector(hold_memory="16MiB", **settings)


@pytest.mark.parametrize(
    ("family", "form"),
    [("llama", CANONICAL), ("window", CANONICAL), ("mla", OPAQUE)],
    ids=["llama", "window", "mla"],
)
def test_a_prefix_comes_back_and_a_failed_load_is_recomputed(release, family, form, shows):
    with AscendEngine(release, family, kv_transfer_config=pool()) as engine:
        saved(engine, PROMPT)
        assert engine.check(HIT).waited
        engine.forget()
        output = generate_with(evict_one_object, engine, PROMPT)
        engine.check(HIT - BLOCK, output)
        assert (RECOMPUTES in engine.log, form in engine.log) == (family != "window", True)
    shows(RELEASES[release], "Ascend", family)


@pytest.mark.parametrize("family", ["llama", "window", "mla"])
def test_a_prefix_comes_back_layer_by_layer(release, family):
    with AscendEngine(release, family, kv_transfer_config=pool(layerwise=True)) as engine:
        saved(engine, PROMPT)
        assert not engine.check(HIT).waited


def test_two_ranks_share_with_one_rank_in_another_layout(release, shows):
    with AscendEngine(release, kv_transfer_config=pool(), tensor_parallel_size=2) as engine:
        saved(engine, PROMPT)
        engine.check(HIT)
        assert engine.call("collective_rpc", lambda worker: str(worker.device)) == ["npu:0", "npu:1"]
    with AscendEngine(release, kv_transfer_config=pool(), env={"VLLM_KV_CACHE_LAYOUT": "HND"}) as engine:
        engine.check(HIT)
    shows(RELEASES[release], "Ascend", "tp2")


def test_blocks_of_64_in_cudas_layout_share_with_ascend_and_back_once_their_kv_is_compared(release):
    first, second = prompt(300, seed=1), prompt(300, seed=2)
    as_on_cuda = {"kv_transfer_config": pool(byte_format="canonical"), "block_size": 64}
    with (
        Engine(**as_on_cuda, **on(RELEASES[release])) as cuda,
        AscendEngine(release, kv_transfer_config=pool()) as ascend,
    ):
        saved(cuda, PROMPT)
        saved(cuda, first)
        saved(ascend, first)
        assert ascend.metric("vllm:kvpool_comparisons", verdict="match") == 1
        ascend.check(HIT)
        check(cuda.generate(saved(ascend, second)), HIT, second)
        assert cuda.metric("vllm:kvpool_comparisons") == 0


def fingerprints_around_a_change(worker):
    import torch_npu
    from kvpool.namespace.fingerprint import fingerprint

    model = worker.get_model()
    tiled = next(weight for weight in model.parameters() if torch_npu.get_npu_format(weight) == 29)
    before = fingerprint(model), fingerprint(model)
    tiled.data[-1, -1] += 1
    return *before, fingerprint(model)


def test_fractal_nz_weights_hit_and_are_fingerprinted(release):
    nz = {"dtype": "bfloat16", "additional_config": {"weight_nz_mode": 2}}
    with AscendEngine(release, kv_transfer_config=pool(), **nz) as engine:
        cold = engine.generate(PROMPT, max_tokens=NEW_TOKENS)
        engine.forget()
        warm = engine.generate(PROMPT, max_tokens=NEW_TOKENS)
        assert (cold.pooled, warm.pooled, warm.tokens) == (0, HIT, cold.tokens)
        [(first, again, changed)] = engine.call("collective_rpc", fingerprints_around_a_change)
    assert None is not first == again != changed


def skip_waits(for_the_model):
    """Has kvpool's threads skip their waits: either those for the model's stream, or all others.

    Returns an event that is set once one of them has waited for a copy.
    """
    import torch

    copied = threading.Event()

    def skipping(wait):
        def maybe_wait(event, *stream):
            if threading.current_thread() is threading.main_thread():
                wait(event, *stream)
            elif (event.stream is torch.npu.default_stream()) != for_the_model:
                wait(event, *stream)
                copied.set()

        return maybe_wait

    torch.npu.Event.synchronize = skipping(torch.npu.Event.synchronize)
    torch.npu.Event.wait = skipping(torch.npu.Event.wait)
    return copied


def save_without_waiting_for_the_model(_):
    """The model's thread then dawdles after its first step, so that the outcome depends on no race."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    ours, copied = get_kv_transfer_group(), skip_waits(for_the_model=True)
    bind, wait_for_save = ours.bind_connector_metadata, ours.wait_for_save

    def bind_and_dawdle(jobs):
        bind(jobs)
        ours.wait_for_save = (lambda: (wait_for_save(), copied.wait(60))) if jobs.save else wait_for_save

    ours.bind_connector_metadata = bind_and_dawdle


def load_without_waiting_for_the_copy(_):
    skip_waits(for_the_model=False)


@pytest.mark.parametrize("careless", ["save", "load"])
def test_a_missing_wait_gives_a_wrong_answer(release, careless):
    with AscendEngine(release, kv_transfer_config=pool()) as engine:
        if careless == "save":
            engine.run(save_without_waiting_for_the_model)
        saved(engine, PROMPT)
        if careless == "load":
            engine.run(load_without_waiting_for_the_copy)
        output = engine.generate(PROMPT, max_tokens=NEW_TOKENS)
        engine.kill()  # A shutdown would run the abandoned copies, on memory that has gone.
    assert output.pooled == HIT and output.tokens != reference("llama", PROMPT, max_tokens=NEW_TOKENS)
