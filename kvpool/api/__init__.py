"""The pool, for code outside vLLM: paged tensors in, token ids as keys."""

from kvpool.api.pool import Pages, Pool

__all__ = ["Pages", "Pool"]
