import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from kvpool.transfer.prefix import GroupRequirement, LookupResult

FIRST, CHUNKS = 2, 8


@settings(deadline=None, derandomize=True)
@given(
    groups=st.lists(
        st.tuples(
            st.none() | st.integers(1, 4), st.lists(st.integers(0, 3), min_size=CHUNKS, max_size=CHUNKS)
        ),
        min_size=1,
        max_size=3,
    ),
    start=st.integers(FIRST, FIRST + CHUNKS),
    limit=st.integers(0, FIRST + CHUNKS + 2),
)
def test_a_hit_is_the_longest_length_that_every_group_can_supply(groups, start, limit):
    needs = {number: GroupRequirement([], window) for number, (window, _) in enumerate(groups)}
    table = {number: np.array(tiers, np.uint8) for number, (_, tiers) in enumerate(groups)}
    found = LookupResult(needs, FIRST, table, True, ("near", "far"))  # The third has gone since it answered.

    def read(end):
        return [
            tiers[chunk - FIRST]
            for window, tiers in groups
            for chunk in range(start, end)
            if window is None or chunk >= end - window
        ]

    ends = [end for end in range(start + 1, min(limit, FIRST + CHUNKS) + 1) if all(read(end))]
    assert found.longest(start, limit) == max(ends, default=start)
    assert found.longest(start, limit, 1) == max((end for end in ends if max(read(end)) == 1), default=start)
