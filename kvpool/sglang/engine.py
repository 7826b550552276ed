"""The SGLang scheduler in this process, which its storage interface does not show to a backend.

kvpool finds it on the call stack, reads its settings and its model, and wraps a few of its methods.
"""

import inspect
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from sglang.srt.distributed.parallel_state import get_pp_group, get_tp_group
from sglang.srt.runtime_context import is_control_broadcast_local

from kvpool.errors import UnsupportedError
from kvpool.sglang.host_pool import unsupported_cache
from kvpool.sglang.ranks import replicas
from kvpool.store import StoreContext

T = TypeVar("T")

_REFUSED: dict[str, Callable[[Any], bool]] = {
    "disaggregation_mode": lambda mode: mode == "decode",
    "attn_cp_size": lambda size: size > 1,
    "dcp_size": lambda size: size > 1,
    "enable_kv_cache_sharding": bool,
    "enable_dsa_cache_layer_split": bool,
    "enable_pd_role_switch": bool,
    "elastic_ep_backend": bool,
    "dllm_algorithm": bool,
}
"""With these, a rank lacks whole pages, or has KV that does not follow from a prefix and the weights."""


@dataclass(frozen=True, eq=False)
class SGLangEngine:
    """One rank's scheduler, its radix tree, and the tree's cache controller."""

    scheduler: Any
    tree: Any
    controller: Any

    @classmethod
    def find(cls) -> Self | None:
        """Returns the engine that is building its backend on this thread, or raises if it cannot use kvpool.

        Returns None where another program builds the backend, as a benchmark does.
        """
        callers = {kind.__name__: each for each in _callers() for kind in type(each).__mro__}
        if (scheduler := callers.get("Scheduler")) is None:
            return None
        engine = cls(scheduler, callers.get("UnifiedRadixCache"), callers.get("HybridCacheController"))
        engine._check()
        return engine

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """The server's arguments, with SGLang's choices for those that the user left out."""
        return dict(self.scheduler.server_args.resolved_dict())

    @property
    def runner(self) -> Any:
        return self.scheduler.tp_worker.model_runner

    @property
    def cached_tokens(self) -> int:
        """How many tokens the engine keeps itself. Its host pool has copies of those on the device."""
        keeps_on_host = self.controller.host_memory_mode == "cache"
        return int(max(self.runner.max_total_num_tokens, self.controller.mem_pool_host.size * keeps_on_host))

    @property
    def draft_runners(self) -> list[Any]:
        drafter = self.scheduler.draft_worker
        return [runner for _, runner in drafter.weight_update_runners()] if drafter else []

    @property
    def models(self) -> list[torch.nn.Module]:
        return [runner.model for runner in (self.runner, *self.draft_runners)]

    @property
    def ranks_update_together(self) -> bool:
        """Whether all ranks take a weight update in the same step, and so can `gather` during it."""
        return self.arguments["pp_size"] == 1 and not is_control_broadcast_local()

    def gather(self, own: T) -> list[T]:
        """Returns what each rank passes, by pipeline stage and then tensor rank. Every rank must call it."""
        gathered = [own]
        for group in (get_tp_group(), get_pp_group()):
            if group.world_size > 1:
                parts: list[Any] = [None] * group.world_size
                torch.distributed.all_gather_object(parts, gathered, group=group.cpu_group)
                gathered = [each for part in parts for each in part]
        return gathered

    def describe_to_store(self, context: StoreContext, config: Any, pool: Any) -> StoreContext:
        """Adds the device, which picks a network card, and the cache, which a default pool's size follows."""
        runner, names = self.runner, self.gather(secrets.token_hex(8))
        equal = replicas(config, runner.model_config.get_total_num_kv_heads())
        distinct_on_host = max(len(names) // self.arguments["nnodes"] // equal, 1)
        return replace(
            context,
            device="cpu" if runner.device == "cpu" else f"{runner.device}:{runner.gpu_id}",
            engine=names[0],
            engine_cache_bytes=self.cached_tokens * pool.size_per_token * distinct_on_host,
        )

    def changed_since_start(self, path: Path, files: list[Path]) -> bool:
        """Returns whether these files in `path` may not be the ones that the scheduler has loaded."""
        now = time.time()
        started = now - (time.perf_counter() - self.scheduler.scheduler_startup_begin)
        folder, links = path.stat(), [each for each in (path, *path.parents) if each.is_symlink()]
        times = [stat.st_ctime for each in files for stat in (each.stat(), each.lstat())]
        times += [each.lstat().st_ctime for each in links]
        # A folder's two times differ after a rename, and are equal after a file was merely added to it.
        times += [folder.st_ctime] if folder.st_ctime != folder.st_mtime else []
        # A time that has not come yet only shows that the file server's clock is ahead.
        return any(started < each <= now for each in times)

    def _check(self) -> None:
        for name, is_refused in _REFUSED.items():
            if is_refused(value := self.arguments[name]):
                raise UnsupportedError(
                    f"kvpool does not work with --{name.replace('_', '-')} {value}. "
                    "Start this instance without that, or without --hicache-storage-backend."
                )
        if hasattr(self.scheduler, "weight_updater"):
            raise UnsupportedError(
                "kvpool cannot be attached to a running server, whose weights may have changed unseen. "
                "Name it at launch, with --hicache-storage-backend dynamic."
            )
        if self.tree is None or self.controller is None:
            raise UnsupportedError(
                "kvpool needs SGLang's own radix cache. Pass --enable-hierarchical-cache, and no "
                "--radix-cache-backend."
            )
        if len(self.tree.tree_components) > 1:
            raise unsupported_cache("the model is a hybrid, with sliding windows or recurrent state")


def _callers() -> Iterator[object]:
    """Yields the objects of SGLang's whose methods are on this thread's stack."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("sglang.") and "self" in frame.f_code.co_varnames:
            yield frame.f_locals.get("self")


def wrap(owner: object, method: str, wrapper: Callable[..., Any]) -> None:
    """Has calls of a method of an object or class go to `wrapper(original, *arguments)`."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *arguments, **keywords: wrapper(original, *arguments, **keywords))
