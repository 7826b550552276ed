"""A process that imports SGLang once and forks a child for each connection. It has no vLLM.

It also stands in for the accelerator, without which HiCache would not run: streams and events do nothing, no
memory is pinned, and plain indexing copies between the device's pool and the host's. All else is SGLang's
own.
"""

import gc
import importlib
import multiprocessing
import socket
import sys
import time
from types import SimpleNamespace

from tests.support.forkserver import serve_forks

PRELOADED = [
    "sglang.srt.entrypoints.engine",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.models.registry",
    "sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler",
    "sglang.srt.mem_cache.unified_radix_cache",
    "kvpool.sglang",
]


class Idle:
    """A stream or an event whose work has always ended."""

    def __init__(self, *arguments, **keywords):
        pass

    record = wait = synchronize = wait_stream = wait_event = __init__

    def query(self):
        return True

    def elapsed_time(self, other):
        return 0.0

    def record_event(self, event=None):
        return event or Idle()


def nothing(*arguments, **keywords):
    pass


def host_rows(pool, layer, tokens):
    """The index of these tokens' `[head, channel]` rows in a host buffer."""
    page, token = tokens // pool.page_size, tokens % pool.page_size
    return {
        "layer_first": (layer, tokens),
        "page_first": (tokens, layer),
        "page_first_direct": (page, layer, token),
        "page_first_kv_split": (page, layer, token),
        "layer_first_kv_split": (layer, page, token),
        "page_head": (page, slice(None), token, layer),
    }[pool.layout]


def _buffers(pool, layer):
    if hasattr(pool, "device_k_buffers"):
        return (pool.k_buffer, pool.device_k_buffers[layer]), (pool.v_buffer, pool.device_v_buffers[layer])
    return [(pool.kv_buffer, pool.device_kv_buffers[layer])]


def _to_device(pool, device_pool, host_indices, device_indices, layer_id, *rest, **keywords):
    for host, device in _buffers(pool, layer_id):
        device[device_indices] = host[host_rows(pool, layer_id, host_indices)]


def _to_host(pool, device_pool, host_indices, device_indices, *rest, **keywords):
    for layer in range(pool.layer_num):
        for host, device in _buffers(pool, layer):
            host[host_rows(pool, layer, host_indices)] = device[device_indices]


def _unpinned(create):
    return lambda *arguments, pin_memory=False, **keywords: create(*arguments, **keywords)


def _stand_in_for_an_accelerator():
    import torch

    torch.cpu.Event = torch.cpu.Stream = torch.cpu.current_stream = Idle
    torch.Tensor.record_stream = nothing
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.mem_cache.pool_host import base, common, mha, mla

    for module in (base, common, mha, mla):
        module._cuda_host_register = module._cuda_host_unregister = nothing
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
    for kind in (mha.MHATokenToKVPoolHost, mla.MLATokenToKVPoolHost):
        kind.load_to_device_per_layer, kind.backup_from_device_all_layer = _to_device, _to_host
    build, gloo_only = GroupCoordinator.__init__, {"use_pynccl": False, "use_custom_allreduce": False}
    GroupCoordinator.__init__ = lambda *arguments, **keywords: build(*arguments, **keywords | gloo_only)


def _save_cpu():
    """An idle scheduler would spin on a core."""
    from sglang.srt.managers.scheduler import Scheduler

    on_idle = Scheduler.on_idle
    Scheduler.on_idle = lambda *arguments, **keywords: (on_idle(*arguments, **keywords), time.sleep(0.01))[0]


def main(listener):
    gc.disable()
    sys.modules["vllm"] = None  # So any import of it fails.
    # On a CPU, SGLang imports this kernel of vLLM's, and never calls it.
    sys.modules["vllm._custom_ops"] = SimpleNamespace(rotary_embedding=None)
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = nothing  # Or SGLang's processes would import it all again.
    _stand_in_for_an_accelerator()
    for module in PRELOADED:
        importlib.import_module(module)
    from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash

    ensure_native_hash()
    _save_cpu()
    serve_forks(listener)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
