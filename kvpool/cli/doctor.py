"""`kvpool doctor`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.cli.output import working

Device = Annotated[
    str | None, typer.Option(help="A torch device, such as cuda:1. Default: the accelerator, else cpu.")
]


def doctor(file: ConfigFile = None, device: Device = None, as_json: AsJson = False) -> None:
    """Check versions, settings and the device, and make a round trip through every configured tier."""
    from kvpool.tools.doctor import run_checks

    checks = []
    for check in run_checks(file, device, working):
        checks.append(check)
        if not as_json:
            print(f"{check.status:<8}{check.name}: {check.detail}", flush=True)
            if check.remedy:
                print(f"{'':<8}{check.remedy}", flush=True)
    failed = [check.name for check in checks if check.status == "failed"]
    if as_json:
        print(json.dumps({"ok": not failed, "checks": [asdict(check) for check in checks]}, indent=2))
    raise typer.Exit(2 if "settings" in failed else 1 if failed else 0)
