"""A rank's watch over the model that it runs: its weights, its adapters, and whether its steps complete.

Both connectors have one on each rank, and `LoadedModel` is its counterpart in the scheduler. Everything here
runs on the model's thread.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.lora.request import LoRARequest
from vllm.utils.gpu_sync_debug import gpu_sync_allowed

from kvpool.connector.identity.lora import LoRAIdentities
from kvpool.connector.identity.weight_files import weight_sources
from kvpool.connector.metadata import AdapterUse, ModelCheck, ModelReport, WeightSource
from kvpool.namespace.fingerprint import fingerprint
from kvpool.namespace.model_code import attention_code


@dataclass
class _LoadedAdapter:
    identity: str | None
    since_step: int | None = None
    """The first step since which this id has meant these weights. None until that step begins."""


class ModelMonitor:
    """Answers the scheduler's checks, and tells whether KV came from the adapters that it is meant to."""

    def __init__(self, config: VllmConfig, rank: int, runner: Any, for_encodings: bool = False) -> None:
        """`runner` is vLLM's model runner, or None if it was not found. Then nothing can be vouched for."""
        self._rank, self._runner, self._with_drafter = rank, runner, not for_encodings
        # An encoder instance loads no language model, so neither it nor its consumers can count that.
        self._without_language_model = for_encodings and (
            config.is_mm_encoder_only or not config.ec_transfer_config.is_ec_producer
        )
        self._with_experts = not config.parallel_config.enable_eplb
        self._first_fingerprint = self._fingerprint()
        self._files = LoRAIdentities(config)
        self._adapters: dict[int, _LoadedAdapter] = {}
        self._adapter_manager = getattr(runner, "lora_manager", None)
        if manager := self._adapter_manager:
            load = manager._load_adapter
            manager._load_adapter = lambda request: self._load_adapter(load, request)
        self._reports: list[ModelReport] = []
        self._has_new_adapters = False

    @property
    def weight_sources(self) -> list[WeightSource] | None:
        if self._runner is None:
            return None
        return [source for model in self._models() for source in weight_sources(model)]

    @property
    def attention_code(self) -> frozenset[str]:
        return frozenset(part for model in self._models() for part in attention_code(model))

    def begin_step(self, step: int, check: ModelCheck | None) -> None:
        """Runs the check that came with a step. vLLM has loaded the step's adapters by now."""
        if self._has_new_adapters:
            self._has_new_adapters = False
            for adapter in self._adapters.values():
                adapter.since_step = step if adapter.since_step is None else adapter.since_step
            self._reports.append(ModelReport(self._rank, self._resident_adapters()))
        if check:
            now = self._fingerprint() if check.weights else None
            unchanged = now is not None and now == self._first_fingerprint
            self._reports.append(ModelReport(self._rank, self._resident_adapters(), check, now, unchanged))

    def report_failed_step(self) -> None:
        self._reports.append(ModelReport(self._rank, self._resident_adapters(), step_failed=True))

    def has_used(self, uses: Iterable[AdapterUse]) -> bool:
        """Returns whether each of these adapters has been the one under its id for as long as it says."""
        for use in uses:
            loaded = self._adapters.get(use.id)
            if loaded is None or loaded.identity != use.identity:
                return False
            if loaded.since_step is not None and loaded.since_step > use.since_step:
                return False
        return True

    def take_reports(self) -> list[ModelReport]:
        reports, self._reports = self._reports, []
        return reports

    def _models(self) -> list[torch.nn.Module]:
        """Returns the model, and the drafter where its KV is stored: `reload_weights` leaves that out."""
        if self._runner is None:
            return []
        has_drafter = self._with_drafter and hasattr(self._runner, "get_draft_model")
        models = self._runner.get_model(), self._runner.get_draft_model() if has_drafter else None
        return [model for model in models if model is not None]

    def _fingerprint(self) -> str | None:
        if not (models := self._models()):
            return None
        without = getattr(models[0], "_language_model_names", ()) if self._without_language_model else ()
        with gpu_sync_allowed():
            return fingerprint(*models, experts=self._with_experts, without=without)

    def _resident_adapters(self) -> dict[int, str | None]:
        resident = self._adapter_manager.list_adapters() if self._adapter_manager else ()
        return {
            number: self._adapters[number].identity if number in self._adapters else None
            for number in resident
        }

    def _load_adapter(self, load: Callable[[LoRARequest], object], request: LoRARequest) -> object:
        """Identifies the files before and after vLLM reads them, so that what it read is known."""
        # A subclass of the request carries tensors, as RL frameworks send them, and its path means nothing.
        from_files = type(request) is LoRARequest
        downloads = not os.path.exists(os.path.expanduser(request.lora_path))
        before = self._files.identify(request).result() if from_files else None
        adapter = load(request)
        after = self._files.identify(request).result() if from_files else None
        identity = after if after == before or downloads else None
        known = self._adapters.get(request.lora_int_id)
        if known is None or known.identity != identity:
            self._adapters[request.lora_int_id] = _LoadedAdapter(identity)
        self._has_new_adapters = True
        return adapter
