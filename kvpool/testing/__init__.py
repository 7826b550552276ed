"""The conformance suite that every store passes. It needs pytest, and a running server if the store has one.

    from kvpool.testing import StoreConformance

    class TestMyStore(StoreConformance):
        settings = {"backend": "mine", "mine": {"url": "..."}}

`settings` may be a fixture instead. Or run it on a settings file: `python -m kvpool.testing -c FILE`.
"""

import pytest

pytest.register_assert_rewrite("kvpool.testing.conformance", "kvpool.testing.objects")

from kvpool.testing.conformance import StoreConformance  # noqa: E402
from kvpool.testing.objects import eventually, load, make_keys, payload_of, save  # noqa: E402

__all__ = ["StoreConformance", "eventually", "load", "make_keys", "payload_of", "save"]
