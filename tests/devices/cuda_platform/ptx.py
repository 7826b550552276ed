"""Executes straight-line integer PTX over host memory, many threads at once.

A register is a NumPy array indexed `[program, thread]`, of extent 1 wherever its value does not vary. As on a
GPU, an access faults if it is misaligned or outside the device's allocations. An instruction that is not
known here raises, so a kernel is never half executed.
"""

import ctypes
import operator
import re
from typing import NamedTuple

import numpy as np

THREADS_AT_ONCE = 1 << 15

_ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "neg": np.negative,
    "not": np.invert,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mad": lambda a, b, c: a * b + c,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # PTX rounds towards zero.
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
_TYPES = {"pred": np.dtype(bool)} | {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in {"b": "u", "u": "u", "s": "i"}.items()
    for size in (1, 2, 4, 8)
}


class IllegalAccessError(Exception):
    """A thread read or wrote where a GPU would fault."""


class Instruction(NamedTuple):
    """`@guard name.modifiers operands;`, with the contents of its `[ ]` as `address`."""

    guard: str | None
    name: str
    modifiers: list[str]
    operands: list[str]
    address: str | None


class PtxKernel:
    """One entry point of a PTX module."""

    def __init__(self, name, text):
        self.name, self.text = name, text
        head, _, body = re.sub(r"//.*", "", text).partition(".entry")[2].partition("{")
        declared = re.findall(r"\.param\s+\.(\w+)[^,)]*?(\w+)\s*[,)]", head)
        self._parameters = {parameter: _TYPES[kind] for kind, parameter in declared}
        body = re.sub(r"^\s*(\.(loc|reg)\b.*|\$\w+:)", "", body.partition("ret;")[0], flags=re.MULTILINE)
        self._instructions = [_parse(line.strip()) for line in body.split(";") if line.strip()]

    def read_parameters(self, pointers):
        """The values of a launch's parameters, which the driver must copy before the launch returns."""
        return {
            name: np.frombuffer(ctypes.string_at(pointers[index], kind.itemsize), kind).reshape(1, 1)
            for index, (name, kind) in enumerate(self._parameters.items())
        }

    def run(self, grid_x, grid_y, threads, parameters, is_on_device):
        """Runs a grid. `is_on_device(address, size)` says whether that lies within one allocation."""
        step = max(1, THREADS_AT_ONCE // threads)
        for first in range(0, grid_x * grid_y, step):
            y, x = np.divmod(np.arange(first, min(first + step, grid_x * grid_y))[:, None], grid_x)
            special = {"%ctaid.x": x, "%ctaid.y": y, "%tid.x": np.arange(threads)[None]}
            group = _ThreadGroup(special | parameters, is_on_device)
            with np.errstate(all="ignore"):
                for instruction in self._instructions:
                    group.execute(instruction)


def _parse(line):
    guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", line, re.DOTALL).groups()
    address = re.search(r"\[(.*)\]", rest)
    operands = re.findall(r"[^\s,{}]+", re.sub(r"\[.*\]", "", rest))
    name, *modifiers = opcode.split(".")
    return Instruction(guard, name, modifiers, operands, address and address[1].replace(" ", ""))


class _ThreadGroup:
    """The registers of the threads of some programs, which run in lockstep."""

    def __init__(self, registers, is_on_device):
        self._registers, self._is_on_device = registers, is_on_device

    def execute(self, instruction):
        guard, name, modifiers, operands, address = instruction
        if name == "ld" and modifiers[0] == "param":
            self._registers[operands[0]] = self._registers[address]
        elif name in ("ld", "st") and modifiers[0] == "global":
            self._access(instruction)
        elif guard is None and name == "setp" and len(modifiers) == 2:
            left, right = (self._read(operand, _TYPES[modifiers[1]]) for operand in operands[1:])
            self._registers[operands[0]] = getattr(operator, modifiers[0])(left, right)
        elif guard is None and name in _ARITHMETIC and set(modifiers) <= {"lo", "wide", *_TYPES}:
            self._compute(name, modifiers, operands)
        else:
            raise NotImplementedError(f"The stand-in GPU cannot execute {instruction}.")

    def _read(self, operand, kind):
        if operand.startswith("%"):
            return self._registers[operand].astype(kind, copy=False)
        return np.full((1, 1), int(operand, 0) % 2**64, np.uint64).astype(kind)

    def _compute(self, name, modifiers, operands):
        source = result = _TYPES[modifiers[-1]]
        if name == "cvt":
            result = _TYPES[modifiers[-2]]
        elif "wide" in modifiers:
            result = np.dtype(f"{source.kind}{2 * source.itemsize}")
        values = [self._read(operand, source).astype(result, copy=False) for operand in operands[1:3]]
        values += [self._read(operand, result) for operand in operands[3:]]
        self._registers[operands[0]] = _ARITHMETIC[name](*values)

    def _access(self, instruction):
        guard, name, modifiers, operands, address = instruction
        kind, (base, _, offset) = _TYPES[modifiers[-1]], address.partition("+")
        starts = self._read(base, np.int64) + int(offset or "0", 0)
        active = self._read(guard.lstrip("!"), bool) != guard.startswith("!") if guard else np.array(True)
        # What a load leaves in the registers of the threads that it skips, they had before.
        known = operands if name == "st" or guard else ["0"] * len(operands)
        starts, active, *values = np.broadcast_arrays(starts, active, *(self._read(o, kind) for o in known))
        vectors = np.stack(values, axis=-1)
        if active.any():
            memory, index = self._memory(starts[active], vectors.shape[-1] * kind.itemsize)
            as_units = vectors.view(memory.dtype)[..., 0]
            if name == "st":
                memory[index] = as_units[active]
            else:
                as_units[active] = memory[index]
        if name == "ld":
            self._registers.update(zip(operands, np.moveaxis(vectors, -1, 0), strict=True))

    def _memory(self, addresses, size):
        """Host memory as an array of units of this size, and the index of each address in it."""
        if (addresses % size).any():
            raise IllegalAccessError("misaligned address")
        self._check(addresses, size)
        low = int(addresses.min())
        span = (ctypes.c_uint8 * (int(addresses.max()) - low + size)).from_address(low)
        return np.frombuffer(span, f"V{size}"), (addresses - low) // size

    def _check(self, addresses, size):
        low, high = int(addresses.min()), int(addresses.max())
        if self._is_on_device(low, high - low + size):
            return
        if low == high:
            raise IllegalAccessError(f"illegal address {low:#x}")
        lower = addresses <= (low + high) // 2
        self._check(addresses[lower], size)
        self._check(addresses[~lower], size)
