"""The Python files of a published release, unpacked and cached, for a test to put on `PYTHONPATH`.

    Engine(import_env={"PYTHONPATH": unpacked("vllm", "0.30.0")})

The release's metadata comes along, so its version and its entry points are found before the installed ones.
Its requirements are not installed.
"""

import fnmatch
import hashlib
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from tests.support.cache import cached_directory

SOURCE_FILES = ("*.py", "*.json", "*.yaml", "*.jinja", "*-info/*")
# The Python files are the same for every platform, so every machine takes the one wheel that always exists.
WHEEL_OPTIONS = [
    "--only-binary=:all:",
    "--python-version=3.12",
    *(f"--platform=manylinux_2_{glibc}_x86_64" for glibc in range(17, 40)),
]


def unpacked(package, version, *, also=(), setup_environment=None):
    """Returns the directory with the release's files. `also` has patterns for further files to keep.

    For a release without a wheel, `setup_environment` has the variables that its `setup.py` needs to tell pip
    its metadata. Nothing is compiled.
    """

    def wanted(name, own_prefix=""):
        """A source distribution also has tests and tools, which must stay off the path."""
        patterns = [*(own_prefix + pattern for pattern in SOURCE_FILES), *also]
        return any(fnmatch.fnmatch(name, pattern) for pattern in patterns)

    def fill(directory):
        with tempfile.TemporaryDirectory() as downloads:
            archive = _download(f"{package}=={version}", Path(downloads), setup_environment)
            if archive.suffix == ".whl":
                with zipfile.ZipFile(archive) as wheel:
                    wheel.extractall(directory, filter(wanted, wheel.namelist()))
                return
            with tarfile.open(archive) as source:
                for member in source:
                    member.name = member.name.partition("/")[2]
                    if member.isfile() and wanted(member.name, package.replace("-", "_")):
                        file = (directory / member.name).resolve()
                        assert file.is_relative_to(directory.resolve()), f"{member.name} leaves the archive"
                        file.parent.mkdir(parents=True, exist_ok=True)
                        file.write_bytes(source.extractfile(member).read())  # 3.11.2 has no `filter="data"`.

    recipe = hashlib.sha256(repr((SOURCE_FILES, also)).encode()).hexdigest()[:8]
    return cached_directory(f"{package}-{version}-{recipe}", fill)


def _download(requirement, directory, setup_environment):
    options = WHEEL_OPTIONS if setup_environment is None else ["--no-binary=:all:", "--no-build-isolation"]
    result = subprocess.run(
        [sys.executable, "-m", "pip", "download", "--no-deps", "--dest", directory, *options, requirement],
        env=os.environ | (setup_environment or {}),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        raise RuntimeError(f"pip could not download {requirement}:\n{result.stderr[-3000:]}")
    (archive,) = directory.iterdir()
    return archive
