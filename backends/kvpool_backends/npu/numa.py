"""Deals with the page migration that is part of vllm-ascend's CPU binding.

After its warm-up, each rank runs `migratepages` to move all of its memory to its NPU's NUMA node. Every rank
has mapped the whole pool, so each of them walks the pool and, in a privileged container, moves it.
"""

import shutil
import sys
from importlib import import_module
from types import ModuleType

from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


def prevent_migration() -> None:
    """Tells vllm-ascend to skip the migration, if this release has the call for that."""
    if register := getattr(_cpu_binding(), "register_pinned_host_memory", None):
        register()


def warn_of_migration() -> None:
    """Logs the remedy if vllm-ascend is going to migrate the pool and cannot be told to skip it."""
    binding = _cpu_binding()
    if binding is None or hasattr(binding, "register_pinned_host_memory") or not _will_migrate(binding):
        return
    log.warning(
        "This vllm-ascend will run migratepages over the whole pool on every rank, which can delay the start "
        "by minutes and move the pool to one NUMA node. Take migratepages off the PATH, which keeps the "
        "binding of threads, or start with --additional-config '{\"enable_cpu_binding\": false}'."
    )


def _cpu_binding() -> ModuleType | None:
    """Returns the module that migrates. vllm-ascend's worker imports it, so outside an engine it is None."""
    return sys.modules.get("vllm_ascend.cpu_binding")


def _will_migrate(binding: ModuleType) -> bool:
    try:
        config = import_module("vllm_ascend.ascend_config").get_ascend_config()
        return bool(config.enable_cpu_binding and binding.is_arm_cpu() and shutil.which("migratepages"))
    except (ImportError, AttributeError, RuntimeError):  # The names are private, and need a running engine.
        return False
