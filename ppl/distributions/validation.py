"""Checks of parameters and values against constraints."""

from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ppl import settings
from ppl.distributions.constraints import Constraint

_IF_MASKED = (
    " If those entries are masked padding, fill it in the inputs first, as in "
    "torch.where(mask, x, 1.0): no mask can keep a NaN covariate from its coefficient's gradient."
)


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
    """Raises ``ValueError`` unless ``value`` satisfies ``rule``."""
    valid = rule.check(value)
    if not holds(valid):
        raise ValueError(
            f"Expected parameter {name} of {type(owner).__name__} to satisfy the constraint "
            f"{rule}, but {describe_invalid(value, valid, rule.event_dim)}."
            + (_IF_MASKED if isinstance(valid, Tensor) and valid.any() else "")
        )


def check_value(owner: object, value: Tensor, support: Constraint) -> None:
    """Raises ``ValueError`` unless ``value`` lies in ``support``."""
    valid = support.check(value)
    if not holds(valid):
        raise ValueError(
            f"Expected value argument to be within the support {support} of "
            f"{type(owner).__name__}, but {describe_invalid(value, valid, support.event_dim)}."
        )


def describe_invalid(value: Tensor | float, valid: Tensor | bool, event_dim: int) -> str:
    """Says how many entries failed a check, and shows the first."""
    value, valid = torch.as_tensor(value).detach(), torch.as_tensor(valid)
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
