"""KV with NaN or infinity, and the KV of a step that failed, never reach another engine."""

import pytest

from tests.encoder.instances import ec_connector
from tests.engine.test_media import about
from tests.support.harness import Engine, EngineError, check, connector, prompt, reference, saved

pytestmark = pytest.mark.engine

TOKENS = prompt(200)
DROPPED = "vllm:kvpool_dropped_tokens"


def spoil_once(engine, module, value="nan", rows=slice(None)):
    """Makes the next pass put `value` in these rows of what the module with this suffix gives."""

    def install(model):
        def spoil(_module, _inputs, output):
            handle.remove()
            (output[0] if isinstance(output, tuple) else output)[..., rows, :] = float(value)

        target = next(each for name, each in model.named_modules() if name.endswith(module))
        handle = target.register_forward_hook(spoil)
        # A GPU samples some token from logits that are NaN. Triton's interpreter raises.
        logits = model.compute_logits
        model.compute_logits = lambda *arguments: logits(*arguments).nan_to_num()

    engine.call("apply_model", install)


def fail_once(engine):
    """Makes the next pass raise half way through the model."""

    def install(model):
        def fail(*_):
            handle.remove()
            raise RuntimeError("a peer has gone")

        layer = next(each for name, each in model.named_modules() if name.endswith("layers.2"))
        handle = layer.register_forward_pre_hook(fail)

    engine.call("apply_model", install)


def recover(llm):
    """Does what vLLM's fault tolerance does after a failed step, which it offers only on several GPUs."""
    from types import SimpleNamespace

    from vllm.v1.fault_tolerance.engine_core_sentinel import EngineCoreSentinel

    core = llm.llm_engine.engine_core.engine_core
    EngineCoreSentinel._clear_contaminated_blocks(SimpleNamespace(engine=core))
    abort_all(llm)


def abort_all(llm):
    llm.llm_engine.abort_request(list(llm.llm_engine.output_processor.request_states), internal=True)


def check_pool_is_sound(family="llama", pooled=0, **settings):
    """A new engine gets the right answer, and after that the pool has the prompt."""
    for expected in (pooled, 192):
        with Engine(family, kv_transfer_config=connector(**settings)) as engine:
            check(engine.generate(TOKENS), expected, TOKENS, family)


@pytest.mark.parametrize(
    ("family", "module", "value", "settings"),
    [
        ("llama", "layers.0.mlp", "nan", {}),
        ("llama", "layers.2.mlp", "inf", {"layerwise": True}),
        ("llama", "layers.3.input_layernorm", "-inf", {"byte_format": "canonical"}),
        ("mla", "layers.0.mlp", "nan", {}),
        ("window", "layers.0.mlp", "nan", {}),
        ("mamba", "layers.0.shared_mlp", "nan", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_one_bad_pass_poisons_no_other_engine(runtime_dir, family, module, value, settings):
    with Engine(family, kv_transfer_config=connector(**settings)) as engine:
        spoil_once(engine, module, value)
        engine.generate(TOKENS, max_tokens=1)
        engine.drain()
        assert engine.metric(DROPPED, reason="not_finite") == 192
        assert engine.metric("vllm:kvpool_saved_tokens") == 0
        assert engine.log.count("KV with NaN or infinity") == 1
    check_pool_is_sound(family, **settings)


def test_the_sound_requests_of_a_step_with_nan_are_saved(runtime_dir):
    other = prompt(200, 1)
    with Engine(kv_transfer_config=connector()) as engine:
        spoil_once(engine, "layers.0.mlp", rows=slice(0, 200))
        # These take no notice of the lookup, so they share the first step.
        engine.generate_all([TOKENS, other], max_tokens=1, prompt_logprobs=0)
        engine.forget()
        check(engine.generate(other), 192, other)
        check(engine.generate(TOKENS), 0, TOKENS)


@pytest.mark.parametrize("layerwise", [False, True])
def test_the_kv_of_a_step_that_raised_is_not_saved(runtime_dir, layerwise):
    with Engine(kv_transfer_config=connector(layerwise=layerwise)) as engine:
        fail_once(engine)
        with pytest.raises(EngineError, match="a peer has gone"):
            engine.generate(TOKENS)
        engine.run(recover)
        engine.drain()
        assert engine.metric(DROPPED, reason="step_failed") == 192
        assert "A step failed" in engine.log
    check_pool_is_sound()


def test_nothing_computed_on_top_of_a_failed_step_is_saved(runtime_dir):
    """A caller that catches the error and goes on finds the half-written blocks in vLLM's prefix cache."""
    with Engine(kv_transfer_config=connector(), max_num_batched_tokens=64) as engine:
        fail_once(engine)
        with pytest.raises(EngineError, match="a peer has gone"):
            engine.generate(TOKENS, max_tokens=1)
        engine.run(abort_all)
        assert engine.generate(TOKENS).cached == 64
    check_pool_is_sound()


def test_a_step_that_is_found_to_have_failed_after_its_pass_is_not_saved(runtime_dir):
    """When an expert-parallel peer dies, the pass completes without it, and the step's output raises."""

    def fail_late_once(worker):
        def sample(*arguments):
            worker.sample_tokens = original
            original(*arguments)
            raise RuntimeError("a peer has gone")

        original, worker.sample_tokens = worker.sample_tokens, sample

    other = prompt(200, 1)
    with Engine(kv_transfer_config=connector(), worker_cls="tests.engine.tolerant_worker.Worker") as engine:
        engine.call("collective_rpc", fail_late_once)
        with pytest.raises(EngineError, match="a peer has gone"):
            engine.generate(TOKENS)
        engine.run(recover)
        engine.drain()
        assert engine.metric(DROPPED, reason="step_failed") == 192
        check(engine.generate(saved(engine, other)), 192, other)
    check_pool_is_sound()


def test_an_encoding_with_nan_is_not_saved(runtime_dir):
    with Engine("llava", ec_transfer_config=ec_connector("ec_both")) as engine:
        spoil_once(engine, "multi_modal_projector")
        engine.generate(about("red"), max_tokens=1)
        engine.drain()
        assert engine.metric("vllm:kvpool_encoder_not_finite") == 1
    for hits in (0, 1):
        with Engine("llava", ec_transfer_config=ec_connector("ec_both")) as engine:
            tokens = engine.generate(about("red")).tokens
            assert (engine.metric("vllm:kvpool_encoder_hits"), tokens) == (
                hits,
                reference("llava", about("red")),
            )
