"""Distributions that choose between components."""

import math
from typing import Any, Self, cast

import torch
import torch.distributions as td
from torch import Tensor

from ppl.absent import explain_absent_names
from ppl.distributions import constraints
from ppl.distributions.family import Precise, Real
from ppl.distributions.incomplete import TailPair, both_tails
from ppl.distributions.intervals import interval_between
from ppl.distributions.masking import feasible_point, masked_log_prob
from ppl.distributions.numerics import safe_logsumexp, widen
from ppl.distributions.shapes import broadcast_shape, pad_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution, log_tails


def _expanded(fn: td.Distribution, batch_shape: Shape) -> Any:
    return fn if fn.batch_shape == batch_shape else fn.expand(batch_shape)


class _AnyComponent(constraints.MixtureSameFamilyConstraint):
    """The values that at least one component can give."""

    def check(self, value: Tensor) -> Tensor:
        return cast(
            Tensor, self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).any(-1)
        )

    def hull(self) -> constraints.Constraint:
        """The least interval that holds them all."""
        inner, ends = self.base_constraint, []
        while isinstance(inner, constraints.independent):
            inner = inner.base_constraint
        for name, sign in (("lower_bound", -1), ("upper_bound", 1)):
            end: Any = getattr(inner, name, sign * math.inf)
            varies = isinstance(end, Tensor) and end.dim() > self.event_dim
            ends.append(sign * (sign * end).amax(-1 - self.event_dim) if varies else end)
        if inner.is_discrete:
            return constraints.integer_interval(*ends)
        hull = interval_between(*ends)
        return constraints.independent(hull, self.event_dim) if self.event_dim else hull


@td.biject_to.register(_AnyComponent)
@td.transform_to.register(_AnyComponent)
def _onto_hull(support: _AnyComponent) -> td.Transform:
    return td.biject_to(support.hull())


def component_log_probs(components: Any, value: Tensor) -> Tensor:
    """Each component's log density at the padded ``value``; -inf where it cannot give that."""
    if not isinstance(components_support(components), _AnyComponent):
        return components.log_prob(value)
    inside = components.support.check(value)
    return masked_log_prob(components, value, inside).where(inside, -math.inf)


def mixed_tails(log_weights: Tensor, pair: TailPair) -> TailPair:
    below, above = (safe_logsumexp(log_weights + tail, -1) for tail in pair)
    return both_tails(below.where(below < above, above), below < above)


def components_support(components: td.Distribution) -> constraints.Constraint:
    """The support shared by distributions that differ along their last batch dim."""
    support = innermost = components.support
    assert support is not None
    while isinstance(innermost, constraints.independent):
        innermost = innermost.base_constraint
    varies = any(isinstance(bound, Tensor) and bound.dim() for bound in vars(innermost).values())
    return _AnyComponent(support) if varies else support


class MixtureSameFamily(Precise, td.MixtureSameFamily, TorchDistribution):
    """A mixture over the last batch dim of ``component_distribution``."""

    def __init__(
        self,
        mixture_distribution: td.Categorical,
        component_distribution: td.Distribution,
        validate_args: bool | None = None,
    ) -> None:
        super().__init__(mixture_distribution, component_distribution, validate_args)
        # Torch takes the batch shape from the components alone, and then samples wrongly.
        self._batch_shape = shape = broadcast_shape(
            mixture_distribution.batch_shape, self._batch_shape
        )
        self._mixture_distribution = _expanded(mixture_distribution, shape)
        self._component_distribution = _expanded(
            component_distribution, (*shape, self._num_component)
        )

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return components_support(self._component_distribution)

    def log_prob(self, x: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(x)
        log_probs = component_log_probs(self._component_distribution, self._pad(x))
        return safe_logsumexp(log_probs + self._mixture_distribution.logits, -1)

    def _feasible_point(self, like: Tensor) -> Tensor | float:
        point, count = feasible_point(self._component_distribution, like), len(self._event_shape)
        return (
            point.select(-1 - count, 0)
            if isinstance(point, Tensor) and point.dim() > count
            else point
        )

    def _log_tails(self, value: Real) -> TailPair:
        log_weights = widen(self._mixture_distribution.logits).log_softmax(-1)
        value = torch.as_tensor(value, dtype=log_weights.dtype, device=log_weights.device)
        return mixed_tails(log_weights, log_tails(self._component_distribution, value[..., None]))


class _EitherSupport(constraints.Constraint):
    """One constraint where a mask is false, and another where it is true."""

    def __init__(
        self, mask: Tensor, first: constraints.Constraint, second: constraints.Constraint
    ) -> None:
        self.mask, self.first, self.second = mask, first, second
        self.event_dim = first.event_dim
        self.is_discrete = first.is_discrete and second.is_discrete

    def check(self, value: Tensor) -> Tensor:
        return torch.where(self.mask, self.second.check(value), self.first.check(value))


class MaskedMixture(TorchDistribution):
    """``component0`` where ``mask`` is false, and ``component1`` where it is true."""

    def __init__(
        self,
        mask: Tensor,
        component0: td.Distribution,
        component1: td.Distribution,
        validate_args: bool | None = None,
    ) -> None:
        if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
            raise ValueError("MaskedMixture needs a bool tensor as mask; convert it with .bool().")
        if component0.event_shape != component1.event_shape:
            raise ValueError(
                "The components of MaskedMixture need one event shape, but have "
                f"{tuple(component0.event_shape)} and {tuple(component1.event_shape)}."
            )
        shape = broadcast_shape(mask.shape, component0.batch_shape, component1.batch_shape)
        self._mask = mask
        self.component0, self.component1 = (
            _expanded(component0, shape),
            _expanded(component1, shape),
        )
        self.has_rsample = component0.has_rsample and component1.has_rsample
        super().__init__(shape, component0.event_shape, validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        first, second = self.component0.expand(batch_shape), self.component1.expand(batch_shape)
        return self._rebuilt(
            batch_shape, _instance, _mask=self._mask, component0=first, component1=second
        )

    def _choose(self, first: Real, second: Real) -> Tensor:
        return torch.where(pad_rightmost(self._mask, len(self._event_shape)), second, first)

    def _feasible_point(self, like: Tensor) -> Tensor:
        return self._choose(
            feasible_point(self.component0, like), feasible_point(self.component1, like)
        )

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        first, second = self.component0.support, self.component1.support
        return (
            first if _same_constraint(first, second) else _EitherSupport(self._mask, first, second)
        )

    @property
    def mean(self) -> Tensor:
        return self._choose(self.component0.mean, self.component1.mean)

    @property
    def variance(self) -> Tensor:
        return self._choose(self.component0.variance, self.component1.variance)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._choose(
            self.component0.sample(sample_shape), self.component1.sample(sample_shape)
        )

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._choose(
            self.component0.rsample(sample_shape), self.component1.rsample(sample_shape)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        first = masked_log_prob(self.component0, value, ~self._mask)
        return first + masked_log_prob(self.component1, value, self._mask)

    def _log_tails(self, value: Real) -> TailPair:
        first, second = log_tails(self.component0, value), log_tails(self.component1, value)
        return self._choose(first[0], second[0]), self._choose(first[1], second[1])

    def icdf(self, value: Tensor) -> Tensor:
        return self._choose(self.component0.icdf(value), self.component1.icdf(value))

    def entropy(self) -> Tensor:
        return self._choose(self.component0.entropy(), self.component1.entropy())


def _same_constraint(first: constraints.Constraint, second: constraints.Constraint) -> bool:
    if isinstance(first, constraints.independent) and isinstance(second, constraints.independent):
        return _same_constraint(first.base_constraint, second.base_constraint)
    return first is second


explain_absent_names(globals())
