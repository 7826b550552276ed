"""Engines and settings that kvpool cannot serve stop start-up with the reason, and a costly one warns."""

from dataclasses import replace
from unittest import mock

import pytest
from vllm.config import KVTransferConfig, ModelConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.kv_cache_interface import KVCacheGroup

from kvpool.connector import handshake as handshake
from kvpool.connector.cache_groups import describe_cache_groups
from kvpool.connector.config import make_connector_config
from kvpool.errors import ConfigError, UnsupportedError
from tests.rig import Setup, pool
from tests.rig.setups import altered, plan
from tests.simulation.world import simulated

DIRECT = {"backend": "mooncake", "mooncake": {"transfer": "direct"}}


def with_setting(config, path, value):
    name, _, rest = path.partition(".")
    return altered(config, **{name: with_setting(getattr(config, name), rest, value) if rest else value})


@pytest.mark.parametrize(
    ("path", "value", "reason"),
    [
        ("model_config.is_diffusion", True, "not causal"),
        ("attention_config.use_non_causal", True, "not causal"),
        ("scheduler_config.scheduler_cls", "models.prefix_lm.Scheduler", "not causal"),
        ("additional_config", {"sparse_kv_offload_config": {"enabled": True}}, "host pool of its own"),
        ("additional_config", {"enable_kvpp": True}, "enable_kvpp"),
        ("parallel_config.distributed_executor_backend", "external_launcher", "disagree on hits"),
        ("cache_config.enable_prefix_caching", False, "Add --enable-prefix-caching"),
    ],
)
def test_an_engine_setting_that_rules_out_a_pool_is_named(path, value, reason):
    planned = plan(Setup("mamba", tp=2))
    with pytest.raises(UnsupportedError, match=reason):
        describe_cache_groups(with_setting(planned.config, path, value), planned.scheduler_cache, 64)


def test_external_launcher_with_one_rank_is_served():
    planned = plan(Setup())
    config = with_setting(planned.config, "parallel_config.distributed_executor_backend", "external_launcher")
    assert describe_cache_groups(config, planned.scheduler_cache, 64).chunk_tokens == 64


def test_a_model_whose_prefixes_vllm_does_not_reuse_is_refused():
    planned = plan(Setup())
    with (
        mock.patch.object(ModelConfig, "is_prefix_caching_supported", False),
        pytest.raises(UnsupportedError, match="cannot reuse prefixes"),
    ):
        describe_cache_groups(planned.config, planned.scheduler_cache, 64)


@pytest.mark.parametrize(
    ("changes", "reason"), [(None, "no KV cache"), ({"host_resident": True}, "host pool of its own")]
)
def test_a_cache_that_is_absent_or_not_on_the_device_is_refused(changes, reason):
    planned = plan(Setup())
    groups = [replace(group, **changes) for group in planned.scheduler_cache.kv_cache_groups if changes]
    with pytest.raises(UnsupportedError, match=reason):
        describe_cache_groups(planned.config, replace(planned.scheduler_cache, kv_cache_groups=groups), 64)


@pytest.mark.parametrize(
    ("manager", "reason"),
    [
        (managers.RSWAManager, "depends on where the prompt ends"),
        (managers.DFlashSlidingWindowManager, "drafter keeps no blocks"),
        (managers.CrossAttentionManager, "does not know which blocks"),
    ],
)
def test_a_cache_that_is_managed_in_another_way_is_refused(manager, reason):
    planned = plan(Setup())
    assert planned.scheduler_cache.prefix_cacheable_group_ids
    with (
        mock.patch.object(KVCacheGroup, "manager_cls", manager),
        pytest.raises(UnsupportedError, match=reason),
    ):
        describe_cache_groups(planned.config, planned.scheduler_cache, 64)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [({"layerwise": True}, "needs transfer: staged"), ({"switch_failure_policy": False}, '"recompute"')],
)
def test_a_direct_transfer_is_refused_where_bytes_must_be_held(settings, remedy):
    planned = plan(Setup())
    config = altered(planned.config, kv_transfer_config=KVTransferConfig(**pool(**DIRECT, **settings)))
    with pytest.raises(ConfigError, match=remedy):
        make_connector_config(config, planned.scheduler_cache, None)


@pytest.mark.parametrize(("switch", "policy", "warnings"), [(True, "recompute", 0), (False, "fail", 1)])
def test_only_an_engine_that_keeps_the_fail_policy_is_warned_of_its_cost(world, switch, policy, warnings):
    with mock.patch.object(handshake.log, "warning") as warning:
        engine = world.engine(Setup(), simulated(switch_failure_policy=switch))
    logged = [call.args[0] % call.args[1:] for call in warning.call_args_list]
    assert engine.config.kv_transfer_config.kv_load_failure_policy == policy
    assert sum("'fail'" in line and "hold_memory" in line for line in logged) == warnings


@pytest.mark.parametrize(("family", "switches"), [("dense", True), ("mamba", False)])
def test_on_ascend_a_hybrid_keeps_the_fail_policy_and_holds_its_hits(family, switches):
    planned = plan(Setup(family))
    config = altered(planned.config, kv_transfer_config=KVTransferConfig(**pool()))
    with mock.patch("kvpool.connector.config.current_platform", mock.Mock(device_type="npu")):
        decided = make_connector_config(config, planned.scheduler_cache, None)
    assert (decided.switches_policy, decided.requires_prefetch) == (switches, not switches)
