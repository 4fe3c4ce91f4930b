"""A recorded body, run once for each row of its inputs: the operator behind ``ppl.scan``."""

import ctypes
import hashlib
from collections.abc import Callable, Sequence
from enum import Enum, IntEnum, auto
from functools import cache
from typing import Any, ClassVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ppl.compiler.cpu.driver import Plan, driver
from ppl.compiler.ir.tape import Tape
from ppl.compiler.llvm.builder import I64, Function, Module
from ppl.compiler.llvm.engine import MachineCode
from ppl.compiler.llvm.words import records, words
from ppl.compiler.lower import KEY, lower

LIBRARY = torch.library.Library("ppl", "FRAGMENT")
LIBRARY.define("loop(Tensor[] inputs, int body, int length, bool reverse) -> Tensor[]")
#: Its inputs are contiguous. It gives one result for each output of the body, and then a flag
#: that says whether all steps passed their guards.
LOOP = torch.ops.ppl.loop.default


class Role(Enum):
    """What a loop does with an input. Those that it carries come first."""

    HISTORY = auto()  # It is carried, and its result has a row before and after each step.
    CARRIED = auto()  # Its result has two rows, which the steps write in turn.
    ROWS = auto()
    KEYS = auto()  # Rows that seed the draws of each step.
    FIXED = auto()


class LoopBody:
    """A tape whose sources are positions in ``roles``. Its first outputs are the next carries."""

    known: ClassVar[WeakValueDictionary[int, "LoopBody"]] = WeakValueDictionary()

    def __init__(self, tape: Tape, roles: Sequence[Role]) -> None:
        self.tape, self.roles = tape, tuple(roles)
        digest = hashlib.blake2b(repr((tape, self.roles)).encode(), digest_size=7).digest()
        #: Equal bodies have equal numbers, so that two recordings of one loop are equal.
        self.number = int.from_bytes(digest)

    def new_results(self, length: int) -> list[Tensor]:
        results = []
        for position, output in enumerate(self.tape.outputs):
            role = self.roles[position] if position < len(self.roles) else Role.ROWS
            rows = {Role.HISTORY: length + 1, Role.CARRIED: 2}.get(role, length)
            results.append(
                torch.empty(rows, *output.layout.shape, dtype=output.dtype, device="cpu")
            )
        return [*results, torch.empty((), dtype=torch.bool, device="cpu")]


class _Header(IntEnum):
    """The words that describe a loop to native code."""

    ADVANCE = 0
    PLAN = 1
    LENGTH = 2
    FLAG = 3  # The table's entry for the last result.
    BINDS = 4  # Records of (slot, entry, offset).
    COPIES = 5  # Records of (entry, offset, source entry, bytes).
    END = 6


@cache
def loop_task() -> tuple[int, MachineCode]:
    """A task whose table holds a loop's inputs and results, after the address of its header."""
    module = Module()
    function = Function(module, [(I64, 1)] * 2)
    table = function.parameters[0]
    header = function.load(table - 8)
    advance, plan, length, flag, binds, copies, end = (function.load(header, x) for x in _Header)
    with records(binds, copies, 3) as (slot, entry, offset):
        function.store(function.load(table, entry) + offset, slot)
    with records(copies, end, 4) as (entry, offset, source, size):
        target = function.load(table, entry) + offset
        function.call("memmove", [target, function.load(table, source), size], I64, 1)
    function.store(length, plan, Plan.STEPS)
    function.call_address(advance, [plan])
    function.store(function.load(plan, Plan.DONE).eq(length), function.load(table, flag))
    name = module.define(function, function.constant(0))
    code = MachineCode(str(module))
    return code.address(name), code


class NativeLoop:
    """A body's own program, for one thread at a time. ``build`` is the class of programs."""

    def __init__(self, body: LoopBody, build: Callable[..., Any]) -> None:
        self.body = body
        feeds = [position for position, role in enumerate(body.roles) if role is not Role.FIXED]
        self._lowered = lowered = lower(body.tape, frozenset(feeds))
        self.program = build(lowered, [KEY, *feeds], True)

    def lay_out(self, length: int, reverse: bool) -> int:
        """Sets the strides for so many steps, and gives the address of the header."""
        roles, lowered = self.body.roles, self._lowered
        last, sign = (length - 1, -1) if reverse else (0, 1)
        self._binds, self._copies = binds, copies = list[tuple[int, ...]](), list[tuple[int, ...]]()

        def bind(source: Any, entry: int, size: int, row: int, step: int, flip: int = 0) -> None:
            if source in lowered.inputs or isinstance(source, tuple):
                binds.append(
                    (self.program.walk(source, step * size, flip * size), entry, row * size)
                )

        for position, output in enumerate(self.body.tape.outputs):
            role = roles[position] if position < len(roles) else Role.ROWS
            entry, size = len(roles) + position, output.layout.extent * output.dtype.itemsize
            if role is Role.HISTORY:
                copies.append((entry, (last + reverse) * size, position, size))
                bind(position, entry, size, last + reverse, sign)
                bind(("output", position), entry, size, last + (not reverse), sign)
            elif role is Role.CARRIED:
                copies.append((entry, 0, position, size))
                bind(position, entry, size, 0, 0, 1)
                bind(("output", position), entry, size, 1, 0, -1)
            else:
                bind(("output", position), entry, size, last, sign)
        for position, role in enumerate(roles):
            source = KEY if role is Role.KEYS else position
            if role is Role.FIXED:
                bind(source, position, 0, 0, 0)
            elif role in (Role.ROWS, Role.KEYS) and (node := lowered.inputs.get(source)):
                bind(source, position, node.shape[0] * node.dtype.itemsize, last, sign)

        self._records = words([word for record in (*binds, *copies) for word in record])
        start, advance = ctypes.addressof(self._records), driver().advance_address
        ends = start, start + 24 * len(binds), start + 8 * len(self._records)
        flag = len(roles) + len(self.body.tape.outputs)
        self._header = words([advance, self.program.plan_address, length, flag, *ends])
        self._length = length
        return ctypes.addressof(self._header)

    def __call__(self, table: Sequence[int]) -> bool:
        """Does from Python what the task does, and so can also call torch's operators."""
        for slot, entry, offset in self._binds:
            ctypes.c_int64.from_address(slot).value = table[entry] + offset
        for entry, offset, source, size in self._copies:
            ctypes.memmove(table[entry] + offset, table[source], size)
        flag = ctypes.c_bool.from_address(table[self._header[_Header.FLAG]])
        flag.value = self.program.run(self._length) == self._length
        return True
