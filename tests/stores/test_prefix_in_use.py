"""A document that an engine keeps answering from its own cache survives the churn of a real Mooncake."""

import contextlib
import time

import pytest

from kvpool.errors import StoreError
from kvpool.testing import eventually, make_keys, save
from tests.rig import Engine, Setup, pool, prompt
from tests.support.node_server import node_server
from tests.support.servers import Master, StorageNode

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("isolated")]

DOCUMENT = prompt(1024, seed=7)
SETUP = Setup(head_size=64)
PATIENT = {"timeout": 30, "lookup_timeout": 30, "decline_slow_hits": False, "staging_memory": "16MiB"}


@pytest.mark.parametrize("as_tier", [False, True], ids=["backend", "tier"])
def test_a_cold_engine_hits_the_whole_of_a_document_in_use(opened, as_tier):
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(Master("--default_kv_lease_ttl=100"))
        stack.enter_context(StorageNode(master, "16MB"))
        direct = settings = {"backend": "mooncake", "mooncake": master.section} | PATIENT
        if as_tier:
            server = node_server(local={"tiers": ["mooncake"]}, mooncake=master.section, timeout=30)
            settings = {"local": {"socket": str(stack.enter_context(server).socket)}} | PATIENT
        warm, cold = (stack.enter_context(Engine(SETUP, pool(**each))) for each in (settings, direct))
        others = opened(**direct)
        warm.generate(DOCUMENT + prompt(10))
        for turn in range(24):
            with contextlib.suppress(StoreError):
                save(others, make_keys(8, 2**17))
            assert warm.generate(DOCUMENT + prompt(10, turn), 2).local == 1024
            time.sleep(0.15)

        def hits_all():
            warm.generate(DOCUMENT + prompt(10), 2)
            cold.forget()
            return cold.generate(DOCUMENT + prompt(10), params={"skip_save": True}).external == 1024

        # A node server compares its memory with the tier every few seconds.
        assert eventually(hits_all) if as_tier else hits_all()
