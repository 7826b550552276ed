import contextlib
import threading

import pytest

from kvpool.config import Settings
from kvpool.remote import RemoteStore
from kvpool.store import Role, StoreContext, open_store
from kvpool.testing import load, make_keys, save
from tests.support.servers import private_network


@pytest.fixture(scope="module")
def isolated():
    """Keeps the ports of Mooncake's clients off the machine's network."""
    with private_network():
        yield


@pytest.fixture
def opened():
    """Opens a store with these settings, and closes it after the test. Its `stats` are its client's."""
    with contextlib.ExitStack() as stack:

        def opened(role=Role.WORKER, client=None, **given):
            settings = Settings.of({"timeout": 30, "staging_memory": "16MiB"} | given)
            client = StoreContext(settings, role, **client or {})
            store = open_store(client)
            stack.callback(store.close)
            store.stats = client.stats
            return store

        yield opened


@pytest.fixture
def adapted():
    """Puts the adapter around a backend, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda backend: stack.enter_context(contextlib.closing(RemoteStore(backend)))


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def counted(stats, name):
    """The sum of a counter since the last look."""
    return sum(stats.take().get("counters", {}).get(name, {}).values())


def works(store, size=4096):
    """Whether a new prompt makes the round trip."""
    keys = make_keys(4, size)
    save(store, keys)
    return all(load(store, keys))
