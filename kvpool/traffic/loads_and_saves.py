"""Reports for a caller that has no requests, only loads and saves. One thread at a time uses it."""

from collections.abc import Sequence

from kvpool.keys import ChunkKey, tenant_id
from kvpool.store import Store
from kvpool.traffic.report import ReportedModel, RequestReport, chunk_ids
from kvpool.traffic.reporter import RequestReporter

_MAX_OPEN_LOADS = 4096


class LoadAndSaveReports:
    """Counts each load as a request. A save that follows no load of its prompt is a request that missed."""

    def __init__(self, store: Store, model: ReportedModel) -> None:
        self._model, self._reporter = model, RequestReporter(store)
        self._loaded: dict[ChunkKey, None] = {}
        """The last chunk of each of the latest prompts that were loaded, and not saved since."""

    def on_load(
        self, keys: Sequence[ChunkKey], tokens: int, salt: str, hit_tokens: dict[str, int], seconds: float
    ) -> None:
        self._loaded.update(dict.fromkeys(keys[-1:]))
        if len(self._loaded) > _MAX_OPEN_LOADS:
            del self._loaded[next(iter(self._loaded))]
        report = RequestReport(self._model, chunk_ids(keys), tokens, tenant_id(salt), saved_chunks=0)
        report.hit_tokens, report.load_seconds = hit_tokens, seconds if hit_tokens else 0.0
        self._reporter.add(report)

    def on_save(self, keys: Sequence[ChunkKey], tokens: int, salt: str) -> None:
        report = RequestReport(self._model, chunk_ids(keys), tokens, tenant_id(salt))
        if loaded := next((key for key in reversed(keys) if key in self._loaded), None):
            del self._loaded[loaded]
            report = report.as_save()
        self._reporter.add(report)

    def close(self) -> None:
        self._reporter.close()
