"""Distributions of counts."""

import torch
import torch.distributions as td
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, hardtanh, threshold

from ppl.distributions import constraints, densities
from ppl.distributions.continuous import Beta, Gamma
from ppl.distributions.family import BinaryFamily, Real, ScalarFamily, log_chances
from ppl.distributions.numerics import weigh
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.validation import check_parameter

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


class Bernoulli(BinaryFamily, td.Bernoulli, ScalarFamily):
    """The distribution of 1 with chance ``probs``, and else 0. Values may be integers or bools."""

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


class Binomial(BinaryFamily, td.Binomial, ScalarFamily):
    """The number of successes in ``total_count`` trials."""

    def __init__(
        self,
        total_count: Real = 1,
        probs: Real | None = None,
        logits: Real | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._prepare_chance(validate_args, probs, logits, total_count=total_count)
        if self.total_count.dtype != self._param.dtype:
            self.total_count = self.total_count.to(self._param.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(
            densities.binomial, value, self.total_count, *self._wide_log_chances()
        )


class NegativeBinomial(BinaryFamily, td.NegativeBinomial, ScalarFamily):
    """The number of successes before ``total_count`` failures."""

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


class Geometric(BinaryFamily, td.Geometric, ScalarFamily):
    """The number of failures before the first success."""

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


class Poisson(td.Poisson, ScalarFamily):
    """The Poisson distribution with mean ``rate``, which may be 0.

    ``is_sparse`` is a speed hint in Pyro; the density is the same, and has no use for it.
    """

    def __init__(
        self, rate: Real, *, is_sparse: bool = False, validate_args: bool | None = None
    ) -> None:
        (self.rate,) = self._prepare(validate_args, rate=rate)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.poisson, value, self.rate)


class GammaPoisson(ScalarFamily):
    """A Poisson count whose rate is drawn from ``Gamma(concentration, rate)``."""

    arg_constraints = {"concentration": constraints.positive, "rate": constraints.positive}
    support = constraints.nonnegative_integer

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

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return torch.poisson(Gamma(self.concentration, self.rate, False).sample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.gamma_poisson, value, self.concentration, self.rate)


class BetaBinomial(ScalarFamily):
    """A binomial count whose chance is drawn from ``Beta(concentration1, concentration0)``."""

    arg_constraints = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
        "total_count": constraints.nonnegative_integer,
    }
    has_enumerate_support = True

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
