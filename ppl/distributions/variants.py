"""Common families, stretched to another support or given extra noise."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import AffineTransform

from ppl.distributions import constraints
from ppl.distributions.continuous import Beta, Normal
from ppl.distributions.counts import BetaBinomial, Binomial, NegativeBinomial
from ppl.distributions.family import Real, ScalarFamily, as_parameter
from ppl.distributions.incomplete import TailPair
from ppl.distributions.mixtures import mixed_tails
from ppl.distributions.multivariate import LKJCholesky
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.transformed import TransformedDistribution

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class AffineBeta(TransformedDistribution):
    """The distribution of ``loc + scale * x`` for ``x`` from a beta distribution."""

    arg_constraints = {"loc": constraints.real, "scale": constraints.positive}
    base_dist: Beta

    def __init__(
        self,
        concentration1: Real,
        concentration0: Real,
        loc: Real,
        scale: Real,
        validate_args: bool | None = None,
    ) -> None:
        base = Beta(concentration1, concentration0, validate_args)
        shift, stretch = (
            as_parameter(self, name, value, base.concentration1)
            for name, value in (("loc", loc), ("scale", scale))
        )
        base = base.expand(broadcast_shape(base.batch_shape, shift.shape, stretch.shape))
        super().__init__(base, AffineTransform(shift, stretch), validate_args)

    concentration1 = property(lambda self: self.base_dist.concentration1)
    concentration0 = property(lambda self: self.base_dist.concentration0)
    sample_size = property(lambda self: self.concentration1 + self.concentration0)
    low = loc = property(lambda self: self.transforms[0].loc)
    scale = property(lambda self: self.transforms[0].scale)
    high = property(lambda self: self.loc + self.scale)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale * self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return self.scale**2 * self.base_dist.variance

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # The shift would round some draws onto an end, where the density may be infinite.
        value, low, high = super().rsample(sample_shape), self.low, self.high
        precision = torch.finfo(value.dtype)
        value = torch.maximum(value, low + (low.abs() * precision.eps + precision.tiny))
        return torch.minimum(value, high - (high.abs() + self.scale) * precision.eps)

    @torch.no_grad()
    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.rsample(sample_shape)


def _extended_log_prob(fn: Any, value: Tensor, ordinary: Callable[[Tensor], Any]) -> Tensor:
    value = fn._checked(value, fn.total_count.dtype)
    impossible = (value < 0) | (value > fn.total_count)
    log_prob = ordinary(fn.total_count.clamp(min=0)).log_prob(torch.where(impossible, 0, value))
    return torch.where(impossible, -math.inf, log_prob)


class ExtendedBinomial(Binomial):
    """A ``Binomial`` that takes any integers, and gives the impossible ones probability 0."""

    arg_constraints = {**Binomial.arg_constraints, "total_count": constraints.integer}
    support = constraints.integer

    def log_prob(self, value: Tensor) -> Tensor:
        chance = {self._parameter_names[-1]: self._param}
        return _extended_log_prob(
            self, value, functools.partial(Binomial, **chance, validate_args=False)
        )


class ExtendedBetaBinomial(BetaBinomial):
    """A ``BetaBinomial`` that takes any integers, and gives the impossible ones probability 0."""

    arg_constraints = {**BetaBinomial.arg_constraints, "total_count": constraints.integer}
    support = constraints.integer

    def log_prob(self, value: Tensor) -> Tensor:
        shapes = self.concentration1, self.concentration0
        return _extended_log_prob(
            self, value, functools.partial(BetaBinomial, *shapes, validate_args=False)
        )


class LKJCorrCholesky(LKJCholesky):
    """The older name of ``LKJCholesky``, for dimension ``d`` and concentration ``eta``."""

    def __init__(self, d: int, eta: Real, validate_args: bool | None = None) -> None:
        super().__init__(d, eta, validate_args)


class NanMaskedNormal(Normal):
    """A ``Normal`` that gives NaN values log density 0, as ``missing="skip"`` does for any site."""

    def log_prob(self, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        missing = value.isnan()
        return torch.where(
            missing, 0.0, super().log_prob(torch.where(missing, self.loc.detach(), value))
        )


@functools.cache
def _normal_quadrature(count: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    nodes, weights = np.polynomial.hermite_e.hermegauss(count)
    return tuple(nodes.tolist()), tuple(np.log(weights / weights.sum()).tolist())


class LogNormalNegativeBinomial(ScalarFamily):
    """A negative binomial whose ``logits`` get normal noise of ``multiplicative_noise_scale``.

    The noise is integrated out at ``num_quad_points`` Gauss-Hermite nodes. Raise their number if
    the noise is wide beside the negative binomial's own spread, as for a large ``total_count``.
    """

    arg_constraints = {
        "total_count": constraints.nonnegative,
        "logits": constraints.real,
        "multiplicative_noise_scale": constraints.nonnegative,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Real,
        logits: Real,
        multiplicative_noise_scale: Real,
        *,
        num_quad_points: int = 8,
        validate_args: bool | None = None,
    ) -> None:
        if num_quad_points < 1:
            raise ValueError(f"num_quad_points must be positive, but got {num_quad_points}.")
        self.num_quad_points = num_quad_points
        self.total_count, self.logits, self.multiplicative_noise_scale = self._prepare(
            validate_args,
            total_count=total_count,
            logits=logits,
            multiplicative_noise_scale=multiplicative_noise_scale,
        )

    def _has_own_constructor(self) -> bool:
        return False  # Rebuilding it from its parameters alone would lose num_quad_points.

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = _instance or self.__new__(type(self))
        return self._expand_parameters(batch_shape, new, num_quad_points=self.num_quad_points)

    @property
    def mean(self) -> Tensor:
        return self.total_count * (self.logits + self.multiplicative_noise_scale**2 / 2).exp()

    @property
    def variance(self) -> Tensor:
        excess = (self.multiplicative_noise_scale**2).exp() * (1 + 1 / self.total_count) - 1
        return self.mean + self.mean**2 * excess

    def _at_nodes(self) -> tuple[NegativeBinomial, Tensor]:
        nodes, log_weights = map(self.logits.new_tensor, _normal_quadrature(self.num_quad_points))
        logits = self.logits[..., None] + self.multiplicative_noise_scale[..., None] * nodes
        return NegativeBinomial(self.total_count[..., None], None, logits, False), log_weights

    def _tails(self, x: Tensor) -> TailPair:
        fn, log_weights = self._at_nodes()
        return mixed_tails(log_weights, fn._log_tails(x[..., None]))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        logits = Normal(self.logits, self.multiplicative_noise_scale, False).sample(sample_shape)
        return NegativeBinomial(self.total_count, logits=logits, validate_args=False).sample()

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.logits.dtype)
        fn, log_weights = self._at_nodes()
        return (fn.log_prob(value[..., None]) + log_weights).logsumexp(-1)
