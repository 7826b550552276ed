"""What the encoder cache connector decides as an engine starts."""

from copy import copy

import pytest

from tests.conftest import servers_in
from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import about, image
from tests.support.harness import EngineError, connector

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def engine():
    with Instance(ec_connector("ec_both")) as instance:
        yield instance


def changed(llm, part, **values):
    """A running engine's configuration, with other values in one part."""
    config = copy(llm.llm_engine.vllm_config)
    setattr(config, part, copy(getattr(config, part)))
    vars(getattr(config, part)).update(values)
    return config


@pytest.mark.parametrize(
    ("part", "values", "remedy"),
    [
        ("model_config", {"is_encoder_decoder": True}, "Leave out --ec-transfer-config"),
        (
            "parallel_config",
            {
                "distributed_executor_backend": "external_launcher",
                "pipeline_parallel_size": 2,
                "world_size": 2,
            },
            "Use the mp or ray executor",
        ),
        (
            "ec_transfer_config",
            {"ec_connector_extra_config": {"encoder": {"wait_timout": 1}}},
            "wait_timeout",
        ),
    ],
    ids=["encoder-decoder", "external launcher", "misspelt setting"],
)
def test_what_cannot_work_is_refused_with_its_remedy(engine, part, values, remedy):
    def refusal(llm):
        from vllm.distributed.ec_transfer.ec_connector.base import ECConnectorRole

        from kvpool.connector import KVPoolECConnector

        try:
            KVPoolECConnector(changed(llm, part, **values), ECConnectorRole.SCHEDULER).shutdown()
        except SystemExit as error:
            return str(error)
        return "It started."

    assert remedy in engine.run(refusal)


def test_a_consumer_whose_ranks_reach_different_pools_is_refused(runtime_dir):
    config = ec_connector("ec_consumer", local={"autostart": False})
    with pytest.raises(EngineError, match="Use a shared backend"):
        Instance(config, tensor_parallel_size=2, worker_cls="tests.encoder.apart_worker.Worker").close()


def test_an_engine_that_encodes_for_itself_hits_although_its_ranks_reach_different_pools(runtime_dir):
    apart = {"tensor_parallel_size": 2, "worker_cls": "tests.encoder.apart_worker.Worker"}
    with Instance(ec_connector("ec_both"), **apart) as instance:
        for encoded in 1, 0:
            instance.check(about(image(1)), encoded=encoded)
            instance.drain()
            instance.reset()
        assert len(servers_in(runtime_dir)) == 2


def test_a_rank_lends_memory_through_one_connector_only(engine):
    def within(*children):
        extra = {"connectors": list(children)}
        return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}

    def roles(llm):
        from vllm.config import KVTransferConfig

        from kvpool.config import Settings
        from kvpool.connector.encoder.config import worker_role

        config, found = copy(llm.llm_engine.vllm_config), []
        for kv in configs:
            config.kv_transfer_config = kv and KVTransferConfig(**kv)
            found.append(worker_role(config, Settings.of({"backend": "mooncake"})).value)
        return found

    ours, other = connector(backend="mooncake"), {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
    configs = [None, connector(), within(other), ours, within(other, ours)]
    assert engine.run(roles) == ["worker"] * 3 + ["tool"] * 2
