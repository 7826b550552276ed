"""Installs the peers that the environment lacks into the cache directory, and changes nothing else."""

import hashlib
import subprocess
import sys
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from benchmarks.serving import ServerError
from tests.support.cache import cached_directory


def provide(module: str, requirements: Sequence[str]) -> list[Path]:
    """Makes a module importable in this process. Returns what other processes need on their path for it."""

    def install(directory: Path) -> None:
        print(f"Installing {requirements[0]} into the cache directory.", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", str(directory)]
        result = subprocess.run([*command, *requirements], capture_output=True, text=True)
        if result.returncode:
            raise ServerError(f"it could not be installed: {result.stderr.strip().splitlines()[-1]}")

    recipe = hashlib.sha256(repr((requirements, sys.implementation.cache_tag)).encode()).hexdigest()[:8]
    name = f"{module}-{recipe}"
    if (found := find_spec(module)) and name not in str(found.origin):
        return []
    directory = cached_directory(name, install)
    if not found:
        sys.path.append(str(directory))
    return [directory]
