"""`kvpool clear`."""

import json
import sys
from typing import Annotated, Any

import typer

from kvpool.admin.operations import ClearData
from kvpool.cli.options import AsJson, ConfigFile, Server, reach_pool
from kvpool.cli.output import working
from kvpool.errors import ConfigError, KVPoolError
from kvpool.tools.clear import check_one_target

Name = Annotated[
    str | None,
    typer.Argument(help="An id from `kvpool explain`, its first digits, a tag or a model's name."),
]
Tenant = Annotated[
    list[str] | None,
    typer.Option(metavar="SALT", help="Erase what requests with this cache_salt have stored."),
]
All = Annotated[bool, typer.Option("--all", help="Erase every model and tenant.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def clear(
    namespace: Name = None,
    file: ConfigFile = None,
    yes: Yes = False,
    as_json: AsJson = False,
    tenant: Tenant = None,
    everything: All = False,
    server: Server = None,
) -> None:
    """Erase a model's namespaces, a tenant or everything, on every tier and node. It asks first."""
    if tenant and len(tenant) > 1:
        raise ConfigError("Nothing was cleared. Give one --tenant at a time.")
    salt = tenant[0] if tenant else None
    check_one_target(namespace, salt, everything)
    with reach_pool(file, server, may_start=True) as pool:
        if not yes and not (sys.stdin and sys.stdin.isatty()):
            raise ConfigError("Nothing was cleared: there is no terminal to ask on. Pass --yes to go ahead.")
        with working("Reading the pool's records"):
            plan = pool.run(ClearData(namespace, salt, everything, dry_run=True))
        if not yes:
            question = f"Drop {plan['target']} from {plan['pool']}, and from all that share its stores?"
            print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise KVPoolError("Nothing was cleared.")
        with working(f"Clearing {plan['target']}"):
            report = pool.run(ClearData(namespace, salt, everything))
    print(json.dumps(report) if as_json else _text(report, plan["target"]))
    if problems := report.get("problems"):
        listed = "".join(f"\n  {where}: {problem}" for where, problem in problems.items())
        raise KVPoolError(f"The erasure is not complete. Mend this, and run the command again.{listed}")


def _text(report: dict[str, Any], title: str) -> str:
    tiers = ", ".join(report["tiers"])
    lines = (
        [f"Removed {report['removed']:,} objects of {title} from {tiers}."]
        if tiers
        else ["No tier is erased."]
    )
    lines += [f"The node {node} has erased its own copies." for node in report.get("nodes", ())]
    if set(report["tiers"]) - {"memory"}:
        lines.append("A node that shares one of these stores and is down erases its copies when it starts.")
    return "\n".join([*lines, *report.get("warnings", ())])
