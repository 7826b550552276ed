"""The comparison of a page's output with the real one must be able to fail."""

import pytest

from tests.support.guide import assert_shows


def test_sizes_ids_paths_and_counts_may_vary():
    shown = "pid 4182 at /run/node.sock\n5f0c9a6b1d2e3f4a has 1 GiB ... 256"
    assert_shows(shown, "pid 7 at /tmp/a.sock\nmore\n0a1b2c3d4e5f6071  has 32 MiB of which 192")


@pytest.mark.parametrize(
    ("shown", "printed"),
    [("hit: 256", "hit: 0"), ("hit: 0", "hit: 256"), ("ok disk", "failed disk"), ("a\nb", "b\na")],
)
def test_a_miss_another_word_or_another_order_is_found(shown, printed):
    with pytest.raises(AssertionError):
        assert_shows(shown, printed)
