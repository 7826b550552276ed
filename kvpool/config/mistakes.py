"""Warns of settings that are valid, and probably not what was meant."""

import os
from collections.abc import Iterator

from kvpool.config.settings import Settings
from kvpool.config.values import spell
from kvpool.utils import plugins
from kvpool.utils.log import RateLimitedLogger

log = RateLimitedLogger(__name__)


def warn_of_mistakes(settings: Settings) -> None:
    for find in (_unused_sections, _unread_variables, _milliseconds_as_seconds):
        for warning in find(settings):
            log.warning_once("%s", warning)


def warn_of_unused_cluster(settings: Settings) -> None:
    """For a node server that starts without --join. Until then, a cluster's section may yet be used."""
    for warning in _unused_sections(settings, may_join=False):
        log.warning_once("%s", warning)


def _unused_sections(settings: Settings, may_join: bool = True) -> Iterator[str]:
    backend = settings.backend
    in_use = [name for name in (backend, *settings.tiers_below) if name != "local"]
    for name in plugins.installed("stores"):
        # A command's --socket makes a `local` section whatever the backend is.
        written = {spell(key) for key, value in (settings.given.get(name) or {}).items() if value is not None}
        if name == backend or name in in_use or not written - {"socket"}:
            continue
        tiers = in_use if name == "local" else [*in_use, name] if backend == "local" else [name, *in_use]
        remedy = "`backend: local` and " * (backend != "local") + f"`local: {{tiers: [{', '.join(tiers)}]}}`"
        if name in plugins.installed("clusters") and backend == "local":
            if may_join:
                continue
            remedy += ", or run `kvpool serve --join HOST`"
        cause = "local.tiers does not name it" if backend == "local" else f"the backend is {backend}"
        yield f"The `{name}` section is not used, because {cause}. To use it, set {remedy}."


def _unread_variables(settings: Settings) -> Iterator[str]:
    """Finds variables that are named after a setting, as other caches read them."""
    keys = {key.upper(): key for key in Settings.model_fields}
    for store in (settings.backend, *settings.tiers_below):
        for key in type(settings.section(store)).model_fields:
            keys[f"{store}_{key}".upper()] = f"{store}.{key}"
    given = str(settings.given)
    for name, key in keys.items():
        if (text := os.environ.get(variable := f"KVPOOL_{name}")) and text not in given:
            yield f"kvpool does not read {variable}. To use it, give {key} the value ${{{variable}}}."


def _milliseconds_as_seconds(settings: Settings) -> Iterator[str]:
    written = settings.given.get("lookup_timeout")
    if settings.lookup_timeout >= 100 and str(written)[-1].isdigit():
        number = f"{settings.lookup_timeout:g}"
        yield f"lookup_timeout is {number} seconds; did you mean {number}ms? If not, write {number}s."
