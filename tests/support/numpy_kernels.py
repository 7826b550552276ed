"""Runs the source of a Triton kernel on NumPy, several times faster than Triton's own interpreter.

That interpreter takes most of each step on the CPU platform. This one knows only what vLLM's bookkeeping
kernels use. When a kernel does anything else, its stores are undone and Triton's interpreter runs it.
`tests/engine/test_platform.py` shows that the two store the same bytes.
"""

import functools
import itertools
import operator
import types

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import interpreter as memory
from triton.runtime.interpreter import InterpretedFunction

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TYPES = {name: np.dtype(name) for name in (*_INTEGERS, "float32")}
TORCH_TYPES = {getattr(torch, name): dtype for name, dtype in TYPES.items()} | {torch.bool: np.dtype(bool)}


class Value:
    """A scalar or a block of numbers."""

    __slots__ = ("data",)

    def __init__(self, data):
        self.data = data

    @property
    def dtype(self):
        return self.data.dtype

    def to(self, dtype):
        if isinstance(dtype, PointerType):
            return Pointer(self.data.astype(np.int64), dtype.element_ty)
        return Value(self.data.astype(dtype))

    def __bool__(self):
        return bool(self.data)

    def __index__(self):
        return operator.index(self.data)

    def __getitem__(self, axes):
        return Value(self.data[axes])

    def __neg__(self):
        return Value(-self.data)

    def __invert__(self):
        return Value(~self.data)


class PointerType:
    def __init__(self, element_ty):
        self.element_ty = element_ty


class Pointer:
    """One address or a block of them."""

    __slots__ = ("addresses", "element")

    def __init__(self, addresses, element):
        self.addresses, self.element = addresses, element

    @property
    def dtype(self):
        return PointerType(self.element)

    def __add__(self, count):
        return Pointer(
            self.addresses + _numbers(count).astype(np.int64) * self.element.itemsize, self.element
        )

    def __sub__(self, count):
        return self + -count

    def __getitem__(self, axes):
        return Pointer(self.addresses[axes], self.element)


_LITERALS = {bool: np.bool_, int: np.int32, float: np.float32}


def _numbers(value):
    """A Python integer that needs more than 32 bits raises."""
    return value.data if type(value) is Value else _LITERALS[type(value)](value)


@functools.cache
def _common_type(one, other):
    """Triton's rule: a float wins, then the wider type, then the unsigned one."""
    return max(
        one, other, key=lambda dtype: (dtype.kind == "f", dtype.kind != "b", dtype.itemsize, dtype.kind)
    )


def _operands(one, other):
    left, right = _numbers(one), _numbers(other)
    if left.dtype != right.dtype:
        common = _common_type(left.dtype, right.dtype)
        for literal, block in (one, right), (other, left):
            if type(literal) is int and block.dtype.kind in "iu" and block.dtype != common:
                raise NotImplementedError("Triton would narrow the literal")
        return left.astype(common), right.astype(common)
    return left, right


def _elementwise(function):
    return lambda one, other: Value(function(*_operands(one, other)))


def _arithmetic(function, kinds="iuf"):
    def checked(left, right):
        if left.dtype.kind not in kinds:
            raise NotImplementedError(f"NumPy and Triton differ on {left.dtype}")
        return function(left, right)

    return _elementwise(checked)


_OPERATORS = {
    **{name: _arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul")},
    **{name: _elementwise(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    # As in C, these two round towards zero.
    "floordiv": _arithmetic(lambda left, right: (left - np.fmod(left, right)) // right, "iu"),
    "mod": _arithmetic(np.fmod, "iu"),
}
for _name, _function in _OPERATORS.items():
    setattr(Value, f"__{_name}__", _function)
    setattr(Value, f"__r{_name}__", lambda self, other, function=_function: function(other, self))
for _name in "eq", "ne", "lt", "le", "gt", "ge":
    setattr(Value, f"__{_name}__", _elementwise(getattr(operator, _name)))


def _blocks(*arrays):
    """The arrays in one shape, as Triton's memory functions need them."""
    shape = np.broadcast(*arrays).shape or (1,)
    return [array if array.shape == shape else np.full(shape, array) for array in arrays]


class Language:
    """Takes the place of `triton.language`. Argument names are Triton's."""

    pointer_type = PointerType
    range = static_range = range
    minimum = staticmethod(_arithmetic(np.minimum, "iu"))
    maximum = staticmethod(_arithmetic(np.maximum, "iu"))

    def __init__(self):
        vars(self).update(TYPES)
        self.grid = self.program = ()
        self.overwritten = []
        """The addresses, former values and mask of each store of this launch."""

    def program_id(self, axis):
        return Value(np.int32(self.program[axis]))

    def num_programs(self, axis):
        return Value(np.int32(self.grid[axis]))

    def arange(self, start, end):
        return Value(np.arange(start, end, dtype=np.int32))

    def cast(self, value, dtype):
        return Value(_numbers(value)).to(dtype)

    def multiple_of(self, value, _):
        return value

    def cdiv(self, dividend, divisor):
        return (dividend + (divisor - 1)) // divisor

    def where(self, condition, one, other):
        return Value(np.where(_numbers(condition), *_operands(one, other))[()])

    def min(self, block, axis):
        return Value(self._without_nan(block).min(axis))

    def max(self, block, axis, return_indices=False):
        largest = Value(self._without_nan(block).max(axis))
        return (largest, Value(block.data.argmax(axis).astype(np.int32))) if return_indices else largest

    def _without_nan(self, block):
        if block.dtype.itemsize < 4 or np.isnan(block.data).any():
            raise NotImplementedError("Triton widens small types, and has its own order for NaN")
        return block.data

    def load(self, pointer, mask=True, other=0):
        other, mask = _numbers(other).astype(pointer.element), _numbers(mask)
        addresses, masks, others = _blocks(pointer.addresses, mask, other)
        loaded = memory.load(addresses.view(np.uint64), masks, others, pointer.element)
        return Value(loaded if pointer.addresses.shape or mask.shape else loaded[0])

    def store(self, pointer, value, mask=True):
        value = _numbers(value).astype(pointer.element)
        addresses, values, masks = _blocks(pointer.addresses.view(np.uint64), value, _numbers(mask))
        self.overwritten.append((addresses, memory.load(addresses, masks, values, pointer.element), masks))
        memory.store(addresses, values, masks)

    def undo(self):
        while self.overwritten:
            memory.store(*self.overwritten.pop())


language = Language()


def _constant(value):
    return value.value if isinstance(value, tl.constexpr) else value


@functools.cache
def _translate(function):
    """The same function, to which `tl` and the kernels that it calls are this module's."""

    def translated(value):
        if isinstance(value, InterpretedFunction):
            return lambda *arguments, **keywords: _translate(value.fn)(*arguments, **keywords)
        return language if value is tl else _constant(value)

    code, names = function.__code__, function.__globals__
    used = {name: translated(names[name]) for name in code.co_names if name in names}
    defaults = tuple(map(_constant, function.__defaults__ or ()))
    return types.FunctionType(code, used, None, defaults, function.__closure__)


def _argument(value, annotation):
    if "constexpr" in str(annotation) or value is None:
        return _constant(value)
    if isinstance(value, torch.Tensor) and value.is_cpu:
        return Pointer(np.int64(value.data_ptr()), TORCH_TYPES[value.dtype])
    return Value(_numbers(value))


def try_to_run(kernel, grid, arguments, keywords):
    """Runs a kernel and returns True, or leaves memory as it was and returns False."""
    language.overwritten.clear()
    try:
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | keywords
        annotations = kernel.fn.__annotations__
        values = {
            name: _argument(given[name], annotations.get(name)) for name in kernel.arg_names if name in given
        }
        function, language.grid = _translate(kernel.fn), (*grid, 1, 1)[:3]
        with np.errstate(all="ignore"):
            for program in itertools.product(*map(range, language.grid)):
                language.program = program
                function(**values)
    except Exception:
        language.undo()
        return False
    return True


def install():
    interpret = InterpretedFunction.run

    def run(kernel, *arguments, grid, warmup, **keywords):
        if warmup or not try_to_run(kernel, grid, arguments, keywords):
            interpret(kernel, *arguments, grid=grid, warmup=warmup, **keywords)

    InterpretedFunction.run = run
