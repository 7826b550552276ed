"""The settings of the disk store."""

import os
import re
from typing import Annotated

from pydantic import Field, field_validator

from kvpool.config import SettingsSection, Size

MAX_DRIVES = 64
_COMMA_BEFORE_PATH = re.compile(r",\s*(?=/|~|file:)")


class DiskSettings(SettingsSection):
    """The settings of the disk store."""

    path: str | tuple[str, ...] = Field(
        "",
        description="A directory, local or shared, or a list with one on each drive. Each is created if need "
        "be. Required.",
    )
    capacity: Annotated[Size, Field(ge=2**20)] = Field(
        100 * 2**30,
        description="The limit for all the directories together, however many processes use them. If it is "
        "unset, a pool that is already larger keeps its size.",
    )
    daily_write_limit: Annotated[Size, Field(ge=2**20)] | None = Field(
        None, description="The most that all processes together write in a UTC day. Unset: no limit."
    )
    direct_reads: bool | None = Field(
        None, description="Read with direct I/O, which bypasses the page cache. Unset: true."
    )

    @property
    def paths(self) -> tuple[str, ...]:
        return self.path if isinstance(self.path, tuple) else (self.path,) if self.path else ()

    @field_validator("path", mode="before")
    @classmethod
    def _absolute(cls, given: object) -> str | tuple[str, ...]:
        if isinstance(given, str) and len(listed := _COMMA_BEFORE_PATH.split(given)) > 1:
            given = given if os.path.isdir(_directory(given)) else listed
        if not isinstance(given, list | tuple):
            return _directory(given)
        paths = tuple(map(_directory, given))
        if "" in paths:
            raise ValueError("an entry of the list is empty")
        if len(paths) > MAX_DRIVES:
            raise ValueError(f"it takes at most {MAX_DRIVES} directories")
        if len(set(map(os.path.realpath, paths))) < len(paths):
            raise ValueError("the list names one directory twice")
        return paths


def _directory(given: object) -> str:
    if isinstance(given, bool) or not isinstance(given, str | os.PathLike | int | float):
        raise ValueError("it must be a directory's path, or a list of them")
    path = str(os.fspath(given) if isinstance(given, os.PathLike) else given)
    if "\0" in path or "://" in path.removeprefix("file://"):
        raise ValueError("it must be a directory's path")
    return path.strip() and os.path.abspath(os.path.expanduser(re.sub(r"^file:(//)?", "", path)))
