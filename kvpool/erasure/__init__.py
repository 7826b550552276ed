"""Erasures, and the records through which a store tells all its clients of them."""

from kvpool.erasure.scope import EVERYTHING, Erasure

__all__ = ["EVERYTHING", "Erasure"]
