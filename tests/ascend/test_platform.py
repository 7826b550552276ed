"""vllm-ascend on the stand-in NPU, without kvpool. The other Ascend tests rest on these."""

import pytest

from tests.ascend.engines import HIT, NEW_TOKENS, PROMPT, RELEASES, AscendEngine

pytestmark = pytest.mark.engine


def what_runs(worker):
    import importlib.metadata

    import vllm

    layers = worker.vllm_config.compilation_config.static_forward_context.values()
    attention = next(layer for layer in layers if getattr(layer, "kv_cache", None))
    packages = {
        type(each).__module__.partition(".")[0]
        for each in (worker.worker, worker.model_runner, attention.impl)
    }
    versions = importlib.metadata.version("vllm-ascend"), vllm.__version__
    return packages, attention.kv_cache[0].device.type, versions


@pytest.mark.parametrize("family", ["llama", "window", "mla"])
@pytest.mark.parametrize("release", RELEASES)
def test_it_generates_what_the_cpu_platform_does_and_wrong_pages_change_that(release, family):
    with AscendEngine(release, family) as engine:
        assert engine.call("collective_rpc", what_runs) == [
            ({"vllm_ascend"}, "npu", (release, RELEASES[release]))
        ]
        right = engine.check(0)
        engine.spoil_pages()
        wrong = engine.generate(PROMPT, max_tokens=NEW_TOKENS)
    assert wrong.cached == HIT and wrong.tokens != right.tokens
