"""kvpool under real vllm-ascend, over Mooncake's `ascend` protocol."""

import pytest

from tests.ascend.engines import HIT, PROMPT, RELEASES, AscendEngine
from tests.support.harness import connector, saved

pytestmark = [pytest.mark.engine, pytest.mark.parametrize("release", RELEASES)]


def pool(**section):
    return connector(backend="mooncake", mooncake=section, staging_memory="16MiB", hold_memory="16MiB")


def shared_engine_and_regions(_):
    from vllm_ascend.distributed.kv_transfer.utils.mooncake_transfer_engine import global_te

    from hostnpu import mooncake_link

    return global_te.transfer_engine is not None, len(mooncake_link.regions)


@pytest.mark.parametrize(
    ("family", "transfer", "env"),
    [
        ("window", "staged", {}),
        ("llama", "direct", {}),
        ("mla", "direct", {"ASCEND_GLOBAL_RESOURCE_CONFIG": "{}"}),
    ],
    ids=["staged", "direct", "direct with an engine of its own"],
)
def test_a_prefix_comes_back(release, cluster, family, transfer, env):
    config = pool(transfer=transfer, global_segment_size="32MB", replica_num=2)
    with AscendEngine(release, family, kv_transfer_config=config, env=env) as engine:
        saved(engine, PROMPT)
        engine.check(HIT)
        assert engine.metric("vllm:kvpool_store_errors") == 0
        shares, regions = engine.run(shared_engine_and_regions)
    assert (shares, regions > 1) == (not env, transfer == "direct")
