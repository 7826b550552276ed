"""The socket's path, and the lock file beside it that allows one server at a time."""

import fcntl
import grp
import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from kvpool.errors import ConfigError
from kvpool.server.settings import LocalSettings, default_socket

_MAX_ADDRESS_BYTES = 107


def with_suffix_added(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def check_directory(path: Path) -> None:
    """Raises unless the default directory is this user's alone, since anyone can create it."""
    if path != default_socket():
        return
    with suppress(FileExistsError):
        path.parent.mkdir(0o700)
    found = path.parent.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise ConfigError(
            f"{path.parent} is not a directory that only this user can change. "
            "Remove it, or set local.socket to another path."
        )


def pool_id(path: Path) -> str:
    """Returns an id of the socket that is equal in every container that mounts its directory."""
    path = Path(os.path.realpath(path))
    directory = next(parent for parent in path.parents if os.path.exists(parent))
    found = directory.stat()
    try:
        host = Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        host = socket.gethostname()
    name = os.fsencode(f"{host} {found.st_dev} {found.st_ino} {path.relative_to(directory)}")
    return xxhash.xxh3_64_hexdigest(name)


def inode_of(path: Path) -> tuple[int, int] | None:
    """Returns the device and inode of a path, or None if it has gone."""
    try:
        found = path.lstat()
    except OSError:
        return None
    return found.st_dev, found.st_ino


def prepare(settings: LocalSettings) -> None:
    """Makes the socket's directory, or raises if no server could listen there."""
    path = settings.socket
    if settings.socket_group is not None:
        _group_id(settings.socket_group)
    try:
        check_directory(path)
        path.parent.mkdir(0o755, parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            if not stat.S_ISSOCK(path.lstat().st_mode):
                raise ConfigError(f"local.socket: {path} exists and is not a socket. Choose another path.")
    except OSError as error:
        raise _unusable(path, error) from None


def take_lock(settings: LocalSettings) -> int | None:
    """Returns the locked descriptor, which a server keeps until it exits, or None if another has it."""
    path = settings.socket
    prepare(settings)
    try:
        lock = os.open(with_suffix_added(path, ".lock"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise _unusable(path, error) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        return None
    return lock


def listen(settings: LocalSettings) -> socket.socket:
    """Binds the socket in place of a dead server's. The caller holds the lock."""
    path = settings.socket
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.unlink(missing_ok=True)
        with _address(path) as address:
            listener.bind(address)
        if settings.socket_group is not None:
            os.chown(path, -1, _group_id(settings.socket_group))
        path.chmod(int(settings.socket_mode, 8))
        # Nobody can connect before this, so the permissions hold from the first client on.
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        raise _unusable(path, error) from None
    return listener


def connect(path: Path) -> socket.socket:
    """Connects without waiting. Raises `BlockingIOError` if the server's backlog is full."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        with _address(path) as address:
            connection.connect(address)
    except OSError:
        connection.close()
        raise
    return connection


def is_listening(path: Path) -> bool:
    try:
        connect(path).close()
    except OSError as error:
        return isinstance(error, BlockingIOError | PermissionError)
    return True


@contextmanager
def _address(path: Path) -> Iterator[str]:
    """Yields an address for the path, through /proc if the path is too long for a socket address."""
    if len(os.fsencode(path)) <= _MAX_ADDRESS_BYTES:
        yield str(path)
        return
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def _group_id(group: str) -> int:
    try:
        return int(group) if group.isdecimal() and int(group) < 2**32 else grp.getgrnam(group).gr_gid
    except (KeyError, ValueError):
        raise ConfigError(f"local.socket_group: there is no group called {group!r}.") from None


def _unusable(path: Path, error: OSError) -> ConfigError:
    cause = "its directory is a file" if isinstance(error, FileExistsError) else error.strerror
    return ConfigError(f"local.socket: cannot serve at {path}: {cause}. Choose another path.")
