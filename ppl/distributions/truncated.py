"""Data that are only seen within bounds, or are only known to lie beyond one."""

import math
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.family import Real
from ppl.distributions.incomplete import TailPair, both_tails, log_between
from ppl.distributions.intervals import interval_between
from ppl.distributions.masking import feasible_point, masked_log_prob, parameter_of
from ppl.distributions.numerics import log_add, widen
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution, log_tails
from ppl.distributions.validation import check_parameter, check_value


def _is_absent(bound: Real) -> bool:
    return not isinstance(bound, Tensor) and abs(bound) == math.inf


class _Bounded(TorchDistribution):
    """A distribution of scalars with a ``low`` and a ``high``, which may differ by row."""

    _keeps_base_rows = True

    def _bind(self, base_dist: Any, low: Any, high: Any, *others: Tensor | None) -> torch.Size:
        name = type(self).__name__
        if not isinstance(base_dist, torch.distributions.Distribution) or base_dist.event_shape:
            raise ValueError(
                f"{name} needs a distribution of scalars, but got {base_dist!r}. Call .to_event() "
                "on the result instead."
            )
        self.base_dist: Any = base_dist
        self.low: Any = -math.inf if low is None else self._given(low)
        self.high: Any = math.inf if high is None else self._given(high)
        parts = (self.low, self.high, *others)
        shape = broadcast_shape(base_dist.batch_shape, *(getattr(x, "shape", ()) for x in parts))
        if shape != base_dist.batch_shape:
            self.base_dist = base_dist.expand(shape)
        return shape

    def _given(self, data: Any) -> Any:
        """A number stays one, and an array keeps its precision, so that no bound is rounded."""
        if data is None or isinstance(data, Tensor | int | float):
            return data
        return torch.tensor(np.asarray(data), device=parameter_of(self.base_dist).device)

    def _validate_parameters(self) -> None:
        rule = constraints.nonnegative if self._is_count else constraints.positive
        check_parameter(self, "high - low", self.high - self.low, rule)

    @property
    def _is_count(self) -> bool:
        return bool(self.base_dist.support.is_discrete)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        parts = vars(self) | {"base_dist": self.base_dist.expand(batch_shape)}
        return self._rebuilt(batch_shape, _instance, **parts)

    def _narrowed(self, result: Tensor, value: object = None) -> Tensor:
        return TorchDistribution._narrowed(self.base_dist, result, value)

    def _within(self, x: Tensor) -> Tensor:
        low, high = (widen(x).new_zeros(()) + end for end in (self.low, self.high))
        if self._is_count:
            low, high = low.ceil(), high.floor()
        return (
            x.clamp(low.to(x.dtype), high.to(x.dtype))
            if x.is_floating_point()
            else x.clamp(low, high).long()
        )

    def _is_outside(self, value: Tensor) -> Any:
        return (value < _like(self.low, value)) | (value > _like(self.high, value))

    def _before(self, x: Real) -> TailPair:
        """The logs of the chances of less than ``x``, and of ``x`` or more."""
        if self._is_count:
            x = widen(x).ceil() - 1 if isinstance(x, Tensor) else -(-x // 1) - 1
        return log_tails(self.base_dist, x)

    def _ends(self) -> tuple[Any, Any]:
        """The bounds, within those of the base."""
        support, ends = self.base_dist.support, []
        for own, name, sign in ((self.low, "lower_bound", 1), (self.high, "upper_bound", -1)):
            base = getattr(
                support,
                name,
                (1 - sign) // 2 if support is constraints.boolean else -sign * math.inf,
            )
            if _is_absent(own) or _is_absent(base):
                ends.append(base if _is_absent(own) else own)
            elif isinstance(own, Tensor) or isinstance(base, Tensor):
                ends.append(torch.where(sign * own > sign * base, own, base))
            else:
                ends.append(own if sign * own > sign * base else base)
        return ends[0], ends[1]


class Truncated(_Bounded):
    """``base_dist``, given that ``low <= x <= high``. A bound that is None or infinite is absent.

    >>> at_least_one = dist.Truncated(dist.Poisson(2.0), low=1)
    >>> round(at_least_one.log_prob(torch.tensor(1)).exp().item(), 3)
    0.313
    """

    def __init__(
        self,
        base_dist: torch.distributions.Distribution,
        low: Real | None = None,
        high: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(self._bind(base_dist, low, high), SCALAR, validate_args)
        self.has_rsample = not self._is_count

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high = self._ends()
        if not self._is_count:
            return interval_between(low, high)
        if _is_absent(high):
            return type(constraints.nonnegative_integer)(low)
        return constraints.integer_interval(low, high)

    def _edges(self) -> tuple[TailPair, TailPair]:
        none = widen(parameter_of(self.base_dist)).new_full((), -math.inf)
        start = (none, none.exp()) if _is_absent(self.low) else self._before(self.low)
        end = (none.exp(), none) if _is_absent(self.high) else log_tails(self.base_dist, self.high)
        return start, end

    def _log_mass(self, start: TailPair, end: TailPair) -> Tensor:
        if _is_absent(self.low) or _is_absent(self.high):
            log_mass = end[0] if _is_absent(self.low) else start[1]
        else:
            log_mass = log_between(start, end)
        if self._validate_args:
            check_parameter(
                self, "log mass from low to high", log_mass, constraints.greater_than(-math.inf)
            )
        return log_mass

    def log_prob(self, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        if self._validate_args:
            self._validate_sample(value)
        # In float64, as far out both terms are large.
        base = self.base_dist._widened() if hasattr(self.base_dist, "_widened") else self.base_dist
        log_mass = self._log_mass(*self._edges())
        log_prob = base.log_prob(widen(value)) - log_mass
        return self._narrowed(log_prob.where(~self._is_outside(value), -math.inf), value)

    def _tails(self, x: Tensor) -> TailPair:
        (start, end), here = self._edges(), log_tails(self.base_dist, x)
        below, above = log_between(start, here), log_between(here, end)
        return both_tails(
            below.where(below < above, above) - self._log_mass(start, end), below < above
        )

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        start, end = self._edges()
        log_mass = self._log_mass(start, end)
        below, above = log_add(start[0], log_p + log_mass), log_add(end[1], log_q + log_mass)
        levels = both_tails(below.where(below < above, above), below < above)
        return self._within(self.base_dist._widened()._quantile(*levels))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        like = widen(parameter_of(self.base_dist))
        level = torch.rand(self.shape(sample_shape), dtype=like.dtype, device=like.device)
        level = level.clamp(min=torch.finfo(like.dtype).eps / 4)
        return self._within(self._narrowed(self._quantile(level.log(), (-level).log1p())))


class Censored(_Bounded):
    """A draw of ``base_dist`` that in some rows is only known to lie in a range.

    Either give the limits of an instrument, or flag the rows, or both. Every range includes its
    ends. Each argument may have an entry for each row.

    >>> days, is_alive = torch.tensor([2.0, 3.0]), torch.tensor([False, True])
    >>> dist.Censored(dist.Exponential(1.0), right=is_alive).log_prob(days)
    tensor([-2., -3.])

    :param low: a value at this limit stands for any at or below it. Draws are clamped to it.
    :param high: the same from above.
    :param left: true where the value is only an upper bound.
    :param right: true where the value is only a lower bound, as for a patient who is still alive.
    :param until: the true value lies between the given one and this. NaN marks an exact row, and
        so does the value itself. Draws take no notice of this or of the flags.
    """

    def __init__(
        self,
        base_dist: torch.distributions.Distribution,
        low: Real | None = None,
        high: Real | None = None,
        *,
        left: Tensor | bool | None = None,
        right: Tensor | bool | None = None,
        until: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.base_dist = base_dist
        self.left, self.right, self.until = (self._given(x) for x in (left, right, until))
        shape = self._bind(base_dist, low, high, self.left, self.right, self.until)
        # A flagged row's score is a chance too, so such a site can only be observed.
        self.adds_point_mass = any(x is not None for x in (low, high, left, right, until))
        super().__init__(shape, SCALAR, validate_args)

    def _validate_parameters(self) -> None:
        super()._validate_parameters()
        for name, flags in (("left", self.left), ("right", self.right)):
            if flags is not None and getattr(flags, "dtype", None) != torch.bool:
                check_parameter(self, name, flags, constraints.boolean)

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        # The base checks the exact rows. A bound may lie anywhere, as does a follow-up time of 0.
        if not self._is_count:
            return interval_between(self.low, self.high)
        return cast(constraints.Constraint, self.base_dist.support)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._within(self.base_dist.sample(sample_shape))

    def _feasible_point(self, like: Tensor) -> Tensor:
        return self._within(like.new_zeros(()) + feasible_point(self.base_dist, like))

    def log_prob(self, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        if self._validate_args:
            self._validate_sample(value)
        x, never = widen(value), torch.zeros_like(value, dtype=torch.bool)
        is_left, is_right = (
            (never if flags is None else never | (flags != 0))
            | (never if _is_absent(limit) else value == _like(limit, value))
            for flags, limit in ((self.left, self.low), (self.right, self.high))
        )
        end, is_exact = x, ~(is_left | is_right)
        if self.until is not None:
            until = _like(self.until, value)
            if self._validate_args:
                check_parameter(
                    self, "until - value", (until - value).nan_to_num(0), constraints.nonnegative
                )
            end, is_exact = torch.where(until > value, until, x), is_exact & ~(until > value)
        before = self._before(x)
        if self.until is None and (
            not self._is_count or (self.left is None and _is_absent(self.low))
        ):
            through = before
        else:
            through = log_tails(self.base_dist, end)
        log_mass = torch.where(is_left, through[0].where(~is_right, 0.0), before[1])
        if self.until is not None:
            is_range = ~(is_left | is_right | is_exact)
            through = through[0].where(is_range, 0.0), through[1].where(is_range, -math.inf)
            log_mass = torch.where(is_range, log_between(before, through), log_mass)
        log_density = masked_log_prob(
            self.base_dist, value if value.is_floating_point() else x, is_exact
        )
        log_prob = torch.where(is_exact, log_density, log_mass)
        return self._narrowed(log_prob.where(~self._is_outside(value), -math.inf), value)

    def _check_support(self, value: Tensor) -> None:
        low, high = (_like(limit, value) for limit in (self.low, self.high))
        check_value(self, value, constraints.interval(low, high))

    def _log_tails(self, value: Real) -> TailPair:
        below, above = log_tails(self.base_dist, value)
        is_under, is_over = (torch.as_tensor(x) for x in (value < self.low, value >= self.high))
        return (
            below.where(~is_over, 0.0).where(~is_under, -math.inf),
            above.where(~is_over, -math.inf).where(~is_under, 0.0),
        )

    def icdf(self, value: Tensor) -> Tensor:
        return self._within(self.base_dist.icdf(value))


def _like(limit: Real, value: Tensor) -> Any:
    """A limit that equals ``value`` wherever the two agree in the coarser of their dtypes."""
    if not (isinstance(limit, Tensor) and limit.is_floating_point() and value.is_floating_point()):
        return limit
    if limit.dtype == value.dtype:
        return limit
    return torch.where(limit.float() == value.float(), value, limit.to(value.dtype))
