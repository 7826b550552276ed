"""The two forms of an object in the server: whole in one string, or split into two.

jemalloc, which most builds use, has four sizes of allocation for each doubling. A payload is usually one of
those sizes, so with its header it would take the next, which is up to a quarter larger. The split form has a
body that just fits the size below, and a small rest. They are strings and not the fields of one hash, because
the server copies a field on every read and write, and not a large string.

Release 0.1.0 knows only the whole form, and removes anything else that it finds under an object's name. So
the pieces have names of their own.
"""

import re
from binascii import crc_hqx
from functools import lru_cache
from itertools import count

from kvpool.backend import name_of, prefix_of
from kvpool.keys import KEY_BYTES, NAMESPACE_BYTES, Key

STRING_OVERHEAD = 16
"""What the server may add to a string within its allocation."""
LEAST_SAVING = 1536
"""Splitting must save this many bytes, since the second name costs a few hundred."""

_PREFIX_LENGTH = len(prefix_of(bytes(NAMESPACE_BYTES)))
_AFTER_PREFIX_LENGTH = 2 * (KEY_BYTES - NAMESPACE_BYTES)
_NAME = re.compile(
    rb"\w+-([0-9a-f]{%d})-(?:[BRT]\w+)?([0-9a-f]{%d})" % (2 * NAMESPACE_BYTES, _AFTER_PREFIX_LENGTH)
)


def whole_name(key: Key) -> bytes:
    return name_of(key).encode()


def piece_names(whole: bytes) -> tuple[bytes, bytes]:
    """Returns the names of the body and of the rest. They have the whole name's prefix, and its hash slot."""
    (body, rest), end = _piece_prefixes(whole[:_PREFIX_LENGTH]), whole[_PREFIX_LENGTH:]
    return body + end, rest + end


def date_name(whole: bytes) -> bytes:
    """Returns the name of the string that says, under `max_age`, when the object was first written."""
    return _date_prefix(whole[:_PREFIX_LENGTH]) + whole[_PREFIX_LENGTH:]


def stands_for_object(name: bytes) -> bool:
    """Returns whether this is the one name of its object's that counts."""
    return not name.startswith((b"R", b"T"), _PREFIX_LENGTH)


def key_in(name: bytes) -> Key | None:
    """Returns the key that a name of either form stands for, or None if it is no object's name."""
    match = _NAME.fullmatch(name)
    return bytes.fromhex((match[1] + match[2]).decode()) if match else None


@lru_cache(maxsize=256)
def body_length(length: int) -> int | None:
    """Returns where a value of this length is split, or None if it is stored whole.

    This is part of the stored format. The body is always longer than the rest.
    """
    below, above = _size_classes(length)
    body = below - STRING_OVERHEAD
    saving = above - below - _size_classes(length - body)[1]
    return body if saving >= LEAST_SAVING else None


@lru_cache(maxsize=1024)
def _piece_prefixes(prefix: bytes) -> tuple[bytes, bytes]:
    return _with_same_crc(prefix, b"B"), _with_same_crc(prefix, b"R")


@lru_cache(maxsize=1024)
def _date_prefix(prefix: bytes) -> bytes:
    return _with_same_crc(prefix, b"T")


def _with_same_crc(prefix: bytes, mark: bytes) -> bytes:
    """Returns `prefix`, `mark`, and a few characters that restore the CRC, from which a hash slot follows.

    The last two bytes of a text can give it any CRC-16, and a counter before them makes them printable.
    Braces would be simpler, but release 0.1.0 sends a name with them to the wrong node in `clear`.
    """
    wanted = crc_hqx(prefix[:-2], 0) ^ int.from_bytes(prefix[-2:])
    stems = (b"%b%b%d" % (prefix, mark, number) for number in count())
    return next(stem + end for stem in stems if (end := (crc_hqx(stem, 0) ^ wanted).to_bytes(2)).isalnum())


def _size_classes(length: int) -> tuple[int, int]:
    """Returns jemalloc's largest size that is too small for a string of this length, and its next."""
    needed = length + STRING_OVERHEAD
    step = 1 << max((needed - 1).bit_length() - 3, 0)
    below = (needed - 1) // step * step
    return below, below + step
