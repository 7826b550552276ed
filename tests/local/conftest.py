from contextlib import ExitStack

import pytest

from tests.local.gated_tier import GatedNode
from tests.support.node_server import node_server, settled


@pytest.fixture
def start_node(runtime_dir):
    """Starts a `GatedNode`, which ends with the test."""
    with ExitStack() as nodes:
        yield lambda **options: nodes.enter_context(GatedNode(runtime_dir, **options))


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture(scope="session")
def _shared():
    with node_server("256KiB") as server:
        yield server


@pytest.fixture
def server(_shared, request):
    """An empty server of 64 objects of 4 KiB. Tests share its process, so its counters do not start at 0."""
    failures = request.session.testsfailed
    yield _shared
    _shared.thaw()
    _shared.close_clients()
    if request.session.testsfailed > failures:  # Leases may still be out.
        _shared.kill()
        _shared.start()
    store = _shared.open()
    for namespace in store.status()["namespaces"]:
        store.clear(bytes.fromhex(namespace))
    settled(store, used=0)
    _shared.close_clients()
    assert "Traceback" not in _shared.log.read_text()
