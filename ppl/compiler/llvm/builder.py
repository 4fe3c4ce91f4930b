"""Writes LLVM IR as text, with explicit vectors.

The text is already in the form that LLVM's optimiser would give it, so only code generation
runs on it. LLVM splits a vector that is too wide for the machine.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import numpy as np
import torch
from torch import dtype as DType

from ppl.compiler.ir.arithmetic import Arithmetic, Number
from ppl.compiler.llvm.engine import HAS_SPLAT

F32, F64, I64, BOOL = torch.float32, torch.float64, torch.int64, torch.bool

_FLOAT_INSTRUCTIONS = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "fmod": "frem",
    "lt": "fcmp olt",
    "le": "fcmp ole",
    "eq": "fcmp oeq",
    "ne": "fcmp une",
}
_INTEGER_INSTRUCTIONS = {
    **{op: op for op in ("add", "sub", "mul", "and", "or", "xor", "shl", "lshr")},
    "div": "{}div",
    "fmod": "{}rem",
    "lt": "icmp {}lt",
    "le": "icmp {}le",
    "eq": "icmp eq",
    "ne": "icmp ne",
}
_INTRINSICS = {
    **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")},
    "abs": "fabs",
    "fma": "fmuladd",
}

# Primitives that are not one instruction, each written with the registers below.
ROUTINES: dict[str, Callable[..., "Reg"]] = {}


def routine(function: Callable[..., "Reg"]) -> Callable[..., "Reg"]:
    """Makes ``function`` the primitive of the same name."""
    ROUTINES[function.__name__.rstrip("_")] = function
    return function


@cache
def type_name(dtype: DType, width: int = 1) -> str:
    """Dtypes with no arithmetic here, such as float16, are moved about as integers."""
    special = {F32: "float", F64: "double", BOOL: "i1"}
    scalar = special.get(dtype, f"i{8 * dtype.itemsize}")
    return scalar if width == 1 else f"<{width} x {scalar}>"


def _suffix(dtype: DType, width: int) -> str:
    scalar = {F32: "f32", F64: "f64"}.get(dtype, type_name(dtype))
    return scalar if width == 1 else f"v{width}{scalar}"


def _literal(number: Number, dtype: DType) -> str:
    if dtype in (F32, F64):
        exact = float(np.float32(number)) if dtype == F32 else float(number)
        return "0x" + struct.pack(">d", exact).hex()
    bits = 1 if dtype == BOOL else 8 * dtype.itemsize
    return str(int(number) % 2**bits)


class Reg(Arithmetic):
    """A scalar or a vector. A scalar repeats across lanes when it meets a vector."""

    __slots__ = ("dtype", "function", "name", "width")

    def __init__(self, function: "Function", name: str, dtype: DType, width: int) -> None:
        self.function, self.name, self.dtype, self.width = function, name, dtype, width

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.width)

    def like(self, number: Number) -> "Reg":
        """A constant of the same type."""
        return self.function.constant(number, self.dtype, self.width)

    def splat(self, width: int) -> "Reg":
        if self.width == width:
            return self
        vector, emit = type_name(self.dtype, width), self.function.value
        if not self.name.startswith("%"):
            name = f"splat ({self})" if HAS_SPLAT else f"<{', '.join([str(self)] * width)}>"
            return Reg(self.function, name, self.dtype, width)
        first = emit(f"insertelement {vector} poison, {self}, i64 0", self.dtype, width)
        return first.shuffle([0] * width)

    def shuffle(self, lanes: Sequence[int], second: "Reg | None" = None) -> "Reg":
        """Picks lanes. Those of ``second`` are numbered on from this vector's."""
        if len(lanes) == 1:
            return self.lane(lanes[0])
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        other = "poison" if second is None else second.name
        text = f"shufflevector {self}, {self.type} {other}, {order}"
        return self.function.value(text, self.dtype, len(lanes))

    def lane(self, index: "int | Reg") -> "Reg":
        if self.width == 1:
            return self
        position = index if isinstance(index, Reg) else f"i64 {index}"
        return self.function.value(f"extractelement {self}, {position}", self.dtype, 1)

    def with_lane(self, index: "Reg", scalar: "Reg") -> "Reg":
        if self.width == 1:
            return scalar
        text = f"insertelement {self}, {scalar}, {index}"
        return self.function.value(text, self.dtype, self.width)

    def fold(self, op: str) -> "Reg":
        """Combines the lanes pairwise."""
        value = self
        if self.dtype == BOOL and self.width > 1 and op in ("or", "and"):
            name = f"llvm.vector.reduce.{op}.{_suffix(BOOL, self.width)}"
            return self.function.call(name, [self], BOOL, 1)
        while value.width > 1:
            half = value.width // 2
            value = value.shuffle(range(half)).map(op, value.shuffle(range(half, 2 * half)))
        return value

    def any(self) -> "Reg":
        return self.fold("or")

    def fma(self, factor: "Reg | float", addend: "Reg | float") -> "Reg":
        return self.map("fma", factor, addend)

    def convert(self, instruction: str, dtype: DType) -> "Reg":
        text = f"{instruction} {self} to {type_name(dtype, self.width)}"
        return self.function.value(text, dtype, self.width)

    def bitcast(self, dtype: DType) -> "Reg":
        return self.convert("bitcast", dtype)

    def cast(self, dtype: DType) -> "Reg":
        source, signed = self.dtype, self.dtype.is_signed
        if dtype == source:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if dtype.is_floating_point:
            if source.is_floating_point:
                return self.convert("fpext" if dtype == F64 else "fptrunc", dtype)
            return self.convert("sitofp" if signed else "uitofp", dtype)
        if source.is_floating_point:
            # Out of range there is no defined value; freeze at least makes it one value.
            whole = self.convert("fptosi", I64)
            return self.function.value(f"freeze {whole}", I64, self.width).cast(dtype)
        if source == BOOL or dtype.itemsize > source.itemsize:
            return self.convert("sext" if signed else "zext", dtype)
        return self.convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def apply(self, op: str, *operands: "Reg | Number") -> "Reg":
        function = self.function
        typed = operands[1:] if op == "where" else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Reg))
        width = max([operand.width for operand in operands if isinstance(operand, Reg)])
        args = [
            arg.splat(width) if isinstance(arg, Reg) else function.constant(arg, dtype, width)
            for arg in operands
        ]
        first, is_float = args[0], dtype.is_floating_point
        if op == "where":
            return function.value(f"select {first}, {args[1]}, {args[2]}", dtype, width)
        instruction = (_FLOAT_INSTRUCTIONS if is_float else _INTEGER_INSTRUCTIONS).get(op)
        if instruction is not None:
            if not is_float and op in ("div", "fmod"):
                return _divide_without_trap(op, *args)
            text = f"{instruction.format('s' if dtype.is_signed else 'u')} {first}, {args[1].name}"
            return function.value(text, BOOL if "cmp" in instruction else dtype, width)
        if is_float and op in _INTRINSICS:
            name = f"llvm.{_INTRINSICS[op]}.{_suffix(dtype, width)}"
            return function.call(name, args, dtype, width)
        if op == "neg":
            return function.value(f"fneg {first}", dtype, width) if is_float else 0 - first
        if op == "not":
            return first ^ -1
        if op == "abs":
            return (first < 0).where(-first, first)
        if op in ("max", "min"):
            a, b = args
            larger = (a > b if op == "max" else a < b).where(a, b)  # NaN if b is.
            return a.isnan().where(a, larger) if is_float else larger
        return function.run(op, args)


def _divide_without_trap(op: str, a: Reg, b: Reg) -> Reg:
    """Idle lanes and rejected steps divide too, and x86 traps on 0 and on INT_MIN / -1."""
    signed = a.dtype.is_signed
    awkward = b.eq(0) | b.eq(-1) if signed else b.eq(0)
    instruction = _INTEGER_INSTRUCTIONS[op].format("s" if signed else "u")
    answer = a.function.value(f"{instruction} {a}, {awkward.where(1, b).name}", a.dtype, a.width)
    return awkward.where(-a, answer) if op == "div" else answer


class Var:
    """A register that loops and branches may reassign, if they are told of it."""

    def __init__(self, value: Reg) -> None:
        self.value = value


class Module:
    """Functions, each defined once however often it is asked for."""

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.routines: dict[tuple[object, ...], tuple[str, DType]] = {}
        self._names: dict[str, str] = {}

    def define(self, function: "Function", result: Reg) -> str:
        """Adds a function that returns ``result``, and gives its name."""
        body = "\n".join(function.lines)
        text = f"{result.type} @\0({function.signature}) nounwind {{\n{body}\nret {result}\n}}"
        return self._names.setdefault(text, f"f{len(self._names)}")

    def __str__(self) -> str:
        functions = ("define " + text.replace("\0", name) for text, name in self._names.items())
        return "\n".join([*self.declarations.values(), *functions])


class Function:
    """A function being written. Addresses are 64-bit integers.

    Routines are written out in place if ``inline``; otherwise each is a call to shared code,
    which is slower to run and faster to compile.
    """

    def __init__(
        self, module: Module, parameters: Sequence[tuple[DType, int]], inline: bool = False
    ) -> None:
        self.module, self.inline = module, inline
        self.parameters = [Reg(self, f"%a{i}", *kind) for i, kind in enumerate(parameters)]
        self.signature = ", ".join(map(str, self.parameters))
        self.lines = ["b0:"]
        self._block, self._count = "b0", 0

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def value(self, text: str, dtype: DType, width: int) -> Reg:
        name = self._fresh("%v")
        self.lines.append(f"{name} = {text}")
        return Reg(self, name, dtype, width)

    def constant(self, number: Number, dtype: DType = I64, width: int = 1) -> Reg:
        return Reg(self, _literal(number, dtype), dtype, 1).splat(width)

    def vector(self, numbers: Sequence[Number], dtype: DType = I64) -> Reg:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        items = ", ".join(str(self.constant(number, dtype)) for number in numbers)
        return Reg(self, f"<{items}>", dtype, len(numbers))

    def call(self, name: str, args: Sequence[Reg | str], dtype: DType, width: int) -> Reg:
        """Calls an intrinsic or a function of the C library."""
        self._declare(name, type_name(dtype, width), args)
        text = f"call {type_name(dtype, width)} @{name}({', '.join(map(str, args))})"
        return self.value(text, dtype, width)

    def call_address(self, address: Reg, args: Sequence[Reg], dtype: DType = I64) -> Reg:
        callee = self._pointer(address).split()[-1]
        return self.value(
            f"call {type_name(dtype)} {callee}({', '.join(map(str, args))})", dtype, 1
        )

    def address_of(self, name: str) -> Reg:
        return self.value(f"ptrtoint ptr @{name} to i64", I64, 1)

    def _declare(self, name: str, returns: str, args: Sequence[Reg | str]) -> None:
        if name not in self.module.declarations:
            types = ", ".join(a.type if isinstance(a, Reg) else a.rsplit(" ", 1)[0] for a in args)
            self.module.declarations[name] = f"declare {returns} @{name}({types})"

    def run(self, name: str, args: Sequence[Reg], *options: object) -> Reg:
        """Applies one of ``ROUTINES``."""
        if self.inline:
            return ROUTINES[name](*args, *options)
        kinds = [(arg.dtype, arg.width) for arg in args]
        key = (name, *kinds, *options)
        if key not in self.module.routines:
            callee = Function(self.module, kinds)
            result = ROUTINES[name](*callee.parameters, *options)
            self.module.routines[key] = self.module.define(callee, result), result.dtype
        symbol, dtype = self.module.routines[key]
        text = f"call {type_name(dtype, args[0].width)} @{symbol}({', '.join(map(str, args))})"
        return self.value(text, dtype, args[0].width)

    def _pointer(self, base: Reg, index: Reg | int = 0, dtype: DType = I64) -> str:
        pointer = f"ptr {self.value(f'inttoptr {base} to ptr', I64, 1).name}"
        if isinstance(index, int):
            if not index:
                return pointer
            index = self.constant(index)
        name = self.value(f"getelementptr {type_name(dtype)}, {pointer}, {index}", I64, 1).name
        return f"ptr {name}" if index.width == 1 else f"<{index.width} x ptr> {name}"

    def load(
        self,
        base: Reg,
        index: Reg | int = 0,
        dtype: DType = I64,
        width: int = 1,
        mask: Reg | None = None,
    ) -> Reg:
        """Reads ``width`` elements from ``index`` on, or those at a vector of indices."""
        stored = torch.uint8 if dtype == BOOL else dtype
        pointer, kind = self._pointer(base, index, stored), _suffix(stored, width)
        if width == 1 or (mask is None and pointer.startswith("ptr")):
            value = self.value(
                f"load {type_name(stored, width)}, {pointer}, align 1", stored, width
            )
        else:
            name = f"load.{kind}.p0" if pointer.startswith("ptr") else f"gather.{kind}.v{width}p0"
            lanes = self.constant(True, BOOL, width) if mask is None else mask
            args: list[Reg | str] = [
                pointer,
                f"i32 {stored.itemsize}",
                lanes,
                self.constant(0, stored, width),
            ]
            value = self.call(f"llvm.masked.{name}", args, stored, width)
        return value.ne(0) if dtype == BOOL else value

    def store(self, value: Reg, base: Reg, index: Reg | int = 0, mask: Reg | None = None) -> None:
        value = value.cast(torch.uint8) if value.dtype == BOOL else value
        pointer = self._pointer(base, index, value.dtype)
        if mask is None:
            self.lines.append(f"store {value}, {pointer}, align 1")
        else:
            name = f"llvm.masked.store.{_suffix(value.dtype, value.width)}.p0"
            args: list[Reg | str] = [value, pointer, f"i32 {value.dtype.itemsize}", mask]
            self._declare(name, "void", args)
            self.lines.append(f"call void @{name}({', '.join(map(str, args))})")

    def fetch_and_add(self, amount: Reg, base: Reg, index: int) -> Reg:
        """Adds to a word that threads share, and gives its value from before."""
        return self.value(f"atomicrmw add {self._pointer(base, index)}, {amount} monotonic", I64, 1)

    def prefetch(self, base: Reg, index: Reg, dtype: DType) -> None:
        """Starts loading a cache line. Any address is harmless."""
        args = [self._pointer(base, index, dtype), "i32 0", "i32 2", "i32 1"]
        self._declare("llvm.prefetch.p0", "void", args)
        self.lines.append(f"call void @llvm.prefetch.p0({', '.join(args)})")

    def float_mode(self, cell: Reg, new: Reg | None = None) -> Reg:
        """Reads x86's floating-point controls, and may set them. ``cell`` is a word of scratch."""

        def call(name: str) -> None:
            self._declare(f"llvm.x86.sse.{name}", "void", [pointer := self._pointer(cell)])
            self.lines.append(f"call void @llvm.x86.sse.{name}({pointer})")

        call("stmxcsr")
        old = self.load(cell, 0, torch.int32).cast(I64)
        if new is not None:
            self.store(new, cell)
            call("ldmxcsr")
        return old

    def scratch(self) -> Reg:
        """The address of a word on the stack. It must be asked for outside any loop."""
        self.lines.append(f"{(name := self._fresh('%cell'))} = alloca i64")
        return self.value(f"ptrtoint ptr {name} to i64", I64, 1)

    def _start(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self._block = block

    @contextmanager
    def repeat(self, *variables: Var) -> Iterator[Var]:
        """A loop that runs once, and again while the yielded variable is left true."""
        before, body, after = self._block, self._fresh("b"), self._fresh("b")
        self.lines.append(f"br label %{body}")
        self._start(body)
        first_line, initial = len(self.lines), [variable.value for variable in variables]
        for variable in variables:
            variable.value = self.value("", variable.value.dtype, variable.value.width)
        again = Var(self.constant(False, BOOL))
        yield again
        for line, (start, variable) in enumerate(zip(initial, variables, strict=True), first_line):
            end = variable.value
            assert end.type == start.type, "a variable changed type"
            self.lines[line] += (
                f"phi {end.type} [{start.name}, %{before}], [{end.name}, %{self._block}]"
            )
        self.lines.append(f"br {again.value}, label %{body}, label %{after}")
        self._start(after)

    @contextmanager
    def count(
        self, start: Reg | int, stop: Reg | int, *variables: Var, step: int = 1
    ) -> Iterator[Reg]:
        """A loop over a range that is not empty."""
        index = Var(start if isinstance(start, Reg) else self.constant(start))
        with self.repeat(index, *variables) as again:
            yield index.value
            index.value = index.value + step
            again.value = index.value < stop

    @contextmanager
    def when(self, condition: Reg, *variables: Var) -> Iterator[None]:
        """A block that runs only if a scalar ``condition`` holds."""
        before, body, after = self._block, self._fresh("b"), self._fresh("b")
        skipped = [variable.value for variable in variables]
        self.lines.append(f"br {condition}, label %{body}, label %{after}")
        self._start(body)
        yield
        self.lines.append(f"br label %{after}")
        last = self._block
        self._start(after)
        for old, variable in zip(skipped, variables, strict=True):
            text = f"phi {old.type} [{old.name}, %{before}], [{variable.value.name}, %{last}]"
            variable.value = self.value(text, old.dtype, old.width)
