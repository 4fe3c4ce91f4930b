"""Tails, quantiles, moments, entropies and draws in float32, at large and tiny parameters.

A line in ``FAMILIES`` gives a new family all of these. The oracle is SciPy at the same numbers.
"""

import itertools
import math
import warnings

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import ppl.distributions as dist

PLACES = [(1.0, 2.0), (-3e4, 1e3), (0.0, 1e-6)]
SIZES = [(2.0,), (1e-6,), (1e6,)]
SHAPES = [(2.5, 4.0), (0.05, 0.3), (3e5, 1e6), (2.0, 1e6)]

# For each family: SciPy's twin as a function of the same parameters, and the parameters to try.
FAMILIES = {
    "AsymmetricLaplace": (
        lambda m, s, k: stats.laplace_asymmetric(k, m, s),
        [(1.0, 2.0, 0.6), (0.0, 1.0, 300.0)],
    ),
    "Bernoulli": (stats.bernoulli, [(0.3,), (1e-12,)]),
    "Beta": (stats.beta, [*SHAPES, (3e6, 1e6)]),
    "BetaBinomial": (lambda a, b, n: stats.betabinom(n, a, b), [(2.0, 3.5, 9), (0.1, 40.0, 300)]),
    "Binomial": (stats.binom, [(12, 0.3), (10**7, 0.4), (10**7, 1e-7)]),
    "Cauchy": (stats.cauchy, PLACES),
    "Chi2": (stats.chi2, [(3.0,), (1e6,)]),
    "Exponential": (lambda r: stats.expon(scale=1 / r), SIZES),
    "FisherSnedecor": (stats.f, [(5.0, 11.0), (0.5, 0.7), (1e5, 2e5)]),
    "Gamma": (lambda a, r: stats.gamma(a, scale=1 / r), SHAPES),
    "GammaPoisson": (
        lambda a, r: stats.nbinom(a, r / (1 + r)),
        [(2.5, 0.5), (0.05, 1e-3), (1e6, 1e3)],
    ),
    "GeneralizedPareto": (
        lambda m, s, c: stats.genpareto(c, m, s),
        [(1.0, 2.0, -0.2), (0.0, 1.0, 1e-7), (0.0, 1.0, 0.4)],
    ),
    "Geometric": (lambda p: stats.geom(p, loc=-1), [(0.3,), (1e-5,)]),
    "Gumbel": (stats.gumbel_r, PLACES),
    "HalfCauchy": (lambda s: stats.halfcauchy(scale=s), SIZES),
    "HalfNormal": (lambda s: stats.halfnorm(scale=s), SIZES),
    "HalfStudentT": (lambda df, s: HalfT(a=0)(df, scale=s), [(5.0, 2.0), (0.7, 1.0)]),
    "InverseGamma": (
        lambda a, r: stats.invgamma(a, scale=r),
        [(5.0, 2.0), (0.3, 1e-3), (1e6, 3e6)],
    ),
    "Kumaraswamy": (stats.beta, [(2.5, 1.0), (1.0, 1e6), (1.0, 0.2), (1e4, 1.0)]),
    "Laplace": (stats.laplace, PLACES),
    "LogNormal": (
        lambda m, s: stats.lognorm(s, scale=math.exp(m)),
        [(1.0, 0.5), (-9.0, 4.0), (0.0, 1e-3)],
    ),
    "Logistic": (stats.logistic, PLACES),
    "NegativeBinomial": (
        lambda r, p: stats.nbinom(r, 1 - p),
        [(2.5, 0.6), (1e6, 1e-5), (0.1, 0.999)],
    ),
    "NegativeBinomial2": (
        lambda m, c: stats.nbinom(c, c / (c + m)),
        [(4.0, 2.5), (1e4, 0.5), (3.0, 1e6)],
    ),
    "Normal": (stats.norm, PLACES),
    "Pareto": (lambda s, a: stats.pareto(a, scale=s), [(2.0, 5.0), (1e-6, 0.5), (1.0, 1e3)]),
    "Poisson": (stats.poisson, [(3.5,), (1e-8,), (1e6,)]),
    "SkewLogistic": (
        lambda m, s, c: stats.genlogistic(c, m, s),
        [(1.0, 2.0, 0.3), (0.0, 1.0, 1e4)],
    ),
    "SkewNormal": (
        lambda m, s, a: stats.skewnorm(a, m, s),
        [(1.0, 2.0, 3.0), (0.0, 1.0, -40.0), (0.0, 1.0, 0.0)],
    ),
    "SoftLaplace": (stats.hypsecant, PLACES),
    "StudentT": (stats.t, [(5.0, 1.0, 2.0), (0.5, 0.0, 1.0), (1e6, 0.0, 1e-3)]),
    "TruncatedNormal": (
        lambda m, s, a, b: stats.truncnorm((a - m) / s, (b - m) / s, m, s),
        [(1.0, 2.0, 0.0, 7.0), (0.0, 1.0, 12.0, 13.0), (0.0, 1e2, 0.0, 1.0)],
    ),
    "Uniform": (lambda a, b: stats.uniform(a, b - a), [(2.0, 5.0), (0.0, 1e-6)]),
    "Weibull": (
        lambda s, k: stats.weibull_min(k, scale=s),
        [(2.0, 1.5), (2.0, 0.25), (1.0, 500.0)],
    ),
}
LEVELS = np.array([1e-9, 1e-4, 0.03, 0.4, 0.77, 0.999, 1 - 2**-20])


class HalfT(stats.rv_continuous):
    def _pdf(self, x, df):
        return 2 * stats.t.pdf(x, df)

    def _cdf(self, x, df):
        return stats.f.cdf(x**2, 1, df)

    def _sf(self, x, df):
        return 2 * stats.t.sf(x, df)

    def _ppf(self, p, df):
        return np.sqrt(stats.f.ppf(p, 1, df))

    def _stats(self, df):
        return (np.inf, np.inf, None, None) if df < 1 else (None,) * 4


@pytest.fixture(params=[(name, x) for name, (_, each) in FAMILIES.items() for x in each], ids=str)
def pair(request):
    name, parameters = request.param
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # SciPy's, at the ends of a support.
        yield (
            getattr(dist, name)(*parameters),
            FAMILIES[name][0](*(float(np.float32(x)) for x in parameters)),
        )


def points(oracle):
    x = torch.tensor(oracle.ppf(LEVELS), dtype=torch.float32)
    return x[x.isfinite()]


def test_tails(pair):
    fn, oracle = pair
    x = points(oracle)
    below, above = oracle.cdf(x.double()), oracle.sf(x.double())
    assert fn.cdf(x).dtype == fn.log_sf(x).dtype == torch.float32
    assert fn.cdf(x).numpy() == pytest.approx(below, rel=1e-4, abs=1e-37)
    assert fn.log_cdf(x).double().exp().numpy() == pytest.approx(below, rel=1e-4, abs=0)
    assert fn.log_sf(x).double().exp().numpy() == pytest.approx(above, rel=1e-4, abs=1e-15)


def test_outside_the_support(pair):
    fn, oracle = pair
    low, high = oracle.support()
    x = torch.tensor(
        [-math.inf, low - 1 - abs(low), high + 1 + abs(high), math.inf], dtype=torch.float32
    )
    assert fn.cdf(x).tolist() == [0, 0, 1, 1]
    assert fn.log_sf(x).tolist() == [0, 0, -math.inf, -math.inf]
    assert fn.cdf(torch.tensor(math.nan)).isnan() or fn.support.is_discrete


def test_quantiles(pair):
    fn, oracle = pair
    levels = torch.tensor([0, *LEVELS[1:], 1], dtype=torch.float32)
    expected = oracle.ppf(levels.double())
    expected[0], spread = oracle.support()[0], oracle.ppf(0.6) - oracle.ppf(0.4)
    assert fn.icdf(levels).numpy() == pytest.approx(expected, rel=2e-6, abs=1e-5 * spread + 1e-37)


@pytest.mark.parametrize("method", ["mean", "variance", "entropy"])
def test_moments_and_entropy(pair, method):
    fn, oracle = pair
    try:
        actual = fn.entropy() if method == "entropy" else getattr(fn, method)
    except NotImplementedError as error:
        assert f"{type(fn).__name__} has no {method}" in str(error)
        return
    if method == "entropy" and fn.support.is_discrete:
        expected = special.entr(
            oracle.pmf(np.arange(max(oracle.ppf(1e-15), 0), oracle.isf(1e-14) + 9))
        ).sum()
    elif method == "entropy" and isinstance(fn, dist.TruncatedNormal):  # SciPy's overflows.
        expected = oracle.expect(lambda x: -oracle.logpdf(x))
    else:
        expected = getattr(oracle, {"variance": "var"}.get(method, method))()
    assert actual.dtype == torch.float32
    if np.isfinite(expected):
        assert actual.item() == pytest.approx(expected, rel=2e-4, abs=1e-5 * (method != "variance"))
    else:
        assert not actual.isfinite()


def test_mode_is_no_lower_than_other_points(pair):
    fn, oracle = pair
    try:
        mode = fn.mode.double().item()
    except NotImplementedError as error:
        assert f"{type(fn).__name__} has no mode" in str(error)
        return
    log_density = oracle.logpmf if fn.support.is_discrete else oracle.logpdf
    others = log_density(oracle.ppf(np.linspace(0.01, 0.99, 25)))
    # A density that rises towards both ends has no one mode.
    assert math.isnan(mode) or log_density(mode) >= others.max() - 1e-3


def test_own_draws_have_a_finite_density(pair):
    fn, _ = pair
    assert fn.log_prob(fn([3000])).isfinite().all()


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_of_tails_and_quantiles(name):
    first, cls = FAMILIES[name][1][0], getattr(dist, name)
    leaves = [
        torch.tensor(float(x), dtype=torch.float64, requires_grad=type(x) is float) for x in first
    ]
    x = torch.tensor([-math.inf, *FAMILIES[name][0](*first).ppf([1e-3, 0.5, 0.99]), math.inf])

    def results(*parameters):
        fn = cls(*parameters)
        found = [fn.log_cdf(x), fn.log_sf(x), fn.icdf(torch.tensor([0.1, 0.5, 0.8]).double())]
        return [y.where(y.isfinite(), 0.0) for y in found[: 3 - fn.support.is_discrete]]

    assert torch.autograd.gradcheck(lambda *each: torch.cat(results(*each)), leaves, atol=1e-4)


def log_uniform(low, high):
    return st.floats(math.log(low), math.log(high)).map(math.exp)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(log_uniform(1e-3, 1e3), log_uniform(1e-30, 1e5))
def test_gamma_far_into_both_tails(a, x):
    fn = dist.Gamma(torch.tensor(a, dtype=torch.float64), 1.0)
    expected = [
        float(mpmath.log(mpmath.gammainc(a, *ends, regularized=True)))
        for ends in ((0, x), (x, mpmath.inf))
    ]
    assert [fn.log_cdf(x).item(), fn.log_sf(x).item()] == pytest.approx(
        expected, rel=1e-7, abs=1e-7
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(log_uniform(1e-2, 1e3), log_uniform(1e-2, 1e3), log_uniform(1e-30, 0.9))
def test_beta_far_into_the_tail(a, b, x):
    expected = float(mpmath.log(mpmath.betainc(a, b, 0, x, regularized=True)))
    fn = dist.Beta(torch.tensor(a, dtype=torch.float64), b)
    assert fn.log_cdf(x).item() == pytest.approx(expected, rel=1e-6, abs=1e-7)


def test_wrappers_and_mixtures_have_tails():
    x, levels = torch.tensor([-1.0, 0.0, 0.15, 2.0, 30.0]), torch.tensor([0.35, 0.5, 0.99])
    reciprocal = dist.transforms.PowerTransform(torch.tensor(-1.0))
    normals = dist.Normal(torch.tensor([0.0, 5.0]), 1.0)
    for fn, survival in [
        (dist.FoldedDistribution(dist.Normal(1.0, 2.0)), stats.foldnorm(0.5, scale=2).sf),
        (
            dist.TransformedDistribution(dist.Gamma(3.0, 2.0), reciprocal),
            stats.invgamma(3, scale=2).sf,
        ),
        (dist.ContinuousBernoulli(logits=-2.0).mask(True), stats.truncexpon(2, scale=0.5).sf),
        (dist.HurdleGamma(0.25, 3.0), lambda x: np.where(x < 0, 1, 0.75 * stats.gamma.sf(x, 3))),
        (
            dist.MixtureSameFamily(dist.Categorical(torch.tensor([0.3, 0.7])), normals),
            lambda x: 0.3 * stats.norm.sf(x) + 0.7 * stats.norm.sf(x, 5),
        ),
    ]:
        assert fn.log_sf(x).double().exp().numpy() == pytest.approx(
            survival(x.double().numpy()), rel=1e-4, abs=0
        )
        assert 1 - survival(fn.icdf(levels).double().numpy()) == pytest.approx(
            levels.numpy(), rel=1e-5
        )


def test_large_multinomials_and_dirichlets():
    for total, probs in [(10_000, [0.2, 0.3, 0.5]), (7, [0.0, 0.25, 0.75])]:
        expected = stats.multinomial(total, [p for p in probs if p]).entropy()
        assert dist.Multinomial(total, torch.tensor(probs)).entropy().item() == pytest.approx(
            expected, abs=1e-4
        )
    weights = [3e6, 1e6, 2e6]
    assert dist.Dirichlet(torch.tensor(weights)).entropy().item() == pytest.approx(
        stats.dirichlet(weights).entropy(), abs=1e-4
    )


def cases(names):
    return [(name, x) for name in names.split() for x in FAMILIES[name][1]]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "first",
    cases("Bernoulli Beta Binomial Cauchy Exponential Gamma Geometric Gumbel HalfNormal")
    + cases("InverseGamma Laplace LogNormal Normal Pareto Poisson Uniform"),
    ids=str,
)
def test_each_kl_against_an_integral(first):
    def both(name, parameters):
        return getattr(dist, name)(*parameters), FAMILIES[name][0](
            *(float(np.float32(x)) for x in parameters)
        )

    p, own = both(*first)
    nearby = (first[0], tuple(x if type(x) is int else x * (1 - 1e-3) for x in first[1]))
    for second in [first, nearby, *((name, each[0]) for name, (_, each) in FAMILIES.items())]:
        q, other = both(*second)
        try:
            actual = dist.kl_divergence(p, q).item()
        except NotImplementedError:
            continue
        if own.support()[0] < other.support()[0] or own.support()[1] > other.support()[1]:
            assert actual == math.inf, second
            continue
        if p.support.is_discrete:
            k = np.arange(max(own.ppf(1e-15), 0), min(own.isf(1e-14) + 9, own.support()[1] + 1))
            expected = (own.pmf(k) * (own.logpmf(k) - other.logpmf(k))).sum()
        else:
            t = np.linspace(-30, 30, 3001)  # The logit of the level.
            x = np.where(t < 0, own.ppf(special.expit(t)), own.isf(special.expit(-t)))
            expected = integrate.trapezoid(
                (own.logpdf(x) - other.logpdf(x)) * stats.logistic.pdf(t), t
            )
        if np.isfinite(expected) and np.isfinite(actual):
            assert actual == pytest.approx(expected, rel=2e-3, abs=1e-4), second
        else:  # The integral has overflowed or diverges.
            assert actual > (-1e-4 if not np.isfinite(expected) else 0) and not (
                expected < 1e3 and actual == math.inf
            ), second


def test_kl_gradient_with_an_impossible_category():
    logits = torch.tensor([0.0, 0.0, 1.0], requires_grad=True)
    q = dist.Categorical(logits=logits + torch.tensor([0.0, -math.inf, 0.0]))
    (dist.kl_divergence(q, dist.Categorical(torch.ones(3))) + 0 * q.entropy()).backward()
    slope = special.expit(1.0) * special.expit(-1.0)
    assert logits.grad.tolist() == pytest.approx([-slope, 0.0, slope], abs=1e-6)


@pytest.mark.parametrize("a, b", list(itertools.product([0.02, 2.0, 300.0, 1e6], repeat=2)))
def test_gradient_of_a_beta_draw_keeps_its_quantile(a, b):
    leaf = torch.full((60,), a, dtype=torch.float64, requires_grad=True)
    draws = dist.Beta(leaf, b).rsample()
    draws.sum().backward()
    x, step = draws.detach().numpy(), 1e-5 * min(a, a**0.5)
    expected = (
        (stats.beta.cdf(x, a - step, b) - stats.beta.cdf(x, a + step, b))
        / (2 * step)
        / stats.beta.pdf(x, a, b)
    )
    inside = (x > 1e-300) & (x < 1 - 1e-9)
    assert leaf.grad.numpy()[inside] == pytest.approx(expected[inside], rel=0.01, abs=0)


@pytest.mark.parametrize("a", [1e-2, 0.5, 9.0, 1e4, 1e7])
def test_gradient_of_a_gamma_draw_keeps_its_quantile(a):
    leaf = torch.full((60,), a, requires_grad=True)
    draws = dist.Gamma(leaf, 1.0).rsample()
    draws.sum().backward()
    x, step = draws.detach().double().numpy(), 1e-4 * min(a, a**0.5)
    expected = (
        (stats.gamma.cdf(x, a - step) - stats.gamma.cdf(x, a + step))
        / (2 * step)
        / stats.gamma.pdf(x, a)
    )
    assert leaf.grad.numpy()[x > 1e-37] == pytest.approx(expected[x > 1e-37], rel=0.01, abs=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: dist.Kumaraswamy(2.0, 0.2),
        lambda: dist.Kumaraswamy(0.01, 5.0),
        lambda: dist.LogNormal(0.0, 60.0),
        lambda: dist.InverseGamma(1e-3, 10.0),
        lambda: dist.Gamma(1e-3, 1e3),
        lambda: dist.StudentT(0.05),
        lambda: dist.FisherSnedecor(0.02, 0.02),
        lambda: dist.Weibull(1.0, 0.02),
        lambda: dist.Pareto(1.0, 0.02),
        lambda: dist.Dirichlet(torch.full((30,), 1e-3)),
        lambda: dist.LogisticNormal(torch.zeros(3), 30.0),
        lambda: dist.RelaxedBernoulli(0.01, 0.3),
        lambda: dist.RelaxedOneHotCategorical(0.01, torch.ones(50)),
        lambda: dist.LKJ(8, 0.1),
        lambda: dist.LKJ(20, 1.0),
        lambda: dist.LKJCholesky(8, 0.02),
        lambda: dist.Wishart(torch.tensor(5.0), torch.eye(5)),
        lambda: dist.TransformedDistribution(
            dist.Normal(0.0, 9.0), dist.transforms.TanhTransform()
        ),
        lambda: dist.TransformedDistribution(
            dist.Normal(0.0, 9.0),
            [dist.transforms.TanhTransform(), dist.transforms.AffineTransform(0.3, 0.7)],
        ),
    ],
)
def test_extreme_distributions_score_their_own_draws(build):
    fn = build()
    assert fn.log_prob(fn([2000])).isfinite().all()
