"""What only older releases of vLLM have: model runner V1, and features that kvpool refuses there."""

import pytest

from tests.compat.releases import chosen_before, on
from tests.encoder.instances import ec_connector
from tests.encoder.models import model
from tests.engine.test_bad_bytes import abort_all, fail_once
from tests.engine.test_families import HITS, NGRAM
from tests.support.harness import Engine, EngineError, check, connector, prompt, saved

pytestmark = [pytest.mark.engine, pytest.mark.usefixtures("runtime_dir")]

TOKENS = prompt(300)
RUNNER_V1 = {"env": {"VLLM_USE_V2_MODEL_RUNNER": "0"}}
with_runner_v1 = pytest.mark.parametrize("release", chosen_before("0.34.0"))


@with_runner_v1
@pytest.mark.parametrize(("family", "layerwise"), [("llama", True), ("window", False), ("mamba", False)])
def test_runner_v1_hits(release, family, layerwise):
    pool = connector(layerwise=layerwise)
    with Engine(family, kv_transfer_config=pool, **RUNNER_V1, **on(release)) as engine:
        assert not engine.in_scheduler(lambda scheduler: scheduler.use_v2_model_runner)
        check(engine.generate(saved(engine, TOKENS)), HITS[family], TOKENS, family)


@with_runner_v1
def test_runner_v1_saves_what_a_request_generates_after_a_preemption(release):
    question = prompt(124)
    with Engine(kv_transfer_config=connector(), **RUNNER_V1, **on(release)) as engine:
        engine.enqueue([question])

        def preempt_after_a_token(llm):
            while not llm.llm_engine.step():
                scheduler = llm.llm_engine.engine_core.engine_core.scheduler
                if scheduler.running and scheduler.running[0].num_output_tokens:
                    return scheduler._preempt_request(scheduler.running.pop(), 0.0)

        engine.run(preempt_after_a_token)
        resumed = engine.run(computes_again)
        turn = question + engine.finish()[0].tokens
        engine.forget()
        check(engine.generate(turn), 128, turn)
    assert resumed


def computes_again(llm):
    """Returns whether kvpool knows that the one request, which was preempted, is being computed again."""
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    (state,) = scheduler.connector.scheduler.requests.values()
    while not scheduler.running:
        llm.llm_engine.step()
    return state.request.num_preemptions == 1 and state.phase.name == "RUNNING"


@with_runner_v1
def test_runner_v1_saves_nothing_of_a_step_that_raised(release):
    with Engine(kv_transfer_config=connector(), **RUNNER_V1, **on(release)) as engine:
        fail_once(engine)
        with pytest.raises(EngineError, match="a peer has gone"):
            engine.generate(TOKENS)
        engine.run(abort_all)
        engine.drain()
        assert engine.metric("vllm:kvpool_dropped_tokens", reason="step_failed") == 256
    with Engine(kv_transfer_config=connector(), **on(release)) as engine:
        check(engine.generate(TOKENS), 0, TOKENS)


REFUSED = {
    "the encoder cache on model runner V1": (
        "0.34.0",
        {"ec_transfer_config": ec_connector("ec_both"), **RUNNER_V1},
    ),
    "layerwise: true with speculative decoding on model runner V1": (
        "0.34.0",
        {"kv_transfer_config": connector(layerwise=True), "speculative_config": NGRAM, **RUNNER_V1},
    ),
    "--mamba-cache-mode all": (
        "0.32.0",
        {"model": "mamba", "kv_transfer_config": connector(), "mamba_cache_mode": "all"},
    ),
}


@pytest.mark.parametrize(
    ("release", "feature"),
    [(release, feature) for feature, (mended, _) in REFUSED.items() for release in chosen_before(mended)],
)
def test_what_a_release_cannot_do_safely_is_refused_by_name(release, feature):
    arguments = REFUSED[feature][1]
    if "ec_transfer_config" in arguments:
        arguments = arguments | {"model": model("vision")}
    with pytest.raises(EngineError, match=f"On vLLM {release}, kvpool cannot use {feature}"):
        Engine(**arguments, **on(release))


@pytest.mark.parametrize("release", chosen_before("0.33.0"))
def test_a_direct_transfer_is_refused_where_sleep_would_free_registered_memory(release):
    def with_sleep_mode(llm):
        from kvpool.connector import compat

        config = llm.llm_engine.vllm_config
        config.model_config.enable_sleep_mode = True  # The CPU platform has none.
        compat.check_kv_connector(config, direct=False, layerwise=False, has_state=False)
        compat.check_kv_connector(config, direct=True, layerwise=False, has_state=False)

    with Engine(**on(release)) as engine, pytest.raises(EngineError, match="direct with --enable-sleep-mode"):
        engine.run(with_sleep_mode)
