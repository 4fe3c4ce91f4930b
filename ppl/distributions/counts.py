"""Distributions of counts."""

from typing import Any

import torch
import torch.distributions as td
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, hardtanh, threshold

from ppl.distributions import constraints, densities, tails
from ppl.distributions.continuous import Beta, Gamma
from ppl.distributions.densities import binomial_window, count_window
from ppl.distributions.family import (
    BinaryFamily,
    Precise,
    Real,
    ScalarFamily,
    WideMoments,
    exact_count,
    log_chances,
)
from ppl.distributions.numerics import weigh, widen
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.validation import check_parameter, holds

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class Bernoulli(WideMoments, BinaryFamily, td.Bernoulli, ScalarFamily):
    """The distribution of 1 with chance ``probs``, and else 0. Values may be integers or bools."""

    _tails = tails.bernoulli

    def __init__(
        self,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._prepare_chance(validate_args, probs, logits)

    def log_prob(self, value: Tensor) -> Tensor:
        chance = self._param
        value = self._checked(value, chance.dtype)
        if not self._is_logits:
            log_p, log_q = log_chances(chance, is_logits=False)
            return value * log_p + (1 - value) * log_q
        if value.dtype != chance.dtype:
            dtype = torch.promote_types(value.dtype, chance.dtype)
            chance, value = chance.to(dtype), value.to(dtype)
        if value.shape != chance.shape:
            chance, value = torch.broadcast_tensors(chance, value)
        # An infinite logit would give NaN. It stands in as the largest float, and back again.
        largest = torch.finfo(chance.dtype).max
        chance = hardtanh(chance, -largest, largest)
        cost = binary_cross_entropy_with_logits(chance, value, reduction="none")
        return threshold(-cost, -largest, -torch.inf)

    @property
    def variance(self) -> Tensor:
        return self._narrowed(torch.add(*self._wide_log_chances()).exp())

    def entropy(self) -> Tensor:
        return self._narrowed(-torch.add(*(weigh(x.exp(), x) for x in self._wide_log_chances())))


class Binomial(WideMoments, BinaryFamily, td.Binomial, ScalarFamily):
    """The number of successes in ``total_count`` trials."""

    _tails = tails.binomial

    def __init__(
        self,
        total_count: Real = 1,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._prepare_chance(validate_args, probs, logits, total_count=exact_count(total_count))
        if self.total_count.dtype != self._param.dtype:
            is_exact = holds(self.total_count == self.total_count.to(self._param.dtype))
            dtype = self._param.dtype if is_exact else self.total_count.dtype
            self.total_count = self.total_count.to(dtype)
            self._param = self.__dict__[self._parameter_names[-1]] = self._param.to(dtype)

    @property
    def variance(self) -> Tensor:
        return self._narrowed(self.total_count * torch.add(*self._wide_log_chances()).exp())

    def entropy(self) -> Tensor:
        total, (log_p, log_q) = widen(self.total_count), self._wide_log_chances()
        log_probs = binomial_window(total, log_p, log_q)[1]
        return self._narrowed(-weigh(log_probs.softmax(0), log_probs).sum(0))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(
            densities.binomial, value, self.total_count, *self._wide_log_chances()
        )


class NegativeBinomial(WideMoments, BinaryFamily, td.NegativeBinomial, ScalarFamily):
    """The number of successes before ``total_count`` failures."""

    _tails = tails.negative_binomial

    def __init__(
        self,
        total_count: Real,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._prepare_chance(validate_args, probs, logits, total_count=total_count)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        log_p, log_q = log_chances(self._param.detach(), self._is_logits)
        return torch.poisson(
            Gamma(self.total_count, (log_q - log_p).exp(), False).sample(sample_shape)
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(
            densities.negative_binomial, value, self.total_count, *self._wide_log_chances()
        )


class Geometric(WideMoments, BinaryFamily, td.Geometric, ScalarFamily):
    """The number of failures before the first success."""

    _tails = tails.geometric

    def __init__(
        self,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._prepare_chance(validate_args, probs, logits)
        if self._validate_args and probs is not None:
            check_parameter(self, "probs", self.probs, constraints.positive)

    def log_prob(self, value: Tensor) -> Tensor:
        def density(count: Tensor, chance: Tensor) -> Tensor:
            log_p, log_q = log_chances(chance, self._is_logits)
            return log_p + weigh(count, log_q)

        return self._score_wide(density, value, self._param)

    @property
    def mean(self) -> Tensor:
        return self._narrowed((-torch.sub(*self._wide_log_chances())).exp())

    @property
    def variance(self) -> Tensor:
        log_p, log_q = self._wide_log_chances()
        return self._narrowed((log_q - 2 * log_p).exp())

    def entropy(self) -> Tensor:
        log_p, log_q = self._wide_log_chances()
        return self._narrowed(-log_p - weigh((log_q - log_p).exp(), log_q))


class Poisson(Precise, td.Poisson, ScalarFamily):
    """The Poisson distribution with mean ``rate``, which may be 0.

    ``is_sparse`` is a speed hint in Pyro; the density is the same, and has no use for it.
    """

    _tails = tails.poisson

    def __init__(
        self, rate: Real, *, is_sparse: bool = False, validate_args: bool | None = None
    ) -> None:
        (self.rate,) = self._prepare(validate_args, rate=rate)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.poisson, value, self.rate)

    def entropy(self) -> Tensor:
        rate = widen(self.rate)
        log_probs = densities.poisson(count_window(rate, rate), rate)
        return self._narrowed(-weigh(log_probs.softmax(0), log_probs).sum(0))


class GammaPoisson(ScalarFamily):
    """A Poisson count whose rate is drawn from ``Gamma(concentration, rate)``."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative_integer
    _tails = tails.gamma_poisson

    def __init__(self, concentration: Real, rate: Real, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = self._prepare(
            validate_args, concentration=concentration, rate=rate
        )

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + 1 / self.rate)

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).floor().clamp(min=0)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return torch.poisson(Gamma(self.concentration, self.rate, False).sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.gamma_poisson, value, self.concentration, self.rate)


class NegativeBinomial2(GammaPoisson):
    """The negative binomial by its ``mean``; its variance is ``mean + mean**2 / concentration``."""

    arg_constraints = {"mean": constraints.positive, "concentration": constraints.positive}
    mean: Any = None  # Each instance holds its own, in place of the property of the base class.

    def __init__(self, mean: Real, concentration: Real, validate_args: bool | None = None) -> None:
        self.mean, self.concentration = self._prepare(
            validate_args, mean=mean, concentration=concentration
        )

    @property
    def rate(self) -> Tensor:  # type: ignore[override]
        """The rate of the gamma distribution that it mixes over."""
        return self.concentration / self.mean

    def log_prob(self, value: Tensor) -> Tensor:
        def density(k: Tensor, mean: Tensor, concentration: Tensor) -> Tensor:
            return densities.gamma_poisson(k, concentration, concentration / mean)

        return self._score_wide(density, value, self.mean, self.concentration)


class BetaBinomial(ScalarFamily):
    """A binomial count whose chance is drawn from ``Beta(concentration1, concentration0)``."""

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
        "total_count": constraints.nonnegative_integer,
    }
    has_enumerate_support = True
    _tails = tails.by_summation

    def __init__(
        self,
        concentration1: Real,
        concentration0: Real,
        total_count: Real = 1,
        validate_args: bool | None = None,
    ) -> None:
        self.concentration1, self.concentration0, self.total_count = self._prepare(
            validate_args,
            concentration1=concentration1,
            concentration0=concentration0,
            total_count=total_count,
        )
        if (exact := exact_count(total_count)) is not total_count:
            self.total_count = exact.expand(self._batch_shape)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.mean * self.concentration0 / total * (total + self.total_count) / (total + 1)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        probs = Beta(self.concentration1, self.concentration0, False).sample(sample_shape)
        return Binomial(self.total_count, probs, validate_args=False).sample()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return Binomial(self.total_count, 0.5, validate_args=False).enumerate_support(expand)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(
            densities.beta_binomial,
            value,
            self.concentration1,
            self.concentration0,
            self.total_count,
        )
