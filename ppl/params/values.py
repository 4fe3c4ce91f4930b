"""Between a parameter's constrained value and the unconstrained leaf that is optimised."""

import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

InitialValue = Tensor | np.ndarray | float | Callable[[], Tensor]

_LOG_ZERO = -1e4  # Its exponential is exactly 0, and unlike -inf it survives weight decay.


class _LeafReference(weakref.ref[Tensor]):
    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A plain weak reference would make torch.save() fail on the tensor that carries it.
        # This stand-in is one of the few objects that a default torch.load() accepts.
        return OrderedDict, ()


def constrain(leaf: Tensor, constraint: Constraint) -> Tensor:
    """Returns the constrained value, whose ``.unconstrained()`` gives ``leaf`` back."""
    value: Any = leaf if constraint is constraints.real else transform_to(constraint)(leaf)
    if type(getattr(value, "unconstrained", None)) is not _LeafReference:
        value.unconstrained = _LeafReference(leaf)
    return value


def unconstrain(name: str, initial: InitialValue, constraint: Constraint) -> Tensor:
    """Checks an initial value against its constraint, and returns an unconstrained copy."""
    if not isinstance(constraint, Constraint):
        raise TypeError(
            f"Parameter {name!r} got constraint={constraint!r}. Pass one of "
            "ppl.distributions.constraints, such as constraints.positive."
        )
    try:
        transform = transform_to(constraint)
    except NotImplementedError:
        raise ValueError(
            f"Parameter {name!r} cannot be optimised under the constraint {constraint}: no "
            "transform leads there. Use a continuous constraint, or register one in transform_to."
        ) from None
    value = _as_float_tensor(name, initial() if callable(initial) else initial)
    base = constraint
    while isinstance(base, constraints.independent):
        base = base.base_constraint
    is_simplex = isinstance(base, type(constraints.simplex))
    if value.dim() < constraint.event_dim:
        problem = f"has shape {tuple(value.shape)}, too few dims for"
    elif not constraint.check(value / value.abs().sum(-1, True) if is_simplex else value).all():
        problem = "holds NaN, which is outside" if value.isnan().any() else "is outside"
    else:
        with torch.no_grad():
            leaf = transform.inv(value)
        if is_simplex:  # A zero there is structural; elsewhere the entry could never move.
            leaf = leaf.clamp(min=_LOG_ZERO)
        if leaf.isfinite().all() or not value.isfinite().all():
            return leaf.clone(memory_format=torch.contiguous_format)
        problem = "lies on the boundary of"
    raise ValueError(
        f"The value given for parameter {name!r} {problem} its constraint {constraint}. Start it "
        f"strictly inside the constraint. Found: {value}"
    )


def _as_float_tensor(name: str, value: object) -> Tensor:
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            return value.detach()
        return value.to(torch.get_default_dtype())
    try:
        return torch.tensor(np.array(value), dtype=torch.get_default_dtype())
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"Parameter {name!r} cannot start from a {type(value).__name__}. Give a tensor, or a "
            "function that returns one."
        ) from error
