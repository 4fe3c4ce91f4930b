"""Log densities that are small differences of large terms, and so are computed in float64.

With counts in the millions each term is near 1e8, where float32 cannot resolve whole numbers.
Every function takes the value first, and then the parameters.
"""

import math

import torch
from torch import Tensor

from ppl.distributions.numerics import (
    log1mexp,
    log_beta,
    log_multisets,
    log_power,
    log_probability,
    weigh,
)

_LOG_2 = math.log(2)


def poisson(k: Tensor, rate: Tensor) -> Tensor:
    return log_power(rate, k) - rate - (k + 1).lgamma()


def binomial(k: Tensor, n: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    log_choices = (n + 1).lgamma() - (k + 1).lgamma() - (n - k + 1).lgamma()
    return log_choices + weigh(k, log_p) + weigh((n - k).clamp(min=0), log_q)


def negative_binomial(k: Tensor, r: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    empty = r == 0  # All the mass is then at k = 0.
    log_choices = torch.where(
        empty & (k > 0), -math.inf, log_multisets(torch.where(empty, 1.0, r), k)
    )
    return log_choices + weigh(k, log_p) + r * log_q


def gamma_poisson(k: Tensor, concentration: Tensor, rate: Tensor) -> Tensor:
    log_powers = concentration * rate.reciprocal().log1p() + k * rate.log1p()
    return log_multisets(concentration, k) - log_powers


def beta_binomial(k: Tensor, a: Tensor, b: Tensor, n: Tensor) -> Tensor:
    log_prob = (
        log_multisets(a, k) + log_multisets(b, (n - k).clamp(min=0)) - log_multisets(a + b, n)
    )
    return torch.where(k <= n, log_prob, -math.inf)


def multinomial_from_logits(k: Tensor, logits: Tensor) -> Tensor:
    return _multinomial(k, logits.log_softmax(-1))


def multinomial_from_probs(k: Tensor, weights: Tensor) -> Tensor:
    return _multinomial(k, log_probability(weights / weights.sum(-1, keepdim=True)))


def _multinomial(k: Tensor, log_p: Tensor) -> Tensor:
    return (k.sum(-1) + 1).lgamma() + (weigh(k, log_p) - (k + 1).lgamma()).sum(-1)


def dirichlet_multinomial(k: Tensor, concentration: Tensor) -> Tensor:
    return log_multisets(concentration, k).sum(-1) - log_multisets(concentration.sum(-1), k.sum(-1))


def gamma(x: Tensor, concentration: Tensor, rate: Tensor) -> Tensor:
    log_normalizer = concentration.lgamma() - concentration * rate.log()
    return log_power(x, concentration - 1) - rate * x - log_normalizer


def inverse_gamma(x: Tensor, concentration: Tensor, rate: Tensor) -> Tensor:
    return (
        concentration * rate.log()
        - concentration.lgamma()
        - (concentration + 1) * x.log()
        - rate / x
    )


def beta(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return log_power(x, a - 1) + log_power(1 - x, b - 1) - log_beta(a, b)


def dirichlet(x: Tensor, concentration: Tensor) -> Tensor:
    terms = log_power(x, concentration - 1) - concentration.lgamma()
    return terms.sum(-1) + concentration.sum(-1).lgamma()


def rounded_dirichlet(x: Tensor, concentration: Tensor) -> Tensor:
    """For a value that rounding has moved off the simplex, where the density is very steep."""
    return dirichlet(x / x.detach().sum(-1, keepdim=True), concentration)


def fisher_snedecor(x: Tensor, df1: Tensor, df2: Tensor) -> Tensor:
    odds = x * df1 / df2
    log_powers = df1 * odds.log() - (df1 + df2) * odds.log1p()
    return log_powers / 2 - x.log() - log_beta(df1 / 2, df2 / 2)


def kumaraswamy(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (a * b).log() + log_power(x, a - 1) + log_power(-log_power(x, a).expm1(), b - 1)


def weibull(x: Tensor, scale: Tensor, concentration: Tensor) -> Tensor:
    log_hazard = concentration * (x / scale).log()
    return (concentration / x).log() + log_hazard - log_hazard.exp()


def pareto(x: Tensor, scale: Tensor, alpha: Tensor) -> Tensor:
    inside = x >= scale
    x = torch.where(inside, x, scale)
    return torch.where(inside, (alpha / x).log() - alpha * (x / scale).log(), -math.inf)


def generalized_pareto(x: Tensor, loc: Tensor, scale: Tensor, concentration: Tensor) -> Tensor:
    z = (x - loc) / scale
    t = concentration * z
    inside, small = (z >= 0) & (t > -1), t.abs() < 1e-3
    safe = torch.where(small | ~inside, 1.0, t)
    series = 1 + t * (-1 / 2 + t * (1 / 3 + t * (-1 / 4 + t / 5)))
    ratio = torch.where(small, series, safe.log1p() / safe)
    return torch.where(inside, -scale.log() - (1 + concentration) * z * ratio, -math.inf)


def continuous_bernoulli(x: Tensor, logits: Tensor) -> Tensor:
    small = logits.abs() < 1e-2
    size = torch.where(small, 1.0, logits.abs())
    series = logits**2 / 24 - logits**4 / 2880
    log_normalizer = torch.where(small, series, size / 2 + log1mexp(-size) - size.log())
    return logits * (x - 0.5) - log_normalizer


def von_mises(x: Tensor, loc: Tensor, concentration: Tensor) -> Tensor:
    log_normalizer = (2 * math.pi * torch.special.i0e(concentration)).log()
    return concentration * ((x - loc).cos() - 1) - log_normalizer


def student_t_peak(df: Tensor, size: int) -> Tensor:
    """The log density at the centre of a standard t distribution in ``size`` dimensions."""
    return ((df + size) / 2).lgamma() - (df / 2).lgamma() - size / 2 * (df * math.pi).log()


def lkj_cholesky(tril: Tensor, concentration: Tensor) -> Tensor:
    # Row i holds i free entries, whose squared length is Beta(i / 2, shape[i]).
    free = torch.arange(1, tril.shape[-1], dtype=tril.dtype, device=tril.device)
    shape = concentration.unsqueeze(-1) + (tril.shape[-1] - 1 - free) / 2
    log_normalizer = free / 2 * math.log(math.pi) + shape.lgamma() - (shape + free / 2).lgamma()
    return (2 * (shape - 1) * _log_diagonal(tril)[..., 1:] - log_normalizer).sum(-1)


def wishart(x: Tensor, df: Tensor, scale_tril: Tensor) -> Tensor:
    size = x.shape[-1]
    tril = torch.linalg.cholesky(x)
    whitened = torch.linalg.solve_triangular(scale_tril, tril, upper=False)
    log_ratio = _log_diagonal(whitened).sum(-1) - size * _LOG_2 / 2
    log_kernel = df * log_ratio - (size + 1) * _log_diagonal(tril).sum(-1)
    return log_kernel - whitened.square().sum((-2, -1)) / 2 - torch.mvlgamma(df / 2, size)


def _log_diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1).log()


def count_window(mean: Tensor, variance: Tensor) -> Tensor:
    """Evenly spaced counts along a new first dim, which stand for a binomial or a Poisson.

    Where they skip some, the chances form so smooth a bell that an average loses no digit.
    """
    mean, reach = mean.detach(), 10 * variance.detach().sqrt() + 30
    start = (mean - reach).floor().clamp(min=0)
    steps = torch.arange(256, dtype=mean.dtype, device=mean.device).reshape(-1, *[1] * mean.dim())
    return start + steps * (reach / 127).ceil()


def binomial_window(n: Tensor, log_p: Tensor, log_q: Tensor) -> tuple[Tensor, Tensor]:
    """The window of a binomial, and the log chance of each count in it."""
    counts = count_window(n * log_p.exp(), n * (log_p + log_q).exp())
    log_probs = binomial(counts.minimum(n), n, log_p, log_q)
    return counts, log_probs.where(counts <= n, -math.inf)
