"""The operators shared by graph values and machine registers."""

import math
from typing import Self

import torch

Number = bool | int | float

COMPARISONS = frozenset({"lt", "le", "eq", "ne"})
NATIVE_DTYPES = frozenset(
    {
        torch.bool,
        torch.uint8,
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
        torch.float32,
        torch.float64,
    }
)


def identity(op: str, dtype: torch.dtype) -> Number:
    """The value that a reduction by ``op`` starts from."""
    if op in ("add", "or"):
        return 0
    if op in ("mul", "and"):
        return 1
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


class Arithmetic:
    """Spells elementwise primitives as Python operators.

    A Python number takes the dtype of the other operand. ``==`` keeps its usual meaning, so
    that values can be dictionary keys: compare with ``eq`` and ``ne``.
    """

    __slots__ = ()

    def apply(self, op: str, *operands: Self | Number) -> Self:
        """Applies the primitive ``op`` to ``operands``, of which this value need not be one."""
        raise NotImplementedError

    def map(self, op: str, *others: Self | Number) -> Self:
        """Applies the primitive ``op`` to this value and ``others``."""
        return self.apply(op, self, *others)

    def where(self, if_true: Self | Number, if_false: Self | Number) -> Self:
        """Chooses by this boolean value. At least one choice is not a Python number."""
        return self.map("where", if_true, if_false)

    def eq(self, other: Self | Number) -> Self:
        return self.map("eq", other)

    def ne(self, other: Self | Number) -> Self:
        return self.map("ne", other)

    def isnan(self) -> Self:
        return self.ne(self)

    def max(self, other: Self | Number) -> Self:
        """The larger value, or NaN if either is."""
        return self.map("max", other)

    def min(self, other: Self | Number) -> Self:
        """The smaller value, or NaN if either is."""
        return self.map("min", other)

    def exp(self) -> Self:
        return self.map("exp")

    def log(self) -> Self:
        return self.map("log")

    def log1p(self) -> Self:
        return self.map("log1p")

    def sqrt(self) -> Self:
        return self.map("sqrt")

    def __add__(self, other: Self | Number) -> Self:
        return self.apply("add", self, other)

    def __sub__(self, other: Self | Number) -> Self:
        return self.apply("sub", self, other)

    def __rsub__(self, other: Number) -> Self:
        return self.apply("sub", other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return self.apply("mul", self, other)

    def __truediv__(self, other: Self | Number) -> Self:
        """Division, which truncates for integers."""
        return self.apply("div", self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return self.apply("div", other, self)

    def __neg__(self) -> Self:
        return self.map("neg")

    def __abs__(self) -> Self:
        return self.map("abs")

    def __lt__(self, other: Self | Number) -> Self:
        return self.apply("lt", self, other)

    def __le__(self, other: Self | Number) -> Self:
        return self.apply("le", self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return self.apply("lt", other, self)

    def __ge__(self, other: Self | Number) -> Self:
        return self.apply("le", other, self)

    def __and__(self, other: Self | Number) -> Self:
        return self.map("and", other)

    def __or__(self, other: Self | Number) -> Self:
        return self.map("or", other)

    def __xor__(self, other: Self | Number) -> Self:
        return self.map("xor", other)

    def __invert__(self) -> Self:
        return self.map("not")

    def __lshift__(self, bits: int) -> Self:
        return self.map("shl", bits)

    def __rshift__(self, bits: int) -> Self:
        """A logical shift: it fills with zeros."""
        return self.map("lshr", bits)

    def __bool__(self) -> bool:
        raise TypeError("A symbolic value has no truth value; use .where().")

    __radd__ = __add__
    __rmul__ = __mul__
