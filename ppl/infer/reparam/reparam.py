"""The interface of reparameterisers, and what they share."""

from abc import ABC, abstractmethod
from typing import Any, TypedDict

import torch.distributions as td
from torch import Tensor

from ppl import primitives
from ppl.distributions import Delta, ExpandedDistribution, Independent


class ReparamMessage(TypedDict):
    """A site to replace. Its ``value`` is data if ``is_observed``, and else a starting value."""

    name: str
    fn: Any
    value: Tensor | None
    is_observed: bool


class ReparamResult(TypedDict):
    """What the site becomes."""

    fn: Any
    value: Tensor | None
    is_observed: bool


class Reparam(ABC):
    """Replaces a sample site by auxiliary sites and a deterministic map from them."""

    @abstractmethod
    def apply(self, msg: ReparamMessage) -> ReparamResult:
        """Draws the auxiliary sites, and returns what the site becomes."""


def unwrap(fn: Any) -> Any:
    """``fn`` without the wrappers that change only its shapes."""
    while isinstance(fn, td.Independent | ExpandedDistribution):
        fn = fn.base_dist
    return fn


def unchanged(msg: ReparamMessage) -> ReparamResult:
    return {"fn": msg["fn"], "value": msg["value"], "is_observed": msg["is_observed"]}


def derived(value: Tensor, event_dim: int) -> ReparamResult:
    """A site that is a function of others, and adds nothing to the density."""
    return {
        "fn": Delta(value, event_dim=event_dim).mask(False),
        "value": value,
        "is_observed": True,
    }


def sample_auxiliary(
    name: str, fn: Any, shape: tuple[int, ...], event_dim: int, start: Tensor | None
) -> Tensor:
    """Draws from ``fn`` at a new site of the given shape, which a guide starts at ``start``."""
    batch_shape = shape[: len(shape) - len(fn.event_shape)]
    if fn.batch_shape != batch_shape:
        fn = fn.expand(batch_shape)
    extra = event_dim - len(fn.event_shape)
    if extra or not callable(fn):
        fn = Independent(fn, extra)
    infer: Any = {} if start is None else {"_initial_value": start.detach()}
    return primitives.sample(name, fn, infer=infer)
