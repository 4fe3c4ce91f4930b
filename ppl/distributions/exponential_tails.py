"""Smooth distributions whose tails fall exponentially."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppl.distributions import constraints
from ppl.distributions.family import Real
from ppl.distributions.location_scale import _ByQuantile
from ppl.distributions.numerics import log1mexp

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class SoftLaplace(_ByQuantile):
    """The hyperbolic secant distribution: ``1 / (pi * scale * cosh((x - loc) / scale))``."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real

    def __init__(self, loc: Real, scale: Real, *, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._prepare(validate_args, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (self.scale * (math.pi / 2)) ** 2

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value, self.loc.dtype) - self.loc) / self.scale
        return (logsigmoid(2 * z) + logsigmoid(-2 * z)) / 2 - (self.scale * (math.pi / 2)).log()

    def cdf(self, value: Tensor) -> Tensor:
        z = (value - self.loc) / self.scale
        tail = torch.where(z < 0, z, -z).exp().atan() * (2 / math.pi)
        return torch.where(z < 0, tail, 1 - tail)

    def icdf(self, value: Tensor) -> Tensor:
        odds = (value * (math.pi / 2)).sin() / ((1 - value) * (math.pi / 2)).sin()
        return self.loc + self.scale * odds.log()


class SkewLogistic(_ByQuantile):
    """The distribution with cdf ``sigmoid((x - loc) / scale) ** asymmetry``."""

    arg_constraints = {
        "loc": constraints.real,
        "scale": constraints.positive,
        "asymmetry": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self, loc: Real, scale: Real, asymmetry: Real = 1.0, *, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale, self.asymmetry = self._prepare(
            validate_args, loc=loc, scale=scale, asymmetry=asymmetry
        )

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * (self.asymmetry.digamma() + 0.5772156649015329)

    @property
    def mode(self) -> Tensor:
        return self.loc + self.scale * self.asymmetry.log()

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * (self.asymmetry.polygamma(1) + math.pi**2 / 6)

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value, self.loc.dtype) - self.loc) / self.scale
        return self.asymmetry * logsigmoid(z) + logsigmoid(-z) + (self.asymmetry / self.scale).log()

    def cdf(self, value: Tensor) -> Tensor:
        return (self.asymmetry * logsigmoid((value - self.loc) / self.scale)).exp()

    def icdf(self, value: Tensor) -> Tensor:
        log_sigmoid = value.log() / self.asymmetry
        return self.loc + self.scale * (log_sigmoid - log1mexp(log_sigmoid))
