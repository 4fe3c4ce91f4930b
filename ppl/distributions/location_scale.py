"""Location-scale families that torch lacks."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr, ndtri

from ppl.distributions import constraints
from ppl.distributions.family import Real, ScalarFamily
from ppl.distributions.numerics import log1mexp, widen
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.validation import check_parameter, holds

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class _ByQuantile(ScalarFamily):
    """A family that is sampled through its inverse cdf."""

    has_rsample = True
    loc: Tensor

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.icdf(self._uniform_noise(sample_shape, self.loc))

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

    def cdf(self, value: Tensor) -> Tensor:
        return ((value - self.loc) / self.scale).sigmoid()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (value.log() - (-value).log1p())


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

    def cdf(self, value: Tensor) -> Tensor:
        below = value < self.loc
        tail = self.log_prob(value).exp() * torch.where(below, self.left_scale, self.right_scale)
        return torch.where(below, tail, 1 - tail)

    def icdf(self, value: Tensor) -> Tensor:
        left, right = self.left_scale, self.right_scale
        below, above = value * (left + right) / left, (1 - value) * (left + right) / right
        return self.loc + torch.where(below < 1, left * below.log(), -right * above.log())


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
        self.loc, self.scale, self.low, self.high = self._prepare(
            validate_args, loc=loc, scale=scale, low=low, high=high
        )
        if self._validate_args:
            check_parameter(self, "high - low", high - low, constraints.positive)
        self._support = _interval(low, high)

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

    def _moments(self) -> tuple[Tensor, Tensor]:
        loc, scale, low, high, log_mass = self._window()
        at_low, at_high = ((_log_standard_normal(z) - log_mass).exp() for z in (low, high))
        mean = at_low - at_high
        return loc + scale * mean, scale**2 * (1 + low * at_low - high * at_high - mean**2)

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
        value = self._checked(value, self.loc.dtype)
        loc, scale, _, _, log_mass = self._window()
        log_prob = _log_standard_normal((widen(value) - loc) / scale) - log_mass - scale.abs().log()
        outside = (value < self.low) | (value > self.high)
        return torch.where(outside, -math.inf, log_prob).to(
            torch.promote_types(value.dtype, self.loc.dtype)
        )

    def cdf(self, value: Tensor) -> Tensor:
        loc, scale, low, high, log_mass = self._window()
        z = ((widen(value) - loc) / scale).clamp(low, high)
        level = (log_ndtr(z) - log_mass).exp() - (log_ndtr(low) - log_mass).exp()
        return torch.where(scale < 0, 1 - level, level).to(self.loc.dtype)

    def icdf(self, value: Tensor) -> Tensor:
        loc, scale, low, _, log_mass = self._window()
        level = torch.where(scale < 0, 1 - widen(value), widen(value))
        target = log_mass + (level + (log_ndtr(low) - log_mass).exp()).log()
        with torch.no_grad():
            square = -2 * target
            asymptote = -(square - (2 * math.pi * square).log()).sqrt()
            start = torch.where(target < -500, asymptote, ndtri(target.exp()))
            log_cdf = log_ndtr(start)
            step = (log_cdf - _log_standard_normal(start)).exp()
        # One Newton step refines the asymptote, and carries the implicit gradient.
        z = torch.where(start.isfinite(), start + (target - log_cdf) * step, start)
        return (loc + scale * z).to(self.loc.dtype).clamp(self.low, self.high)


def _interval(low: Real, high: Real) -> constraints.Constraint:
    """The constraint between two bounds, leaving out one that is infinite throughout."""
    no_low, no_high = (holds(abs(bound) == math.inf) for bound in (low, high))
    if no_low:
        return constraints.real if no_high else constraints._LessThanEq(high)
    return constraints.greater_than_eq(low) if no_high else constraints._AnyInterval(low, high)
