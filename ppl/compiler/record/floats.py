"""A tensor that stands in for a float argument, so that its value is not compiled in."""

import sys
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.ir.tape import collect
from ppl.compiler.state.origins import Origin, origin_of_space
from ppl.compiler.torch_internals import tree_map_only, without_subclasses


class VaryingFloat(Tensor):
    """Computes in double among Python numbers, and takes on the dtype of a tensor that it meets.

    Where it meets none, it has the dtype ``working``.
    """

    working: torch.dtype

    @staticmethod
    def of(double: Tensor, working: torch.dtype) -> "VaryingFloat":
        with without_subclasses():
            number = double.as_subclass(VaryingFloat)
        number.working = working
        return number

    def __hash__(self) -> int:
        return hash(float(self))  # Python reads the number, so the argument has to stay a float.

    def double_value(self) -> Tensor:
        with without_subclasses():
            return self.as_subclass(Tensor)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        tensors = collect([args, kwargs], Tensor)
        dtypes = [t.dtype for t in tensors if not isinstance(t, cls) and t.is_floating_point()]
        working = next(t.working for t in tensors if isinstance(t, cls))
        dtype = reduce(torch.promote_types, dtypes) if dtypes else working
        args, kwargs = tree_map_only(
            cls, lambda t: t.double_value().to(dtype), (args, kwargs or {})
        )
        return function(*args, **kwargs)


def _add_operator(name: str, divisor: int | None = None) -> None:
    """Gives the class a float's operator. ``divisor`` is the operand that must not be 0."""
    on_tensors = getattr(Tensor, name)

    def operator(*operands: Any) -> Any:
        if not all(isinstance(x, VaryingFloat | int | float) for x in operands):
            return on_tensors(*operands)
        doubles = [x.double_value() if isinstance(x, VaryingFloat) else x for x in operands]
        if divisor is not None and doubles[divisor] == 0:
            raise ZeroDivisionError("float division by zero")
        result = on_tensors(*doubles)
        # Tensors of truth values do not add up as Python's do. But ppl's own code and torch's have
        # asked for the type, and expect one.
        is_truth = isinstance(result, Tensor) and result.dtype == torch.bool
        if is_truth and origin_of_space(sys._getframe(1).f_globals) is not Origin.CORE:
            return bool(result)
        is_float = isinstance(result, Tensor) and result.is_floating_point()
        return VaryingFloat.of(result, operands[0].working) if is_float else result

    setattr(VaryingFloat, name, operator)


for _name in ["neg", "pos", "abs", "lt", "le", "gt", "ge", "eq", "ne", "bool", "float", "int"]:
    _add_operator(f"__{_name}__")
for _name in ["add", "sub", "mul", "pow", "truediv", "floordiv", "mod"]:
    _divides = _name in ("truediv", "floordiv", "mod")
    _add_operator(f"__{_name}__", 1 if _divides else None)
    _add_operator(f"__r{_name}__", 0 if _divides else None)
    # A float is immutable, so ``t += 1`` must leave other names for it alone.
    setattr(VaryingFloat, f"__i{_name}__", getattr(VaryingFloat, f"__{_name}__"))
