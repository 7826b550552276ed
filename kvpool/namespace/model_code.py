"""Identifies the code that puts K and V into a model's cache, as it is in this process.

Settings and version numbers do not show a patched engine, and the order of the channels in K is a matter of
code. Engines on which this differs share only once their KV has been compared.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from inspect import isfunction, unwrap
from pathlib import Path
from types import CodeType, FunctionType, MethodType

import torch
import xxhash

_MAKES_KV = re.compile("attention|attn|rotary|rope|mixer", re.IGNORECASE)
_GENERAL = {"torch", *sys.stdlib_module_names}
"""Packages whose code knows nothing of KV. Their wrappers come and go with compilation."""


def attention_code(model: torch.nn.Module) -> set[str]:
    """Returns digests of the source files that the model's attention runs, with the style of its RoPE.

    They are the same at any parallel size and on any path. Media encoders are left out, as text needs none.
    """
    parts = tuple(f"{name}." for name in getattr(model, "_language_model_names", ())) or ""
    modules = [
        module
        for name, module in model.named_modules()
        if name.startswith(parts) and _MAKES_KV.search(type(module).__name__)
    ]
    owners = [*{kind for each in modules for kind in type(each).__mro__}, *modules]
    functions = {function for owner in owners for function in _functions_among(vars(owner).values())}
    for function in list(functions):
        functions.update(_functions_among(map(function.__globals__.get, function.__code__.co_names)))
    codes = [each.__code__ for each in functions if _package_of(each) not in _GENERAL]
    styles = {f"neox {each.is_neox_style}" for each in modules if hasattr(each, "is_neox_style")}
    return {*map(_source_digest, codes), *styles}


def _functions_among(values: Iterable[object]) -> Iterator[FunctionType]:
    """Yields the functions among these values, methods included, and those that each of them wraps."""
    for value in values:
        function = value.__func__ if isinstance(value, MethodType | staticmethod | classmethod) else value
        if isfunction(function):
            yield from filter(isfunction, (function, unwrap(function)))


def _package_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__")).partition(".")[0]


def _source_digest(code: CodeType) -> str:
    return _file_digest(code.co_filename) or xxhash.xxh3_64_hexdigest(code.co_code)


@cache
def _file_digest(path: str) -> str | None:
    try:
        return xxhash.xxh3_64_hexdigest(Path(path).read_bytes())
    except OSError:
        return None
