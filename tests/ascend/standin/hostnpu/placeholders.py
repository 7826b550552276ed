"""Modules of Ascend's software that vllm-ascend imports, and that our models never use.

Any name can be imported from them, and calling one raises, so nothing is silently left out.
"""

import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec

PACKAGES = ("acl", "fla_npu", "npugraph_ex", "torch_npu", "torchair", "triton.language.extra.cann")

_fillers = {}


class _Missing(type):
    """A placeholder is a class, so that it can also be a base class or an annotation."""

    def __getattr__(cls, name):
        return missing(f"{cls.__name__}.{name}")

    def __call__(cls, *arguments, **keywords):
        raise NotImplementedError(f"The stand-in NPU has no {cls.__name__}.")


def missing(name):
    """Returns a placeholder for this dotted name."""
    if name.rpartition(".")[2].startswith("__"):
        raise AttributeError(name)
    return _Missing(name, (), {})


def provide(name, fill):
    """Has an import of `name` give a placeholder module, with the members that `fill()` returns."""
    _fillers[name] = fill


class _PlaceholderFinder(MetaPathFinder, Loader):
    def find_spec(self, name, path, target=None):
        in_a_package = any(f"{name}.".startswith(f"{package}.") for package in PACKAGES)
        return ModuleSpec(name, self, is_package=True) if in_a_package or name in _fillers else None

    def exec_module(self, module):
        module.__getattr__ = lambda name: missing(f"{module.__name__}.{name}")
        vars(module).update(_fillers.get(module.__name__, dict)())


def install():
    sys.meta_path.insert(0, _PlaceholderFinder())
    provide("torch_npu.op_plugin.atb._atb_ops", lambda: {"_register_atb_extensions": lambda: None})
    provide("vllm_ascend._build_info", lambda: {"__device_type__": "A2"})  # Only a build writes it.
