"""Distributions that choose between components."""

import copy
from typing import Any, Self

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.counts import Bernoulli, NegativeBinomial, Poisson
from ppl.distributions.delta import Delta
from ppl.distributions.family import Real, log_chances, require_one
from ppl.distributions.masking import feasible_point, masked_log_prob
from ppl.distributions.numerics import log_add, safe_logsumexp
from ppl.distributions.shapes import broadcast_shape, pad_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.distributions.validation import POSTPONED, check_parameter


def _expanded(fn: td.Distribution, batch_shape: Shape) -> Any:
    return fn if fn.batch_shape == batch_shape else fn.expand(batch_shape)


def components_support(components: td.Distribution) -> constraints.Constraint:
    """The support shared by distributions that differ along their last batch dim."""
    support = innermost = components.support
    assert support is not None
    while isinstance(innermost, constraints.independent):
        innermost = innermost.base_constraint
    varies = any(isinstance(bound, Tensor) and bound.dim() for bound in vars(innermost).values())
    return constraints.MixtureSameFamilyConstraint(support) if varies else support


class MixtureSameFamily(td.MixtureSameFamily, TorchDistribution):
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
        log_probs = self._component_distribution.log_prob(self._pad(x))
        return safe_logsumexp(log_probs + self._mixture_distribution.logits, -1)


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


def _same_constraint(first: constraints.Constraint, second: constraints.Constraint) -> bool:
    if isinstance(first, constraints.independent) and isinstance(second, constraints.independent):
        return _same_constraint(first.base_constraint, second.base_constraint)
    return first is second


class ZeroInflatedDistribution(TorchDistribution):
    """Zero with chance ``gate``, and otherwise a draw of the scalar ``base_dist``.

    A continuous base never draws exactly zero, so there a zero has the probability ``gate``.
    """

    _keeps_base_rows = True
    adds_point_mass = True

    def __init__(
        self,
        base_dist: td.Distribution,
        *,
        gate: Real | None = None,
        gate_logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if base_dist.event_shape:
            raise ValueError(
                "ZeroInflatedDistribution needs a distribution of scalars, but got event shape "
                f"{tuple(base_dist.event_shape)}. Call .to_event() on the result instead."
            )
        name = require_one(self, gate=gate, gate_logits=gate_logits)
        self._coin = Bernoulli(gate, gate_logits, validate_args=False)
        shape = broadcast_shape(self._coin.batch_shape, base_dist.batch_shape)
        self.base_dist = _expanded(base_dist, shape)
        super().__init__(shape, SCALAR, validate_args)
        if self._validate_args:
            rule = constraints.real if gate is None else constraints.unit_interval
            check_parameter(self, name, self.gate_logits if gate is None else self.gate, rule)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = copy.copy(self) if _instance is None else _instance  # Keeps a subclass's state.
        return self._rebuilt(
            batch_shape, new, _coin=self._coin, base_dist=self.base_dist.expand(batch_shape)
        )

    @property
    def gate(self) -> Tensor:
        """The chance of an extra zero."""
        return self._coin.probs.expand(self._batch_shape)

    @property
    def gate_logits(self) -> Tensor:
        """The log odds of an extra zero."""
        return self._coin.logits.expand(self._batch_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        support = self.base_dist.support
        return constraints.nonnegative if support is constraints.positive else support

    @property
    def mean(self) -> Tensor:
        return (1 - self.gate) * self.base_dist.mean

    @property
    def variance(self) -> Tensor:
        return (1 - self.gate) * (self.base_dist.variance + self.gate * self.base_dist.mean**2)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        is_extra = torch.bernoulli(self.gate.detach().expand(self.shape(sample_shape))).bool()
        return self.base_dist.sample(sample_shape).masked_fill(is_extra, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self._coin._param.dtype)
        log_gate, log_rest = log_chances(self._coin._param, self._coin._is_logits)
        is_zero = value == 0
        if self.base_dist.support.is_discrete or isinstance(self.base_dist, Delta):
            drawn = log_rest + self.base_dist.log_prob(value)
            return torch.where(is_zero, log_add(log_gate, drawn), drawn)
        return torch.where(
            is_zero, log_gate, log_rest + masked_log_prob(self.base_dist, value, ~is_zero)
        )


def _unchecked(base: TorchDistribution) -> TorchDistribution:
    """Leaves values to the mixture's own check, unless parameters still await theirs."""
    if base._validate_args is not POSTPONED:
        base._validate_args = False
    return base


class ZeroInflatedPoisson(ZeroInflatedDistribution):
    """Zero with chance ``gate``, and otherwise a draw of ``Poisson(rate)``."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        rate: Real,
        *,
        gate: Real | None = None,
        gate_logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = Poisson(rate, validate_args=validate_args)
        super().__init__(
            _unchecked(base), gate=gate, gate_logits=gate_logits, validate_args=validate_args
        )

    @property
    def rate(self) -> Tensor:
        """The mean of the Poisson part."""
        return self.base_dist.rate


class ZeroInflatedNegativeBinomial(ZeroInflatedDistribution):
    """Zero with chance ``gate``, and otherwise a draw of a :class:`NegativeBinomial`."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Real,
        *,
        probs: Real | None = None,
        logits: Real | None = None,
        gate: Real | None = None,
        gate_logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = NegativeBinomial(total_count, probs, logits, validate_args)
        super().__init__(
            _unchecked(base), gate=gate, gate_logits=gate_logits, validate_args=validate_args
        )

    @property
    def total_count(self) -> Tensor:
        """The ``total_count`` of the negative binomial part."""
        return self.base_dist.total_count

    @property
    def probs(self) -> Tensor:
        """The ``probs`` of the negative binomial part."""
        return self.base_dist.probs

    @property
    def logits(self) -> Tensor:
        """The ``logits`` of the negative binomial part."""
        return self.base_dist.logits
