"""What the tests download or build once, and keep between runs in `~/.cache/kvpool-tests`."""

import fcntl
import os
import tempfile
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvpool-tests"


def cached_directory(name, fill):
    """Returns the directory called `name`, which `fill(directory)` makes on first use.

    Processes that ask at the same time wait for one of them, and none ever sees it half made.
    """
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / name).exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
                draft = Path(scratch, name)
                draft.mkdir()
                fill(draft)
                draft.rename(CACHE / name)
    return CACHE / name
