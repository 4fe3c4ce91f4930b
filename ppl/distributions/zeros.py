"""Distributions with a chance of their own for 0."""

import copy
import math
from typing import Any, Self, cast

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.continuous import Gamma, LogNormal
from ppl.distributions.counts import Bernoulli, NegativeBinomial, NegativeBinomial2, Poisson
from ppl.distributions.delta import Delta
from ppl.distributions.family import Real, log_chances, require_one
from ppl.distributions.incomplete import TailPair
from ppl.distributions.masking import masked_log_prob, parameter_of
from ppl.distributions.mixtures import mixed_tails
from ppl.distributions.numerics import log1mexp, log_add, widen
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution, log_tails
from ppl.distributions.truncated import Truncated
from ppl.distributions.validation import POSTPONED, check_parameter, holds


class _OrZero(constraints.Constraint):
    """Another constraint's values, and 0."""

    def __init__(self, others: constraints.Constraint) -> None:
        self.others, self.is_discrete = others, others.is_discrete

    def check(self, value: Tensor) -> Tensor:
        return cast(Tensor, self.others.check(value) | (value == 0))

    def __repr__(self) -> str:
        return f"{self.others} or 0"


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
        self.base_dist: Any = (
            base_dist if base_dist.batch_shape == shape else base_dist.expand(shape)
        )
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
        if support is constraints.positive or support is constraints.positive_integer:
            return (
                constraints.nonnegative_integer if support.is_discrete else constraints.nonnegative
            )
        low, high = getattr(support, "lower_bound", -1), getattr(support, "upper_bound", 1)
        is_plain = not isinstance(low, Tensor) and not isinstance(high, Tensor)
        has_zero = (
            is_plain and low <= 0 <= high and holds(support.check(torch.zeros((), device="cpu")))
        )
        return support if has_zero else _OrZero(support)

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
        is_count = isinstance(value, Tensor) and not value.is_floating_point()
        checked = self._checked(widen(value) if is_count else value, self._coin._param.dtype)
        log_prob = self._log_prob(checked)
        return TorchDistribution._narrowed(self.base_dist, log_prob) if is_count else log_prob

    def _feasible_point(self, like: Tensor) -> float:
        return 0

    def _log_tails(self, value: Real) -> TailPair:
        below, above = log_tails(self.base_dist, value)
        is_past = torch.as_tensor(value >= 0, device=below.device)
        at_zero = (torch.zeros_like(below).where(x, -math.inf) for x in (is_past, ~is_past))
        pair = [torch.stack(both, -1) for both in zip(at_zero, (below, above), strict=True)]
        return mixed_tails(torch.stack(self._coin._wide_log_chances(), -1), (pair[0], pair[1]))

    def icdf(self, value: Tensor) -> Tensor:
        gate, level = widen(self.gate), widen(value)
        at_most_zero = (1 - gate) * log_tails(self.base_dist, 0.0)[0].exp()
        rest = torch.where(level < at_most_zero, level, (level - gate).clamp(min=0)) / (1 - gate)
        x = self.base_dist.icdf(rest.nan_to_num(0).clamp(max=1))
        return self._narrowed(
            x.where((level < at_most_zero) | (level > at_most_zero + gate), 0), value
        )

    def _log_prob(self, value: Tensor) -> Tensor:
        log_gate, log_rest = log_chances(self._coin._param, self._coin._is_logits)
        is_zero = value == 0
        if self.base_dist.support.is_discrete or isinstance(self.base_dist, Delta):
            if (
                isinstance(self.support, _OrZero)
                or self.base_dist.support is constraints.positive_integer
            ):
                inside = self.base_dist.support.check(value)
                drawn = masked_log_prob(self.base_dist, value, inside).where(inside, -math.inf)
            else:
                drawn = self.base_dist.log_prob(value)
            drawn = log_rest + drawn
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


class ZeroInflatedNegativeBinomial2(ZeroInflatedDistribution):
    """Zero with chance ``gate``, and otherwise a draw of a :class:`NegativeBinomial2`."""

    support = constraints.nonnegative_integer

    def __init__(
        self,
        mean: Real,
        concentration: Real,
        *,
        gate: Real | None = None,
        gate_logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        base = _unchecked(NegativeBinomial2(mean, concentration, validate_args))
        super().__init__(base, gate=gate, gate_logits=gate_logits, validate_args=validate_args)


class _AtLeastOne(Truncated):
    """A count that is not 0. The chance of 0 gives its mass and moments in closed form."""

    support = constraints.positive_integer

    def _edges(self) -> tuple[TailPair, TailPair]:
        base = self.base_dist._widened()
        zero = widen(parameter_of(base)).new_zeros(())
        log_zero = base.log_prob(zero)
        return (log_zero, log1mexp(log_zero)), (zero, zero - math.inf)

    def _raw_moments(self) -> tuple[Tensor, Tensor]:
        base, mass = self.base_dist._widened(), self._edges()[0][1].exp()
        return base.mean / mass, (base.variance + base.mean**2) / mass

    @property
    def mean(self) -> Tensor:
        return self._narrowed(self._raw_moments()[0])

    @property
    def variance(self) -> Tensor:
        first, second = self._raw_moments()
        return self._narrowed(second - first**2)


class HurdleDistribution(ZeroInflatedDistribution):
    """Zero with chance ``gate``, and otherwise a draw of ``base_dist`` that is not zero."""

    def __init__(
        self,
        base_dist: Any,
        *,
        gate: Real | None = None,
        gate_logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        if not base_dist.event_shape and base_dist.support.is_discrete:
            has_zero = holds(base_dist.support.check(parameter_of(base_dist).new_zeros(())))
            base_dist = _AtLeastOne(base_dist, 1, None, False) if has_zero else base_dist
        super().__init__(base_dist, gate=gate, gate_logits=gate_logits, validate_args=validate_args)


class HurdlePoisson(HurdleDistribution):
    """Zero with chance ``gate``, and otherwise a positive draw of ``Poisson(rate)``."""

    def __init__(self, gate: Real, rate: Real = 1.0, *, validate_args: bool | None = None) -> None:
        base = Poisson(rate, validate_args=validate_args)
        super().__init__(base, gate=gate, validate_args=validate_args)


class HurdleNegativeBinomial2(HurdleDistribution):
    """Zero with chance ``gate``, and otherwise a positive draw of a :class:`NegativeBinomial2`."""

    def __init__(
        self, gate: Real, mean: Real, concentration: Real, *, validate_args: bool | None = None
    ) -> None:
        base = NegativeBinomial2(mean, concentration, validate_args)
        super().__init__(base, gate=gate, validate_args=validate_args)


class HurdleGamma(HurdleDistribution):
    """Zero with chance ``gate``, and otherwise a draw of ``Gamma(concentration, rate)``."""

    def __init__(
        self,
        gate: Real,
        concentration: Real,
        rate: Real = 1.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        base = Gamma(concentration, rate, validate_args)
        super().__init__(base, gate=gate, validate_args=validate_args)


class HurdleLogNormal(HurdleDistribution):
    """Zero with chance ``gate``, and otherwise a draw of ``LogNormal(loc, scale)``."""

    def __init__(
        self, gate: Real, loc: Real = 0.0, scale: Real = 1.0, *, validate_args: bool | None = None
    ) -> None:
        base = LogNormal(loc, scale, validate_args)
        super().__init__(base, gate=gate, validate_args=validate_args)
