"""Checks of parameters and values against constraints."""

from contextlib import AbstractContextManager, suppress
from functools import reduce
from operator import and_
from typing import Any

import torch
from torch import Tensor

from ppl import settings
from ppl.ambient import HANDLER_STACK
from ppl.distributions.constraints import Constraint
from ppl.distributions.shapes import broadcast_shape, pad_rightmost

_IF_MASKED = (
    " If those entries are padding, build the distribution inside poutine.mask, or fill the "
    "inputs first, as in torch.where(mask, x, 1.0). A NaN covariate must be filled: no mask can "
    "keep it from its coefficient's gradient."
)

#: Stands for ``validate_args=True`` where parameters await the mask of their site. As it takes
#: the flag's place, every ``expand`` passes it on.
POSTPONED: Any = "postponed"


class OutOfBounds(ValueError):
    """A parameter or a value breaks its constraint. Other numbers of the same shapes may do."""


def is_out_of_bounds(error: BaseException) -> bool:
    """Whether an error only says that a distribution or a factorisation got invalid numbers."""
    # Torch's own distributions have no type for this, but end both their messages alike.
    return isinstance(error, OutOfBounds | torch.linalg.LinAlgError) or (
        type(error) is ValueError and "but found invalid values:" in str(error)
    )


class Masking:
    """The base of handlers whose ``mask`` hides entries of the distributions built inside them."""

    mask: Tensor | bool


def enable_validation(is_validate: bool) -> None:
    """Sets ppl's one validation switch."""
    settings.set(validate=is_validate)


def is_validation_enabled() -> bool:
    """Whether distributions check their parameters and values by default."""
    return settings.validation_enabled()


def validation_enabled(is_validate: bool = True) -> AbstractContextManager[None]:
    """Sets the validation switch inside a ``with`` block."""
    return settings.context(validate=is_validate)


class FollowSetting:
    """Is true while ppl's validation is on.

    Torch copies ``_validate_args`` when it expands a distribution; a plain bool would go stale.
    """

    def __bool__(self) -> bool:
        return settings.validation_enabled()


def holds(valid: Tensor | bool) -> bool:
    """Whether the result of ``Constraint.check`` is true everywhere."""
    return bool(valid.all() if isinstance(valid, Tensor) and valid.dim() else valid)


def check_parameter(owner: object, name: str, value: Tensor | float, rule: Constraint) -> None:
    """Raises :class:`OutOfBounds` unless ``value`` satisfies ``rule``."""
    valid = rule.check(value)
    if not holds(valid):
        raise OutOfBounds(
            f"Expected parameter {name} of {type(owner).__name__} to satisfy the constraint "
            f"{rule}, but {describe_invalid(value, valid, rule.event_dim)}."
            + (_IF_MASKED if isinstance(valid, Tensor) and valid.any() else "")
        )


def may_be_padding(value: Tensor | float, valid: Tensor | bool) -> bool:
    """Whether a mask in force hides the invalid entries, for some later call of ``to_event``."""
    if not isinstance(value, Tensor) or not isinstance(valid, Tensor):
        return False
    if value.requires_grad and not holds(value.isfinite()):
        return False  # Backwards through what computed it, a gradient of 0 would turn into NaN.
    # A single True or False, such as ``Predictive`` puts around a model, marks no padding.
    masks = [
        x.mask for x in HANDLER_STACK.get() if isinstance(x, Masking) and isinstance(x.mask, Tensor)
    ]
    if not masks:
        return False
    mask = reduce(and_, masks)
    for event_dim in range(valid.dim()):
        hidden = ~pad_rightmost(mask, event_dim)
        with suppress(ValueError):
            broadcast_shape(hidden.shape, valid.shape)
            if holds(valid | hidden):
                return True
    return False


def check_value(owner: object, value: Tensor, support: Constraint) -> None:
    """Raises :class:`OutOfBounds` unless ``value`` lies in ``support``."""
    valid = support.check(value)
    if not holds(valid):
        raise OutOfBounds(
            f"Expected value argument to be within the support {support} of "
            f"{type(owner).__name__}, but {describe_invalid(value, valid, support.event_dim)}."
        )


def describe_invalid(value: Tensor | float, valid: Tensor | bool, event_dim: int) -> str:
    """Says how many entries failed a check, and shows the first."""
    value, valid = (torch.as_tensor(each, device="cpu").detach() for each in (value, valid))
    if valid.dim() == 0:
        return f"found the invalid value {_brief(value)}"
    failures = (~valid).nonzero()
    index = tuple(failures[0].tolist())
    first = value.expand(valid.shape + value.shape[value.dim() - event_dim :])[index]
    return (
        f"found invalid values at {len(failures)} of {valid.numel()} entries, "
        f"first {_brief(first)} at index {index}"
    )


def _brief(value: Tensor) -> str:
    return str(value.tolist()) if value.numel() <= 9 else f"of shape {tuple(value.shape)}"
