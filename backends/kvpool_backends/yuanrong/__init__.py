"""Yuanrong as a kvpool store."""

from kvpool.backend import Backend


class YuanrongBackend(Backend):
    """Not built yet, and so cannot be opened."""

    name = "yuanrong"
