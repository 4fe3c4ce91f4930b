"""Intervals that are bounded in some entries and not in others, and the bijection onto them."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.nn.functional import logsigmoid

from ppl.distributions import constraints
from ppl.distributions.validation import holds


def interval_between(low: Any, high: Any) -> constraints.Constraint:
    """The constraint between two bounds, leaving out one that is infinite throughout."""
    no_low, no_high = (holds(abs(bound) == math.inf) for bound in (low, high))
    if no_low:
        return constraints.real if no_high else constraints._LessThanEq(high)
    return constraints.greater_than_eq(low) if no_high else constraints._AnyInterval(low, high)


class _OntoInterval(Transform):
    """Entry by entry: a sigmoid between two bounds, ``exp`` from one, or else the identity."""

    domain = constraints.real
    bijective = True
    sign = 1

    def __init__(self, interval: constraints.interval, like: Tensor) -> None:
        super().__init__()
        self.codomain = interval
        low, high = (like.new_zeros(()) + b for b in (interval.lower_bound, interval.upper_bound))
        self._has_low, self._has_high = low.isfinite(), high.isfinite()
        self._low = torch.where(self._has_low, low, 0.0)
        self._high = torch.where(self._has_high, high, 0.0)
        self._has_both = self._has_low & self._has_high
        self._width = torch.where(self._has_both, self._high - self._low, 1.0)

    def _choose(self, both: Tensor, low: Tensor, high: Tensor, neither: Tensor) -> Tensor:
        if_low = torch.where(self._has_high, both, low)
        return torch.where(self._has_low, if_low, torch.where(self._has_high, high, neither))

    def _call(self, x: Tensor) -> Tensor:
        # A branch that is not taken must stay finite, or its gradient would be NaN.
        zero = torch.zeros_like(x)
        gap = self._choose(zero, x, -x, zero).exp()
        inside = torch.minimum(self._low + self._width * x.sigmoid(), self._high)
        return self._choose(inside, self._low + gap, self._high - gap, x)

    def _inverse(self, y: Tensor) -> Tensor:
        above = torch.where(self._has_low, y - self._low, 1.0).log()
        below = torch.where(self._has_high, self._high - y, 1.0).log()
        return torch.where(self._has_low | self._has_high, above - below, y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        between = self._width.log() + logsigmoid(x) + logsigmoid(-x)
        return self._choose(between, x, -x, torch.zeros_like(x))


@biject_to.register(constraints._AnyInterval)
@transform_to.register(constraints._AnyInterval)
def _to_any_interval(interval: constraints.interval) -> Transform:
    for bound in interval.lower_bound, interval.upper_bound:
        if isinstance(bound, Tensor):
            return _OntoInterval(interval, bound)
    return biject_to(constraints.interval(interval.lower_bound, interval.upper_bound))
