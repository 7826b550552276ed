"""Finds stores, devices, clusters and commands by entry point, ours as well as anyone's."""

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

Kind = Literal["stores", "devices", "clusters", "commands"]


@cache
def installed(kind: Kind) -> dict[str, EntryPoint]:
    return {point.name: point for point in entry_points(group=f"kvpool.{kind}")}


def load(kind: Kind, name: str) -> Any:
    return installed(kind)[name].load()
