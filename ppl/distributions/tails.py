"""The tails and quantiles of torch's families. Each function is a method of one of them.

``_tails`` gives the logs of both tails at a point inside the support, and ``_quantile`` inverts
them. Both work on a float64 copy of the distribution.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr, ndtri

from ppl.distributions.incomplete import (
    TailPair,
    both_tails,
    log_beta_tails,
    log_gamma_tails,
    log_half_student_tails,
    size_of,
    symmetric_tails,
)
from ppl.distributions.numerics import log1mexp, safe_logsumexp

_LOG_2, _TINY = math.log(2), 1e-300


def _standard(fn: Any, x: Tensor) -> Tensor:
    z: Tensor = (x - fn.loc) / fn.scale
    return z


def tails_of_hazard(log_hazard: Tensor) -> TailPair:
    """The tails where the log of the survival function is ``-exp(log_hazard)``."""
    log_sf = -log_hazard.clamp(max=700).exp()
    return torch.where(log_hazard < -40, log_hazard, log1mexp(log_sf.clamp(max=-1e-18))), log_sf


def log_hazard_of(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The inverse of :func:`tails_of_hazard`."""
    return torch.where(log_p < -40, log_p, (-log_q).clamp(min=1e-18).log())


def _of_survival(log_sf: Tensor) -> TailPair:
    return log1mexp(log_sf), log_sf


def standard_normal_quantile(log_p: Tensor, log_q: Tensor) -> Tensor:
    target = torch.where(log_p < log_q, log_p, log_q)
    with torch.no_grad():
        square = -2 * target
        asymptote = -(square - (2 * math.pi * square).log()).sqrt()
        start = torch.where(target < -500, asymptote, ndtri(target.exp()))
        log_cdf = log_ndtr(start)
        run = (log_cdf + (start.square() + math.log(2 * math.pi)) / 2).exp()
    # One Newton step refines the asymptote, and carries the implicit gradient.
    z = start + (target - log_cdf) * run
    return torch.where(log_p < log_q, z, -z)


def normal(fn: Any, x: Tensor) -> TailPair:
    return log_ndtr(z := _standard(fn, x)), log_ndtr(-z)


def normal_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.loc + fn.scale * standard_normal_quantile(log_p, log_q)


def log_normal(fn: Any, x: Tensor) -> TailPair:
    return normal(fn, x.log())


def log_normal_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return normal_quantile(fn, log_p, log_q).exp()


def half_normal(fn: Any, x: Tensor) -> TailPair:
    z = x / fn.scale
    inner = (z / math.sqrt(2)).erf().log()
    return both_tails(torch.where(z < 0.5, inner, log_ndtr(-z) + _LOG_2), z < 0.5)


def half_normal_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    near = math.sqrt(2) * log_p.clamp(max=-1).exp().erfinv()
    far = standard_normal_quantile(torch.zeros_like(log_q), log_q - _LOG_2)
    return fn.scale * torch.where(log_p < -1, near, far)


def cauchy(fn: Any, x: Tensor) -> TailPair:
    z = _standard(fn, x)
    return both_tails((torch.ones_like(z).atan2(size_of(z)) / math.pi).log(), z < 0)


def cauchy_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    size = 1 / (math.pi * torch.where(log_p < log_q, log_p, log_q).exp()).tan()
    return fn.loc + fn.scale * torch.where(log_p < log_q, -size, size)


def half_cauchy(fn: Any, x: Tensor) -> TailPair:
    angle = torch.where(x < fn.scale, x / fn.scale, fn.scale / x).atan()
    return both_tails((2 / math.pi * angle).log(), x < fn.scale)


def half_cauchy_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.scale * (math.pi / 2 * log_p.exp()).sin() / (math.pi / 2 * log_q.exp()).sin()


def laplace(fn: Any, x: Tensor) -> TailPair:
    return symmetric_tails(-size_of(z := _standard(fn, x)), z)


def laplace_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.loc + fn.scale * torch.where(log_p < log_q, log_p + _LOG_2, -log_q - _LOG_2)


def exponential(fn: Any, x: Tensor) -> TailPair:
    return _of_survival(-fn.rate * x)


def exponential_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return -log_q / fn.rate


def uniform(fn: Any, x: Tensor) -> TailPair:
    is_lower = x - fn.low < fn.high - x
    share = torch.where(is_lower, x - fn.low, fn.high - x) / (fn.high - fn.low)
    return both_tails(share.log(), is_lower)


def uniform_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.low * log_q.exp() + fn.high * log_p.exp()


def gumbel(fn: Any, x: Tensor) -> TailPair:
    return tails_of_hazard(-_standard(fn, x))[::-1]


def gumbel_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.loc - fn.scale * log_hazard_of(log_q, log_p)


def weibull(fn: Any, x: Tensor) -> TailPair:
    return tails_of_hazard(fn.concentration * (x / fn.scale).log())


def weibull_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.scale * (log_hazard_of(log_p, log_q) / fn.concentration).exp()


def kumaraswamy(fn: Any, x: Tensor) -> TailPair:
    log_power = fn.concentration1 * x.log()
    return tails_of_hazard(fn.concentration0.log() + log_hazard_of(log_power, log1mexp(log_power)))


def kumaraswamy_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    log_power = tails_of_hazard(log_hazard_of(log_p, log_q) - fn.concentration0.log())[0]
    return (log_power / fn.concentration1).exp()


def pareto(fn: Any, x: Tensor) -> TailPair:
    return _of_survival(-fn.alpha * (x / fn.scale).log())


def pareto_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    return fn.scale * (-log_q / fn.alpha).exp()


def generalized_pareto(fn: Any, x: Tensor) -> TailPair:
    z = _standard(fn, x)
    t = fn.concentration * z
    safe = torch.where(is_small := t.abs() < 1e-5, 1.0, t)
    return _of_survival(-z * torch.where(is_small, 1 - t / 2 + t * t / 3, safe.log1p() / safe))


def generalized_pareto_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Any:
    t = -fn.concentration * log_q
    safe = torch.where(is_small := t.abs() < 1e-5, 1.0, t)
    ratio = torch.where(is_small, 1 + t / 2 + t * t / 6, safe.expm1() / safe)
    return fn.loc - fn.scale * log_q * ratio


def continuous_bernoulli(fn: Any, x: Tensor) -> TailPair:
    logits = fn._wide_logits()

    def log_mass(width: Tensor | float, rate: Tensor) -> Tensor:  # Of exp(rate * t) from t = 0.
        t = rate * width
        size = torch.where(is_small := t.abs() < 1e-4, 1.0, t.abs())
        exact = t.clamp(min=0) + log1mexp(-size) - size.log()
        return (width + 0 * t).log() + torch.where(is_small, t / 2 + t * t / 24, exact)

    below = log_mass(x, logits) - log_mass(1.0, logits)
    above = log_mass(1 - x, -logits) - log_mass(1.0, -logits)
    return both_tails(torch.where(below < above, below, above), below < above)


def gamma(fn: Any, x: Tensor) -> TailPair:
    return log_gamma_tails(fn.concentration, x.log() + fn.rate.log())


def inverse_gamma(fn: Any, x: Tensor) -> TailPair:
    return log_gamma_tails(fn.concentration, fn.rate.log() - x.log())[::-1]


def beta(fn: Any, x: Tensor) -> TailPair:
    return log_beta_tails(fn.concentration1, fn.concentration0, x.log(), (-x).log1p())


def fisher_snedecor(fn: Any, x: Tensor) -> TailPair:
    log_odds = (x * fn.df1 / fn.df2).log()
    return log_beta_tails(fn.df1 / 2, fn.df2 / 2, logsigmoid(log_odds), logsigmoid(-log_odds))


def student_t(fn: Any, x: Tensor) -> TailPair:
    z = _standard(fn, x)
    size = size_of(z) + 1e-100  # At 0 itself the gradient would be lost.
    return symmetric_tails(log_half_student_tails(fn.df, size)[1], z)


def bernoulli(fn: Any, x: Tensor) -> TailPair:
    log_p, log_q = fn._wide_log_chances()
    return log_q + 0 * x, log_p + 0 * x


def geometric(fn: Any, x: Tensor) -> TailPair:
    return _of_survival((x + 1) * fn._wide_log_chances()[1])


def poisson(fn: Any, x: Tensor) -> TailPair:
    below, above = log_gamma_tails(x + 1, fn.rate.clamp(min=_TINY).log())[::-1]
    return _unless_certain(below, above, fn.rate == 0)


def binomial(fn: Any, x: Tensor) -> TailPair:
    return _beta_count(x, (fn.total_count - x).clamp(min=1), *fn._wide_log_chances())


def negative_binomial(fn: Any, x: Tensor) -> TailPair:
    is_empty = fn.total_count == 0
    pair = _beta_count(x, fn.total_count.where(~is_empty, 1.0), *fn._wide_log_chances())
    return _unless_certain(*pair, is_empty)


def gamma_poisson(fn: Any, x: Tensor) -> TailPair:
    return _beta_count(x, fn.concentration, -fn.rate.log1p(), -fn.rate.reciprocal().log1p())


def _beta_count(x: Tensor, failures: Tensor, log_p: Tensor, log_q: Tensor) -> TailPair:
    """The tails of the number of successes before so many failures."""
    is_never, is_always = log_p == -math.inf, log_q == -math.inf
    log_p, log_q = (x.where(~(is_never | is_always), -_LOG_2) for x in (log_p, log_q))
    above, below = _unless_certain(*log_beta_tails(x + 1, failures, log_p, log_q), is_always)
    return _unless_certain(below, above, is_never)


def _unless_certain(first: Tensor, second: Tensor, is_certain: Tensor) -> TailPair:
    return first.where(~is_certain, 0.0), second.where(~is_certain, -math.inf)


def by_summation(fn: Any, x: Tensor) -> TailPair:
    """For a family with few values. It takes memory for all of them in each row."""
    most = int(torch.as_tensor(fn.support.upper_bound).max())
    dims = max(x.dim(), len(fn.batch_shape))
    values = torch.arange(most + 1, device=x.device).reshape(-1, *[1] * dims)
    log_probs = fn.log_prob(values).to(x.dtype)
    below, above = (
        safe_logsumexp(log_probs.where(side, -math.inf), 0) for side in (values <= x, values > x)
    )
    return both_tails(torch.where(below < above, below, above), below < above)
