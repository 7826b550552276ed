"""The Mooncake client in the engine's own process: `transfer: direct`, and the rules of Ascend's link.

There is no NPU here. The Ascend tests record what is asked of a real Mooncake, which runs over TCP.
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest

from kvpool.errors import BuffersInUseError, ConfigError, StoreError, UnsupportedError
from kvpool.store import Role
from kvpool.testing import eventually, make_keys
from kvpool.utils.threads import run_in_thread
from kvpool_backends.mooncake import ascend, in_process, session
from kvpool_backends.mooncake.codes import BAD_ARGUMENT, TRANSFER_FAILED
from kvpool_backends.mooncake.session import MooncakeSession
from tests.stores.conftest import works
from tests.support.servers import Master, StorageNode

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("isolated")]

MIB = 2**20


class Pages:
    """A cache of `layers` pieces for each of some objects, which starts just past a 2 MiB boundary."""

    def __init__(self, objects=4, layers=8, size=4096):
        whole = np.zeros(objects * layers * size + 4 * MIB, np.uint8)
        self.bytes = whole[-whole.ctypes.data % (2 * MIB) + 64 :][: objects * layers * size]
        self.bytes[:] = np.random.default_rng(0).integers(1, 256, self.bytes.size, np.uint8)
        self.original = self.bytes.copy()
        self.span = self.bytes.ctypes.data, self.bytes.size
        self.keys = make_keys(objects, layers * size)
        addresses = self.span[0] + size * np.arange(objects * layers).reshape(layers, objects).T
        self.pieces = addresses, np.full(layers, size)

    def come_back(self, store):
        store.put_pages(self.keys, *self.pieces)
        self.bytes.fill(0)
        store.get_pages(self.keys, *self.pieces)
        return np.array_equal(self.bytes, self.original)


@pytest.fixture(scope="module")
def cluster(isolated):
    with Master("--client_ttl=120") as master, StorageNode(master, "128MB") as node:
        yield master, node


@pytest.fixture
def connect(opened, cluster, monkeypatch):
    monkeypatch.setattr("os.environ", dict(in_process.os.environ))  # Keeps our tuning from other tests.

    def connect(role=Role.WORKER, client=None, timeout=30, master=cluster[0], **section):
        section = master.section | {"transfer": "direct"} | section
        return opened(role, client, backend="mooncake", mooncake=section, timeout=timeout)

    return connect


def test_pages_come_back_even_when_they_are_more_than_mooncake_queues(connect):
    store, pages = connect(), Pages(objects=80, layers=64, size=512)
    store.register([pages.span, (pages.span[0] + 512, 512)])
    assert pages.come_back(store)
    assert store.put_pages(pages.keys, *pages.pieces) == 0
    assert all(connect(Role.LOOKUP).exists(pages.keys))


def test_a_piece_without_an_address_is_thrown_away(connect):
    store, pages = connect(), Pages(objects=1, layers=3)
    store.register([pages.span])
    store.put_pages(pages.keys, *pages.pieces)
    pages.bytes.fill(0)
    store.get_pages(pages.keys, pages.pieces[0] * [1, 0, 1], pages.pieces[1])
    pages.original[4096:8192] = 0
    assert np.array_equal(pages.bytes, pages.original)


def test_a_missing_object_or_one_of_another_length_fails_the_load(connect):
    store, pages = connect(), Pages()
    store.register([pages.span])
    with pytest.raises(StoreError, match="did not deliver 4 of 4"):
        store.get_pages(pages.keys, *pages.pieces)
    addresses, sizes = pages.pieces
    store.put_pages(pages.keys[:1], addresses[:1], sizes // 2)
    with pytest.raises(StoreError):
        pages.come_back(store)
    pages.bytes[:] = pages.original
    eventually(lambda: store.remove(pages.keys) or True)
    assert pages.come_back(store)


@pytest.mark.parametrize("code", [TRANSFER_FAILED, BAD_ARGUMENT])
def test_an_object_that_was_not_delivered_stays(connect, monkeypatch, code):
    store, pages = connect(), Pages()
    store.register([pages.span])
    store.put_pages(pages.keys, *pages.pieces)
    monkeypatch.setattr(MooncakeSession, "get", lambda _, names, *__: [code] * len(names))
    with pytest.raises(StoreError, match=f"did not deliver 4 of 4 .*code {code}"):
        store.get_pages(pages.keys, *pages.pieces)
    assert all(store.exists(pages.keys))


def test_an_object_that_is_too_long_is_removed(connect):
    store, pages = connect(), Pages()
    addresses, sizes = pages.pieces
    store.put_pages(pages.keys, addresses, sizes)
    with pytest.raises(StoreError, match="another length"):
        store.get_pages(pages.keys[:1], addresses[:1], sizes // 2)
    assert list(store.exists(pages.keys)) == [0, 1, 1, 1]


def test_the_preferred_segment_follows_a_new_segment_client(connect):
    with Master() as master:
        store, pages = connect(master=master, global_segment_size="32MB", preferred_segment=True), Pages()
        store.register([pages.span])
        backend, first = store.backend, store.backend._segment_client
        first.kill()
        eventually(lambda: store.exists(pages.keys) and backend._segment_client is not first)
        assert backend.in_process_client._session._placement.preferred_segment == backend._segment_client.name
        assert eventually(lambda: pages.come_back(store))
        store.close()


def test_a_failed_load_returns_even_if_disconnect_raises(connect, monkeypatch):
    store, pages = connect(), Pages()
    store.register([pages.span])
    monkeypatch.setattr(MooncakeSession, "get", lambda *_: 1 / 0)
    monkeypatch.setattr(store.backend, "disconnect", lambda: 1 / 0)
    loading = run_in_thread(lambda: store.get_pages(pages.keys, *pages.pieces), "load")
    assert "failed in get" in str(loading.exception(timeout=10))


def test_staged_objects_still_work_beside_lent_memory(connect):
    with Master() as master:
        assert works(connect(master=master, global_segment_size="32MB"))


@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_pages_are_held_for_as_long_as_a_write_can_arrive(connect, ending):
    with (
        Master("--client_ttl=120") as master,
        StorageNode(master, "32MB") as node,
        ThreadPoolExecutor(1) as thread,
    ):
        store, pages = connect(master=master, timeout=0.5), Pages(size=2**16)
        store.register([pages.span])
        eventually(lambda: store.put_pages(pages.keys, *pages.pieces) == 0)
        client = store.backend.in_process_client._session
        node.freeze()
        loading = thread.submit(store.get_pages, pages.keys, *pages.pieces)
        try:
            eventually(lambda: not store.supervisor.up)
            time.sleep(0.5)
            assert not loading.done()
        finally:
            getattr(node, ending)()
        with pytest.raises(StoreError, match="no answer"):
            loading.result()
        pages.bytes.fill(0)
        eventually(lambda: store.exists(pages.keys))
        assert not pages.bytes.any()
        if ending == "kill":
            assert store.backend.in_process_client._session is not client
            with pytest.raises(ConnectionError, match="closed"):  # Mooncake itself would crash.
                client.exists(["name"])
        else:
            eventually(lambda: pages.come_back(store))
        store.close()


class ProcessEngine:
    """Like vllm-ascend's `global_te`."""

    def __init__(self):
        self.engine, self.registered, self.disconnects = None, [], 0
        self.can_disconnect = True

    def get_transfer_engine(self, hostname, device_name):
        from mooncake.engine import TransferEngine

        class WithDisconnect(TransferEngine):
            disconnect_all_peers = None

        if self.engine is None:
            self.engine = self.transfer_engine = (WithDisconnect if self.can_disconnect else TransferEngine)()
            self.initialization_args = hostname, device_name
            assert self.engine.initialize(hostname, "P2PHANDSHAKE", "tcp", "") == 0
        return self.engine

    def register_buffer(self, ptrs, sizes):
        if not self.registered:
            self.registered = list(zip(ptrs, sizes, strict=True))
            assert not any(self.engine.register_memory(*span) for span in self.registered)

    def disconnect_all_peers(self):
        self.disconnects += 1


@pytest.fixture
def npu(connect, monkeypatch):
    seen = SimpleNamespace(setups=[], registered=[], devices=[], holder=ProcessEngine(), refuses=False)

    class OverTcp(MooncakeSession):
        def __init__(self, setup, placement, taint_seconds):
            assert seen.devices == [3], "the device must be set before the client is made"
            seen.setups.append(setup)
            super().__init__(setup | {"protocol": "tcp", "global_segment_size": 0}, placement, taint_seconds)

        def register(self, address, size):
            if seen.refuses:
                raise MemoryError("Mooncake cannot register")
            seen.registered.append((address, size))
            super().register(address, size)

    import_module("torch")  # Mooncake imports it too, and a second import after the stand-in would fail.
    torch = SimpleNamespace(get_device_module=lambda _: SimpleNamespace(set_device=seen.devices.append))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setitem(sys.modules, "vllm_ascend", SimpleNamespace())
    monkeypatch.setitem(sys.modules, ascend.ENGINE_MODULE, SimpleNamespace(global_te=seen.holder))
    monkeypatch.setattr(in_process, "MooncakeSession", OverTcp)
    seen.connect = lambda **more: connect(client={"device": "npu:3"}, protocol="ascend", **more)
    return seen


def aligned(pages):
    return pages.span[0] - 64, pages.span[1] + 64


def test_on_ascend_the_processes_engine_is_shared_and_regions_start_on_2_mib(npu):
    store, pages = npu.connect(global_segment_size="1GB"), Pages()
    store.register([pages.span])
    [setup], [(staging, length)] = npu.setups, npu.registered
    assert setup["engine"] and setup["local_hostname"] == f"127.0.0.1:{npu.holder.engine.get_rpc_port()}"
    assert (setup["protocol"], setup["global_segment_size"]) == ("ascend", 2**30)
    assert npu.holder.registered == [aligned(pages)] and staging % (2 * MIB) == length % (2 * MIB) == 0
    assert pages.come_back(store) and works(store)
    store.backend.in_process_client._session.tainted = True
    store.backend.disconnect()
    assert npu.holder.disconnects == 1 and pages.come_back(store)


@pytest.mark.parametrize("seconds", [10, 60])
def test_an_engine_that_cannot_disconnect_relies_on_the_link_until_mooncake_stops_waiting(
    npu, monkeypatch, seconds
):
    npu.holder.can_disconnect = False
    store = npu.connect()
    client, clock = store.backend.in_process_client._session, iter([0, seconds])
    with monkeypatch.context() as patch, suppress(ConnectionError):
        patch.setattr(session, "time", SimpleNamespace(monotonic=lambda: next(clock)))
        patch.setattr(client, "_client", SimpleNamespace(batch_get_into=lambda *_: [TRANSFER_FAILED]))
        client.get(["name"], [0], [1])
    with pytest.raises(BuffersInUseError, match="cannot end it") if seconds == 60 else nullcontext():
        store.backend.disconnect()
    assert npu.holder.disconnects == 0


def test_an_engine_that_fails_to_disconnect_keeps_its_buffers_in_use(npu, monkeypatch):
    store = npu.connect()
    store.backend.in_process_client._session.tainted = True
    with monkeypatch.context() as patch, pytest.raises(BuffersInUseError, match="ending it failed"):
        patch.setattr(npu.holder, "disconnect_all_peers", lambda: 1 / 0)
        store.backend.disconnect()
    store.backend.disconnect()
    assert npu.holder.disconnects == 1


def test_staged_transfers_on_ascend_leave_the_engines_one_registration_to_other_connectors(npu):
    assert works(npu.connect(transfer="staged"))
    assert npu.setups[0]["engine"] and npu.holder.registered == []


def test_a_resource_config_gives_the_store_an_engine_of_its_own(npu, monkeypatch):
    monkeypatch.setenv("ASCEND_GLOBAL_RESOURCE_CONFIG", "{}")
    store, pages = npu.connect(), Pages()
    for spans in ([pages.span], [], [pages.span]):  # A sleep and a wake.
        store.register(spans)
    assert "engine" not in npu.setups[0] and npu.holder.engine is None
    assert npu.registered[1:] == [aligned(pages)] * 2 and pages.come_back(store)


def test_fabric_memory_needs_no_registration_and_whole_gib(npu, monkeypatch):
    monkeypatch.setenv("ASCEND_ENABLE_USE_FABRIC_MEM", "1")
    with pytest.raises(ConfigError, match="whole GiB"):
        npu.connect(global_segment_size="1.5GB")
    store, pages = npu.connect(), Pages()
    store.register([pages.span])
    assert "engine" not in npu.setups[0] and npu.registered[1:] == [] and pages.come_back(store)


def test_a_link_that_takes_no_host_memory_is_reported_with_the_remedy_and_not_set_up_again(npu):
    npu.refuses = True
    store = npu.connect(transfer="staged")
    assert "set mooncake.transfer to direct" in store.info().warnings[0]
    with pytest.raises(StoreError, match="to direct"):
        store.backend.connect()
    assert len(npu.setups) == 1


def test_a_scheduler_on_ascend_asks_the_master_without_a_transfer_engine(connect):
    writer, pages = connect(), Pages()
    writer.put_pages(pages.keys, *pages.pieces)
    assert all(connect(Role.LOOKUP, protocol="ascend").exists(pages.keys))


def test_regions_are_merged_and_limited():
    assert ascend.regions([(4 * MIB + 5, 10), (5 * MIB, MIB), (8 * MIB, 1)]) == [
        (4 * MIB, 2 * MIB),
        (8 * MIB, 1),
    ]
    assert len(ascend.regions([(2 * MIB * number, 1) for number in range(255)])) == 255
    with pytest.raises(UnsupportedError, match="256 allocations"):
        ascend.regions([(2 * MIB * number, 1) for number in range(256)])
