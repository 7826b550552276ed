"""What a store is taken to be before it is opened."""

from types import SimpleNamespace

import pytest

from kvpool.config import Settings, SettingsSection
from kvpool.store import DirectStore, Store, StoreCapabilities, capabilities_of
from kvpool.utils import plugins
from tests.stores.memory import Memory


class TransferSettings(SettingsSection):
    transfer: str = "staged"


class PlainBackend(Memory):
    Settings = TransferSettings


class PlainStore(Store):
    Settings = TransferSettings


class ChoosesInOpen:
    """As written for release 0.1.0, where `open` returned a `DirectStore` for `transfer: direct`."""

    @classmethod
    def open(cls, client):
        raise AssertionError("Capabilities are known without opening the store.")


class ReleasedBackend(ChoosesInOpen, PlainBackend):
    pass


class ReleasedStore(ChoosesInOpen, PlainStore):
    pass


class DeclaresStaged(ReleasedBackend):
    @classmethod
    def capabilities(cls, settings):
        return StoreCapabilities(direct=False)


class AlwaysDirect(PlainStore, DirectStore):
    pass


def install(monkeypatch, store):
    monkeypatch.setitem(plugins.installed("stores"), "memory", SimpleNamespace(load=lambda: store))


@pytest.mark.parametrize(
    ("store", "transfer", "direct"),
    [
        (PlainBackend, "direct", False),
        (PlainStore, "direct", False),
        (DeclaresStaged, "direct", False),
        (ReleasedBackend, "direct", True),
        (ReleasedBackend, "staged", False),
        (ReleasedStore, "direct", True),
        (ReleasedStore, "staged", False),
        (AlwaysDirect, "staged", True),
    ],
)
def test_a_transfer_key_counts_only_where_open_can_choose(monkeypatch, store, transfer, direct):
    install(monkeypatch, store)
    settings = Settings.of({"backend": "memory", "memory": {"transfer": transfer}})
    assert capabilities_of(settings).direct is direct


def test_a_store_is_not_direct_because_the_configured_one_is(monkeypatch):
    install(monkeypatch, ReleasedStore)
    settings = Settings.of({"backend": "mooncake", "mooncake": {"transfer": "direct"}})
    assert capabilities_of(settings).direct and not capabilities_of(settings, "memory").direct


@pytest.mark.parametrize(
    ("name", "setting"),
    [("disk", "disk.path"), ("mooncake", "mooncake.master_server_address"), ("valkey", "valkey.url")],
)
def test_a_remedy_names_the_setting_to_check(name, setting):
    assert setting in capabilities_of(Settings.of({}), name).remedy
