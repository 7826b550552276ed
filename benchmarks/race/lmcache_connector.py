"""LMCache's connector, after three names that it needs and vLLM 0.35 has dropped are put back.

They are right for models with full attention only. A vLLM that still has them is left as it is.
"""

from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import CachedRequestData

if not hasattr(kv_cache_interface, "get_kv_cache_spec_kind"):
    kv_cache_interface.get_kv_cache_spec_kind = lambda _: kv_cache_interface.KVCacheSpecKind.FULL_ATTENTION
    kv_cache_interface.KVCacheGroup.kv_cache_spec = property(lambda group: group.distinct_specs[0])
    CachedRequestData.resumed_req_ids = frozenset()

from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector

__all__ = ["LMCacheMPConnector"]
