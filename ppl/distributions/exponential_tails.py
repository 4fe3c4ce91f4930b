"""Smooth distributions whose tails fall exponentially."""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppl.distributions import constraints
from ppl.distributions.family import Real
from ppl.distributions.incomplete import TailPair, both_tails, size_of
from ppl.distributions.location_scale import _ByQuantile
from ppl.distributions.tails import log_hazard_of, tails_of_hazard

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

    def entropy(self) -> Tensor:
        return (2 * math.pi * self.scale).log()

    def _tails(self, x: Tensor) -> TailPair:
        size = size_of(z := (x - self.loc) / self.scale)
        log_angle = torch.where(size > 30, -size, (-size.clamp(max=30)).exp().atan().log())
        return both_tails(log_angle + math.log(2 / math.pi), z < 0)

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        log_angle = torch.where(log_p < log_q, log_p, log_q) + math.log(math.pi / 2)
        z = torch.where(log_angle < -30, log_angle, log_angle.clamp(min=-30).exp().tan().log())
        return self.loc + self.scale * torch.where(log_p < log_q, z, -z)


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

    def _tails(self, x: Tensor) -> TailPair:
        z = (x - self.loc) / self.scale
        log_hazard = torch.where(z > 40, -z, (-logsigmoid(z.clamp(max=40))).log())
        return tails_of_hazard(log_hazard + self.asymmetry.log())[::-1]

    def _quantile(self, log_p: Tensor, log_q: Tensor) -> Tensor:
        above, below = tails_of_hazard(log_hazard_of(log_q, log_p) - self.asymmetry.log())
        return self.loc + self.scale * (below - above)
