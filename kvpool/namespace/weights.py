"""Identifies weights by the content of their files, the same at any path and however they are sharded.

A checkpoint of up to `WHOLE_BYTES` is read whole. Of a larger one, small tensors and the input embeddings are
read whole and every other matrix is sampled, so an edit that touches only part of a large matrix can go
unseen. Fine-tuning, merging and quantising change whole matrices. A tensor that fuses the experts of a layer
holds a matrix for each, and each is sampled.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

WHOLE_BYTES = 2**30
SMALL_TENSOR_BYTES = 2**18
SAMPLE_BYTES = 2**14
SAMPLES = 4
SLAB_BYTES = 2**22
"""Files with no index of tensors are sampled as if they held tensors of this size."""
MATRIX_BYTES = 2**16
"""A tensor with three or more dimensions counts as a stack of matrices if each would be this large."""
FLAT_EXPERTS = 256
"""Fused experts that are stored as one matrix are sampled as if there were this many."""
MAX_HEADER_BYTES = 2**27
INDEX = "*.safetensors.index.json"
_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf")
_BESIDE_WEIGHTS = ("*processor_config.json", "*quant*config.json", "*.py")

_EMBEDDING = re.compile(
    r"embed_tokens|tok_embeddings|word_embeddings|embed_in\b|\bwte\b|\bembed(dings?)?\.weight"
)
_FUSED_EXPERTS = re.compile(
    r"(?<!shared_)\bexperts\.(?!\d)|\b(block_sparse_)?moe\.(?!gate\.|router|shar|experts)"
)


def checkpoint_files(path: Path, safetensors: bool = True) -> list[Path]:
    """Returns the files of the weights at `path`, and those that say how to read them."""
    if path.is_file():
        return [path]
    indexes = set(path.glob(INDEX))
    indexed = {file for index in indexes for file in indexed_files(index) if file.exists()}
    weights = set(path.glob("*.safetensors")) | indexed if safetensors else set()
    if not (weights := weights or files_matching(path, _OTHER_WEIGHTS)):
        raise FileNotFoundError(f"{path} holds no weights")
    return sorted(weights | indexes | indexed | files_matching(path, _BESIDE_WEIGHTS))


def files_matching(folder: Path, patterns: Iterable[str]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern)}


def content_digest(files: Sequence[Path]) -> str:
    """Returns the digest of the weights in these files.

    Raises `OSError`, `ValueError` or `KeyError` if a file cannot be read as what its name says.
    """
    indexes = {file: indexed_files(file) for file in sorted(files) if file.match(INDEX)}
    files = [file for file in files if file not in indexes]
    whole = sum(file.stat().st_size for file in files) <= WHOLE_BYTES

    def describe(file: Path) -> list[str]:
        # An index's own bytes would tell how the weights are sharded. Only what it leaves out counts.
        omitted = "".join(f" not in {index.name}" for index, named in indexes.items() if file not in named)
        return [line + omitted if file.suffix == ".safetensors" else line for line in _describe(file, whole)]

    with ThreadPoolExecutor(8, "kvpool-checkpoint") as pool:
        lines = [line for found in pool.map(describe, files) for line in found]
    return hashlib.sha256("\n".join(sorted(lines)).encode()).hexdigest()[:32]


def may_have_embeddings(files: Sequence[Path]) -> bool:
    """Returns False only if the files' tensors can be listed, and none is of an embedding or the output."""
    for path in files:
        if any(map(path.match, _OTHER_WEIGHTS)):
            return True
        if path.suffix == ".safetensors":
            with path.open("rb") as file:
                tensors = _tensors(path, file.fileno(), path.stat().st_size)
                if any(re.search("embed|wte|lm_head|output", label) for label, *_ in tensors):
                    return True
    return False


def indexed_files(index: Path) -> set[Path]:
    """Returns the files that a safetensors index names."""
    return {index.parent / name for name in set(json.loads(index.read_bytes())["weight_map"].values())}


def _describe(path: Path, whole: bool) -> list[str]:
    """Returns a line with a hash for each tensor of a file, or for each slab if it lists no tensors."""
    with path.open("rb", buffering=0) as file:
        fd = file.fileno()
        size = os.fstat(fd).st_size
        if path.suffix == ".safetensors":
            return [
                f"{label} {_hash(fd, start, end, whole or bool(_EMBEDDING.search(label)), matrices)}"
                for label, start, end, matrices in _tensors(path, fd, size)
            ]
        whole = whole or size <= SLAB_BYTES
        return [
            f"{path.name} {start} {_hash(fd, start, min(start + SLAB_BYTES, size), whole)}"
            for start in range(0, size, SLAB_BYTES)
        ]


def _tensors(path: Path, fd: int, size: int) -> Iterator[tuple[str, int, int, int]]:
    """Yields each tensor's description, where it starts and ends, and how many matrices it holds."""
    length = int.from_bytes(os.pread(fd, 8, 0), "little")
    try:
        if length > min(size, MAX_HEADER_BYTES):
            raise ValueError
        for name, entry in json.loads(os.pread(fd, length, 8)).items():
            if name != "__metadata__":
                start, end = (8 + length + int(offset) for offset in entry["data_offsets"])
                if not 8 + length <= start <= end <= size:
                    raise ValueError
                yield (
                    f"{name} {entry['dtype']} {entry['shape']}",
                    start,
                    end,
                    _matrices(name, entry["shape"], end - start),
                )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{path} is not a whole safetensors file") from None


def _matrices(name: str, shape: Sequence[int], size: int) -> int:
    """Returns how many matrices of a tensor are sampled separately."""
    fused = bool(_FUSED_EXPERTS.search(name))
    if len(shape) >= 3 and size and (fused or size // shape[0] >= MATRIX_BYTES):
        return shape[0]
    return FLAT_EXPERTS if fused and len(shape) == 2 else 1


def _hash(fd: int, start: int, end: int, whole: bool, matrices: int = 1) -> str:
    each = (end - start) // matrices
    if whole or end - start <= SMALL_TENSOR_BYTES or each <= SAMPLES * SAMPLE_BYTES:
        reads = [(at, min(SLAB_BYTES, end - at)) for at in range(start, end, SLAB_BYTES)]
    else:
        places = [(each - SAMPLE_BYTES) * sample // (SAMPLES - 1) for sample in range(SAMPLES)]
        reads = [(start + matrix * each + at, SAMPLE_BYTES) for matrix in range(matrices) for at in places]
    state = xxhash.xxh3_128()
    for at, length in reads:
        state.update(os.pread(fd, length, at))
    return state.hexdigest()
