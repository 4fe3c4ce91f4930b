"""Distributions of transformed values."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.distributions as td
from torch import Size, Tensor
from torch.distributions.utils import lazy_property

from ppl.distributions import constraints
from ppl.distributions.masking import masked_log_prob
from ppl.distributions.numerics import log_add
from ppl.distributions.shapes import broadcast_shape, sum_rightmost
from ppl.distributions.torch_distribution import MaskedDistribution, Shape, TorchDistribution
from ppl.distributions.torch_transform import clear_cache
from ppl.distributions.validation import check_value, holds

_MOVES_BOUNDS = (td.AffineTransform, td.ExpTransform)
_ELEMENTWISE = (
    td.AbsTransform,
    td.ExpTransform,
    td.SigmoidTransform,
    td.SoftplusTransform,
    td.TanhTransform,
)


def _keeps_shape(transform: td.Transform, shape: Size) -> bool:
    """Whether ``transform`` is known to map a tensor of ``shape`` entry by entry.

    Torch's general shape inference is slow, and for affine maps its first use imports sympy.
    """
    if type(transform) is td.ComposeTransform:
        return all(_keeps_shape(part, shape) for part in transform.parts)
    if type(transform) is td.AffineTransform and transform.event_dim == 0:
        parameters = [transform.loc, transform.scale]
    elif type(transform) is td.PowerTransform:
        parameters = [transform.exponent]
    else:
        return type(transform) in _ELEMENTWISE
    return broadcast_shape(shape, *(getattr(each, "shape", ()) for each in parameters)) == shape


def _bounds(support: Any) -> tuple[Any, Any]:
    """The ends of an interval of reals, each None if absent."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is None or support.is_discrete:
        return None, None
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def _moved_support(base: td.Distribution, chain: list[Any]) -> constraints.Constraint | None:
    """The interval that ``chain`` maps onto; None if its last codomain says as much."""
    chain = [part for each in chain for part in getattr(each, "parts", [each])]
    try:
        low, high = _bounds(base.support)
    except NotImplementedError:
        low = high = None
    is_moved = False
    for each in chain:
        is_moved = type(each) in _MOVES_BOUNDS and not (low is None and high is None)
        if not is_moved:
            low, high = _bounds(each.codomain)
        elif type(each) is td.ExpTransform:
            low, high = (
                0.0 if low is None else math.e**low,
                None if high is None else math.e**high,
            )
        else:
            low, high = (
                None if end is None else each.loc + each.scale * end for end in (low, high)
            )
            if holds(each.scale < 0):
                low, high = high, low
            elif not holds(each.scale > 0):
                low = high = None
    if not is_moved or (low is None and high is None):
        return None
    if low is None:
        return constraints._LessThanEq(high)
    return constraints.greater_than_eq(low) if high is None else constraints.interval(low, high)


class TransformedDistribution(td.TransformedDistribution, TorchDistribution):
    """The distribution of a draw of ``base_distribution`` sent through ``transforms`` in order."""

    def __init__(
        self,
        base_distribution: td.Distribution,
        transforms: td.Transform | Sequence[td.Transform],
        validate_args: bool | None = None,
    ) -> None:
        transforms = list(transforms) if isinstance(transforms, Sequence) else [transforms]
        batch_shape, event_shape = base_distribution.batch_shape, base_distribution.event_shape
        if all(_keeps_shape(transform, batch_shape + event_shape) for transform in transforms):
            self.base_dist, self.transforms = base_distribution, transforms
            TorchDistribution.__init__(self, batch_shape, event_shape, validate_args)
        else:
            super().__init__(base_distribution, transforms, validate_args)

    @lazy_property
    def has_rsample(self) -> bool:
        return self.base_dist.has_rsample

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        """Unlike torch's, this keeps the bounds that shifts, scales and ``exp`` move."""
        support = super().support
        bounded = _moved_support(self.base_dist, self.transforms)
        if bounded is None:
            return support
        return constraints.independent(bounded, self.event_dim) if self.event_dim else bounded

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        shape = Size(batch_shape) + self._event_shape
        if not all(_keeps_shape(transform, shape) for transform in self.transforms):
            return super().expand(batch_shape, _instance)
        base_dist = self.base_dist.expand(batch_shape)
        return self._rebuilt(
            batch_shape, _instance, base_dist=base_dist, transforms=self.transforms
        )

    def log_prob(self, value: Tensor) -> Tensor:
        """Scores ``value``. A tensor mask on the base also covers the checks and the Jacobian."""
        base, count = self.base_dist, 0
        if isinstance(base, td.Independent):
            base, count = base.base_dist, base.reinterpreted_batch_ndims
        if not (isinstance(base, MaskedDistribution) and isinstance(base._mask, Tensor)):
            return self._unmasked_log_prob(value)
        if count and not all(_keeps_shape(each, self.shape()) for each in self.transforms):
            return self._unmasked_log_prob(value)  # The transforms mix masked entries with others.
        inner = copy.copy(self)
        inner.base_dist = base.base_dist
        inner._batch_shape = self._batch_shape + self._event_shape[:count]
        inner._event_shape = self._event_shape[count:]
        return sum_rightmost(masked_log_prob(inner, value, base._mask), count)

    def _unmasked_log_prob(self, value: Tensor) -> Tensor:
        return super().log_prob(value)

    def _check_support(self, value: Tensor) -> None:
        if type(self).support is not TransformedDistribution.support:
            super()._check_support(value)
        else:  # The base checks the moved bounds, without rounding them or computing them.
            check_value(self, value, super().support)

    def clear_cache(self) -> None:
        """Forgets the values that the transforms cached, which go stale when parameters move."""
        for transform in self.transforms:
            clear_cache(transform)


class FoldedDistribution(TransformedDistribution):
    """The distribution of ``abs(x)`` for a scalar ``x`` from ``base_dist``."""

    support = constraints.nonnegative

    def __init__(self, base_dist: td.Distribution, validate_args: bool | None = None) -> None:
        if base_dist.event_shape:
            raise ValueError(
                "FoldedDistribution needs a distribution of scalars, but got event shape "
                f"{tuple(base_dist.event_shape)}. Call .to_event() after folding."
            )
        super().__init__(base_dist, td.AbsTransform(), validate_args)

    def _unmasked_log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, torch.get_default_dtype())
        log_prob = log_add(self.base_dist.log_prob(value), self.base_dist.log_prob(-value))
        return torch.where(value < 0, -torch.inf, log_prob)

    def cdf(self, value: Tensor) -> Tensor:
        return self.base_dist.cdf(value) - self.base_dist.cdf(-value)

    def icdf(self, value: Tensor) -> Tensor:
        raise NotImplementedError("A folded distribution has no closed-form quantiles.")
