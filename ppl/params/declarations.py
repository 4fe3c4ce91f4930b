"""Compares each declaration of a parameter with what the store already holds."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from ppl import settings
from ppl.params.contents import START_AFRESH, StoredParam
from ppl.params.state import same_constraint
from ppl.params.values import InitialValue, constrain
from ppl.util import preserve_rng_state, user_stacklevel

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
    if not callable(initial) and (problem := shape_problem(name, initial, entry, value)):
        raise ValueError(problem)
    is_default = constraint is constraints.real  # Which declares nothing.
    if is_default or not settings.validation_enabled():
        return
    if not same_constraint(constraint, entry.constraint):
        warnings.warn(
            f"Parameter {name!r} is declared with constraint {constraint}, but keeps "
            f"{entry.constraint}, with which it was created. {START_AFRESH} For a bound that "
            "moves, transform an unconstrained parameter yourself.",
            stacklevel=user_stacklevel(),
        )


def shape_problem(name: str, start: Any, entry: StoredParam, value: Tensor) -> str | None:
    """What is wrong with the shape of ``start``, a tensor, array, list or number."""
    shape = start.shape if isinstance(start, Tensor) else np.shape(start)
    if shape == value.shape or _broadcasts_to(shape, entry):
        return None
    return (
        f"Parameter {name!r} is declared with shape {tuple(shape)}, but the store holds "
        f"one of shape {tuple(value.shape)}. {START_AFRESH}"
    )


def first_start(name: str, initial: InitialValue, entry: StoredParam) -> Any:
    """The start of a loaded parameter. A function is called this once, as creating it would."""
    if not callable(initial):
        return initial
    try:
        with preserve_rng_state(), torch.no_grad():
            start = initial()
    except Exception:  # It may work only on the training data, which a loaded fit can do without.
        return None
    if problem := shape_problem(name, start, entry, constrain(entry.leaf, entry.constraint)):
        warnings.warn(problem, stacklevel=user_stacklevel())
    return start


def _broadcasts_to(shape: tuple[int, ...], entry: StoredParam) -> bool:
    """Whether a start of ``shape`` gives this leaf, as a scalar does between vectors of bounds."""
    try:
        return transform_to(entry.constraint).inverse_shape(shape) == entry.leaf.shape
    except (RuntimeError, ValueError):
        return False
