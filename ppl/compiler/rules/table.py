"""The table from torch operators to the rules that state them in primitives."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, reduce
from typing import Any, Protocol, TypeVar

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, constant
from ppl.compiler.ir.layout import Shape
from ppl.compiler.ir.tape import Ref
from ppl.compiler.torch_internals import OpOverload, OpOverloadPacket, any_aten

aten = any_aten

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)
_RULES: dict[str, Rule] = {}


class Context(Protocol):
    """What a rule may ask of the lowering that runs it."""

    result: Ref  # The first tensor that the operator gave when it was recorded.
    entry: Any  # The operation on the tape.
    recorded: Any  # All that it gave, with None for a result that it left out.
    is_in_place: bool  # Whether that tensor was given, by ``out=`` or as the first argument.

    def random_bits(self, shape: Shape) -> Value:
        """Fresh, independent 64-bit words."""


CONTEXT: ContextVar[Context] = ContextVar("lowering")


def lowers(*ops: OpOverload | OpOverloadPacket) -> Callable[[_R], _R]:
    """Registers a rule for operators, with their in-place, ``out=`` and ``_foreach_`` forms.

    A rule takes the operator's arguments, with a ``Value`` for each tensor. Its results are
    cast and expanded to the recorded ones. It returns ``NotImplemented`` to leave a case to torch.
    """

    def register(rule: _R) -> _R:
        _RULES.update(dict.fromkeys(map(str, ops), rule))
        return rule

    return register


def pointwise(*ops: OpOverload | OpOverloadPacket) -> Callable[[_R], _R]:
    """Like ``lowers``, for a rule that wants its tensors in the dtype of the result."""

    def register(rule: _R) -> _R:
        @lowers(*ops)
        def promoting(*args: Any, **kwargs: Any) -> Any:
            dtype, tensors = result().dtype, [arg for arg in args if isinstance(arg, Value)]
            if CONTEXT.get().is_in_place and any(tensor.dtype != dtype for tensor in tensors):
                operands = promote(*tensors)[0].dtype  # Torch rounds only the result to its place.
                dtype = operands if operands.is_floating_point == dtype.is_floating_point else dtype
            if args[0] is not None and not isinstance(args[0], Value):
                args = (constant(args[0], dtype), *args[1:])
            return rule(*(a.cast(dtype) if isinstance(a, Value) else a for a in args), **kwargs)

        return rule

    return register


@cache
def find_rule(op: OpOverload) -> Rule | None:
    """The rule for this overload, for all of its overloads, or for its functional form."""
    namespace, name, overload = str(op).split(".")
    name = name.removeprefix("_foreach_")
    for base in (name, name if name.endswith("__") else name.removesuffix("_")):
        for key in (f"{namespace}.{base}.{overload}", f"{namespace}.{base}"):
            if key in _RULES:
                return _RULES[key]
    return None


def result() -> Ref:
    """The dtype and layout of the first result of the operator being lowered."""
    return CONTEXT.get().result


def as_value(operand: Value | Number, dtype: torch.dtype) -> Value:
    """A tensor or number in ``dtype``."""
    return operand.cast(dtype) if isinstance(operand, Value) else constant(operand, dtype)


def promote(*operands: Value | Number) -> list[Value]:
    """The operands in the dtype that torch would compare them in."""

    def combine(a: Any, b: Any) -> torch.Tensor:
        has_axes = any(getattr(operand, "ndim", 0) for operand in (a, b))
        return torch.empty((0,) * has_axes, dtype=torch.result_type(a, b), device="cpu")

    values = [operand for operand in operands if isinstance(operand, Value)]
    dtype = values[0].dtype
    if not dtype.is_floating_point or any(value.dtype != dtype for value in values):
        stand_ins: list[Any] = [
            torch.empty((0,) * x.ndim, dtype=x.dtype, device="cpu") if isinstance(x, Value) else x
            for x in operands
        ]
        dtype = reduce(combine, stand_ins).dtype
    return [as_value(operand, dtype) for operand in operands]


def axes_of(value: Value, dim: int | Sequence[int] | None) -> list[int]:
    """The axes that a ``dim`` argument names; None or an empty list names all."""
    dims = [dim] if isinstance(dim, int) else dim
    if not dims or not value.ndim:
        return list(range(value.ndim))
    return [axis % value.ndim for axis in dims]
