"""What crosses between an engine with vllm-ascend's caches and one with vLLM's. The rig checks every byte."""

import pytest

from kvpool.connector.worker.byte_format import ByteFormats
from tests.rig import Engine, Setup, pool, prompt

pytestmark = pytest.mark.slow

POOL = pool(decline_slow_hits=False, timeout=60, lookup_timeout=60, local={"memory": "16MiB"})


def hit(setup, seed):
    with Engine(setup, POOL) as engine:
        return engine.generate(prompt(130, seed)).external


@pytest.mark.parametrize("order", ["NHD", "HND"])
@pytest.mark.parametrize(("family", "shared"), [("dense", 128), ("mla", 0)])
def test_gqa_crosses_in_both_directions_and_mla_in_neither(runtime_dir, family, shared, order):
    ascend, cuda = Setup(family, ascend=order), Setup(family)
    for seed, (first, second) in enumerate([(ascend, cuda), (cuda, ascend)]):
        assert [hit(setup, seed) for setup in (first, second, first)] == [0, shared, 128]


@pytest.mark.parametrize(("family", "formats"), [("dense", 1), ("mla", 2)])
def test_the_device_type_alone_keeps_mla_apart(family, formats):
    with Engine(Setup(family)) as engine:
        [rank] = engine.ranks
        name, spec = next(iter(rank.cache_config.kv_cache_groups[0].kv_cache_specs.items()))
        translate = ByteFormats(rank.config, rank.cache_config, "canonical").translate
        seen = {translate(name, spec, [rank.caches[name].to(kind)], True)[1] for kind in ("cpu", "meta")}
    assert len(seen) == formats
