"""Every distribution of scalars against SciPy: density, moments, sampler and shapes."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy import integrate, stats

import ppl.distributions as dist

CASES = {
    "AsymmetricLaplace": ((1.0, 2.0, 0.6), stats.laplace_asymmetric(0.6, 1, 2)),
    "Bernoulli": ((0.3,), stats.bernoulli(0.3)),
    "Beta": ((2.0, 3.5), stats.beta(2, 3.5)),
    "BetaBinomial": ((2.0, 3.5, 9), stats.betabinom(9, 2, 3.5)),
    "Binomial": ((12, 0.3), stats.binom(12, 0.3)),
    "Cauchy": ((1.0, 2.0), stats.cauchy(1, 2)),
    "Chi2": ((3.0,), stats.chi2(3)),
    "ContinuousBernoulli": ((1 / (1 + math.e**2),), stats.truncexpon(2, scale=0.5)),
    "Exponential": ((2.0,), stats.expon(scale=0.5)),
    "FisherSnedecor": ((5.0, 11.0), stats.f(5, 11)),
    "Gamma": ((2.5, 4.0), stats.gamma(2.5, scale=0.25)),
    "GammaPoisson": ((2.5, 0.5), stats.nbinom(2.5, 1 / 3)),
    "GeneralizedPareto": ((1.0, 2.0, -0.2), stats.genpareto(-0.2, 1, 2)),
    "Geometric": ((0.3,), stats.geom(0.3, loc=-1)),
    "Gumbel": ((300.0, 2.0), stats.gumbel_r(300, 2)),
    "HalfCauchy": ((2.0,), stats.halfcauchy(scale=2)),
    "HalfNormal": ((2.0,), stats.halfnorm(scale=2)),
    "InverseGamma": ((5.0, 2.0), stats.invgamma(5, scale=2)),
    "Kumaraswamy": ((2.5, 1.0), stats.beta(2.5, 1)),
    "Laplace": ((1.0, 2.0), stats.laplace(1, 2)),
    "LogNormal": ((1.0, 0.5), stats.lognorm(0.5, scale=math.e)),
    "Logistic": ((1.0, 2.0), stats.logistic(1, 2)),
    "NegativeBinomial": ((2.5, 0.6), stats.nbinom(2.5, 0.4)),
    "Normal": ((1.0, 2.0), stats.norm(1, 2)),
    "Pareto": ((2.0, 5.0), stats.pareto(5, scale=2)),
    "Poisson": ((3.5,), stats.poisson(3.5)),
    "StudentT": ((5.0, 1.0, 2.0), stats.t(5, 1, 2)),
    "TruncatedNormal": ((1.0, 2.0, 0.0, 7.0), stats.truncnorm(-0.5, 3, 1, 2)),
    "Uniform": ((2.0, 5.0), stats.uniform(2, 3)),
    "VonMises": ((0.0, 2.0), stats.vonmises(2)),
    "Weibull": ((2.0, 1.5), stats.weibull_min(1.5, scale=2)),
}
each_family = pytest.mark.parametrize("name", CASES)


def log_density(oracle, x):
    return oracle.logpmf(x) if hasattr(oracle, "logpmf") else oracle.logpdf(x)


def assert_drawn_from(draws, cdf):
    draws = np.sort(draws.detach().double().numpy().ravel())
    points = draws[:: len(draws) // 25]
    observed = np.searchsorted(draws, points, side="right") / len(draws)
    assert np.abs(observed - cdf(points)).max() < 2 / math.sqrt(len(draws))


@each_family
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_density(name, dtype):
    parameters, oracle = CASES[name]
    fn = getattr(dist, name)(*(torch.tensor(each, dtype=dtype) for each in parameters))
    value = torch.tensor(oracle.ppf([0.01, 0.3, 0.6, 0.99]), dtype=dtype)
    actual = fn.log_prob(value)
    assert actual.dtype == fn().dtype == dtype
    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    assert actual.numpy() == pytest.approx(log_density(oracle, value.double()), abs=tolerance)


@each_family
def test_sampler_after_expansion(name):
    parameters, oracle = CASES[name]
    draws = getattr(dist, name)(*parameters).expand([50]).expand_by([4])([100])
    assert draws.shape == (100, 4, 50)
    assert_drawn_from(draws, oracle.cdf)


@pytest.mark.parametrize("name", sorted(set(CASES) - {"Cauchy", "HalfCauchy", "VonMises"}))
def test_moments(name):
    parameters, oracle = CASES[name]
    fn = getattr(dist, name)(*parameters).expand([2])
    assert fn.mean.tolist() == pytest.approx([oracle.mean()] * 2, rel=1e-4)
    assert fn.variance.tolist() == pytest.approx([oracle.var()] * 2, rel=1e-4)


@each_family
def test_expansion_and_copy_keep_class_and_density(name):
    parameters, oracle = CASES[name]
    cls = getattr(dist, name)
    fn = copy.deepcopy(cls(*parameters).expand([2, 3]))
    assert type(fn) is cls
    assert repr(fn).startswith(name)
    value = oracle.ppf(0.4)
    expected = np.full((2, 3), log_density(oracle, value))
    assert fn.log_prob(torch.tensor(float(value))).numpy() == pytest.approx(expected, abs=1e-4)


@each_family
@pytest.mark.parametrize("padding", [math.nan, -1e9, math.inf])
def test_masked_padding_changes_neither_density_nor_gradient(name, padding):
    parameters, oracle = CASES[name]
    leaves = [torch.tensor(each, requires_grad=isinstance(each, float)) for each in parameters]
    fn, good = getattr(dist, name)(*leaves), float(oracle.ppf(0.4))
    actual = fn.mask(torch.tensor([True, False])).log_prob(torch.tensor([good, padding]))
    expected = fn.log_prob(torch.tensor(good))
    assert actual.tolist() == pytest.approx([expected.item(), 0.0])
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    gradients = (
        torch.autograd.grad(x.sum(), leaves, retain_graph=True) for x in (actual, expected)
    )
    torch.testing.assert_close(*gradients)


@each_family
def test_validation_follows_the_switch_and_not_torch(name, monkeypatch):
    parameters, _ = CASES[name]
    cls, broken = getattr(dist, name), (*parameters[:-1], math.nan)
    with dist.validation_enabled(True):
        monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)
        with pytest.raises(ValueError, match=f"parameter .* of {name}"):
            cls(*broken)
        fn = cls(*parameters).expand([2])
        with pytest.raises(ValueError, match="support"):
            fn.log_prob(torch.tensor(math.nan))
        cls(*broken, validate_args=False).expand([2]).log_prob(torch.tensor(math.nan))
    with dist.validation_enabled(False):
        monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
        cls(*broken)
        fn.log_prob(torch.tensor(math.nan))
        with pytest.raises(ValueError, match="support"):
            cls(*parameters, validate_args=True).expand([2]).log_prob(torch.tensor(math.nan))


@pytest.mark.parametrize("name", [name for name in CASES if hasattr(CASES[name][1], "logpmf")])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_counts_may_be_integers_or_bools(name, dtype):
    parameters, oracle = CASES[name]
    actual = getattr(dist, name)(*parameters).log_prob(torch.tensor([1, 0], dtype=dtype))
    assert actual.dtype == torch.float32
    assert actual.tolist() == pytest.approx(oracle.logpmf([1, 0]), abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float64])
def test_bernoulli_logits_take_any_dtype(dtype):
    actual = dist.Bernoulli(logits=math.log(3)).log_prob(torch.tensor([1, 0], dtype=dtype))
    assert actual.exp().tolist() == pytest.approx([0.75, 0.25])


def test_bernoulli_scores_grey_pixels_without_validation():
    for fn in (dist.Bernoulli(0.75, None, False), dist.Bernoulli(None, math.log(3), False)):
        expected = 0.4 * math.log(0.75) + 0.6 * math.log(0.25)
        assert fn.log_prob(torch.tensor(0.4)).item() == pytest.approx(expected)


def test_integer_parameter_does_not_truncate_the_others():
    assert dist.Normal(torch.tensor([1, 2]), 0.5).scale.tolist() == [0.5, 0.5]
    assert dist.Binomial(torch.tensor([4]), 0.5).mean.tolist() == [2.0]
    assert dist.Normal(np.array([1.0, 2.0]), np.float32(0.5)).batch_shape == (2,)


def test_bad_parameters_are_named():
    with pytest.raises(ValueError, match=r"scale of Normal.*1 of 3 entries, first -2.0 at index"):
        dist.Normal(0.0, torch.tensor([1.0, -2.0, 3.0]))
    with pytest.raises(ValueError, match="scale of Normal must be a tensor or a number"):
        dist.Normal(0.0, None)
    with pytest.raises(ValueError, match="exactly one of probs, logits"):
        dist.Bernoulli()


@pytest.mark.parametrize(
    "low, high",
    [(None, None), (0.5, None), (None, -1.0), (9.0, 10.0), (-61.0, -60.0), (45.0, None)],
)
def test_truncated_normal_in_the_tails(low, high):
    oracle = stats.truncnorm(-np.inf if low is None else low, np.inf if high is None else high)
    fn = dist.TruncatedNormal(0.0, 1.0, low=low, high=high)
    draws = fn([5000])
    assert_drawn_from(draws, oracle.cdf)
    points = draws[:5]
    assert fn.log_prob(points).tolist() == pytest.approx(oracle.logpdf(points.double()), abs=1e-4)
    assert fn.cdf(points).tolist() == pytest.approx(oracle.cdf(points.double()), abs=1e-5)
    assert fn.mean.item() == pytest.approx(oracle.mean(), abs=1e-5)
    assert fn.support.check(dist.biject_to(fn.support)(torch.randn(9))).all()


@pytest.mark.parametrize("high", [3.0, math.inf])
def test_truncated_normal_gradients(high):
    def quantile_and_density(loc, scale, low):
        fn = dist.TruncatedNormal(loc, scale, low, torch.tensor(high).double())
        value = fn.icdf(torch.tensor([0.1, 0.8]).double())
        return value, fn.log_prob(value)

    inputs = torch.tensor([0.2, 1.5, 1.0]).double().requires_grad_().unbind()
    assert torch.autograd.gradcheck(quantile_and_density, inputs)


@pytest.mark.parametrize("name", ["Logistic", "AsymmetricLaplace", "TruncatedNormal"])
def test_cdf_and_quantiles(name):
    parameters, oracle = CASES[name]
    fn, levels = getattr(dist, name)(*parameters), torch.tensor([0.05, 0.5, 0.9])
    assert fn.icdf(levels).tolist() == pytest.approx(oracle.ppf(levels), abs=1e-5)
    assert fn.cdf(fn.icdf(levels)).tolist() == pytest.approx(levels.tolist(), abs=1e-5)


def test_folded_normal():
    fn, oracle = dist.FoldedDistribution(dist.Normal(1.0, 2.0)), stats.foldnorm(0.5, scale=2)
    value = torch.tensor([0.0, 1.0, 90.0])
    expected = np.logaddexp(stats.norm.logpdf(value, 1, 2), stats.norm.logpdf(-value, 1, 2))
    assert fn.log_prob(value).tolist() == pytest.approx(expected)
    assert_drawn_from(fn.expand([5000])(), oracle.cdf)


@pytest.mark.parametrize(
    "fn",
    [
        dist.RelaxedBernoulli(2.0, 0.3),
        dist.ContinuousBernoulli(logits=30.0),
        dist.ContinuousBernoulli(0.5),
        dist.Kumaraswamy(2.0, 3.0),
    ],
)
def test_sampler_follows_integrated_density(fn):
    def density(x):
        return fn.log_prob(torch.tensor(x)).exp().item()

    assert_drawn_from(
        fn([4000]), np.vectorize(lambda x: integrate.quad(density, 0, x, epsabs=1e-4)[0])
    )


@pytest.mark.parametrize("name", [name for name in CASES if hasattr(torch.distributions, name)])
def test_entropy_cdf_and_kl_equal_those_of_the_torch_class(name):
    parameters, oracle = CASES[name]
    value = torch.tensor(float(oracle.ppf(0.4)))
    parameters = [torch.tensor(each) for each in parameters]
    ours = getattr(dist, name)(*parameters).expand([2])
    theirs = getattr(torch.distributions, name)(*parameters).expand([2])
    for method in (
        lambda fn: fn.entropy(),
        lambda fn: fn.mode,
        lambda fn: fn.cdf(value),
        lambda fn: fn.enumerate_support(),
        lambda fn: dist.kl_divergence(fn, fn),
        lambda fn: dist.kl_divergence(fn, dist.Normal(0.0, 1.0)),
    ):
        try:
            expected = method(theirs)
        except NotImplementedError:
            continue
        if not expected.isnan().any():  # Where torch has no answer, we may have one.
            torch.testing.assert_close(method(ours), expected)
