"""Real engines whose scheduler cannot move objects, as with Mooncake's `ascend` protocol.

The scheduler has the very client that it has on Ascend. Those of the ranks run over TCP.
"""

import re

import pytest

from tests.encoder.instances import Instance, ec_connector
from tests.encoder.models import about, image
from tests.ops.commands import config_file, kvpool
from tests.support.harness import Engine, check, connector, prompt, saved, wait_until
from tests.support.servers import Master, StorageNode

pytestmark = pytest.mark.engine


def over_tcp():
    from kvpool_backends.mooncake import options

    setup_arguments = options.setup_arguments

    def with_tcp(*arguments):
        setup = setup_arguments(*arguments)
        return setup | {"protocol": "tcp"} if setup["protocol"] == "ascend" else setup

    options.setup_arguments = with_tcp


@pytest.fixture
def master(isolated):
    with Master() as master, StorageNode(master, "64MB"):
        yield master


def settings(master, **section):
    mooncake = master.section | {"protocol": "ascend"} | section
    return {"backend": "mooncake", "mooncake": mooncake, "staging_memory": "16MiB"}


def wait_for_record(engine, master, directory):
    namespace = re.search(r"kvpool.* namespace (\w+)[:,]", engine.log)[1]
    file = config_file(directory, **settings(master, protocol="tcp"))
    wait_until(lambda: namespace in kvpool("explain", "-c", file).out, "the engine's record")


def test_a_rank_records_the_kv_namespace_and_warns_of_a_near_match(master, tmp_path):
    config = connector(**settings(master))
    with Engine(kv_transfer_config=config, prepare=over_tcp) as engine:
        tokens = saved(engine, prompt(200))
        check(engine.generate(tokens), 192, tokens)
        wait_for_record(engine, master, tmp_path)
        assert engine.metric("vllm:kvpool_store_errors") == 0
    with Engine(kv_transfer_config=config, prepare=over_tcp, dtype="bfloat16") as other:
        assert other.generate(tokens).pooled == 0
        wait_until(lambda: "dtype is bfloat16 here and float32 there" in other.log, "the warning")


def test_a_rank_records_the_encoders_namespace_and_reads_its_manifests(master, tmp_path):
    config, picture = ec_connector("ec_both", **settings(master)), about(image(1))
    with Instance(config, prepare=over_tcp, tensor_parallel_size=2) as instance:
        instance.check(picture, encoded=1)
        wait_for_record(instance, master, tmp_path)
        instance.drain()
        instance.reset()
        instance.check(picture, encoded=0)
        assert (instance.count("hits"), instance.count("store_errors")) == (1, 0)
