"""What engines tell the node server about their requests, for `kvpool status` and `kvpool record`."""

from kvpool.traffic.report import ReportedModel, RequestReport, chunk_ids
from kvpool.traffic.reporter import RequestReporter

__all__ = ["ReportedModel", "RequestReport", "RequestReporter", "chunk_ids"]
