import contextlib

import pytest

from tests.stores.conftest import isolated, opened
from tests.support.s3_servers import Garage, credentials
from tests.support.servers import Master, StorageNode, Valkey
from tests.support.yuanrong import YuanrongWorker

__all__ = ["isolated", "opened"]


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def valkey(isolated, stack):
    return stack.enter_context(Valkey())


@pytest.fixture
def start_store(isolated, stack, tmp_path, monkeypatch):
    """Starts an empty store of this kind, and returns its settings and its server."""

    def start(kind):
        if kind == "disk":
            return {"disk": {"path": str(tmp_path / "shared")}}, None
        if kind == "valkey":
            server = stack.enter_context(Valkey())
            return {"valkey": {"url": server.url}}, server
        if kind == "mooncake":
            master = stack.enter_context(Master())
            return {"mooncake": master.section}, stack.enter_context(StorageNode(master, "64MB"))
        if kind == "s3":
            stack.enter_context(credentials())
            server = stack.enter_context(Garage())
            return {"s3": server.new_bucket()}, server
        monkeypatch.setenv("DATASYSTEM_CLIENT_LOG_DIR", str(tmp_path))
        server = stack.enter_context(YuanrongWorker(megabytes=128))
        return {"yuanrong": server.section}, server

    return start
