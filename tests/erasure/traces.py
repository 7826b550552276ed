"""Makes tenants' objects, and looks for their bytes where no store's interface would show them."""

import os
from contextlib import suppress
from pathlib import Path

from valkey import Valkey as ValkeyClient

from kvpool.keys import KEY_FORMAT, PREFIX_BYTES, make_chunk_keys, make_shard_suffix, tenant_id
from kvpool.testing import payload_of

NAMESPACE = b"one-model..."


def tenant_keys(salt, count=4, size=4096, namespace=NAMESPACE):
    chunks = [os.urandom(PREFIX_BYTES) + tenant_id(salt) for _ in range(count)]
    suffix = make_shard_suffix(size, key_format=KEY_FORMAT)
    return [chunk_key + suffix for chunk_key in make_chunk_keys(namespace, chunks)]


def samples_of(keys):
    """Some bytes from the start, the middle and the end of each object."""
    return samples_from(map(payload_of, keys))


def samples_from(payloads):
    return [data[at : at + 32] for data in payloads for at in (0, len(data) // 2, len(data) - 32)]


def count_in(contents, samples):
    contents = list(contents)
    return sum(any(sample in content for content in contents) for sample in samples)


def files_in(directory):
    for path in Path(directory).rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            yield path.read_bytes()


def memory_files_of(pid):
    """A process's arena and its staging memory."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "memfd:kvpool-" in os.readlink(link):
                yield link.read_bytes()


def client_of(valkey):
    return ValkeyClient(*valkey.address.split(":"))


def values_in(valkey):
    with client_of(valkey) as client:
        return [client.get(name) or b"" for name in client.scan_iter()]
