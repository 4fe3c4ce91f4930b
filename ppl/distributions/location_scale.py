"""Location-scale families that torch lacks."""

import math
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr

from ppl.distributions import constraints, tails
from ppl.distributions.continuous import Normal, StudentT
from ppl.distributions.family import Real, ScalarFamily, at_bound, exact_bounds
from ppl.distributions.incomplete import (
    TailPair,
    both_tails,
    log_half_student_tails,
    log_thin_skew_tail,
    precise_log_beta,
    size_of,
)
from ppl.distributions.intervals import interval_between
from ppl.distributions.numerics import log1mexp, log_add, widen
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.truncated import Truncated
from ppl.distributions.validation import check_parameter

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class _ByQuantile(ScalarFamily):
    """A family that is sampled through its inverse cdf."""

    has_rsample = True
    loc: Tensor

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        level = self._uniform_noise(sample_shape, self.loc)
        return self._quantile(level.log(), (-level).log1p())

    @property
    def mode(self) -> Tensor:
        return self.loc


class Logistic(_ByQuantile):
    """The distribution with cdf ``sigmoid((x - loc) / scale)``."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real

    def __init__(self, loc: Real, scale: Real, *, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._prepare(validate_args, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (math.pi * self.scale) ** 2 / 3

    def entropy(self) -> Tensor:
        return self.scale.log() + 2

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value, self.loc.dtype) - self.loc) / self.scale
        return logsigmoid(z) + logsigmoid(-z) - self.scale.log()

    def _tails(self, x: Tensor) -> TailPair:
        return logsigmoid(z := (x - self.loc) / self.scale), logsigmoid(-z)

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        return self.loc + self.scale * (log_p - log_q)


class AsymmetricLaplace(_ByQuantile):
    """Exponential tails at ``loc``, of scales ``scale * asymmetry`` and ``scale / asymmetry``."""

    arg_constraints = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "asymmetry": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self, loc: Real, scale: Real, asymmetry: Real, *, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale, self.asymmetry = self._prepare(
            validate_args, loc=loc, scale=scale, asymmetry=asymmetry
        )

    @property
    def left_scale(self) -> Tensor:
        """The mean distance from ``loc`` of the values below it."""
        return self.scale * self.asymmetry

    @property
    def right_scale(self) -> Tensor:
        """The mean distance from ``loc`` of the values above it."""
        return self.scale / self.asymmetry

    @property
    def mean(self) -> Tensor:
        return self.loc + self.right_scale - self.left_scale

    @property
    def variance(self) -> Tensor:
        return self.left_scale**2 + self.right_scale**2

    def log_prob(self, value: Tensor) -> Tensor:
        offset = self._checked(value, self.loc.dtype) - self.loc
        left, right = self.left_scale, self.right_scale
        return -offset.abs() / torch.where(offset < 0, left, right) - (left + right).log()

    def entropy(self) -> Tensor:
        return (self.left_scale + self.right_scale).log() + 1

    def _tails(self, x: Tensor) -> TailPair:
        side = torch.where(x < self.loc, self.left_scale, self.right_scale)
        log_share = (side / (self.left_scale + self.right_scale)).log()
        return both_tails(log_share - size_of(x - self.loc) / side, x < self.loc)

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        left, right = self.left_scale, self.right_scale
        below, above = log_p + (right / left).log1p(), log_q + (left / right).log1p()
        return self.loc + torch.where(below < 0, left * below, -right * above)


def _log_standard_normal(z: Tensor) -> Tensor:
    return -(z * z + math.log(2 * math.pi)) / 2


class _Window(NamedTuple):
    """Standardised bounds, mirrored if need be to lie where the normal cdf is precise."""

    loc: Tensor
    scale: Tensor  # Negative where mirrored.
    low: Tensor
    high: Tensor
    log_mass: Tensor


class TruncatedNormal(_ByQuantile):
    """``Normal(loc, scale)`` restricted to ``low <= x <= high``.

    A bound that is None or infinite is absent. Densities and draws hold far out in the tails.
    """

    arg_constraints = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "low": constraints.real,
        "high": constraints.real,
    }

    def __init__(
        self,
        loc: Real = 0.0,
        scale: Real = 1.0,
        low: Real | None = None,
        high: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        low, high = -math.inf if low is None else low, math.inf if high is None else high
        low, high = exact_bounds(low, high, scale)
        self.loc, self.scale, self.low, self.high = self._prepare(
            validate_args, loc=loc, scale=scale, low=low, high=high
        )
        if self._validate_args:
            check_parameter(self, "high - low", high - low, constraints.positive)
        self._support = interval_between(low, high)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._expand_parameters(batch_shape, _instance, _support=self._support)

    def _window(self) -> _Window:
        no_low, no_high = self.low.isinf(), self.high.isinf()
        loc, scale = widen(self.loc), widen(self.scale)
        low = (torch.where(no_low, loc, self.low) - loc) / scale
        high = (torch.where(no_high, loc, self.high) - loc) / scale
        # Infinities give NaN gradients, and float64 holds no mass 40 deviations further out.
        low, high = (
            torch.where(no_low, high.detach().clamp(max=0) - 40, low),
            torch.where(no_high, low.detach().clamp(min=0) + 40, high),
        )
        mirror = low + high > 0
        low, high = torch.where(mirror, -high, low), torch.where(mirror, -low, high)
        log_below_high = log_ndtr(high)
        log_mass = log_below_high + log1mexp(log_ndtr(low) - log_below_high)
        return _Window(loc, torch.where(mirror, -scale, scale), low, high, log_mass)

    def _moments(self) -> tuple[Tensor, Tensor, Tensor]:
        """Mean, variance and entropy, by quadrature: far out, their closed forms cancel."""
        loc, scale, low, high, _ = self._window()
        peak = high.clamp(max=0)
        reach = (peak.square() + 70).sqrt()
        start, end = low.maximum(-reach) - peak, high.minimum(reach) - peak
        rule = loc.new_tensor(np.array(np.polynomial.legendre.leggauss(48)))
        nodes, weights = rule.reshape(2, -1, *[1] * low.dim())
        offset = start + (end - start) * (nodes + 1) / 2
        fall = offset * (peak + offset / 2)
        mass = weights * (-fall).exp()
        shares = mass / mass.sum(0)
        mean, width = (shares * offset).sum(0), (end - start) / 2 * scale.abs()
        variance = scale**2 * (shares * (offset - mean).square()).sum(0)
        return (
            loc + scale * (peak + mean),
            variance,
            (shares * fall).sum(0) + (width * mass.sum(0)).log(),
        )

    def entropy(self) -> Tensor:
        return self._moments()[2].to(self.loc.dtype)

    def _truncated(self) -> Truncated:
        return Truncated(Normal(self.loc, self.scale, False), self.low, self.high, False)

    def _tails(self, x: Tensor) -> TailPair:
        return self._truncated()._tails(x)

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        return self._truncated()._quantile(log_p, log_q)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.icdf(self._uniform_noise(sample_shape, self.loc))

    @property
    def mean(self) -> Tensor:
        return self._moments()[0].to(self.loc.dtype)

    @property
    def variance(self) -> Tensor:
        return self._moments()[1].to(self.loc.dtype)

    @property
    def mode(self) -> Tensor:
        return self.loc.clamp(self.low, self.high)

    def log_prob(self, value: Tensor) -> Tensor:
        value = at_bound(at_bound(self._checked(value, self.loc.dtype), self.low), self.high)
        loc, scale, _, _, log_mass = self._window()
        log_prob = _log_standard_normal((widen(value) - loc) / scale) - log_mass - scale.abs().log()
        outside = (value < self.low) | (value > self.high)
        return torch.where(outside, -math.inf, log_prob).to(
            torch.promote_types(value.dtype, self.loc.dtype)
        )


class HalfStudentT(ScalarFamily):
    """The distribution of ``abs(x)`` for ``x`` from ``StudentT(df, 0, scale)``."""

    arg_constraints = {"df": constraints.positive, "scale": constraints.positive}
    support = constraints.nonnegative
    has_rsample = True

    def __init__(self, df: Real, scale: Real = 1.0, validate_args: bool | None = None) -> None:
        self.df, self.scale = self._prepare(validate_args, df=df, scale=scale)

    def _whole(self) -> StudentT:
        return StudentT(self.df, 0.0, self.scale, validate_args=False)

    @property
    def mean(self) -> Tensor:
        df = widen(self.df).where(self.df > 1, 2.0)
        mean = 2 * df.sqrt() / (df - 1) / precise_log_beta(df / 2, df.new_full((), 0.5)).exp()
        return self._narrowed((self.scale * mean).where(self.df > 1, math.inf))

    @property
    def variance(self) -> Tensor:
        return (self._whole().variance - self.mean.square()).where(self.df > 2, math.inf)

    @property
    def mode(self) -> Tensor:
        return torch.zeros_like(self.scale)

    def entropy(self) -> Tensor:
        return self._whole().entropy() - math.log(2)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._whole().rsample(sample_shape).abs()

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.scale.dtype)
        return torch.where(value < 0, -math.inf, self._whole().log_prob(value) + math.log(2))

    def _tails(self, x: Tensor) -> TailPair:
        return log_half_student_tails(self.df, x / self.scale)


class SkewNormal(ScalarFamily):
    """Azzalini's family: ``z = (x - loc) / scale`` has the density ``2 phi(z) Phi(skewness z)``."""

    arg_constraints = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "skewness": constraints.real,
    }
    support = constraints.real
    has_rsample = True

    def __init__(
        self, loc: Real, scale: Real, skewness: Real, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale, self.skewness = self._prepare(
            validate_args, loc=loc, scale=scale, skewness=skewness
        )

    def _standard_mean(self) -> Tensor:
        return self.skewness * (2 / math.pi / (1 + self.skewness.square())).sqrt()

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self._standard_mean()

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (1 - self._standard_mean().square())

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        folded, plain = torch.randn(
            2, *self.shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device
        )
        z = (self.skewness * folded.abs() + plain) * (1 + self.skewness.square()).rsqrt()
        return self.loc + self.scale * z

    def log_prob(self, value: Tensor) -> Tensor:
        def density(x: Tensor, loc: Tensor, scale: Tensor, skewness: Tensor) -> Tensor:
            z = (x - loc) / scale
            return _log_standard_normal(z) + log_ndtr(skewness * z) + (2 / scale).log()

        return self._score_wide(density, value, self.loc, self.scale, self.skewness)

    def _tails(self, x: Tensor) -> TailPair:
        is_mirrored = self.skewness < 0
        z, skew = (
            (x - self.loc) / self.scale.where(~is_mirrored, -self.scale),
            size_of(self.skewness),
        )
        # The mass within a distance of loc is that of a half normal, at any skewness.
        size = size_of(z) + 1e-100
        thin = log_thin_skew_tail(size, skew)
        within, beyond = tails.half_normal(self, size * self.scale)
        upper = beyond + log1mexp((thin - beyond).clamp(max=0))
        lower = torch.where(z < 0, thin, log_add(thin, within))
        is_lower = (z < 0) | (lower < upper)
        return both_tails(lower.where(is_lower, upper), is_lower ^ is_mirrored)
