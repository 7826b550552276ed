"""Finds a disk store's objects by docs/reference/object-format.md alone, so that tests can spoil them."""

import struct
from dataclasses import dataclass
from pathlib import Path

RECORD = struct.Struct("<48sQIIc3xI")
PAGE = 4096


@dataclass(frozen=True)
class StoredObject:
    """Where a header and its payload lie."""

    file: Path
    offset: int
    size: int

    def read(self):
        with self.file.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)

    def write(self, data, at=0):
        with self.file.open("r+b") as file:
            file.seek(self.offset + at)
            file.write(data)

    def flip(self, at):
        self.write(bytes([self.read()[at] ^ 0x40]), at % self.size)


def stored_objects(directory):
    """By key, the objects in one entry of `disk.path`, with those that the release wrote."""
    found = {
        bytes.fromhex(file.parent.name + file.name): StoredObject(file, 0, file.stat().st_size)
        for file in Path(directory).glob("kvpool-1/objects/*/*")
    }
    root = Path(directory, "kvpool-2")
    journal = (root / "journal").read_bytes() if (root / "journal").exists() else b""
    whole = len(journal) - len(journal) % RECORD.size
    for key, _, segment, page, event, _ in RECORD.iter_unpack(journal[RECORD.size : whole]):
        place = StoredObject(root / f"segments/{segment:08x}", page * PAGE, 64 + int.from_bytes(key[-4:]))
        if event in b"CS":
            found[key] = place
        elif event == b"D" and found.get(key) == place:
            del found[key]
    return found


def disk_usage(*directories):
    """The bytes that the files take on the device."""
    return sum(512 * path.lstat().st_blocks for each in directories for path in Path(each).rglob("*"))


def is_in_any_file(data, *directories):
    files = [path for each in directories for path in Path(each).rglob("*") if path.is_file()]
    return any(data in file.read_bytes() for file in files)
