"""Torch's distributions of real scalars.

A constructor is overridden to make it cheaper, and a density where torch's fails in float32.
"""

import math
from typing import Any, Self

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions.utils import lazy_property

from ppl.distributions import constraints, densities, tails
from ppl.distributions.categorical import Dirichlet
from ppl.distributions.circular import wrap_angle
from ppl.distributions.family import (
    BinaryFamily,
    Precise,
    Real,
    ScalarFamily,
    WideMoments,
    as_parameter,
    at_bound,
    exact_bounds,
)
from ppl.distributions.numerics import log1mexp, safe_log, widen
from ppl.distributions.torch_distribution import SCALAR, Shape
from ppl.distributions.transformed import TransformedDistribution
from ppl.distributions.validation import check_parameter

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2
# Each is accepted with a chance above 0.63, so all fail less than once in 1e12 draws.
_VON_MISES_PROPOSALS = 28


def _normal_log_prob(z: Tensor, scale: Tensor, log_normalizer: float = _LOG_SQRT_2PI) -> Tensor:
    return torch.sub(-log_normalizer - scale.log(), z * z, alpha=0.5)


class Normal(Precise, td.Normal, ScalarFamily):
    """The normal distribution with mean ``loc`` and standard deviation ``scale``."""

    _tails, _quantile = tails.normal, tails.normal_quantile

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._prepare(validate_args, loc=loc, scale=scale)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.loc.dtype)
        return _normal_log_prob((value - self.loc) / self.scale, self.scale)


class Cauchy(Precise, td.Cauchy, ScalarFamily):
    """The Cauchy distribution with median ``loc`` and half width ``scale``."""

    _tails, _quantile = tails.cauchy, tails.cauchy_quantile

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._prepare(validate_args, loc=loc, scale=scale)


class Laplace(Precise, td.Laplace, ScalarFamily):
    """The double exponential distribution around ``loc``."""

    _tails, _quantile = tails.laplace, tails.laplace_quantile

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._prepare(validate_args, loc=loc, scale=scale)


class Exponential(Precise, td.Exponential, ScalarFamily):
    """The exponential distribution with mean ``1 / rate``."""

    _tails, _quantile = tails.exponential, tails.exponential_quantile

    def __init__(self, rate: Real, validate_args: bool | None = None) -> None:
        (self.rate,) = self._prepare(validate_args, rate=rate)


class Uniform(Precise, td.Uniform, ScalarFamily):
    """The uniform distribution on the closed interval from ``low`` to ``high``."""

    _tails, _quantile = tails.uniform, tails.uniform_quantile

    arg_constraints = {"low": constraints.real, "high": constraints.real}

    def __init__(self, low: Real, high: Real, validate_args: bool | None = None) -> None:
        low, high = exact_bounds(low, high)
        self.low, self.high = self._prepare(validate_args, low=low, high=high)
        # Bounds that were not broadcast still fit when a plate is subsampled.
        low = low if isinstance(low, Tensor | int | float) else self.low
        high = high if isinstance(high, Tensor | int | float) else self.high
        self._support = constraints.interval(low, high)
        if self._validate_args:
            check_parameter(self, "high - low", high - low, constraints.positive)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._expand_parameters(batch_shape, _instance, _support=self._support)

    def log_prob(self, value: Tensor) -> Tensor:
        value = at_bound(at_bound(self._checked(value, self.low.dtype), self.low), self.high)
        inside = (self.low <= value) & (value <= self.high)
        return torch.where(inside, -(self.high - self.low).log(), -math.inf)


class Gamma(Precise, td.Gamma, ScalarFamily):
    """The gamma distribution with mean ``concentration / rate``."""

    _tails = tails.gamma

    def __init__(self, concentration: Real, rate: Real, validate_args: bool | None = None) -> None:
        self.concentration, self.rate = self._prepare(
            validate_args, concentration=concentration, rate=rate
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.gamma, value, self.concentration, self.rate)


class Chi2(td.Chi2, Gamma):
    """The chi-squared distribution with ``df`` degrees of freedom."""

    def __init__(self, df: Real, validate_args: bool | None = None) -> None:
        (df,) = self._prepare(validate_args, df=df)
        self.concentration, self.rate = df / 2, torch.full_like(df, 0.5)


class Beta(WideMoments, td.Beta, ScalarFamily):
    """The beta distribution with mean ``concentration1 / (concentration1 + concentration0)``."""

    _tails = tails.beta

    def __init__(
        self, concentration1: Real, concentration0: Real, validate_args: bool | None = None
    ) -> None:
        pair = self._prepare(
            validate_args, concentration1=concentration1, concentration0=concentration0
        )
        self._dirichlet = Dirichlet(torch.stack(pair, -1), validate_args=False)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.beta, value, *self._dirichlet.concentration.unbind(-1))


class StudentT(Precise, td.StudentT, ScalarFamily):
    """Student's t distribution with ``df`` degrees of freedom."""

    _tails = tails.student_t

    def __init__(
        self, df: Real, loc: Real = 0.0, scale: Real = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, self.loc, self.scale = self._prepare(validate_args, df=df, loc=loc, scale=scale)
        # The normaliser is costly, and one df commonly serves a whole batch.
        self._unbroadcast_df = (
            self.df.new_full((), df)
            if isinstance(df, int | float)
            else as_parameter(self, "df", df)
        )

    @lazy_property
    def _chi2(self) -> td.Chi2:
        return Chi2(self.df, validate_args=False)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._expand_parameters(batch_shape, _instance, _unbroadcast_df=self._unbroadcast_df)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        noise = self.df.new_empty(self.shape(sample_shape)).normal_()
        ratio = noise * self._chi2.rsample(sample_shape).rsqrt()
        limit = torch.finfo(noise.dtype).max ** 0.5 / 2  # The density squares it.
        return self.loc + self.scale * self.df.sqrt() * ratio.clamp(-limit, limit)

    def log_prob(self, value: Tensor) -> Tensor:
        z = (self._checked(value, self.loc.dtype) - self.loc) / self.scale
        df = self._unbroadcast_df
        peak = densities.student_t_peak(widen(df), 1).to(z.dtype)
        return peak - self.scale.log() - (df + 1) / 2 * (z * z / df).log1p()


class FisherSnedecor(WideMoments, td.FisherSnedecor, ScalarFamily):
    """The F distribution with ``df1`` and ``df2`` degrees of freedom."""

    _tails = tails.fisher_snedecor

    def __init__(self, df1: Real, df2: Real, validate_args: bool | None = None) -> None:
        self.df1, self.df2 = self._prepare(validate_args, df1=df1, df2=df2)
        self._gamma1, self._gamma2 = (Gamma(df / 2, df, False) for df in (self.df1, self.df2))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return super().rsample(sample_shape).clamp(max=torch.finfo(self.df1.dtype).max)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.fisher_snedecor, value, self.df1, self.df2)


class GeneralizedPareto(WideMoments, td.GeneralizedPareto, ScalarFamily):
    """The distribution of excesses over ``loc``, with tail index ``concentration``."""

    _tails, _quantile = tails.generalized_pareto, tails.generalized_pareto_quantile

    def __init__(
        self, loc: Real, scale: Real, concentration: Real, validate_args: bool | None = None
    ) -> None:
        self.loc, self.scale, self.concentration = self._prepare(
            validate_args, loc=loc, scale=scale, concentration=concentration
        )

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        is_bounded = self.concentration < 0
        end = self.loc - self.scale / torch.where(is_bounded, self.concentration, -1.0)
        return constraints._AnyInterval(self.loc, torch.where(is_bounded, end, math.inf))

    log_cdf = ScalarFamily.log_cdf
    log_survival_function = ScalarFamily.log_sf

    def log_prob(self, value: Tensor) -> Tensor:
        value = at_bound(value, self.loc)
        return self._score_wide(
            densities.generalized_pareto, value, self.loc, self.scale, self.concentration
        )


class VonMises(td.VonMises, ScalarFamily):
    """The circular analogue of the normal distribution, centred at the angle ``loc``."""

    support: Any = constraints.circular

    def __init__(self, loc: Real, concentration: Real, validate_args: bool | None = None) -> None:
        self.loc, self.concentration = self._prepare(
            validate_args, loc=loc, concentration=concentration
        )

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._expand_parameters(batch_shape, _instance)

    @torch.no_grad()
    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draws by rejection from a normal envelope, or a flat one at a low concentration.

        A fixed number of proposals are made at once, so that no branch depends on a draw.
        """
        concentration = widen(self.concentration)
        shape = (_VON_MISES_PROPOSALS, *sample_shape)
        # On the circle, 1 - cos(x) >= 2 * (x / pi) ** 2.
        is_flat = concentration < math.pi / 8
        width = math.pi / 2 * torch.where(is_flat, 1.0, concentration).rsqrt()
        level = self._uniform_noise(shape, concentration)
        noise = torch.where(is_flat, 0.0, torch.special.ndtri(level))
        angle = torch.where(is_flat, math.pi * (2 * level - 1), width * noise)
        log_ratio = noise.square() / 2 - 2 * concentration * (angle / 2).sin().square()
        accepted = (self._uniform_noise(shape, level).log() < log_ratio) & (angle.abs() <= math.pi)
        first = accepted.byte().argmax(0, keepdim=True)
        angle = angle.gather(0, first).squeeze(0) + self.loc
        return wrap_angle(angle).to(self.loc.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.von_mises, value, self.loc, self.concentration)

    @property
    def variance(self) -> Tensor:
        """The circular variance: 1 less the mean cosine of the distance from ``loc``."""
        kappa = widen(self.concentration)
        return self._narrowed(1 - torch.special.i1e(kappa) / torch.special.i0e(kappa))

    def entropy(self) -> Tensor:
        kappa = widen(self.concentration)
        i0, i1 = torch.special.i0e(kappa), torch.special.i1e(kappa)
        return self._narrowed(kappa * (1 - i1 / i0) + (2 * math.pi * i0).log())


class ContinuousBernoulli(Precise, BinaryFamily, td.ContinuousBernoulli, ScalarFamily):
    """The distribution on the unit interval with density proportional to ``exp(logits * x)``."""

    _tails = tails.continuous_bernoulli

    def __init__(
        self,
        probs: Real | None = None,
        logits: Real | None = None,
        lims: tuple[float, float] = (0.499, 0.501),
        validate_args: bool | None = None,
    ) -> None:
        self._prepare_chance(validate_args, probs, logits)
        self._lims = lims

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new._lims = self._lims
        return new

    def _wide_logits(self) -> Tensor:
        logits = widen(self._param) if self._is_logits else torch.sub(*self._wide_log_chances())
        return logits.nan_to_num(math.nan, posinf=700.0, neginf=-700.0)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self._param.dtype)
        log_prob = densities.continuous_bernoulli(widen(value), self._wide_logits())
        return log_prob.to(torch.promote_types(value.dtype, self._param.dtype))

    def icdf(self, value: Tensor) -> Tensor:
        logits, level = self._wide_logits(), widen(value)
        flat, rising = logits.abs() < 1e-6, logits > 0
        slope = torch.where(flat, -1.0, -logits.abs())
        near, far = torch.where(rising, 1 - level, level), torch.where(rising, level, 1 - level)
        falling = (
            torch.where(
                near < 0.5,
                (near.clamp(max=0.5) * slope.expm1()).log1p(),
                safe_log(far + near * slope.exp()),
            )
            / slope
        )
        curved = torch.where(rising, 1 - falling, falling).clamp(0, 1)
        return torch.where(flat, level + logits * level * (1 - level) / 2, curved).to(value.dtype)

    def _moments(self) -> tuple[Tensor, Tensor]:
        logits = self._wide_logits()
        safe = torch.where(flat := logits.abs() < 1e-2, 1.0, logits).clamp(min=-700)
        mean = torch.where(
            flat, 0.5 + logits / 12, -1 / (-safe).expm1() - 1 / logits.where(~flat, 1)
        )
        variance = 1 / logits.where(~flat, 1) ** 2 - 1 / (2 * (safe / 2).sinh()) ** 2
        return mean, torch.where(flat, 1 / 12 - logits**2 / 240, variance)

    @property
    def mean(self) -> Tensor:
        return self._narrowed(self._moments()[0])

    @property
    def variance(self) -> Tensor:
        return self._narrowed(self._moments()[1])

    def entropy(self) -> Tensor:
        log_density = densities.continuous_bernoulli(self._moments()[0], self._wide_logits())
        return self._narrowed(-log_density)


class _TransformedFamily(TransformedDistribution, ScalarFamily):
    """A named family that torch samples by transforming another."""

    def _build(self, base_dist: td.Distribution, *transforms: td.Transform) -> None:
        self.base_dist, self.transforms = base_dist, list(transforms)

    def _push(self, x: Tensor) -> Tensor:
        for each in self.transforms:
            x = each(x)
        limits = torch.finfo(x.dtype)
        return x.clamp(-limits.max if self.support is constraints.real else limits.tiny, limits.max)


class LogNormal(WideMoments, td.LogNormal, _TransformedFamily):
    """The distribution of ``exp(x)`` for ``x`` from ``Normal(loc, scale)``."""

    _tails, _quantile = tails.log_normal, tails.log_normal_quantile

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        loc, scale = self._prepare(validate_args, loc=loc, scale=scale)
        self._build(Normal(loc, scale, validate_args=False), td.ExpTransform())

    def log_prob(self, value: Tensor) -> Tensor:
        log_value = self._checked(value, self.loc.dtype).log()
        return _normal_log_prob((log_value - self.loc) / self.scale, self.scale) - log_value


class HalfNormal(Precise, td.HalfNormal, _TransformedFamily):
    """The distribution of ``abs(x)`` for ``x`` from ``Normal(0, scale)``."""

    _tails, _quantile = tails.half_normal, tails.half_normal_quantile

    def __init__(self, scale: Real, validate_args: bool | None = None) -> None:
        (scale,) = self._prepare(validate_args, scale=scale)
        self._build(Normal(0.0, scale, validate_args=False), td.AbsTransform())

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.scale.dtype)
        log_prob = _normal_log_prob(value / self.scale, self.scale, _LOG_SQRT_2PI - math.log(2))
        return torch.where(value < 0, -math.inf, log_prob)


class HalfCauchy(Precise, td.HalfCauchy, _TransformedFamily):
    """The distribution of ``abs(x)`` for ``x`` from ``Cauchy(0, scale)``."""

    _tails, _quantile = tails.half_cauchy, tails.half_cauchy_quantile

    def __init__(self, scale: Real, validate_args: bool | None = None) -> None:
        (scale,) = self._prepare(validate_args, scale=scale)
        self._build(Cauchy(0.0, scale, validate_args=False), td.AbsTransform())


class InverseGamma(WideMoments, td.InverseGamma, _TransformedFamily):
    """The distribution of ``1 / x`` for ``x`` from ``Gamma(concentration, rate)``."""

    _tails = tails.inverse_gamma

    def __init__(self, concentration: Real, rate: Real, validate_args: bool | None = None) -> None:
        concentration, rate = self._prepare(validate_args, concentration=concentration, rate=rate)
        reciprocal = td.PowerTransform(rate.new_full((), -1.0))
        self._build(Gamma(concentration, rate, validate_args=False), reciprocal)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.inverse_gamma, value, self.concentration, self.rate)


class Gumbel(Precise, td.Gumbel, _TransformedFamily):
    """The extreme value distribution of maxima, with mode ``loc``."""

    _tails, _quantile = tails.gumbel, tails.gumbel_quantile

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._prepare(validate_args, loc=loc, scale=scale)
        finfo = torch.finfo(self.loc.dtype)
        level = Uniform(torch.full_like(self.loc, finfo.tiny), 1 - finfo.eps, validate_args=False)
        log = td.ExpTransform().inv
        self._build(
            level,
            log,
            td.AffineTransform(0.0, -1.0),
            log,
            td.AffineTransform(self.loc, -self.scale),
        )


class Kumaraswamy(WideMoments, td.Kumaraswamy, _TransformedFamily):
    """The distribution with cdf ``1 - (1 - x ** concentration1) ** concentration0``."""

    _tails, _quantile = tails.kumaraswamy, tails.kumaraswamy_quantile

    def __init__(
        self, concentration1: Real, concentration0: Real, validate_args: bool | None = None
    ) -> None:
        a, b = self._prepare(
            validate_args, concentration1=concentration1, concentration0=concentration0
        )
        self.concentration1, self.concentration0 = a, b
        level = Uniform(torch.zeros_like(a), 1.0, validate_args=False)
        self._build(
            level, td.PowerTransform(1 / b), td.AffineTransform(1.0, -1.0), td.PowerTransform(1 / a)
        )

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # 1 - u ** (1 / b) would round to 0 for a large b.
        log_level = self._uniform_noise(sample_shape, self.concentration1).log()
        limits = torch.finfo(log_level.dtype)
        draw = (log1mexp(log_level / self.concentration0) / self.concentration1).exp()
        return draw.clamp(limits.tiny, 1 - limits.eps / 2)

    @property
    def mode(self) -> Tensor:
        a, b = widen(self.concentration1), widen(self.concentration0)
        peak = (((a - 1) / (a * b - 1)).log() / a).exp()
        edge = torch.where((a <= 1) & (b <= 1) & ((a < 1) == (b < 1)), math.nan, (a > b).to(a))
        return self._narrowed(torch.where((a > 1) & (b > 1), peak, edge))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.rsample(sample_shape).detach()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(
            densities.kumaraswamy, value, self.concentration1, self.concentration0
        )


class Pareto(WideMoments, td.Pareto, _TransformedFamily):
    """The power law above ``scale``, with survival function ``(scale / x) ** alpha``."""

    _tails, _quantile = tails.pareto, tails.pareto_quantile

    def __init__(self, scale: Real, alpha: Real, validate_args: bool | None = None) -> None:
        self.scale, self.alpha = self._prepare(validate_args, scale=scale, alpha=alpha)
        self._build(
            Exponential(self.alpha, validate_args=False),
            td.ExpTransform(),
            td.AffineTransform(0.0, self.scale),
        )

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        base_dist = self.base_dist.expand(batch_shape)
        return self._expand_parameters(
            batch_shape, _instance, base_dist=base_dist, transforms=self.transforms
        )

    def log_prob(self, value: Tensor) -> Tensor:
        value = at_bound(value, self.scale)
        return self._score_wide(densities.pareto, value, self.scale, self.alpha)


class Weibull(WideMoments, td.Weibull, _TransformedFamily):
    """The distribution with survival function ``exp(-(x / scale) ** concentration)``."""

    _tails, _quantile = tails.weibull, tails.weibull_quantile

    def __init__(self, scale: Real, concentration: Real, validate_args: bool | None = None) -> None:
        self.scale, self.concentration = self._prepare(
            validate_args, scale=scale, concentration=concentration
        )
        self.concentration_reciprocal = 1 / self.concentration
        hazard = Exponential(torch.ones_like(self.scale), validate_args=False)
        self._build(
            hazard,
            td.PowerTransform(self.concentration_reciprocal),
            td.AffineTransform(0.0, self.scale),
        )

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._expand_parameters(
            batch_shape,
            _instance,
            base_dist=self.base_dist.expand(batch_shape),
            transforms=self.transforms,
            concentration_reciprocal=self.concentration_reciprocal.expand(batch_shape),
        )

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.weibull, value, self.scale, self.concentration)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - 1 / self.concentration).clamp(min=0) ** (1 / self.concentration)

    @property
    def mean(self) -> Tensor:
        return self._narrowed(self.scale * (1 + 1 / widen(self.concentration)).lgamma().exp())

    @property
    def variance(self) -> Tensor:
        step = 1 / widen(self.concentration)
        excess = (1 + 2 * step).lgamma() - 2 * (1 + step).lgamma()
        series = step**2 * (math.pi**2 / 6 - 2.4041138063191885 * step)
        return self._narrowed(widen(self.mean) ** 2 * series.where(step < 1e-4, excess).expm1())
