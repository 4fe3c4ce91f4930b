"""Each native sampler draws from the law that SciPy gives."""

import itertools

import numpy as np
import pytest
import torch
import torch.distributions as td
from scipy import special, stats

from ppl.compiler import jit
from ppl.ops.sampling import sample_indices

DRAWS = 100_000
SIGNIFICANCE = 1e-4

CONTINUOUS = [
    (td.Normal, (1.0, 2.0), stats.norm(1, 2)),
    (td.Uniform, (-1.0, 3.0), stats.uniform(-1, 4)),
    (td.Exponential, (2.0,), stats.expon(scale=0.5)),
    (td.Cauchy, (1.0, 2.0), stats.cauchy(1, 2)),
    (td.Laplace, (1.0, 2.0), stats.laplace(1, 2)),
    (td.Gamma, (0.2, 1.0), stats.gamma(0.2)),
    (td.Gamma, (1.0, 1.0), stats.gamma(1)),
    (td.Gamma, (300.0, 2.0), stats.gamma(300, scale=0.5)),
    (td.Beta, (0.6, 3.0), stats.beta(0.6, 3)),
    (td.StudentT, (3.0,), stats.t(3)),
]
DISCRETE = [
    (td.Bernoulli, (0.3,), stats.bernoulli(0.3)),
    (td.Geometric, (0.3,), stats.geom(0.3, loc=-1)),
    (td.Categorical, ([0.2, 0.0, 0.8],), stats.rv_discrete(values=([0, 1, 2], [0.2, 0, 0.8]))),
    *[(td.Poisson, (rate,), stats.poisson(rate)) for rate in (0.3, 9.0, 10.0, 4000.0)],
    *[
        (td.Binomial, (float(n), p), stats.binom(n, p))
        for n, p in ((1, 0.4), (12, 0.7), (21, 0.5), (5000, 0.001), (5000, 0.9))
    ],
]


def draw(family, parameters, dtype):
    sampler = jit(lambda *args: family(*args).sample((DRAWS,)), strict=True)
    return sampler(*(torch.tensor(parameter, dtype=dtype) for parameter in parameters)).numpy()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("family", "parameters", "law"), CONTINUOUS)
def test_continuous(family, parameters, law, dtype):
    assert stats.kstest(draw(family, parameters, dtype), law.cdf).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("family", "parameters", "law"), DISCRETE)
def test_discrete(family, parameters, law):
    counts = draw(family, parameters, torch.float32)
    # Spreading each count evenly over its step of the distribution function makes it uniform.
    spread = law.cdf(counts) - law.pmf(counts) * np.random.default_rng(0).random(DRAWS)
    assert law.pmf(counts).min() > 0
    assert stats.kstest(spread, "uniform").pvalue > SIGNIFICANCE


def test_dirichlet_marginals():
    shares = draw(td.Dirichlet, ([0.5, 2.0, 4.0],), torch.float32)
    for column, weight in zip(shares.T, (0.5, 2.0, 4.0), strict=True):
        assert stats.kstest(column, stats.beta(weight, 6.5 - weight).cdf).pvalue > SIGNIFICANCE


def test_randint_covers_its_range_evenly():
    counts = jit(lambda: torch.randint(-2, 5, (DRAWS,)), strict=True)().add(2).bincount()
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


def test_draws_are_independent_across_operators_and_calls():
    sampler = jit(lambda: torch.stack([torch.randn(DRAWS), torch.randn(DRAWS)]), strict=True)
    draws = torch.cat([sampler(), sampler()])
    series = torch.cat([draws[:, 1:], draws[:, :-1], draws[:, 1:].square()])
    assert (series.corrcoef() - torch.eye(12)).abs().max() < 5 / DRAWS**0.5


@pytest.mark.parametrize("sample", [lambda: torch.rand(5), lambda: torch.ones(9).multinomial(5)])
def test_seeding_repeats_the_draws(sample):
    sampler, runs = jit(sample), []
    for _ in range(2):
        torch.manual_seed(3)
        runs.append(torch.stack([sampler() for _ in range(3)]))
    assert sampler.report.compiled
    assert torch.equal(*runs)
    assert not torch.equal(runs[0][0], runs[0][1])


def test_every_ordered_minibatch_is_equally_likely():
    sampler = jit(lambda: sample_indices(5, 3), strict=True)
    batches = [tuple(sampler().tolist()) for _ in range(6000)]
    counts = [batches.count(batch) for batch in itertools.permutations(range(5), 3)]
    assert sum(counts) == len(batches)
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("size", "count"), [(10**12, 1000), (1000, 1000), (7, 1), (7, 0)])
def test_minibatch_has_distinct_rows(size, count):
    for batch in (sample_indices(size, count), jit(sample_indices, strict=True)(size, count)):
        assert len(set(batch.tolist())) == count
        assert all(0 <= row < size for row in batch.tolist())


QUANTILES = np.array([1e-6, 0.01, 0.3, 0.5, 0.8, 0.99, 1 - 1e-6])


def slope_of_quantiles(quantiles, parameter):
    step = 1e-5 * parameter
    return torch.tensor((quantiles(parameter + step) - quantiles(parameter - step)) / (2 * step))


@pytest.mark.parametrize("a", [0.1, 1.0, 7.5, 150.0, 1900.0, 1e6])
def test_gamma_draws_move_with_their_quantile(a):
    x = torch.tensor(special.gammaincinv(a, QUANTILES))
    actual = jit(torch._standard_gamma_grad, strict=True)(torch.full_like(x, a), x)
    expected = slope_of_quantiles(lambda a: special.gammaincinv(a, QUANTILES), a)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("a", "b"), [(0.3, 0.9), (1, 1), (2, 9), (40, 3), (3e3, 5e3), (1e4, 1)])
def test_beta_draws_move_with_their_quantile(a, b):
    x = torch.tensor(special.betaincinv(a, b, QUANTILES))
    args = x, torch.full_like(x, a), torch.full_like(x, a + b)
    actual = jit(torch._dirichlet_grad, strict=True)(*args) * (1 - x)
    expected = slope_of_quantiles(lambda a: special.betaincinv(a, b, QUANTILES), a)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-14)
