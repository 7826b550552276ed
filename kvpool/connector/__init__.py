"""All that knows vLLM.

vLLM imports this module in every process of every engine, whether or not it uses kvpool. So it imports
nothing until a connector is asked for by name.
"""

from importlib import import_module
from typing import Any

_MODULES = {
    "KVPoolConnector": "kvpool.connector.connector",
    "KVPoolECConnector": "kvpool.connector.encoder.connector",
}
_FACTORIES = {
    "KVPoolConnector": ("vllm.distributed.kv_transfer.kv_connector.factory", "KVConnectorFactory"),
    "KVPoolECConnector": ("vllm.distributed.ec_transfer.ec_connector.factory", "ECConnectorFactory"),
}


def register() -> None:
    """The `vllm.general_plugins` entry point. Harmless to repeat."""
    for name, (module, factory) in _FACTORIES.items():
        try:
            getattr(import_module(module), factory).register_connector(name, __name__, name)
        except (ImportError, AttributeError, ValueError):
            # This vLLM has no such factory, or the name is registered already. Either way it must start.
            continue


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvpool.connector import compat, startup

    with startup.exit_on_startup_error():
        compat.check_vllm()
        try:
            connector = getattr(import_module(_MODULES[name]), name)
        except ImportError as error:
            if not str(error.name).startswith("vllm"):
                raise
            raise compat.lacks(f"a name ({error.msg})") from error
    # vLLM asks for the class as it builds its configuration, which is before any worker reads the weights.
    import_module("kvpool.connector.identity.weight_files").note_weights()
    return connector
