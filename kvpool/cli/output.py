"""What the commands that look into a pool share."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from kvpool.config import Settings
from kvpool.namespace.registry import NamespaceRecord
from kvpool.store import Store, StoreContext, open_store


@contextmanager
def working(what: str) -> Iterator[None]:
    """Shows on a terminal that a step is under way, and for how long. It leaves nothing behind."""
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(what)
        yield


def open_pool(settings: Settings) -> "closing[Store]":
    """A node server is started only if it has tiers, since only those hold anything while it is gone."""
    return closing(open_store(StoreContext(settings, start_server=bool(settings.tiers_below))))


def title(record: NamespaceRecord) -> str:
    tag = record.facts.get("tag")
    return f"{record.id} ({record.model}{f', tag {tag}' if tag else ''})"


def matching(records: list[NamespaceRecord], name: str) -> list[NamespaceRecord]:
    """The namespaces that a user can mean by an id, the start of one, a tag or a model's name."""
    start = name.strip().lower()
    return [
        record
        for record in records
        if (len(start) >= 4 and record.id.startswith(start))
        or (name and name in (record.facts.get("tag"), record.model))
    ]
