"""What `kvpool clear` does: it erases a tenant, a model's namespaces or everything, and reports how far."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from kvpool.config import Settings
from kvpool.erasure import EVERYTHING
from kvpool.erasure.direct import erase_directly
from kvpool.erasure.log import poll_seconds
from kvpool.erasure.report import ErasureReport, TierOutcome
from kvpool.errors import ConfigError, StoreError, UnsupportedError
from kvpool.keys import KEY_FORMAT, NAMESPACE_BYTES, tenant_id
from kvpool.namespace.registry import NamespaceRecord, read_records
from kvpool.store import Medium, Store, capabilities_of
from kvpool.tools.namespaces import choose_namespaces, forget_namespaces, peers_left, title

OLD_SERVER = (
    "This node's server is from an earlier kvpool, so no other node or engine has heard of the erasure, and "
    "they may write the data back."
)
NOTHING_FOUND = (
    "Nothing was found here under that salt. --tenant takes the cache_salt exactly as requests send it, and "
    "not the id that `kvpool status` shows."
)


@dataclass(frozen=True)
class ClearTarget:
    """What a user has named, as erasures cover it."""

    scopes: list[bytes]
    title: str
    """What to call it in a message. It has no salt."""

    @property
    def namespaces(self) -> list[str]:
        return [scope.hex() for scope in self.scopes if len(scope) == NAMESPACE_BYTES]


def check_one_target(namespace: str | None, tenant: str | None, everything: bool) -> None:
    if (namespace is not None) + (tenant is not None) + everything != 1:
        raise ConfigError("Nothing was cleared. Give exactly one of a namespace, --tenant SALT and --all.")
    if tenant == "":
        raise ConfigError("Nothing was cleared: the salt is empty, and requests without one are no tenant's.")


def choose_target(store: Store, namespace: str | None, tenant: str | None) -> ClearTarget:
    """With neither a namespace nor a tenant, the target is everything."""
    if namespace is not None:
        chosen = choose_namespaces(store, namespace)
        return ClearTarget(list(map(bytes.fromhex, chosen.ids)), chosen.title)
    if tenant is not None:
        return ClearTarget([tenant_id(tenant)], f"tenant {tenant_id(tenant).hex()}")
    return ClearTarget([EVERYTHING], "every model and tenant")


def clear_target(store: Store, settings: Settings, target: ClearTarget) -> dict[str, Any]:
    """Erases the target, and returns a report as JSON data. The erasure is whole unless it has `problems`.

    `tiers` are those that are erased. A list or a mapping that would be empty is left out, other than that.
    """
    peers = peers_left(store, target.namespaces) if target.namespaces else []
    report, warnings = _erase(store, settings, target)
    problems = {each.name: each.problem for each in report.tiers if each.problem}
    problems |= {f"node {each.node}": each.problem for each in report.nodes if each.problem}
    warnings += [
        f"Its engines still hit on {title(peer)}. Give the model's name to clear all that share."
        for peer in peers
    ]
    removed = max(each.removed for each in report.tiers)  # The tiers hold copies.
    if "tenant" in _name(target) and not (removed or problems):
        warnings.append(NOTHING_FOUND)
    untold: list[NamespaceRecord] = []
    with suppress(StoreError):  # A tier that is down is among the problems.
        if "tenant" in _name(target):
            untold = list(filter(_may_hide_tenants, read_records(store)))
        elif not problems:  # While anything is left its record stays, for the command to be given again.
            _forget_records(store, target)
    warnings += [
        f"The keys of {title(record)} name no tenant, so it was left as it is. It holds "
        f"{'KV from kvpool 0.1.0' if record.kind == 'KV' else 'encodings of media'}, and some may be this "
        f"tenant's. To erase it too, run `kvpool clear {record.id}`."
        for record in untold
    ]
    optional = {
        "namespaces": target.namespaces if len(target.namespaces) > 1 else [],
        "peers": [each.id for each in peers],
        "nodes": [each.node for each in report.nodes if not each.problem],
        "without_tenants": [each.id for each in untold],
        "warnings": warnings,
        "problems": problems,
    }
    return {
        **_name(target),
        "removed": removed,
        "tiers": [each.name for each in report.tiers if not each.problem],
        **{name: value for name, value in optional.items() if value},
    }


def _name(target: ClearTarget) -> dict[str, Any]:
    if target.namespaces:
        return {"namespace": target.namespaces[0]}
    return {"all": True} if target.scopes == [EVERYTHING] else {"tenant": target.scopes[0].hex()}


def _erase(store: Store, settings: Settings, target: ClearTarget) -> tuple[ErasureReport, list[str]]:
    """Returns the report, and any warning."""
    if capabilities_of(settings).medium is not Medium.MEMORY:
        return erase_directly(store, target.scopes, poll_seconds(settings, settings.backend)), []
    try:
        return msgspec.convert(store.call("erase", {"scopes": target.scopes}), ErasureReport), []
    except UnsupportedError as error:
        if not target.namespaces:
            raise UnsupportedError(f"Nothing was cleared. {error}") from None
    removed = sum(map(store.clear, target.scopes))
    return ErasureReport([TierOutcome(name, removed) for name in store.tiers]), [OLD_SERVER]


def _forget_records(store: Store, target: ClearTarget) -> None:
    """After `--all`, the commands on prompts go on working. A record has nothing of any prompt."""
    if target.namespaces:
        return forget_namespaces(store, target.namespaces)
    records = read_records(store)
    forget_namespaces(store, [each.id for each in records], {each.id for each in records if each.sharing})


def _may_hide_tenants(record: NamespaceRecord) -> bool:
    return record.key_format != KEY_FORMAT and record.kind in ("KV", "encodings")
