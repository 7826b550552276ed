"""Looks up, prefetches, pins, unpins and forgets a prompt.

`tenant` is its `cache_salt`. `model` is a name, a tag or a namespace id, where the pool has several models.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kvpool.errors import ConfigError, StoreError, UnsupportedError
from kvpool.keys import Key
from kvpool.namespace.registry import REWRITE_SECONDS
from kvpool.server.pins import PinnedPrompt
from kvpool.server.removal_plan import StoredPrompt, keys_in, plan_removal
from kvpool.store import Store
from kvpool.tools.prompts.model import PooledModel, find_model
from kvpool.tools.prompts.search import MAX_TOKENS, PromptSearch, Tokens, checked_tokens

Report = dict[str, Any]
TokenIds = Sequence[int] | Tokens
ModelName = str | PooledModel | None

_PREFETCH_KEYS = 2**17


def lookup(store: Store, tokens: TokenIds, tenant: str | None = None, model: ModelName = None) -> Report:
    """Reports how many of a prompt's tokens an engine would load, and from where."""
    return _NamedPrompt(store, tokens, tenant, model).report()


def prefetch(store: Store, tokens: TokenIds, tenant: str | None = None, model: ModelName = None) -> Report:
    """Brings what the tiers have of a prompt into the node server's memory, and reports as `lookup` does."""
    prompt = _NamedPrompt(store, tokens, tenant, model)
    problem = _fetch(store, [key for search in prompt.current() for key in search.keys_to_load()])
    return prompt.report() | {"problem": problem}


def pin(
    store: Store, tokens: TokenIds, tenant: str | None = None, model: ModelName = None, label: str = ""
) -> Report:
    """Keeps a prompt in the node server's memory: what is pooled now, and the rest once it is computed."""
    prompt = _NamedPrompt(store, tokens, tenant, model)
    searches = prompt.current()
    if not (keys := list(dict.fromkeys(key for search in searches for key in search.keys_to_pin()))):
        raise ConfigError(
            f"The prompt is too short to pin: it has {len(prompt.tokens)} tokens, and the pool keeps whole "
            f"chunks of {searches[0].chunk_tokens}."
        )
    label = label.encode(errors="replace").decode()[-200:]
    pinned = PinnedPrompt(b"".join(keys), prompt.id, label, prompt.model.name, len(prompt.tokens))
    answer: Report = store.call("pin", pinned)
    problem = _fetch(store, keys)
    return prompt.report() | answer | {"id": prompt.id, "problem": problem}


def unpin(store: Store, tokens: TokenIds, tenant: str | None = None, model: ModelName = None) -> Report:
    """Ends a prompt's pin. The prompt stays pooled until it is evicted."""
    return unpin_by_id(store, _NamedPrompt(store, tokens, tenant, model).id)


def unpin_by_id(store: Store, pin_id: str) -> Report:
    if not re.fullmatch("[0-9a-f]{12}", pin_id := pin_id.strip().lower()):
        raise ConfigError("A pin's id has 12 hexadecimal digits. `kvpool pin --list` shows them.")
    return {"id": pin_id, **store.call("unpin", {"id": pin_id})}


def list_pins(store: Store) -> Report:
    return dict(store.call("pins"))


def forget(
    store: Store,
    tokens: TokenIds,
    tenant: str | None = None,
    model: ModelName = None,
    keep: int | None = None,
) -> Report:
    """Removes a prompt and all that continues it from every tier, but not a head that other prompts share.

    With `keep`, exactly the chunks within so many leading tokens stay.
    """
    if keep is not None and not 0 <= keep <= MAX_TOKENS:
        raise ConfigError(f"The number of tokens to keep must be from 0 to {MAX_TOKENS:,}.")
    prompt = _NamedPrompt(store, tokens, tenant, model)
    before, was_pinned = prompt.report(), False
    with suppress(UnsupportedError):
        was_pinned = unpin_by_id(store, prompt.id)["was_pinned"]
    families = [
        [PromptSearch(prompt.model, each, prompt.tokens, prompt.salt) for each in family]
        for family in prompt.model.families
    ]
    try:
        plans = [_remove(store, searches, keep) for searches in families]
    except StoreError as error:
        if was_pinned:
            raise StoreError(f"{str(error).rstrip('.')}. The prompt is no longer pinned.") from None
        raise
    most_kept = max(plans, key=lambda plan: plan["kept_tokens"])
    return prompt.report() | {
        "tokens_before": before["prefix_tokens"],
        "kept_tokens": most_kept["kept_tokens"],
        "kept_whole": most_kept["kept_whole"],
        "last_branch": most_kept["last_branch"],
        "continuation_tokens": max(plan["continuation_tokens"] for plan in plans),
        "was_pinned": was_pinned,
        "tiers": list(store.tiers),
        "unlisted_tiers": sorted({tier for plan in plans for tier in plan["unlisted"]}),
    }


class _NamedPrompt:
    def __init__(self, store: Store, tokens: TokenIds, tenant: str | None, model: ModelName) -> None:
        self.tokens, self.salt = checked_tokens(tokens), tenant or ""
        self.model = model if isinstance(model, PooledModel) else find_model(store, model)

    @property
    def id(self) -> str:
        """The id of its pin, from which neither the salt nor a token can be read."""
        whose = json.dumps([self.model.name, self.model.records[0].facts.get("tag"), self.salt])
        return hashlib.blake2s(whose.encode() + self.tokens.tobytes(), digest_size=6).hexdigest()

    def current(self, searches: Sequence[PromptSearch] = ()) -> list[PromptSearch]:
        """Returns the searches in the namespaces that requests are likely to meet.

        Those are the ones in use on this node, or else those that have the prompt, or else the latest.
        """
        searches = searches or self._searches()
        recently = self.model.records[0].written - 2 * REWRITE_SECONDS
        return (
            [search for search in searches if search.record.id in self.model.in_use]
            or [search for search in searches if search.prefix_hit()]
            or [search for search in searches if search.record.written >= recently]
        )

    def report(self) -> Report:
        searches = self._searches()
        best = max(self.current(searches), key=PromptSearch.prefix_hit)
        namespaces = [self._describe(search) for search in searches]
        return {
            "model": self.model.name,
            "prompt_tokens": len(self.tokens),
            **self._describe(best),
            "namespaces": namespaces,
            "warnings": self.model.warnings,
        }

    def _searches(self) -> list[PromptSearch]:
        return [PromptSearch(self.model, record, self.tokens, self.salt) for record in self.model.records]

    def _describe(self, search: PromptSearch) -> Report:
        tiers = self.model.store.tiers
        reach = [search.hit(nearest) for nearest in range(len(tiers) + 1)]
        return {
            "namespace": search.record.id,
            "tokens": search.hit(),
            "prefix_tokens": search.prefix_hit(),
            "tokens_by_tier": {tier: reach[at + 1] - reach[at] for at, tier in enumerate(tiers)},
            "chunk_tokens": search.chunk_tokens,
            "pooled": search.is_pooled,
            "too_short": not search.chunk_keys,
        }


def _fetch(store: Store, keys: Sequence[Key]) -> str | None:
    """Has the node server fetch these objects, and returns why it stopped short, if it did."""
    for start in range(0, max(len(keys), 1), _PREFETCH_KEYS):
        answer = store.call("prefetch", {"keys": b"".join(keys[start : start + _PREFETCH_KEYS])})
        if answer["problem"]:
            return f"The node server did not fetch all of it: {answer['problem']}"
    return None


def _remove(store: Store, searches: Sequence[PromptSearch], keep: int | None) -> Report:
    """Removes a prompt from namespaces that read each other."""
    tails = {search: search.tails() for search in searches}
    prompts = [
        StoredPrompt(
            each.chunk_keys,
            each.suffixes,
            each.chunk_tokens,
            each.keyed_tokens % each.chunk_tokens > 0,
            list(tails[each].values()),
        )
        for each in searches
        if each.chunk_keys
    ]
    report = _remove_chunks(store, prompts, keep)
    # A tail's block has later tokens too, so it goes with the chunk in which it lies.
    keys = [
        tail + suffix
        for each in searches
        for end, tail in tails[each].items()
        if end // each.chunk_tokens >= report["kept_tokens"] // each.chunk_tokens
        for suffix in each.suffixes
    ]
    if keys:
        store.remove(keys)
    return report


def _remove_chunks(store: Store, prompts: Sequence[StoredPrompt], keep: int | None) -> Report:
    with suppress(UnsupportedError):
        return dict(store.call("forget", {"prompts": prompts, "keep": keep}))
    stored = keys_in([prompt.namespace for prompt in prompts], store)
    plan = plan_removal(prompts, stored or b"", keep=keep)
    store.remove(plan.keys[::-1])  # Tails first, so that a removal which is cut short leaves no orphan.
    return plan.as_json() | {"unlisted": list(store.tiers) if stored is None else []}
