"""Holds our use of Ascend's software to the published wheels. They are read and never installed.

torch_npu cannot be imported without CANN, and its mere presence breaks `import torch`.
"""

import ast
import math
import os
import re
import subprocess
import sys
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import pytest
import torch

from kvpool_mooncake.ascend import ENGINE_MODULE
from tests.devices import ascend_caches as ascend

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
RELEASES = {"torch_npu": "2.13.0", "vllm_ascend": "0.35.0rc1"}
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kvpool-tests")


@cache
def wheel(package):
    path = CACHE / f"{package}-{RELEASES[package]}.whl"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as directory:
            command = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
            command += ["--python-version=3.11", "-d", directory, f"{package}=={RELEASES[package]}"]
            command += [f"--platform=manylinux_2_{minor}_x86_64" for minor in (28, 34)]
            subprocess.run(command, check=True)
            next(Path(directory).glob("*.whl")).rename(path)
    return zipfile.ZipFile(path)


@cache
def module_file(dotted):
    archive, stem = wheel(dotted.partition(".")[0]), dotted.replace(".", "/")
    pattern = re.compile(rf"{stem}(\.py|/__init__\.py|\.cpython-.*\.so)")
    return next((archive.read(name) for name in archive.namelist() if pattern.fullmatch(name)), None)


def members(nodes):
    """What these statements define, also inside `if` and `try`."""
    found = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Import | ast.ImportFrom):
            found |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found[node.id] = node
        else:
            found |= members(ast.iter_child_nodes(node))
    return found


def exists(dotted):
    """Follows a name through modules, classes, relative imports and instances made at a module's top."""
    parts = dotted.split(".")
    split = next((n for n in range(len(parts), 0, -1) if module_file(".".join(parts[:n])) is not None), 0)
    module, rest = ".".join(parts[:split]), parts[split:]
    if not rest:
        return True
    tree = ast.parse(module_file(module))
    scope = top = members(tree.body)
    for index, name in enumerate(rest):
        node = scope.get(name)
        if isinstance(node, ast.ImportFrom) and node.level == 1:
            return exists(".".join([module, node.module, *rest[index:]]))
        if isinstance(node, ast.Name):
            made = re.search(rf"^{name}\b.*= (\w+)\(", module_file(module).decode(), re.MULTILINE)
            node = top.get(made[1], node) if made else node
        if node is None:
            return False
        scope = members(node.body) if isinstance(node, ast.ClassDef) else {}
        if isinstance(node, ast.ClassDef):
            scope |= {
                n.attr: n
                for n in ast.walk(node)
                if isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store)
            }
    return True


@cache
def sources():
    return {path: path.read_text() for root in ("kvpool", "backends") for path in (ROOT / root).rglob("*.py")}


def names_in(source):
    """Dotted names, in code or in strings, and what is imported from the two packages with its attributes."""
    names = set(re.findall(r"\b(?:torch_npu|vllm_ascend)(?:\.\w+)+", source))
    names |= {f"torch_npu.npu{name}" for name in re.findall(r"\btorch\.npu((?:\.\w+)+)", source)}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] in RELEASES:
            for alias in node.names:
                uses = re.findall(rf"\b{alias.asname or alias.name}(\.\w+)", source)
                names |= {f"{node.module}.{alias.name}{use}" for use in ["", *uses]}
    return names


def test_every_name_that_we_use_exists():
    used = {(path.name, name) for path, source in sources().items() for name in names_in(source)}
    assert used
    assert [(path, name) for path, name in sorted(used) if not exists(name)] == []


def test_a_wrong_name_is_noticed():
    source = "from vllm_ascend.utils import enable_custom_op, absent\n"
    source += "torch.npu.Stream.absent\n'vllm_ascend.gone.A'"
    assert {name for name in names_in(source) if not exists(name)} == {
        "vllm_ascend.utils.absent",
        "torch_npu.npu.Stream.absent",
        "vllm_ascend.gone.A",
    }


def test_torch_npu_has_the_streams_and_events_of_the_shared_path():
    shared = "".join(source for path, source in sources().items() if path.parent.name == "accelerator")
    used = set(re.findall(r"\bmodule\.(\w+)\(", shared))
    assert {"Stream", "Event", "set_device"} <= used
    assert [
        name for name in [*used, "Event.record", "Event.synchronize"] if not exists(f"torch_npu.npu.{name}")
    ] == []
    assert re.search(
        rb"class Event.*?def __new__\([^)]*blocking=", module_file("torch_npu.npu.streams"), re.DOTALL
    )


def test_the_compiled_operators_have_the_signatures_that_we_call():
    signatures = {
        "swap_blocks_batch": "(Tensor x, Tensor y, Tensor z, int direction, "
        "bool prefer_small_async=False) -> ()",
        "supports_eccpu_offload": "() -> bool",
        "register_pinned_host_mmap": "(Tensor x) -> ()",
        "unregister_pinned_host_mmap": "(Tensor x) -> ()",
    }
    assert set(re.findall(r"_C_ascend(?:\.|, \")(\w+)", "".join(sources().values()))) == set(signatures)
    binary = module_file("vllm_ascend.vllm_ascend_C")
    assert [name for name, rest in signatures.items() if f"{name}{rest}".encode() not in binary] == []
    caller = module_file("vllm_ascend.distributed.kv_transfer.kv_pool.kv_offload.native.cpu_npu").decode()
    assert "swap_blocks_batch(src, dst, sizes," in caller and "DIRECTION_H2D = 0\nDIRECTION_D2H = 1" in caller


@cache
def upstream(name):
    """One of vllm-ascend's view builders, lifted out of its module."""
    function = members(ast.parse(module_file("vllm_ascend.worker.v2.attn_utils")).body)[name]
    scope = {"torch": torch, "math": math, "get_dtype_size": lambda dtype: dtype.itemsize}
    exec("from __future__ import annotations\n" + ast.unparse(function), scope)
    return scope[name]


def allocation(size):
    return torch.empty(ascend.LEAD + size, dtype=torch.int8)[ascend.LEAD :]


def geometry(cache):
    """A stride says nothing about a dimension of one."""
    return [
        (t.dtype, t.shape, t.storage_offset(), [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        for t in cache
    ]


@pytest.mark.parametrize(("order", "page"), [("NHD", (128, 8, 128)), ("HND", (8, 128, 128))])
@pytest.mark.parametrize(("pages", "padding"), [(1, 0), (3, 1024)])
def test_our_gqa_caches_are_shaped_like_upstreams(order, page, pages, padding):
    size = pages * (524288 + padding)
    theirs = upstream("_reshape_combined_attention_kv_cache")(
        allocation(2 * size), (2, 2 * pages, *page), torch.bfloat16, size, pages
    )
    assert geometry(ascend.gqa(2, order=order, pages=pages, padding=padding)) == geometry(theirs)


def test_our_mla_caches_are_shaped_like_upstreams():
    theirs = upstream("_reshape_combined_mla_kv_cache")(
        allocation(2 * 147456), (2, 128, 1, 512), (2, 128, 1, 64), torch.bfloat16, 147456
    )
    assert geometry(ascend.mla(2)) == geometry(theirs)


@pytest.mark.parametrize(
    ("options", "builder", "shapes", "dtypes", "page"),
    [
        ({}, ascend.mamba, [(2, 3, 1536), (2, 8, 64, 128)], [torch.bfloat16, torch.float32], 271872),
        ({}, ascend.indexer, [(2, 128, 1, 128)], [torch.bfloat16], 32768),
        (
            {"quantised": True},
            ascend.indexer,
            [(2, 128, 1, 128), (2, 128, 1, 1)],
            [torch.int8, torch.float16],
            16640,
        ),
    ],
)
def test_our_state_and_indexer_caches_are_shaped_like_upstreams(options, builder, shapes, dtypes, page):
    theirs = upstream("create_cache_component_views")(allocation(2 * page), shapes, dtypes, page)
    assert geometry(builder(2, **options)) == geometry(theirs)


def test_the_shared_transfer_engine_has_the_names_that_the_mooncake_tests_give_its_stand_in():
    for name in ("get_transfer_engine", "initialization_args", "register_buffer", "disconnect_all_peers"):
        assert exists(f"{ENGINE_MODULE}.global_te.{name}")
    assert not exists(f"{ENGINE_MODULE}.global_te.absent")
