"""Directions: vectors of length 1."""

import math
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Transform, transform_to

from ppl.distributions import constraints
from ppl.distributions.family import as_parameter
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.ops.tensor_utils import safe_normalize

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class Normalize(Transform):
    """Divides a vector by its ``p``-norm."""

    domain = constraints.real_vector
    codomain = constraints.sphere

    def __init__(self, p: float = 2, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.p = p

    def _call(self, x: Tensor) -> Tensor:
        return safe_normalize(x, p=self.p)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.clone()

    def with_cache(self, cache_size: int = 1) -> Transform:
        return Normalize(self.p, cache_size)


@transform_to.register(constraints.sphere)
def _to_sphere(constraint: constraints.Constraint) -> Transform:
    return Normalize()


class ProjectedNormal(TorchDistribution):
    """The direction of a normal vector with mean ``concentration`` and unit covariance.

    Autoguides and MCMC need a latent site of this kind to be under ``ProjectedNormalReparam``.
    """

    arg_constraints = {"concentration": constraints.real_vector}
    support = constraints.sphere
    has_rsample = True

    def __init__(self, concentration: Tensor, *, validate_args: bool | None = None) -> None:
        self.concentration = as_parameter(self, "concentration", concentration)
        shape = self.concentration.shape
        if not shape or shape[-1] < 2:
            raise ValueError(
                "ProjectedNormal needs vectors of two or more entries as its concentration, but "
                f"got shape {tuple(shape)}."
            )
        super().__init__(shape[:-1], shape[-1:], validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        concentration = self.concentration.expand((*batch_shape, -1))
        return self._rebuilt(batch_shape, _instance, concentration=concentration)

    @property
    def mode(self) -> Tensor:
        return safe_normalize(self.concentration)

    @property
    def mean(self) -> Tensor:
        """The mean direction, which has length 1."""
        return self.mode

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        centre = self.concentration.expand(self.shape(sample_shape))
        return safe_normalize(centre + torch.randn_like(centre))

    def log_prob(self, value: Tensor) -> Tensor:
        value, size = self._checked(value, self.concentration.dtype), self._event_shape[0]
        along = (value * self.concentration).sum(-1, keepdim=True)
        across = (self.concentration - along * value).square().sum(-1)
        # The vector's length is integrated out by the trapezoid rule in its logarithm, around the
        # peak. The closed forms cancel to nothing for values that face away from the mean.
        log_peak = (along.detach() / math.sqrt(4 * size)).asinh() + math.log(size) / 2
        step = 0.3 * ((2 * log_peak).exp() + size).rsqrt()
        log_length = log_peak + step * torch.arange(-64, 24, device=value.device)
        heights = size * log_length - (log_length.exp() - along).square() / 2 + step.log()
        return heights.logsumexp(-1) - (across + size * math.log(2 * math.pi)) / 2
