"""In float32, log_prob and its first two derivatives against mpmath at extreme parameters."""

import math

import mpmath as mp
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import exp, log
from mpmath import loggamma as lg
from scipy import special, stats

import ppl.distributions as dist

BIG = 5e6


def sigmoid(x):
    return 1 / (1 + exp(-x))


def power(x, k):
    return k * log(x) if k else 0


def binomial(k, n, p):
    return log(mp.binomial(n, k)) + power(p, k) + power(1 - p, n - k)


def negative_binomial(k, r, p):
    return lg(r + k) - lg(r) - lg(k + 1) + power(p, k) + r * log(1 - p)


def poisson(k, rate):
    return power(rate, k) - rate - lg(k + 1)


def gamma(x, a, b):
    return a * log(b) + (a - 1) * log(x) - b * x - lg(a)


def beta(x, a, b):
    return (a - 1) * log(x) + (b - 1) * log(1 - x) - log(mp.beta(a, b))


def beta_binomial(k, a, b, n=4_000_000):
    return log(mp.binomial(n, k) * mp.beta(a + k, b + n - k) / mp.beta(a, b))


def student_t(x, df, loc, scale):
    kernel = (1 + ((x - loc) / scale) ** 2 / df) ** (-(df + 1) / 2)
    return log(kernel / (scale * mp.sqrt(df) * mp.beta(0.5, df / 2)))


def relaxed_bernoulli(x, t, logit):
    odds = exp(logit)
    return log(t * odds * (x * (1 - x)) ** (-t - 1) / (odds * x**-t + (1 - x) ** -t) ** 2)


def pair(x, y):
    return torch.stack([x, torch.as_tensor(y, dtype=x.dtype)])


def by_logits(cls, *counts):
    return lambda logits: cls(*counts, logits=logits)


def one_step_walk(loc, scale):
    start, unit = dist.Normal(loc[None], scale).to_event(1), dist.Normal(torch.zeros(1), 1)
    return dist.GaussianHMM(start, torch.eye(1), unit.to_event(1), torch.eye(1), unit.to_event(1))


class Lifted:
    """Presents a distribution of vectors or matrices as one of a scalar."""

    def __init__(self, fn, lift):
        self.log_prob = lambda x: fn.log_prob(lift(x))


# Each row: the distribution, its log density, and points of the form (value, *parameters).
SWEEP = {
    "Normal": (
        dist.Normal,
        lambda x, m, s: log(mp.npdf(x, m, s)),
        [(BIG + 2, BIG, 3), (0, BIG, BIG), (1e-12, 0, 1e-12)],
    ),
    "LogNormal": (
        dist.LogNormal,
        lambda x, m, s: log(mp.npdf(log(x), m, s) / x),
        [(BIG, 15, 1), (1e-12, -27, 2)],
    ),
    "HalfNormal": (dist.HalfNormal, lambda x, s: log(2 * mp.npdf(x, 0, s)), [(0, BIG), (BIG, 1e3)]),
    "Cauchy": (dist.Cauchy, lambda x, m, s: student_t(x, 1, m, s), [(BIG, 0, 1e-3), (0, 0, BIG)]),
    "HalfCauchy": (
        dist.HalfCauchy,
        lambda x, s: log(2) + student_t(x, 1, 0, s),
        [(BIG, 1e-3), (0, BIG)],
    ),
    "Laplace": (dist.Laplace, lambda x, m, s: -abs(x - m) / s - log(2 * s), [(0, BIG, BIG)]),
    "Logistic": (
        dist.Logistic,
        lambda x, m, s: log(sigmoid((x - m) / s) * sigmoid((m - x) / s) / s),
        [(0, 0, 1), (-200, 0, 1), (200, 0, 1)],
    ),
    "Gumbel": (
        dist.Gumbel,
        lambda x, m, s: (m - x) / s - exp((m - x) / s) - log(s),
        [(BIG, BIG, 2), (300, 0, 1)],
    ),
    "Exponential": (dist.Exponential, lambda x, r: log(r) - r * x, [(1e-6, BIG), (BIG, 1e-12)]),
    "StudentT": (dist.StudentT, student_t, [(1, BIG, 0, 1), (BIG, 3, 0, 1), (0, 1e-3, 0, 1)]),
    "Gamma": (dist.Gamma, gamma, [(1, BIG, BIG), (1.001, BIG, BIG), (1e-12, 1e-3, 1)]),
    "Chi2": (dist.Chi2, lambda x, df: gamma(x, df / 2, 0.5), [(BIG + 999, BIG)]),
    "InverseGamma": (
        dist.InverseGamma,
        lambda x, a, b: gamma(1 / x, a, b) - 2 * log(x),
        [(1.001, BIG, BIG)],
    ),
    "Beta": (dist.Beta, beta, [(0.2501, BIG, 3 * BIG), (1e-7, 2, BIG), (1e-12, 0.5, 0.5)]),
    "FisherSnedecor": (
        dist.FisherSnedecor,
        lambda x, m, n: beta(m * x / (m * x + n), m / 2, n / 2) + log(m * n / (m * x + n) ** 2),
        [(1.001, BIG, BIG), (2, 3, BIG)],
    ),
    "Kumaraswamy": (
        dist.Kumaraswamy,
        lambda x, a, b: log(a * b * x ** (a - 1) * (1 - x**a) ** (b - 1)),
        [(1e-3, 2, BIG), (1 - 2**-22, BIG, 2)],
    ),
    "Weibull": (
        dist.Weibull,
        lambda x, s, k: log(k / s * (x / s) ** (k - 1)) - (x / s) ** k,
        [(3 - 2**-20, 3, BIG), (1, BIG, 9)],
    ),
    "Pareto": (dist.Pareto, lambda x, s, a: log(a * s**a / x ** (a + 1)), [(3 + 2**-20, 3, BIG)]),
    "GeneralizedPareto": (
        dist.GeneralizedPareto,
        lambda x, m, s, c: -log(s) - ((1 + 1 / c) * log(1 + c * (x - m) / s) if c else (x - m) / s),
        [(3, 0, 1, 0), (3, 0, 1, 1e-6), (BIG, 0, 1, 2)],
    ),
    "VonMises": (
        dist.VonMises,
        lambda x, m, k: k * mp.cos(x - m) - log(2 * mp.pi * mp.besseli(0, k)),
        [(1e-3, 0, BIG), (1, 0, 1e-9)],
    ),
    "TruncatedNormal": (
        lambda m, s: dist.TruncatedNormal(m, s, low=0.0),
        lambda x, m, s: log(mp.npdf(x, m, s) / mp.ncdf(m / s)),
        [(0.01, -100, 1), (BIG, BIG, 1)],
    ),
    "ContinuousBernoulli": (
        by_logits(dist.ContinuousBernoulli),
        lambda x, t: t * x + (log(t / mp.expm1(t)) if t else 0),
        [(0.3, 0), (0.3, 0.011), (0.99, 200), (0.1, -40)],
    ),
    "RelaxedBernoulli": (
        lambda t, logits: dist.RelaxedBernoulli(t, logits=logits),
        relaxed_bernoulli,
        [(0.3, 0.5, 0), (0.3, 0.5, 200)],
    ),
    "Poisson": (
        dist.Poisson,
        poisson,
        [(BIG, BIG), (BIG + 3000, BIG), (0, 0), (1, 1e-12), (0, BIG)],
    ),
    "Bernoulli": (
        dist.Bernoulli,
        lambda k, p: binomial(k, 1, p),
        [(1, 1e-12), (0, 1e-12), (0, 1e-30), (0, 0), (1, 1), (0, 1 - 2**-24)],
    ),
    "Bernoulli logits": (
        by_logits(dist.Bernoulli),
        lambda k, t: log(sigmoid((2 * k - 1) * t)),
        [(1, 0), (0, 0), (1, -200), (0, 200), (1, BIG)],
    ),
    "Binomial": (
        lambda p: dist.Binomial(BIG, p),
        lambda k, p: binomial(k, BIG, p),
        [(BIG / 4 + 900, 0.25), (1, 1e-12), (0, 0), (BIG, 1)],
    ),
    "Binomial logits": (
        by_logits(dist.Binomial, BIG),
        lambda k, t: binomial(k, BIG, sigmoid(t)),
        [(BIG / 2, 0), (1, -30), (BIG - 1, 20)],
    ),
    "Geometric": (
        dist.Geometric,
        lambda k, p: negative_binomial(k, 1, 1 - p),
        [(BIG, 1e-7), (3, 1e-12), (0, 1)],
    ),
    "Geometric logits": (
        by_logits(dist.Geometric),
        lambda k, t: negative_binomial(k, 1, sigmoid(-t)),
        [(2, 0), (2, 30), (BIG, -15)],
    ),
    "NegativeBinomial": (
        dist.NegativeBinomial,
        negative_binomial,
        [(BIG, BIG, 0.5), (3, BIG, 1e-6), (1, 2, 1e-12), (0, 2, 0)],
    ),
    "NegativeBinomial logits": (
        lambda r, t: dist.NegativeBinomial(r, logits=t),
        lambda k, r, t: negative_binomial(k, r, sigmoid(t)),
        [(BIG, BIG, 0), (BIG, 2, 15)],
    ),
    "GammaPoisson": (
        dist.GammaPoisson,
        lambda k, a, b: negative_binomial(k, a, 1 / (1 + b)),
        [(2**23, 512, 2**-14), (3, BIG, BIG)],
    ),
    "BetaBinomial": (
        lambda a, b: dist.BetaBinomial(a, b, 4_000_000),
        beta_binomial,
        [(1e6, BIG, 3 * BIG), (3, 0.5, 2)],
    ),
    "ZeroInflatedPoisson": (
        lambda r, g: dist.ZeroInflatedPoisson(r, gate=g),
        lambda k, r, g: log(g * (k == 0) + (1 - g) * exp(poisson(k, r))),
        [(BIG, BIG, 0.5), (0, BIG, 1e-12), (0, 0, 0.5), (0, 30, 1e-12)],
    ),
    "ZeroInflatedNegativeBinomial": (
        lambda r, t, g: dist.ZeroInflatedNegativeBinomial(r, logits=t, gate_logits=g),
        lambda k, r, t, g: log(
            sigmoid(g) * (k == 0) + sigmoid(-g) * exp(negative_binomial(k, r, sigmoid(t)))
        ),
        [(0, 2, 0, 0), (0, BIG, 0, -200), (BIG, BIG, 0, 30)],
    ),
    "Categorical": (
        lambda p: dist.Categorical(pair(p, 1)),
        lambda k, p: log((1 if k else p) / (1 + p)),
        [(0, 1e-12), (1, 0), (1, BIG)],
    ),
    "Categorical logits": (
        lambda t: dist.Categorical(logits=pair(t, BIG)),
        lambda k, t: log(sigmoid(BIG - t if k else t - BIG)),
        [(0, BIG), (0, BIG - 200), (1, 0)],
    ),
    "OrderedLogistic": (
        lambda t, c: dist.OrderedLogistic(t, pair(c, 1)),
        lambda k, t, c: log(
            sigmoid([c, 1, mp.inf][int(k)] - t) - sigmoid([-mp.inf, c, 1][int(k)] - t)
        ),
        [(0, 30, 0), (1, 30, 0), (1, -30, 0), (2, -100, 0), (1, 0, 0), (1, 0, 1 - 2**-20)],
    ),
    "Multinomial": (
        lambda p: Lifted(dist.Multinomial(int(BIG), pair(p, 1)), lambda k: pair(k, BIG - k)),
        lambda k, p: binomial(k, BIG, p / (1 + p)),
        [(BIG / 5, 0.25), (1, 1e-12), (0, 0)],
    ),
    "Dirichlet": (
        lambda a, b: Lifted(dist.Dirichlet(pair(a, b)), lambda x: pair(x, 1 - x)),
        beta,
        [(0.25, BIG, 3 * BIG), (0.2, BIG, 4 * BIG)],
    ),
    "DirichletMultinomial": (
        lambda a, b: Lifted(dist.DirichletMultinomial(pair(a, b), 4e6), lambda k: pair(k, 4e6 - k)),
        beta_binomial,
        [(1e6, BIG, 3 * BIG)],
    ),
    "MultivariateStudentT": (
        lambda df, m, s: Lifted(
            dist.MultivariateStudentT(df, m[None], s[None, None]), lambda x: x[None]
        ),
        student_t,
        [(1, BIG, 0, 2)],
    ),
    "Wishart": (
        lambda df, s: Lifted(dist.Wishart(df, s[None, None]), lambda x: x[None, None]),
        lambda x, df, s: gamma(x, df / 2, 1 / (2 * s)),
        [(4 * BIG + 9000, BIG, 4)],
    ),
    "AsymmetricLaplace": (
        dist.AsymmetricLaplace,
        lambda x, m, s, k: -abs(x - m) / (s * k if x < m else s / k) - log(s * k + s / k),
        [(0, BIG, BIG, 2), (1, 0, 1, BIG), (1, 0, BIG, 1e-3)],
    ),
    "Uniform": (dist.Uniform, lambda x, a, b: -log(b - a), [(BIG, BIG - 1, BIG + 1), (0, -1, BIG)]),
    "FoldedDistribution": (
        lambda m, s: dist.FoldedDistribution(dist.Normal(m, s)),
        lambda x, m, s: log(mp.npdf(x, m, s) + mp.npdf(-x, m, s)),
        [(BIG, BIG, 2), (0, 0, 1), (300, 0.5, 1)],
    ),
    "LogisticNormal": (
        lambda m, s: Lifted(dist.LogisticNormal(m, s), lambda x: pair(x, 1 - x)),
        lambda x, m, s: log(mp.npdf(log(x / (1 - x)), m, s) / (x * (1 - x))),
        [(0.5, 0, 1), (2**-20, -14, 1), (1 - 2**-20, 14, 1), (0.25, 0, BIG)],
    ),
    "MultivariateNormal": (
        lambda m, v: Lifted(
            dist.MultivariateNormal(pair(m, 0), pair(v, 1).diag()), lambda x: pair(x, 0)
        ),
        lambda x, m, v: log(mp.npdf(x, m, mp.sqrt(v)) * mp.npdf(0)),
        [(BIG + 2, BIG, 3), (0, BIG, BIG)],
    ),
    "LowRankMultivariateNormal": (
        lambda w, d: Lifted(
            dist.LowRankMultivariateNormal(torch.zeros(1), w[None, None], d[None]),
            lambda x: x[None],
        ),
        lambda x, w, d: log(mp.npdf(x, 0, mp.sqrt(w * w + d))),
        [(3000, 1000, 1), (1, 0, BIG), (BIG, BIG, BIG)],
    ),
    "MixtureSameFamily": (
        lambda p, r: dist.MixtureSameFamily(dist.Categorical(pair(p, 1)), dist.Poisson(pair(r, 1))),
        lambda k, p, r: log((p * exp(poisson(k, r)) + exp(poisson(k, 1))) / (1 + p)),
        [(BIG, 1e-12, BIG), (0, 1, 0), (1, BIG, 2)],
    ),
    "MaskedMixture": (
        lambda r: dist.MaskedMixture(torch.tensor(True), dist.Gamma(r, r), dist.Poisson(r)),
        poisson,
        [(BIG, BIG), (0, 1e-3)],
    ),
    "ZeroInflatedDistribution": (
        lambda a, g: dist.ZeroInflatedDistribution(dist.Gamma(a, a), gate_logits=g),
        lambda x, a, g: log(sigmoid(-g)) + gamma(x, a, a) if x else log(sigmoid(g)),
        [(1.001, BIG, 0), (0, 0.5, -200)],
    ),
    "OneHotCategorical": (
        lambda p: Lifted(dist.OneHotCategorical(pair(p, 1)), lambda k: pair(1 - k, k)),
        lambda k, p: log((1 if k else p) / (1 + p)),
        [(0, 1e-12), (1, 0), (1, BIG)],
    ),
    "Multinomial logits": (
        lambda t: Lifted(dist.Multinomial(int(BIG), logits=pair(t, 0)), lambda k: pair(k, BIG - k)),
        lambda k, t: binomial(k, BIG, sigmoid(t)),
        [(BIG / 2, 0), (1, -30)],
    ),
    "RelaxedOneHotCategorical": (
        lambda t, logit: Lifted(
            dist.RelaxedOneHotCategorical(t, logits=pair(logit, 0)), lambda x: pair(x, 1 - x)
        ),
        relaxed_bernoulli,
        [(0.25, 0.5, 0), (0.25, 0.5, 200)],
    ),
    "DiscreteHMM": (
        lambda t, r: Lifted(
            dist.DiscreteHMM(torch.zeros(2), pair(t, 0).expand(2, 2), dist.Poisson(pair(r, 1))),
            lambda k: k.expand(3),
        ),
        lambda k, t, r: 3 * log(sigmoid(t) * exp(poisson(k, r)) + sigmoid(-t) * exp(poisson(k, 1))),
        [(BIG, -200, BIG), (0, 0, 0)],
    ),
    "AffineBeta": (
        lambda a, b: dist.AffineBeta(a, b, 1.0, 2.0),
        lambda x, a, b: beta((x - 1) / 2, a, b) - log(2),
        [(2, BIG, BIG), (1.5, 0.5, 2)],
    ),
    "Censored": (
        lambda m, s: dist.Censored(dist.Normal(m, s), right=True),
        lambda x, m, s: log(mp.ncdf(-x, -m, s)),
        [(50, 0, 1), (-1, 0, 2)],
    ),
    "ExtendedBetaBinomial": (
        lambda a, b: dist.ExtendedBetaBinomial(a, b, 4_000_000),
        beta_binomial,
        [(2e6, 3, 2)],
    ),
    "ExtendedBinomial": (
        lambda p: dist.ExtendedBinomial(4_000_000, p),
        lambda k, p: binomial(k, 4_000_000, p),
        [(1e6, 0.25)],
    ),
    "GaussianRandomWalk": (
        lambda s: Lifted(dist.GaussianRandomWalk(s, 2), lambda x: pair(x, 3)),
        lambda x, s: log(mp.npdf(x, 0, s) * mp.npdf(3, x, s)),
        [(1, 2), (1e3, BIG)],
    ),
    "HalfStudentT": (
        dist.HalfStudentT,
        lambda x, df, s: student_t(x, df, 0, s) + log(2),
        [(1e6, 3, 2), (1, 40, 1)],
    ),
    "HurdleDistribution": (
        lambda t, r: dist.HurdleDistribution(dist.Poisson(r), gate_logits=t),
        lambda k, t, r: log(sigmoid(-t) / -mp.expm1(-r)) + poisson(k, r),
        [(BIG, -200, BIG), (1, 30, 0.1)],
    ),
    "HurdleGamma": (
        dist.HurdleGamma,
        lambda x, g, a, b: log(1 - g) + gamma(x, a, b),
        [(1, 0.25, BIG, BIG)],
    ),
    "HurdleLogNormal": (
        dist.HurdleLogNormal,
        lambda x, g, m, s: log((1 - g) * mp.npdf(log(x), m, s) / x),
        [(3, 0.25, 1, 2)],
    ),
    "HurdleNegativeBinomial2": (
        dist.HurdleNegativeBinomial2,
        lambda k, g, m, c: (
            log((1 - g) / (1 - (c / (c + m)) ** c)) + negative_binomial(k, c, m / (c + m))
        ),
        [(3, 0.25, 2, 0.5), (BIG, 0.5, BIG, 40)],
    ),
    "HurdlePoisson": (
        dist.HurdlePoisson,
        lambda k, g, r: log((1 - g) / -mp.expm1(-r)) + poisson(k, r),
        [(2, 0.25, 3)],
    ),
    "ICAR": (
        lambda s: Lifted(dist.ICAR([[0, 1], [1, 0]], s), lambda x: pair(x, -x)),
        lambda x, s: log(mp.npdf(2 * x, 0, s) * mp.sqrt(2)),
        [(1, 2), (1e3, BIG)],
    ),
    "LKJCorrCholesky": (
        lambda c: Lifted(
            dist.LKJCorrCholesky(2, c), lambda r: torch.tensor([[1, 0], [r, (1 - r * r).sqrt()]])
        ),
        lambda r, c: beta((r + 1) / 2, c, c) - log(2),
        [(0.5, 2)],
    ),
    "LogNormalNegativeBinomial": (
        lambda r, t: dist.LogNormalNegativeBinomial(r, t, 0.0),
        lambda k, r, t: negative_binomial(k, r, sigmoid(t)),
        [(3, 2, 0.5)],
    ),
    "NanMaskedNormal": (dist.NanMaskedNormal, lambda x, m, s: log(mp.npdf(x, m, s)), [(1, 0, BIG)]),
    "NegativeBinomial2": (
        dist.NegativeBinomial2,
        lambda k, m, c: negative_binomial(k, c, m / (c + m)),
        [(BIG, BIG, 3), (2, 3, BIG)],
    ),
    "OrderedProbit": (
        lambda m: dist.OrderedProbit(m, torch.tensor([0.0, 1.0])),
        lambda k, m: log(mp.ncdf(1, m) - mp.ncdf(0, m)),
        [(1, 0.3), (1, 40), (1, -12)],
    ),
    "SkewLogistic": (
        dist.SkewLogistic,
        lambda x, m, s, c: log(c / s * sigmoid((x - m) / s) ** c * sigmoid((m - x) / s)),
        [(200, 0, 1, 3), (-200, 0, 2, 0.5)],
    ),
    "SkewNormal": (
        dist.SkewNormal,
        lambda x, m, s, a: log(2 * mp.npdf(x, m, s) * mp.ncdf(a * (x - m) / s)),
        [(-9, 0, 1, 5), (2, 1, 3, -1)],
    ),
    "SoftLaplace": (
        dist.SoftLaplace,
        lambda x, m, s: -log(mp.pi * s * mp.cosh((x - m) / s)),
        [(200, 0, 1), (1, 1, 2)],
    ),
    "Truncated": (
        lambda m, s: dist.Truncated(dist.Normal(m, s), 40),
        lambda x, m, s: log(mp.npdf(x, m, s) / mp.ncdf(-40, -m, s)),
        [(40.5, 0, 1), (45, 50, 9)],
    ),
    "ZeroInflatedNegativeBinomial2": (
        lambda g, m, c: dist.ZeroInflatedNegativeBinomial2(m, c, gate=g),
        lambda k, g, m, c: log(g * (k == 0) + (1 - g) * exp(negative_binomial(k, c, m / (c + m)))),
        [(0, 0.25, 3, 2), (BIG, 0.5, BIG, 3)],
    ),
    "ZeroSumNormal": (
        lambda s: Lifted(dist.ZeroSumNormal(s, (2,)), lambda x: pair(x, -x)),
        lambda x, s: log(mp.npdf(x * mp.sqrt(2), 0, s)),
        [(1, 2), (1e3, BIG)],
    ),
    "IndependentHMM": (
        lambda m, s: Lifted(
            dist.IndependentHMM(one_step_walk(m, s).expand([1])), lambda x: x[None, None]
        ),
        lambda x, m, s: log(mp.npdf(x, m, mp.sqrt(s * s + 2))),
        [(1, 0, 3)],
    ),
    "ProjectedNormal": (
        lambda c: Lifted(dist.ProjectedNormal(pair(c, 0)), lambda x: pair(x, (1 - x * x).sqrt())),
        lambda x, c: log(
            mp.npdf(c * mp.sqrt(1 - x * x)) * (mp.npdf(c * x) + c * x * mp.ncdf(c * x))
        ),
        [(0.5, 2), (-1, 9)],
    ),
    "GaussianHMM": (
        lambda m, s: Lifted(one_step_walk(m, s), lambda x: x[None, None]),
        lambda x, m, s: log(mp.npdf(x, m, mp.sqrt(s * s + 2))),
        [(1e5 + 2, 1e5, 1), (1, 0, BIG)],
    ),
    "LKJ": (
        lambda c: Lifted(dist.LKJ(2, c), lambda r: torch.tensor([[1, r], [r, 1]])),
        lambda r, c: beta((r + 1) / 2, c, c) - log(2),
        [(0, BIG), (0.5, 2)],
    ),
    "LKJCholesky": (
        lambda c: Lifted(
            dist.LKJCholesky(2, c), lambda r: torch.tensor([[1, 0], [r, (1 - r * r).sqrt()]])
        ),
        lambda r, c: beta((r + 1) / 2, c, c) - log(2),
        [(0, BIG), (0.5, 2)],
    ),
}


@pytest.mark.parametrize(
    "name, point", [(name, point) for name, row in SWEEP.items() for point in row[2]], ids=str
)
@mp.workdps(80)
def test_log_prob_and_two_derivatives(name, point):
    make, exact, _ = SWEEP[name]
    value, *parameters = (torch.tensor(float(each)) for each in point)
    numbers = [mp.mpf(each.item()) for each in (value, *parameters)]
    log_prob = make(*(each.requires_grad_() for each in parameters)).log_prob(value)
    assert log_prob.dtype == torch.float32
    assert log_prob.item() == pytest.approx(float(exact(*numbers)), rel=1e-5, abs=1e-4)
    for index, parameter in enumerate(parameters, 1):

        def along(x, index=index):
            return mp.re(exact(*numbers[:index], x, *numbers[index + 1 :]))

        derivative = log_prob
        for order in (1, 2):
            if derivative.requires_grad:
                (derivative,) = torch.autograd.grad(
                    derivative, parameter, create_graph=True, materialize_grads=True
                )
            else:
                derivative = torch.zeros(())
            expected = float(mp.diff(along, numbers[index], order, h=mp.mpf(10) ** -22))
            slack = 1e-5 / max(1, abs(parameter.item())) ** (order - 1)
            assert derivative.item() == pytest.approx(expected, rel=1e-3, abs=slack), (index, order)


def test_sweep_covers_every_density():
    swept = tuple(getattr(dist, name.split()[0]) for name in SWEEP)
    classes = [each for each in vars(dist).values() if isinstance(each, type)]
    left = {c.__name__ for c in classes if issubclass(c, dist.Distribution) and c not in swept}
    without_a_formula = {"Delta", "Distribution", "Empirical", "ImproperUniform", "Unit"}
    wrappers = {"Independent", "ExpandedDistribution", "MaskedDistribution"}
    bases = {"TorchDistribution", "TransformedDistribution"}
    assert {name for name in left if "StraightThrough" not in name} == (
        without_a_formula | wrappers | bases
    )


@pytest.mark.parametrize("concentration", [1e-6, 0.39, 0.4, 3.0, 1e6])
def test_von_mises_draws(concentration):
    draws = dist.VonMises(torch.tensor(3.0).double(), concentration).sample([20000])
    assert draws.abs().max() <= math.pi
    offsets = (draws - 3 + math.pi) % (2 * math.pi) - math.pi
    assert stats.kstest(offsets, stats.vonmises(concentration).cdf).pvalue > 0.01


@pytest.mark.parametrize("total", [1e-4, 3e-3, 0.04])
def test_beta_draws_at_a_tiny_concentration(total):
    law, draws = stats.beta(total / 4, 3 * total / 4), dist.Beta(total / 4, 3 * total / 4)([20000])
    for edge in 1e-20, 0.01, 0.99:
        assert (draws < edge).double().mean().item() == pytest.approx(law.cdf(edge), abs=0.01)
    assert ((draws > 0) & (draws < 1)).all()


def test_log_prob_with_large_parameters():
    actual = [
        dist.Poisson(BIG).log_prob(torch.tensor(BIG)),
        dist.Binomial(BIG, 0.25).log_prob(torch.tensor(BIG / 4)),
        dist.GammaPoisson(512.0, 2.0**-14).log_prob(torch.tensor(2.0**23)),
        dist.Gamma(BIG, BIG).log_prob(torch.tensor(1.0)),
    ]
    expected = [
        stats.poisson.logpmf(BIG, BIG),
        stats.binom.logpmf(BIG / 4, int(BIG), 0.25),
        stats.nbinom.logpmf(2**23, 512, 1 / (1 + 2**14)),
        stats.gamma.logpdf(1.0, BIG, scale=1 / BIG),
    ]
    assert torch.stack(actual).tolist() == pytest.approx(expected, abs=1e-4)


def test_log_prob_of_rare_events():
    ordinal = dist.OrderedLogistic(torch.tensor(30.0), torch.tensor([0.0, 1.0]))
    assert dist.Bernoulli(1e-12).log_prob(torch.tensor(1.0)).item() == pytest.approx(
        math.log(1e-12)
    )
    assert ordinal.log_prob(torch.tensor(0)).item() == pytest.approx(special.log_expit(-30.0))


def test_poisson_gradient_with_zero_exposure():
    rate = torch.tensor(2.0, requires_grad=True)
    dist.Poisson(rate * torch.tensor([0.0, 1.0])).log_prob(torch.tensor([0, 3])).sum().backward()
    assert rate.grad.item() == pytest.approx(3 / 2 - 1)


@pytest.mark.parametrize(
    "fn, impossible, certain",
    [
        (dist.Bernoulli(0.0), 1, 0),
        (dist.Bernoulli(1.0), 0, 1),
        (dist.Binomial(3, 1.0), 2, 3),
        (dist.Binomial(3, logits=-math.inf), 1, 0),
        (dist.Categorical(torch.tensor([0.0, 1.0])), 0, 1),
        (dist.Geometric(1.0), 1, 0),
        (dist.NegativeBinomial(0.0, 0.5), 1, 0),
        (dist.Poisson(0.0), 1, 0),
        (dist.ZeroInflatedPoisson(2.0, gate=1.0), 1, 0),
    ],
)
def test_constant_certainty_is_exact(fn, impossible, certain):
    assert fn.log_prob(torch.tensor([impossible, certain])).tolist() == [-math.inf, 0.0]


def test_saturated_sigmoid_keeps_loss_and_gradient_finite():
    logits = torch.tensor([40.0, -200.0, 0.0], requires_grad=True)
    log_prob = dist.Bernoulli(logits.sigmoid()).log_prob(torch.tensor([0.0, 1.0, 1.0]))
    log_prob.sum().backward()
    assert log_prob.isfinite().all()
    assert logits.grad.tolist() == [0.0, 0.0, 0.5]


def test_uniform_includes_both_ends():
    assert dist.Uniform(0.0, 2.0).log_prob(torch.tensor([0.0, 2.0])).exp().tolist() == [0.5, 0.5]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(1, 2**24), st.floats(2**-30, 1 - 2**-10, width=32), st.floats(0.01, 0.99))
def test_binomial_matches_scipy_everywhere(count, chance, level):
    value = stats.binom.ppf(level, count, chance)
    actual = dist.Binomial(count, chance).log_prob(torch.tensor(int(value)))
    assert actual.item() == pytest.approx(stats.binom.logpmf(value, count, chance), abs=1e-4)
