"""`kvpool record`."""

import gzip
import json
import secrets
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from kvpool.admin.operations import PoolAccess, ReadRequests
from kvpool.cli.options import AsJson, ConfigFile, Server, reach_pool
from kvpool.cli.output import working
from kvpool.errors import ConfigError, KVPoolError, StoreError

_POLL_SECONDS = 0.25
"""Longer than an engine keeps a report, so that the last poll has all that ended before the signal."""
_CATCH_UP_SECONDS = 10.0
"""A recorder that is behind still notices a signal this often."""


def record(
    trace: Annotated[Path, typer.Argument(help="The file to write. With .gz it is compressed.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what the file holds.")] = False,
    file: ConfigFile = None,
    as_json: AsJson = False,
    server: Server = None,
) -> None:
    """Write this node's requests, without text or salts, as a trace for `simulate`, until Ctrl-C."""
    signals: list[int] = []
    with reach_pool(file, server) as pool:
        recording = _Recording(pool)
        with closing(_TraceFile(trace, overwrite)) as output:
            for number in signal.SIGINT, signal.SIGTERM:
                signal.signal(number, lambda number, _: signals.append(number))
            print(f"Recording to {trace}. Ctrl-C ends it.", file=sys.stderr, flush=True)
            with working("Recording"):
                is_last = False
                while not is_last:
                    is_last = bool(signals)
                    time.sleep(_POLL_SECONDS)
                    recording.catch_up(output, time.monotonic() + _CATCH_UP_SECONDS)
    lost = recording.lost + recording.waiting
    if as_json:
        print(json.dumps({"file": str(trace), "requests": recording.requests, "lost": lost}))
        return
    print(f"Recorded {recording.requests:,} requests, and lost {f'{lost:,}' if lost else 'none'}.")
    if recording.requests:
        print(f"Replay them with: kvpool simulate {shlex.quote(str(trace))}")
    else:
        print("An engine reports a request when it ends. One with kvpool 0.1.0 reports none.")


class _TraceFile:
    """A file that ends with a whole line after each write, even if the disk fills up."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._path, self._size = path, 0
        try:
            if not overwrite and path.is_file() and path.stat().st_size:
                raise ConfigError(f"{path} exists. Give another name, or --overwrite.")
            self._file = path.open("wb", buffering=0)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None

    def write(self, lines: Sequence[dict[str, Any]]) -> None:
        data = msgspec.json.Encoder().encode_lines(lines)
        if self._path.suffix == ".gz":
            data = gzip.compress(data, compresslevel=6)  # A file of several such parts is a gzip file too.
        try:
            rest = memoryview(data)
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise KVPoolError(
                f"Cannot write {self._path}: {error.strerror}. It keeps the requests until then."
            ) from None
        self._size += len(data)

    def close(self) -> None:
        self._file.close()


class _Recording:
    """Follows the server's log from now on, through any restart of the server."""

    def __init__(self, pool: PoolAccess) -> None:
        self.requests = self.lost = self.waiting = 0
        self._pool, self._secret = pool, secrets.token_hex(32)
        start = pool.run(ReadRequests(self._secret))
        self._cursor, self._started = start["cursor"], time.monotonic()
        self._shift = -start["now"]
        """From the server's timestamps to the trace's."""
        self._latest = 0
        self._is_connected = True

    def catch_up(self, output: _TraceFile, deadline: float) -> None:
        """Writes what the server has logged since the last call, or as much as there is time for."""
        while (part := self._read()) is not None:
            if part["cursor"]["log"] != self._cursor["log"]:
                self._shift = round(1000 * (time.monotonic() - self._started)) - part["now"]
            for line in part["requests"]:
                line["timestamp"] = self._latest = max(line["timestamp"] + self._shift, self._latest)
            if part["requests"]:
                output.write(part["requests"])
            self._cursor, self.waiting = part["cursor"], part["waiting"]
            self.requests += sum(line["input_length"] > 0 for line in part["requests"])
            if part["lost"]:
                self.lost += part["lost"]
                _warn(f"{part['lost']:,} requests are lost: this command or the node server fell behind.")
            if not self.waiting or time.monotonic() > deadline:
                return

    def _read(self) -> dict[str, Any] | None:
        was_connected, self._is_connected = self._is_connected, True
        try:
            return self._pool.run(ReadRequests(self._secret, self._cursor))
        except StoreError as error:
            self._is_connected = False
            if was_connected:
                _warn(f"{error} Requests may be lost until it answers again.")
            return None


def _warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr, flush=True)
