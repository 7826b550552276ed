"""`torch.npu`: eight Atlas A2 chips of 64 GiB."""

from types import SimpleNamespace

from hostnpu.placeholders import missing
from hostnpu.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    device_index,
    set_device,
    set_stream,
    stream,
    synchronize,
)

__all__ = [
    "Event",
    "Stream",
    "current_stream",
    "default_stream",
    "set_device",
    "set_stream",
    "stream",
    "synchronize",
]
__path__ = []

_NAME, _SOC_VERSION, _MEMORY = "Ascend910B3", 223, 64 << 30


def is_available():
    return True


is_initialized = is_available


def device_count():
    return 8


def current_device():
    return device_index()


def get_soc_version():
    return _SOC_VERSION


def get_device_name(device=None):
    return _NAME


def get_device_properties(device=None):
    return SimpleNamespace(name=_NAME, total_memory=_MEMORY, cube_core_num=2, vector_core_num=2)


def mem_get_info(device=None):
    return _MEMORY, _MEMORY


def memory_stats(device=None):
    return {}


def memory_allocated(device=None):
    return 0


memory_reserved = max_memory_allocated = memory_allocated


def is_current_stream_capturing():
    return False


_is_in_bad_fork = is_current_stream_capturing


def empty_cache(*ignored):
    pass


reset_peak_memory_stats = manual_seed_all = _lazy_init = empty_cache


config = SimpleNamespace(allow_internal_format=False)

# vllm-ascend names these without calling them. Others stay absent, since vLLM probes for features.
for _name in "ExternalEvent", "NPUGraph", "graph", "graph_pool_handle", "memory":
    globals()[_name] = missing(f"torch.npu.{_name}")
