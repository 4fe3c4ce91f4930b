"""Compares each declaration of a parameter with what the store already holds."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from ppl import settings
from ppl.params import lazy
from ppl.params.contents import START_AFRESH, StoredParam
from ppl.params.state import same_constraint
from ppl.params.values import InitialValue
from ppl.util import user_stacklevel

DECLARED: ContextVar[set[str] | None] = ContextVar("declared_params", default=None)


@contextmanager
def watch_declarations() -> Iterator[set[str]]:
    """Yields the names that get declared inside, even where ``poutine.block`` hides them."""
    declared: set[str] = set()
    token = DECLARED.set(declared)
    try:
        yield declared
    finally:
        DECLARED.reset(token)


def check_declaration(
    name: str, initial: InitialValue, constraint: Constraint, entry: StoredParam, value: Tensor
) -> None:
    """Reports a start or a constraint unlike those of ``entry``, whose value is ``value``."""
    validating = settings.validation_enabled()
    if isinstance(initial, Tensor):
        shape: tuple[int, ...] | None = initial.shape
    elif callable(initial):
        shape = lazy.new_shape(initial, entry.leaf) if validating else None
    else:
        shape = lazy.shape_of(initial)
    if shape is not None and shape != value.shape and not _broadcasts_to(shape, entry):
        problem = (
            f"Parameter {name!r} is declared with shape {tuple(shape)}, but the store holds "
            f"one of shape {tuple(value.shape)}. {START_AFRESH}"
        )
        if not callable(initial):
            raise ValueError(problem)
        warnings.warn(problem, stacklevel=user_stacklevel())  # It may be meant to run once.
    is_default = constraint is constraints.real  # Which declares nothing.
    if validating and not is_default and not same_constraint(constraint, entry.constraint):
        warnings.warn(
            f"Parameter {name!r} is declared with constraint {constraint}, but keeps "
            f"{entry.constraint}, with which it was created. {START_AFRESH} For a bound that "
            "moves, transform an unconstrained parameter yourself.",
            stacklevel=user_stacklevel(),
        )


def _broadcasts_to(shape: tuple[int, ...], entry: StoredParam) -> bool:
    """Whether a start of ``shape`` gives this leaf, as a scalar does between vectors of bounds."""
    try:
        return transform_to(entry.constraint).inverse_shape(shape) == entry.leaf.shape
    except (RuntimeError, ValueError):
        return False
