"""Mooncake's `ascend` transport: the real Mooncake over TCP, held to the rules of Ascend's link.

A client needs a thread that has set its device. Only registered memory is moved, except with fabric memory. A
registered region starts on 2 MiB, and a process has at most 256. Like the real link, it waits for no stream.
"""

import functools
import os
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import PathFinder

from hostnpu.streams import has_context

ALIGNMENT, MAX_REGIONS = 2 << 20, 256
FAILED = -1

regions = {}
"""The lengths of this process's registered regions, by address."""


def _register(register, address, size):
    if address % ALIGNMENT or len(regions) == MAX_REGIONS:
        return FAILED
    if not (code := register(address, size)):
        regions[address] = size
    return code


def _check_registered(addresses, sizes):
    if os.environ.get("ASCEND_ENABLE_USE_FABRIC_MEM") == "1":
        return
    for address, size in zip(addresses, sizes, strict=True):
        if not isinstance(address, int):
            _check_registered(address, size)
        elif not any(start <= address <= start + length - size for start, length in regions.items()):
            raise RuntimeError(f"The {size} bytes at {address:#x} are not registered with the Ascend link.")


def _checked(transfer):
    def call(client, keys, addresses, sizes, *options):
        if client.on_ascend:
            _check_registered(addresses, sizes)
        return transfer(client, keys, addresses, sizes, *options)

    return call


def _adapt_engine(module):
    class TransferEngine(module.TransferEngine):
        def initialize(self, host, metadata_server, protocol, device_name):
            if protocol == "ascend" and not has_context():
                return FAILED
            return super().initialize(host, metadata_server, protocol.replace("ascend", "tcp"), device_name)

        def register_memory(self, address, size):
            return _register(super().register_memory, address, size)

        def unregister_memory(self, address):
            regions.pop(address, None)
            return super().unregister_memory(address)

    module.TransferEngine = TransferEngine


def _adapt_store(module):
    real = module.MooncakeDistributedStore

    class MooncakeDistributedStore(real):
        on_ascend = False

        @functools.wraps(real.setup, assigned=["__doc__"])  # vllm-ascend reads its arguments from there.
        def setup(self, *, protocol, **arguments):
            self.on_ascend = protocol == "ascend"
            if self.on_ascend and not has_context():
                return FAILED
            return super().setup(protocol=protocol.replace("ascend", "tcp"), **arguments)

        def register_buffer(self, address, size):
            register = super().register_buffer
            return _register(register, address, size) if self.on_ascend else register(address, size)

        def unregister_buffer(self, address):
            regions.pop(address, None)
            return super().unregister_buffer(address)

        batch_get_into = _checked(real.batch_get_into)
        batch_get_into_multi_buffers = _checked(real.batch_get_into_multi_buffers)
        batch_put_from_multi_buffers = _checked(real.batch_put_from_multi_buffers)

    module.MooncakeDistributedStore = MooncakeDistributedStore


class _AdaptingFinder(MetaPathFinder):
    """Adapts Mooncake's modules as they are imported. Most engines never need them."""

    ADAPTERS = {"mooncake.engine": _adapt_engine, "mooncake.store": _adapt_store}  # noqa: RUF012

    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in self.ADAPTERS else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.ADAPTERS[name](module))
        return spec


def install():
    sys.meta_path.insert(0, _AdaptingFinder())
