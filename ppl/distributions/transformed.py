"""Distributions of transformed values."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self, cast

import torch
import torch.distributions as td
from torch import Size, Tensor
from torch.distributions.utils import lazy_property

from ppl.distributions import constraints
from ppl.distributions.incomplete import TailPair, both_tails, log_between
from ppl.distributions.intervals import interval_between
from ppl.distributions.masking import feasible_point, masked_log_prob, parameter_of, point_inside
from ppl.distributions.numerics import log_add, safe_log
from ppl.distributions.shapes import broadcast_shape, sum_rightmost
from ppl.distributions.torch_distribution import (
    SCALAR,
    MaskedDistribution,
    Shape,
    TorchDistribution,
    log_tails,
)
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


def _parts(chain: Sequence[Any]) -> list[Any]:
    return [
        part
        for each in chain
        for part in (_parts(each.parts) if hasattr(each, "parts") else [each])
    ]


def _base_tails(base: Any, x: Tensor) -> TailPair:
    if hasattr(base, "log_cdf"):
        return log_tails(base, x)
    level = base.cdf(x)  # One of torch's own classes.
    return safe_log(level), safe_log(1 - level)


def _bounds(support: Any) -> tuple[Any, Any]:
    """The ends of an interval of reals, each None if absent."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is None or support.is_discrete:
        return None, None
    return getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)


def _uncached(transform: Any, x: Tensor) -> Tensor:
    """``transform(x)``, which leaves a remembered draw alone."""
    is_inverse = type(transform)._call is td.Transform._call
    return cast(Tensor, transform.inv._inverse(x) if is_inverse else transform._call(x))


def _image(transform: Any, low: Any, high: Any, like: Tensor) -> tuple[Tensor, Tensor] | None:
    """Where a monotone map takes an interval; None if that is its whole domain, or for others."""
    if transform.domain.event_dim or not transform.bijective:
        return None
    ends = [
        None
        if end is None or (not isinstance(end, Tensor) and end == edge)
        else like.new_zeros(()) + end
        for end, edge in zip((low, high), _bounds(transform.domain), strict=True)
    ]
    if ends[0] is None and ends[1] is None:
        return None
    side = int(ends[0] is None)
    inside = interval_between(-math.inf if low is None else low, math.inf if high is None else high)
    probe = _uncached(transform, like.new_zeros(()) + point_inside(inside, Size(), like))
    images = [None if end is None else _uncached(transform, end) for end in ends]
    known, other = cast(Tensor, images[side]), images[1 - side]
    if other is None:  # The open end goes to that end of the codomain which the probe leans to.
        least, most = _bounds(transform.codomain)
        other = torch.where(
            probe > known, math.inf if most is None else most, -math.inf if least is None else least
        )
    return known.minimum(other), known.maximum(other)


def _off_the_ends(transform: td.Transform, y: Tensor) -> Tensor:
    """Moves a value that has been rounded onto an end of an open codomain back inside."""
    if transform._cache_size:  # It knows the preimage of this very tensor.
        return y
    limits = torch.finfo(y.dtype)
    if type(transform) is td.TanhTransform:
        return torch.where(
            y.abs() < 1 + 64 * limits.eps, y.clamp(limits.eps / 2 - 1, 1 - limits.eps / 2), y
        )
    if type(transform) in (td.ExpTransform, td.SoftplusTransform, td.PowerTransform):
        return torch.where(y == 0, limits.tiny, y.clamp(max=limits.max))
    return y


def _moved_support(base: td.Distribution, chain: list[Any]) -> constraints.Constraint | None:
    """The interval that ``chain`` maps onto; None if its last codomain says as much."""
    chain = _parts(chain)
    try:
        low, high = _bounds(base.support)
    except NotImplementedError:
        low = high = None
    is_moved = False
    for each in chain:
        is_moved = type(each) in _MOVES_BOUNDS and not (low is None and high is None)
        if not is_moved:
            image = _image(each, low, high, parameter_of(base))
            is_moved, (low, high) = image is not None, image or _bounds(each.codomain)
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
                low, high = (
                    (-each.scale * math.inf if low is None else low),
                    (each.scale * math.inf if high is None else high),
                )
                low, high = low.minimum(high), low.maximum(high)
    if not is_moved or (low is None and high is None):
        return None
    if low is None or high is None:
        return constraints.greater_than_eq(low) if high is None else constraints._LessThanEq(high)
    is_finite = holds(high - low < math.inf)
    return constraints.interval(low, high) if is_finite else interval_between(low, high)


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
        """Unlike torch's, this keeps the bounds that monotone transforms move."""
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
        parts = _parts(self.transforms)
        if not any(type(each) is td.TanhTransform for each in parts):
            return super().log_prob(value)
        y, log_det = self._checked(value, parameter_of(self).dtype), value.new_zeros(())
        event_dim = self.event_dim
        for each in reversed(parts):
            x = each.inv(y := _off_the_ends(each, y) if type(each) is td.TanhTransform else y)
            event_dim += each.domain.event_dim - each.codomain.event_dim
            terms = each.log_abs_det_jacobian(x, y)
            y, log_det = x, log_det + sum_rightmost(terms, event_dim - each.domain.event_dim)
        count = event_dim - len(self.base_dist.event_shape)
        return sum_rightmost(self.base_dist.log_prob(y), count) - log_det

    def _push(self, x: Tensor) -> Tensor:
        for each in self.transforms:
            x = each(x)
        return (
            _off_the_ends(self.transforms[-1], x)
            if self.transforms and x.is_floating_point()
            else x
        )

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        with torch.no_grad():
            return self._push(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._push(self.base_dist.rsample(sample_shape))

    cdf, icdf = TorchDistribution.cdf, TorchDistribution.icdf

    def _is_rising(self, like: Tensor) -> Tensor:
        try:
            signs = [each.sign for each in self.transforms]
        except NotImplementedError:
            raise self._lacks("cdf") from None
        return like.new_ones(()) * math.prod(signs) > 0

    def _tails(self, x: Tensor) -> TailPair:
        is_rising, support = self._is_rising(x), self.base_dist.support
        for each in reversed(self.transforms):
            x = each.inv(x)
        if support and support.is_discrete:  # A falling map puts the count itself below.
            x = torch.where(is_rising, (x + 1e-9).floor(), (x - 1e-9).ceil() - 1)
        below, above = _base_tails(self.base_dist, x)
        return below.where(is_rising, above), above.where(is_rising, below)

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        if self._event_shape or type(self)._tails is not TransformedDistribution._tails:
            return super()._quantile(log_p, log_q)
        is_rising, base = self._is_rising(log_p), cast(Any, self.base_dist)
        log_p, log_q = log_p.where(is_rising, log_q), log_q.where(is_rising, log_p)
        has_own = hasattr(base, "_quantile") and type(base).icdf is TorchDistribution.icdf
        return self._push(base._quantile(log_p, log_q) if has_own else base.icdf(log_p.exp()))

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

    def _feasible_point(self, like: Tensor) -> Any:
        point: Any = abs(feasible_point(self.base_dist, like))
        return point + (point == 0)

    def _tails(self, x: Tensor) -> TailPair:
        start, end = _base_tails(self.base_dist, -x), _base_tails(self.base_dist, x)
        within, beyond = log_between(start, end), log_add(start[0], end[1])
        return both_tails(within.where(within < beyond, beyond), within < beyond)
