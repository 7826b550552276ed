"""Reads the file of keys that `encryption.key_file` names."""

import base64
import binascii
from contextlib import suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from kvpool.config.files import read_capped
from kvpool.errors import ConfigError

SECRET_BYTES = 32
MAX_SECRETS = 4
"""A lookup asks once under each key for what it has not found yet."""
_MAX_FILE_BYTES = 2**16
_REMEDY = "Make one with `openssl rand -hex 32`."


def read_secrets(path: str) -> list[bytes]:
    """Returns the file's keys, the one to write with first. No error message shows any of its content."""
    if not find_spec("cryptography") or int(version("cryptography").partition(".")[0]) < 47:
        raise ConfigError("encryption.key_file needs a recent library: pip install 'cryptography>=47'.")
    where = f"Bad kvpool setting: encryption.key_file: {path}"
    try:
        data = read_capped(Path(path), _MAX_FILE_BYTES)
    except OSError as error:
        raise ConfigError(f"{where} cannot be read: {error.strerror}.") from None
    if len(data) == SECRET_BYTES and not data.isascii():
        return [data]
    secrets = []
    for number, line in enumerate(data.decode("utf-8-sig", errors="replace").splitlines(), 1):
        if text := line.partition("#")[0].strip():
            if not (secret := _decode(text)):
                raise ConfigError(
                    f"{where}: line {number} is not a key of {SECRET_BYTES} bytes, in hex or base64 and "
                    f"saved as UTF-8. {_REMEDY}"
                )
            secrets.append(secret)
    secrets = list(dict.fromkeys(secrets))
    if not secrets:
        raise ConfigError(f"{where} has no key. {_REMEDY}")
    if len(secrets) > MAX_SECRETS:
        raise ConfigError(f"{where} has {len(secrets)} keys. Remove the oldest, to leave {MAX_SECRETS}.")
    return secrets


def _decode(text: str) -> bytes | None:
    with suppress(ValueError, binascii.Error):
        is_hex = len(text) == 2 * SECRET_BYTES
        secret = bytes.fromhex(text) if is_hex else base64.b64decode(text, b"-_", validate=True)
        return secret if len(secret) == SECRET_BYTES else None
    return None
