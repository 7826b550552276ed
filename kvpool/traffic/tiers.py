"""Divides a hit among the tiers that gave it."""

from kvpool.transfer.prefix import LookupResult
from kvpool.utils.rounding import cdiv


def tokens_by_tier(found: LookupResult, loaded: range, chunk_tokens: int) -> dict[str, int]:
    """Gives each tier, nearest first, those of the `loaded` tokens by which it made the hit longer."""
    tokens, reached = {}, loaded.start
    first, end = loaded.start // chunk_tokens, cdiv(loaded.stop, chunk_tokens)
    for number, tier in enumerate(found.tier_names, 1):
        is_last = number == len(found.tier_names)
        reach = loaded.stop if is_last else min(found.longest(first, end, number) * chunk_tokens, loaded.stop)
        if reach > reached:
            tokens[tier], reached = reach - reached, reach
    return tokens
