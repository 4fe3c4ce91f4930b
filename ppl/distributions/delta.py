"""Distributions without randomness, which carry a value or a log factor."""

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)

from typing import Any, Self

import torch
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.family import as_parameter
from ppl.distributions.shapes import broadcast_shape, drop_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution


class Delta(TorchDistribution):
    """A point mass at ``v``, where the log density is ``log_density``.

    The last ``event_dim`` dims of ``v`` form the event.
    """

    has_rsample = True
    adds_point_mass = True
    arg_constraints = {"v": constraints.dependent, "log_density": constraints.real}

    def __init__(
        self,
        v: Tensor,
        log_density: Tensor | float = 0.0,
        event_dim: int = 0,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(v, Tensor):
            v = torch.as_tensor(v)
        if not 0 <= event_dim <= v.dim():
            raise ValueError(f"Delta got event_dim={event_dim}, but v has shape {tuple(v.shape)}.")
        batch_shape = drop_rightmost(v.shape, event_dim)
        if not isinstance(log_density, Tensor):
            dtype = v.dtype if v.is_floating_point() else torch.get_default_dtype()
            log_density = torch.full(batch_shape, log_density, dtype=dtype, device=v.device)
        elif log_density.shape != batch_shape:
            raise ValueError(
                f"Delta needs a log_density of its batch shape {tuple(batch_shape)}, but got "
                f"{tuple(log_density.shape)}. Check event_dim."
            )
        self.v, self.log_density = v, log_density
        super().__init__(batch_shape, v.shape[len(batch_shape) :], validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        event_dim = len(self._event_shape)
        return (
            constraints.independent(constraints.real, event_dim) if event_dim else constraints.real
        )

    @property
    def mean(self) -> Tensor:
        return self.v

    @property
    def mode(self) -> Tensor:
        return self.v

    @property
    def variance(self) -> Tensor:
        return torch.zeros_like(self.v)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        v = self.v.expand((*batch_shape, *self._event_shape))
        return self._rebuilt(
            batch_shape, _instance, v=v, log_density=self.log_density.expand(batch_shape)
        )

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.v.expand(self.shape(sample_shape)) if sample_shape else self.v

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        if value is self.v:
            return self.log_density
        equal = self.v == value
        if self._event_shape:
            equal = equal.flatten(-len(self._event_shape)).all(-1)
        return torch.where(equal, self.log_density, -torch.inf)


class Unit(TorchDistribution):
    """The distribution of an empty event, whose log density is ``log_factor``."""

    arg_constraints = {"log_factor": constraints.real}
    support = constraints.real_vector

    def __init__(
        self,
        log_factor: Tensor | float,
        *,
        has_rsample: bool | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self.log_factor = as_parameter(self, "log_factor", log_factor)
        if has_rsample is not None:
            self.has_rsample = has_rsample
        super().__init__(self.log_factor.shape, (0,), validate_args)

    def _validate_parameters(self) -> None:
        """A factor may be NaN where it is masked; the trace reports any other, with its site."""

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._rebuilt(batch_shape, _instance, log_factor=self.log_factor.expand(batch_shape))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.log_factor.new_zeros(self.shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_factor.expand(broadcast_shape(self._batch_shape, value.shape[:-1]))
