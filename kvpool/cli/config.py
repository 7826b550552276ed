"""`kvpool config`."""

import json

import yaml

from kvpool.cli.options import AsJson, ConfigFile
from kvpool.config import load_settings


def config(file: ConfigFile = None, as_json: AsJson = False) -> None:
    """Print the file's settings and the defaults, with sizes in bytes and secrets hidden."""
    shown = load_settings(file).shown()
    print(json.dumps(shown, indent=2) if as_json else yaml.safe_dump(shown, sort_keys=False).rstrip())
