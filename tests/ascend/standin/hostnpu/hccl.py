"""The `hccl` backend of torch.distributed: a collective waits for the current stream, and runs over Gloo."""

import importlib

import torch
import torch.distributed as dist

from hostnpu import placeholders
from hostnpu.memory import host_alias
from hostnpu.nested import replace_each
from hostnpu.streams import current_stream


def _over_gloo(name):
    def collective(group, *arguments):
        current_stream().synchronize()
        with torch.inference_mode():
            work = getattr(group.gloo, name)(*replace_each(torch.Tensor, host_alias, arguments))
            work.wait()
        return work

    return collective


class HcclGroup(dist.ProcessGroup):
    class Options:
        """Its fields only tune the link."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    allreduce = _over_gloo("allreduce")
    allgather = _over_gloo("allgather")
    all_gather_single = _over_gloo("_allgather_base")
    broadcast = _over_gloo("broadcast")
    barrier = _over_gloo("barrier")

    def getBackendName(self):
        return "hccl"

    def _set_group_name(self, name):
        self._name = name

    @property
    def group_name(self):
        return self._name


def install():
    placeholders.provide("torch_npu._C._distributed_c10d", lambda: {"ProcessGroupHCCL": HcclGroup})
    importlib.import_module("torch_npu._C._distributed_c10d")  # vllm-ascend reaches it by attributes.
    dist.Backend.register_backend("hccl", HcclGroup, devices=["npu"])
    dist.is_hccl_available = lambda: True
