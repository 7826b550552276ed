"""The KV of a drafter such as EAGLE's, which SGLang keeps in a host pool of its own, beside the model's.

It is a second section under the model's chunk keys, and the namespace names the drafter. SGLang adds this
pool after the namespace is on record, so the record's layout lacks it, and no peer namespace can read it.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kvpool.keys import KEY_FORMAT, ChunkKey, make_shard_suffix
from kvpool.sglang.host_pool import HostPages
from kvpool.sglang.ranks import RankPart
from kvpool.sglang.transfers import GROUP, PageTransfers
from kvpool.store import Store, StoreContext
from kvpool.transfer import SectionShare
from kvpool.transfer.prefix import GroupRequirement, look_up

SECTION = 1


class DrafterPages:
    """One rank's part of the drafter's pages. Every rank saves its part, even if another has the same."""

    def __init__(self, runner: Any, config: Any, pool: Any, store: Store, context: StoreContext) -> None:
        """`runner` is the drafter's, and `config` is the `HiCacheStorageConfig` of the model."""
        pages, self._store = HostPages.of(pool, runner.kv_cache_dtype), store
        # A model with MLA may have a drafter with GQA.
        config = replace(config, is_mla_model=pages.is_mla, rank_replicated=None)
        part = RankPart.of(config, pages, runner.model_config.get_total_num_kv_heads(), None)
        size = pages.section.object_bytes
        suffixes = [
            make_shard_suffix(size, stage=part.stage, section=SECTION, shard=head, key_format=KEY_FORMAT)
            for head in part.heads
        ]
        share = SectionShare(pages.section, GROUP, suffixes, check=pages.finite_check(pool.layer_num))
        self.transfers = PageTransfers(store, share, context.settings, context.stats)

    def count_present(self, keys: Sequence[ChunkKey]) -> int:
        """Returns how many of the first chunks have this rank's part of the drafter's KV."""
        requirements = {GROUP: GroupRequirement(self.transfers.share.suffixes)}
        return look_up(self._store, requirements, 0, keys, ()).longest(0, len(keys))
