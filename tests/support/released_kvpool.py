"""Runs the released kvpool, 0.1.0, in place of the checkout's.

    with ReleasedEngine("llama", kv_transfer_config=connector(**disk)) as old:
        old.generate(tokens)
    with Engine("llama", kv_transfer_config=connector(**disk)) as new:
        check(new.generate(tokens), 192, tokens)

    with ReleasedProcess() as process:
        process.execute(lambda child: use_the_python_api())

    subprocess.run([*released_kvpool(), "serve", "-c", file])

The classes take the arguments of those in `tests.engine`. A function that is sent to one of them must import
kvpool in its own body, and use only what the release has. The processes that they start, such as workers and
node servers, run the release too.

A checkout may have no history, so the release's sources lie beside this file. This command made them:

    git archive 7ff2274 pyproject.toml CMakeLists.txt README.md LICENSE csrc kvpool backends \\
        | xz -9 >tests/support/kvpool-0.1.0.tar.xz
"""

import atexit
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

from tests.support.checkpoints import CACHE
from tests.support.harness import Engine
from tests.support.process import ROOT, Process

ARCHIVE = Path(__file__).with_name("kvpool-0.1.0.tar.xz")


@functools.cache
def installation(*, optimised):
    """The directory in which the release is installed. It is built once, and kept between runs."""
    digest = hashlib.sha256(ARCHIVE.read_bytes()).hexdigest()[:12]
    target = CACHE / f"released-{digest}-{sysconfig.get_config_var('SOABI')}{'-optimised' * optimised}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=CACHE) as sources:
                _build(Path(sources), optimised).rename(target)
    return target


def _build(sources, optimised):
    subprocess.run(["tar", "-xf", ARCHIVE, "-C", sources], check=True)
    options = [
        "--quiet",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target",
        sources / "installed",
    ]
    if not optimised:  # In one piece and without optimisation, it compiles in half the time.
        options += ["-Ccmake.define.CMAKE_UNITY_BUILD=ON", "-Ccmake.build-type=Plain"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, sources], check=True)
    return sources / "installed"


@functools.cache
def released_python(*, optimised):
    """The command of an interpreter that has the release, and borrows every other package from ours.

    Python runs no `.pth` file of a borrowed directory, which leaves out the editable install's import hook.
    Of two distributions with one name the first counts, which leaves out the checkout's entry points.
    """
    prefix = Path(tempfile.mkdtemp(prefix="kvpool-released-"))
    atexit.register(shutil.rmtree, prefix, ignore_errors=True)
    venv.create(prefix, symlinks=True)
    borrowed = [path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")]
    paths = [installation(optimised=optimised), ROOT, ROOT / "tests/platform", *borrowed]
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "released.pth").write_text("\n".join(map(str, paths)))
    return str(prefix / "bin/python"), "-P"  # Or the working directory would put the checkout first.


def released_kvpool():
    """The release's `kvpool` command."""
    return (*released_python(optimised=False), "-I", str(installation(optimised=False) / "bin/kvpool"))


class ReleasedProcess(Process):
    """A process in which `import kvpool` gives the release. The first of a run costs one import of vLLM."""

    optimised = False

    def python(self):
        return released_python(optimised=self.optimised)

    def __init__(self, env=None, netns=None, import_env=None):
        super().__init__(env, netns, {"PYTHONPATH": ""} | (import_env or {}))
        self.assert_released()

    def assert_released(self):
        """Fails if a module of kvpool's that the process has loaded, or its metadata, lies elsewhere."""

        def locations(child):
            import kvpool  # noqa: F401

            modules = [module for name, module in list(sys.modules.items()) if name.startswith("kvpool")]
            metadata = importlib.metadata.distribution("kvpool").locate_file("")
            return [str(metadata), *(module.__file__ for module in modules)]

        release = installation(optimised=self.optimised)
        foreign = [path for path in self.execute(locations) if not Path(path).is_relative_to(release)]
        if foreign:
            self.kill()
            raise AssertionError(f"A process that should run the release has loaded {foreign}")


class ReleasedEngine(Engine, ReleasedProcess):
    """vLLM's `LLM` with the released connectors."""

    def ready(self):
        super().ready().assert_released()
        return self


class TimedReleasedEngine(ReleasedEngine):
    """The same with optimised native code, for benchmarks. The tests time nothing, and save that build."""

    optimised = not os.environ.get("ENGINES_SAVE_CPU")
