"""A cluster of openYuanrong's data system as a kvpool store."""

from kvpool_backends.yuanrong.backend import YuanrongBackend

__all__ = ["YuanrongBackend"]
