"""`python -m kvpool.testing [STORE] [-c FILE] [pytest's options]` runs the conformance suite on one store."""

import argparse
import json
import os
import sys

import pytest

from kvpool.config import load_settings
from kvpool.errors import ConfigError
from kvpool.testing import StoreConformance

VARIABLE = "KVPOOL_CONFORMANCE_SETTINGS"


class TestStore(StoreConformance):
    """The conformance tests, on the store that the command line names."""

    @pytest.fixture
    def settings(self) -> object:
        return json.loads(os.environ[VARIABLE])


def main() -> int:
    parser = argparse.ArgumentParser("python -m kvpool.testing", allow_abbrev=False)
    parser.add_argument("store", nargs="?", help="The store's name. Default: `backend` in the settings.")
    parser.add_argument("-c", "--config", help="The YAML settings file. Default: $KVPOOL_CONFIG.")
    arguments, rest = parser.parse_known_args()
    try:
        settings = load_settings(arguments.config, {"backend": arguments.store} if arguments.store else {})
    except ConfigError as error:
        parser.error(str(error))
    os.environ[VARIABLE] = json.dumps(settings.given)
    return pytest.main([__file__, "-p", "no:cacheprovider", "--import-mode=importlib", *rest])


if __name__ == "__main__":
    sys.exit(main())
