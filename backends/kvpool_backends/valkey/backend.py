"""The Valkey backend: the commands that look up, write, read and remove an object in either of its forms."""

import math
import re
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

from kvpool import config
from kvpool.backend import Backend, GetResult, hide_secrets, prefix_of
from kvpool.config import format_size
from kvpool.keys import NAMESPACE_BYTES, TABLE, Key, size_of, tenant_of
from kvpool.store import Role, StoreCapabilities, StoreContext, StoreInfo
from kvpool_backends.valkey.dialer import Dialer
from kvpool_backends.valkey.forms import (
    body_length,
    date_name,
    key_in,
    piece_names,
    stands_for_object,
    whole_name,
)
from kvpool_backends.valkey.resp import Command, ErrorReply, ValueTooLongError, checked, encode, info_fields
from kvpool_backends.valkey.settings import ValkeySettings
from kvpool_backends.valkey.survey import ServerSurvey, survey
from kvpool_backends.valkey.topology import SLOTS as SLOTS  # Release 0.1.0 had it here.
from kvpool_backends.valkey.topology import Topology

REMEDY = (
    "Check that the server runs at valkey.url, that the password is right, that TLS is on for "
    "valkeys:// alone, and that its maxmemory-policy evicts."
)
KEY_ERRORS = ("ASK", "TRYAGAIN", "OOM", "WRONGTYPE", "EXECABORT")
"""Error replies that concern one key. Any other, such as MOVED or READONLY, calls for a new connection."""
HEADER_BYTES = 64
"""By how much a value is longer than its key says."""
NODE_SERVER_CONCURRENCY = 32
MULTI, EXEC = encode(b"MULTI"), encode(b"EXEC")
ANY_NAMESPACE = prefix_of(bytes(NAMESPACE_BYTES)).replace("00", "??")
UNDATED_SWEEP_SECONDS = 3600.0
"""The server drops a dated object by itself. A scan for those that have no date can be rare."""


class ValkeyBackend(Backend):
    """Stores objects in Valkey or Redis: one server, a cluster, or the primary behind Sentinel."""

    name = "valkey"
    Settings = ValkeySettings
    settings: ValkeySettings

    concurrency = 8
    keeps_dates = True

    def __init__(self, client: StoreContext) -> None:
        super().__init__(client)
        self._dialer = Dialer(self.settings, client.settings.timeout)
        self._topology = Topology(self.settings, self._dialer)
        self._survey = ServerSurvey()
        expiry = self.settings.expiry
        self._expiry_ms = b"%d" % round(1000 * expiry) if expiry else b""
        self._retention = client.settings.retention
        self._expires = bool(expiry or self._retention)
        self._swept_at = -math.inf
        self._refusal = super().why_refused()
        if client.node_memory is not None:
            self.concurrency = NODE_SERVER_CONCURRENCY

    @classmethod
    def capabilities(cls, settings: config.Settings) -> StoreCapabilities:
        return StoreCapabilities(remedy=REMEDY)

    def connect(self) -> None:
        self._topology.discover()
        self._survey = survey(self._topology.nodes, self._expires)

    def disconnect(self) -> None:
        self._topology.close()

    def exists(self, keys: Sequence[Key]) -> list[bool]:
        # TOUCH counts as a use. Otherwise the objects behind a gap, which are neither loaded nor saved again,
        # would be evicted just after the gap is filled, and so would a prefix that a faster cache serves.
        is_use = self.client.role is not Role.TOOL and b"TOUCH" not in self._survey.denied
        verb = b"TOUCH" if is_use else b"EXISTS"
        names, reads_split = list(map(whole_name, keys)), self._survey.reads_split
        may_be_split = [reads_split and body_length(HEADER_BYTES + size_of(key)) for key in keys]
        commands = [
            [encode(verb, name, *piece_names(name)) if split else encode(verb, name)]
            for name, split in zip(names, may_be_split, strict=True)
        ]
        counts = [reply if type(reply) is int else 0 for (reply,) in self._run(names, commands)]
        # One name of three is a whole object, or a piece whose other half was evicted.
        if unsure := [index for index, count in enumerate(counts) if count == 1 and may_be_split[index]]:
            asked = [names[index] for index in unsure]
            replies = self._run(asked, [[encode(verb, name)] for name in asked])
            for index, (reply,) in zip(unsure, replies, strict=True):
                counts[index] = reply == 1
        return list(map(bool, counts))

    def put(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[bool]:
        names = list(map(whole_name, keys))
        commands = [self._write_commands(*each, self._expiry_ms) for each in zip(names, buffers, strict=True)]
        return self._write(names, commands, buffers)

    def put_dated(
        self, keys: Sequence[Key], buffers: Sequence[memoryview], written: Sequence[float]
    ) -> list[bool]:
        names = list(map(whole_name, keys))
        return self._write(names, list(map(self._dated_write_commands, names, buffers, written)), buffers)

    def written_at(self, keys: Sequence[Key]) -> list[float | None]:
        present = list(compress(keys, self.exists(keys)))
        dates = dict(zip(present, self._dates(present), strict=True))
        return list(map(dates.get, keys))

    def remove_older(self, cutoff: float) -> None:
        def old_ones(names: list[bytes]) -> list[bytes]:
            keys = {name: key for name in names if (key := key_in(name)) and not key.startswith(TABLE)}
            dates = self._dates(list(keys.values()))
            return [name for name, date in zip(keys, dates, strict=True) if (date or 0) <= cutoff]

        # With `expiry`, each read moves an object's end, and may move it past `max_age`.
        if self._expiry_ms or time.monotonic() >= self._swept_at + UNDATED_SWEEP_SECONDS:
            self._remove_matching(f"{ANY_NAMESPACE}*", old_ones)
            self._swept_at = time.monotonic()

    def why_refused(self) -> str:
        return self._refusal

    def get(self, keys: Sequence[Key], buffers: Sequence[memoryview]) -> list[GetResult]:
        names, results = list(map(whole_name, keys)), [GetResult.ABSENT] * len(keys)
        split = {
            index: (buffer[:body], buffer[body:])
            for index, buffer in enumerate(buffers)
            if self._survey.reads_split and (body := body_length(len(buffer)))
        }
        self._read(names, split, self._read_split_commands, results)
        # Release 0.1.0, and a user with fewer rights, write every object whole.
        if unsplit := {i: (buffers[i],) for i in split if results[i] is GetResult.ABSENT}:
            self._read(names, unsplit, self._read_unsplit_commands, results)
        whole = {index: (buffer,) for index, buffer in enumerate(buffers) if index not in split}
        self._read(names, whole, lambda name: [self._get_command(name)], results)
        return results

    def remove(self, keys: Sequence[Key]) -> None:
        names = list(map(whole_name, keys))
        self._run(names, list(map(_unlink_commands, names)))

    def clear(self, namespace: bytes) -> int:
        return self._remove_matching(f"{prefix_of(namespace)}*", list)

    def clear_tenant(self, tenant: bytes) -> int:
        return self._remove_matching(
            f"{ANY_NAMESPACE}*{tenant.hex()}*",
            lambda names: [name for name in names if (key := key_in(name)) and tenant_of(key) == tenant],
        )

    def clear_all(self) -> int:
        return self._remove_matching(
            f"{ANY_NAMESPACE}*",
            lambda names: [name for name in names if (key := key_in(name)) and not key.startswith(TABLE)],
        )

    def list_keys(self, namespace: bytes) -> bytes:
        keys: set[Key | None] = set()
        for node in self._topology.nodes:
            cursor, pattern = None, f"{prefix_of(namespace)}*".encode()
            while cursor != b"0":
                cursor, names = checked(
                    node.ask(b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", b"2000")
                )
                keys.update(map(key_in, names))
        return b"".join(filter(None, keys))

    def info(self) -> StoreInfo:
        description = f"Valkey at {hide_secrets(self.settings.url)}"
        if self.settings.sentinel:
            description += f", a Sentinel of {self.settings.sentinel.primary}"
        elif self._topology.cluster:
            description += f", a cluster of {len(self._topology.cluster)}"
        return StoreInfo(description, self._survey.capacity, warnings=self._survey.warnings)

    def status(self) -> dict[str, Any]:
        memories = [info_fields(node.ask(b"INFO", b"memory")) for node in self._topology.nodes]
        used = sum(int(memory.get("used_memory", 0)) for memory in memories)
        return {"used": used, "capacity": self._survey.capacity}

    def _write(
        self, names: Sequence[bytes], commands: Sequence[list[Command]], buffers: Sequence[memoryview]
    ) -> list[bool]:
        try:
            replies = self._run(names, commands)
        except ValueTooLongError:
            self._refusal = (
                f"An object of {format_size(max(map(len, buffers)))} is over the server's "
                "proto-max-bulk-len. Raise that, or lower chunk_tokens."
            )
            return [False] * len(names)
        errors = list(map(_first_error, replies))
        if error := next(filter(None, errors), None):
            self._refusal = f"{'It may be full. ' * (error.code == 'OOM')}The server says: {error.message}"
        return [error is None for error in errors]

    def _dated_write_commands(self, name: bytes, value: memoryview, written: float) -> list[Command]:
        """Removes any older value first, which would otherwise get this date if the write is refused."""
        assert self._retention is not None
        left = max(int(1000 * (written - self._retention.cutoff())), 1)
        date = encode(b"SET", date_name(name), b"%d" % (1000 * written), b"PX", b"%d" % left)
        expiry_ms = b"%d" % min(left, int(self._expiry_ms or left))
        return [*_unlink_commands(name), date, *self._write_commands(name, value, expiry_ms)]

    def _dates(self, keys: Sequence[Key]) -> list[float | None]:
        names = list(map(whole_name, keys))
        replies = self._run(names, [[encode(b"GET", date_name(name))] for name in names]) if names else []
        return [
            int(ms) / 1000 if type(ms) is bytes and re.fullmatch(rb"\d{1,15}", ms) else None
            for (ms,) in replies
        ]

    def _write_commands(self, name: bytes, value: memoryview, expiry_ms: bytes) -> list[Command]:
        """Writes both pieces at once. Two engines may write different bytes under one key."""
        expiry = (b"PX", expiry_ms) if expiry_ms else ()
        if not (self._survey.writes_split and (cut := body_length(len(value)))):
            return [(b"SET", name, value, *expiry)]
        body, rest = zip(piece_names(name), (value[:cut], value[cut:]), strict=True)
        if self._expires:
            return [MULTI, (b"SET", *body, *expiry), (b"SET", *rest, *expiry), EXEC]
        return [(b"MSET", *body, *rest)]

    def _get_command(self, name: bytes) -> Command:
        return encode(b"GETEX", name, b"PX", self._expiry_ms) if self._expiry_ms else encode(b"GET", name)

    def _read_split_commands(self, name: bytes) -> list[Command]:
        if self._expires:
            return [MULTI, *map(self._get_command, piece_names(name)), EXEC]
        return [encode(b"MGET", *piece_names(name))]

    def _read_unsplit_commands(self, name: bytes) -> list[Command]:
        """Asks for the pieces again too, since MGET passes a value of another type off as absent."""
        return [*(encode(b"GET", piece) for piece in piece_names(name)), self._get_command(name)]

    def _read(
        self,
        names: Sequence[bytes],
        pieces: dict[int, Any],
        commands_for: Callable[[bytes], list[Command]],
        results: list[GetResult],
    ) -> None:
        """Reads the objects that `pieces` has buffers for, by index, and sets their results."""
        if pieces:
            asked = [names[index] for index in pieces]
            replies = self._run(asked, list(map(commands_for, asked)), list(pieces.values()))
            for (index, buffers), own in zip(pieces.items(), replies, strict=True):
                results[index] = _get_result(own, buffers)

    def _remove_matching(self, pattern: str, choose: Callable[[list[bytes]], list[bytes]]) -> int:
        removed = 0
        for node in self._topology.nodes:
            cursor = None
            while cursor != b"0":
                scan = (b"SCAN", cursor or b"0", b"MATCH", pattern.encode(), b"COUNT", b"2000")
                cursor, names = checked(node.ask(*scan))
                names = choose(names)
                replies = node.ask_all([(b"UNLINK", name) for name in names])
                removed += sum(
                    checked(n) and stands_for_object(name) for name, n in zip(names, replies, strict=True)
                )
        return removed

    def _run(
        self,
        names: Sequence[bytes],
        commands: Sequence[Sequence[Command]],
        buffers: Sequence[Sequence[memoryview]] = (),
    ) -> list[list[Any]]:
        """Sends each object's commands to its node, and then gathers each object's replies."""
        shares = self._topology.shares(names)
        replies: list[list[Any]] = [[]] * len(names)
        with ExitStack() as stack:
            connections = [stack.enter_context(node.connection()) for node in shares]
            for connection, share in zip(connections, shares.values(), strict=True):
                connection.set_timeout(self._dialer.pipeline_timeout)
                connection.send([command for index in share for command in commands[index]])
            for connection, share in zip(connections, shares.values(), strict=True):
                for index in share:
                    into = buffers[index] if buffers else ()
                    replies[index] = own = []
                    for _ in commands[index]:
                        reply = connection.receive(into)
                        own.append(checked(reply, *KEY_ERRORS) if type(reply) is ErrorReply else reply)
        return replies


def _unlink_commands(name: bytes) -> list[Command]:
    """One command for each name: a slot that is being moved takes none with several."""
    return [encode(b"UNLINK", each) for each in (name, *piece_names(name))]


def _first_error(replies: Sequence[Any]) -> ErrorReply | None:
    """Returns the first error among the replies, or among those of the transaction that they end with."""
    inner = replies[-1] if isinstance(replies[-1], list) else ()
    return next((reply for reply in (*replies, *inner) if isinstance(reply, ErrorReply)), None)


def _get_result(replies: Sequence[Any], buffers: Sequence[memoryview]) -> GetResult:
    """Judges an object by its last reply, which has the lengths that arrived. Another type is damage too."""
    lengths = replies[-1] if isinstance(replies[-1], list) else replies[-1:]
    if lengths == list(map(len, buffers)):
        return GetResult.FILLED
    if error := _first_error(replies):
        return GetResult.WRONG_LENGTH if error.code == "WRONGTYPE" else GetResult.ABSENT
    return GetResult.ABSENT if None in lengths else GetResult.WRONG_LENGTH
