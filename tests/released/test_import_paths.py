"""Every module and class of 0.1.0 can still be imported from where it was, though only some were public."""

import ast
import importlib
import json
import re
import subprocess
import sys
import tarfile
from importlib.resources import files

import pytest

from tests.support.released_kvpool import ARCHIVE

DISSOLVED = {"kvpool.connector.context.Context", "kvpool.transfer.rank.Rank"}
"""These only bundled other objects, and their fields are now those of the classes that used them."""


def released_classes():
    """By module of the release, its classes."""
    found = {}
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            name = re.fullmatch(r"(?:backends/)?(kvpool.*?)(?:/__init__)?\.py", member.name)
            if name and not name[1].endswith("__main__"):
                body = ast.parse(archive.extractfile(member).read()).body
                classes = [node.name for node in body if isinstance(node, ast.ClassDef)]
                found[name[1].replace("/", ".")] = [each for each in classes if each[0] != "_"]
    return found


@pytest.mark.slow
def test_every_released_module_imports_and_has_its_classes():
    modules = released_classes()
    assert len(modules) > 130
    missing = {
        f"{module}.{name}"
        for module, classes in modules.items()
        for imported in [importlib.import_module(module)]
        for name in classes
        if not isinstance(getattr(imported, name, None), type)
    }
    assert missing == DISSOLVED


@pytest.mark.slow
def test_every_entry_of_the_table_leads_somewhere():
    table = json.loads(files("kvpool.utils").joinpath("released_paths.json").read_bytes())
    for module, homes in table.items():
        for name in homes.keys() - {"*"}:
            getattr(importlib.import_module(module), name)


def test_an_old_path_works_as_a_programs_first_import_and_gives_the_same_class():
    code = """
from kvpool_local.client import LocalStore
from kvpool.stats import Stats
import kvpool_backends.local, kvpool.utils.stats
assert LocalStore is kvpool_backends.local.LocalStore and Stats is kvpool.utils.stats.StatsRecorder
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_star_imports_and_imports_of_submodules_give_the_old_names():
    code = """
from kvpool_disk import *
from kvpool.stats import *
from kvpool_eviction import policy
from kvpool_disk import journal
from kvpool.backend import Client, Section
from kvpool.accelerator import Wave
DiskBackend, Stats, policy.Policy, journal.Journal, Wave.staged_runs, Wave.direct_runs
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_path_that_never_existed_is_still_an_error():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("kvpool.nothing")
    with pytest.raises(ImportError):
        from kvpool.stats import Nothing  # noqa: F401
