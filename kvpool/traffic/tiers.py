"""Divides a hit among the tiers that gave it."""

from kvpool.transfer.prefix import LookupResult


def tokens_by_tier(found: LookupResult, loaded: range, chunk_tokens: int) -> dict[str, int]:
    """Gives each tier, nearest first, those of the `loaded` tokens by which it made the hit longer.

    A partial chunk at the end goes with the chunk before it.
    """
    tokens, reached = {}, loaded.start
    first, end = loaded.start // chunk_tokens, loaded.stop // chunk_tokens
    for number, tier in enumerate(found.tier_names, 1):
        boundary = found.longest(first, end, number) if number < len(found.tier_names) else end
        reach = loaded.stop if boundary == end else boundary * chunk_tokens
        if reach > reached:
            tokens[tier], reached = reach - reached, reach
    return tokens
