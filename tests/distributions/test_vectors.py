"""Distributions of categories, vectors and matrices, and mixtures."""

import math

import numpy as np
import pytest
import torch
import torch.distributions as td
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from scipy import special, stats
from torch.testing import assert_close

import ppl.distributions as dist
from ppl.distributions import constraints
from ppl.distributions.util import broadcast_shape, sum_leftmost, sum_rightmost

LOC = torch.tensor([1.0, -2.0, 0.5])
COV = torch.tensor([[2.0, 0.5, 0.1], [0.5, 1.0, -0.3], [0.1, -0.3, 1.5]])
PROBS = torch.tensor([0.2, 0.5, 0.3])
VECTORS = {
    "covariance": (dist.MultivariateNormal(LOC, COV), stats.multivariate_normal(LOC, COV)),
    "precision": (
        dist.MultivariateNormal(LOC, precision_matrix=COV.inverse()),
        stats.multivariate_normal(LOC, COV),
    ),
    "t": (
        dist.MultivariateStudentT(7.0, LOC, torch.linalg.cholesky(COV)),
        stats.multivariate_t(LOC, COV, df=7),
    ),
    "wishart": (dist.Wishart(6.0, COV), stats.wishart(6, COV)),
    "multinomial": (dist.Multinomial(9, PROBS), stats.multinomial(9, [0.2, 0.5, 0.3])),
    "one hot": (dist.OneHotCategorical(PROBS), stats.multinomial(1, [0.2, 0.5, 0.3])),
}


def test_every_torch_distribution_is_extended():
    for name in td.__all__:
        cls = getattr(td, name)
        if (
            isinstance(cls, type)
            and issubclass(cls, td.Distribution)
            and name not in ("Distribution", "ExponentialFamily")
        ):
            assert issubclass(getattr(dist, name), cls)
            assert issubclass(getattr(dist, name), dist.TorchDistribution)


@pytest.mark.parametrize("name", VECTORS)
def test_density_and_sampler(name):
    fn, oracle = VECTORS[name]
    draws = fn.expand([2])([2000]).flatten(0, 1)
    score = oracle.logpmf if fn.support.is_discrete else oracle.logpdf
    expected = [float(score(draw.double().numpy())) for draw in draws[:5]]
    assert fn.log_prob(draws[:5]).tolist() == pytest.approx(expected, abs=1e-3)
    direction = np.arange(1.0, draws[0].numel() + 1)
    ours, theirs = (
        np.reshape(x, (4000, -1)) @ direction
        for x in (draws.numpy(), oracle.rvs(size=4000, random_state=0))
    )
    assert stats.ks_2samp(ours, theirs, method="asymp").pvalue > 0.001
    assert_close(draws.var(0), fn.variance, rtol=0.15, atol=0)


def test_covariance_errors_name_the_matrix():
    with pytest.raises(ValueError, match=r"covariance_matrix .* positive definite"):
        dist.MultivariateNormal(LOC, -COV)
    with pytest.raises(ValueError, match=r"\(2,\) and \(3, 3\)"):
        dist.MultivariateNormal(LOC[:2], COV)


def test_dirichlet_multinomial_with_unequal_totals():
    totals, concentration = [4, 1_000_000], [1.0, 2.0, 0.5]
    fn = dist.DirichletMultinomial(torch.tensor(concentration), torch.tensor(totals))
    draws = fn([4000])
    assert (draws.sum(-1) == torch.tensor(totals)).all()
    oracle = stats.dirichlet_multinomial(concentration, totals)
    assert fn.log_prob(draws[0]).tolist() == pytest.approx(
        oracle.logpmf(draws[0].double().numpy()), abs=1e-4
    )
    for actual in (fn.mean, draws.mean(0)):
        assert actual.numpy() == pytest.approx(oracle.mean(), rel=0.06)
    for actual in (fn.variance, draws.var(0)):
        assert actual.numpy() == pytest.approx(oracle.var(), rel=0.12)


@pytest.mark.parametrize("concentration", [0.8, 3.0])
def test_lkj_correlations_have_beta_marginals(concentration):
    draws = dist.LKJ(4, concentration)([3000])
    marginal = stats.beta(concentration + 1, concentration + 1, loc=-1, scale=2)
    for row, column in torch.tril_indices(4, 4, -1).T:
        assert stats.kstest(draws[:, row, column], marginal.cdf).pvalue > 0.001


def test_lkj_density():
    fn = dist.LKJ(3, 1.0)  # Correlation matrices of size 3 fill a volume of pi ** 2 / 2.
    assert fn.log_prob(fn([3])).tolist() == pytest.approx([-math.log(math.pi**2 / 2)] * 3, abs=1e-3)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    mutually_broadcastable_shapes(num_shapes=3, min_side=0, max_side=3, max_dims=3), st.booleans()
)
def test_categorical_broadcasts_like_torch(shapes, is_logits):
    rows, extra, value_shape = shapes.input_shapes
    assert broadcast_shape(rows, extra, value_shape) == shapes.result_shape
    parameter = {"logits" if is_logits else "probs": torch.rand((*rows, 4)) + 0.1}
    batch_shape, value = broadcast_shape(rows, extra), torch.randint(4, value_shape)
    expected = td.Categorical(**parameter, validate_args=False).expand(batch_shape).log_prob(value)
    assert_close(dist.Categorical(**parameter).expand(batch_shape).log_prob(value), expected)


@pytest.mark.parametrize("value", [torch.tensor(3), torch.tensor(-1), torch.tensor(0.5)])
def test_categorical_refuses_other_values(value):
    with pytest.raises(ValueError, match="support"):
        dist.Categorical(PROBS).log_prob(value)


def test_ordered_logistic():
    cutpoints, predictor = torch.tensor([-1.0, 0.5, 2.0]), torch.tensor([0.0, 1.5])
    fn = dist.OrderedLogistic(predictor, cutpoints).expand([3, 2])
    expected = np.diff(special.expit((cutpoints - predictor[:, None]).numpy()), prepend=0, append=1)
    assert fn.log_prob(fn.enumerate_support()).exp()[:, 0].T.numpy() == pytest.approx(
        expected, abs=1e-6
    )
    with pytest.raises(ValueError, match="cutpoints"):
        dist.OrderedLogistic(predictor, cutpoints.flip(0))


@pytest.mark.parametrize(
    "fn, base",
    [
        (dist.ZeroInflatedPoisson(3.0, gate=0.25), stats.poisson(3)),
        (
            dist.ZeroInflatedNegativeBinomial(2.0, probs=0.6, gate_logits=-math.log(3)),
            stats.nbinom(2, 0.4),
        ),
        (dist.ZeroInflatedDistribution(dist.Binomial(60, 0.05), gate=0.25), stats.binom(60, 0.05)),
    ],
)
def test_zero_inflated_counts(fn, base):
    counts = np.arange(60)
    pmf = 0.25 * (counts == 0) + 0.75 * base.pmf(counts)
    assert fn.log_prob(torch.tensor(counts)).exp().numpy() == pytest.approx(pmf, abs=1e-6)
    assert fn.mean.item() == pytest.approx(pmf @ counts, rel=1e-4)
    assert fn.variance.item() == pytest.approx(pmf @ counts**2 - (pmf @ counts) ** 2, rel=1e-4)
    frequencies = np.bincount(fn.expand([20_000])().long(), minlength=60) / 20_000
    assert frequencies == pytest.approx(pmf, abs=0.012)


def test_zero_inflated_continuous_base_adds_no_density_to_the_atom():
    fn = dist.ZeroInflatedDistribution(dist.Gamma(0.5, 1.0), gate=0.25)
    expected = [0.25, 0.75 * stats.gamma.pdf(2, 0.5)]
    assert fn.log_prob(torch.tensor([0.0, 2.0])).exp().tolist() == pytest.approx(expected)


def test_mixture_with_batched_weights():
    weights = torch.tensor([[1.0, 0.0], [0.25, 0.75]])
    fn = dist.MixtureSameFamily(
        dist.Categorical(weights), dist.Normal(torch.tensor([0.0, 8.0]), 1.0)
    )
    assert fn([4000]).mean(0).tolist() == pytest.approx([0.0, 6.0], abs=0.2)
    expected = weights.numpy() @ stats.norm.pdf(5.0, [0, 8])
    assert fn.log_prob(torch.tensor(5.0)).exp().tolist() == pytest.approx(expected, rel=1e-5)
    assert fn.support is constraints.real


def test_masked_mixture_of_different_supports():
    mask = torch.tensor([False, True])
    fn = dist.MaskedMixture(mask, dist.Normal(-3.0, 1.0), dist.LogNormal(0.0, 1.0))
    value = torch.tensor([-2.0, 2.0])
    expected = [stats.norm.logpdf(-2, -3), stats.lognorm.logpdf(2, 1)]
    assert fn.log_prob(value).tolist() == pytest.approx(expected)
    assert fn.support.check(-value.abs()).tolist() == [True, False]
    assert fn.expand([5000, 2])().mean(0).tolist() == pytest.approx([-3, math.exp(0.5)], abs=0.12)


def test_empirical():
    samples = torch.tensor([[0.0, 1.0], [2.0, 3.0], [0.0, 1.0]])
    fn = dist.Empirical(samples, PROBS.log() + 7)
    assert fn.mean.tolist() == pytest.approx([1.0, 2.0])
    assert fn.variance.tolist() == pytest.approx([1.0, 1.0])
    assert fn.log_prob(fn.enumerate_support()).exp().tolist() == pytest.approx([0.5, 0.5])
    assert fn.log_prob(torch.zeros(2)).item() == -math.inf
    assert fn([4000]).mean(0).tolist() == pytest.approx([1.0, 2.0], abs=0.06)
    batched = dist.Empirical(torch.randn(2, 5, 3), torch.zeros(2, 5))
    assert_close(batched.log_prob(batched([4])), torch.full((4, 2), -math.log(5)))


def test_improper_uniform():
    fn = dist.ImproperUniform(constraints.positive, (), (2,)).expand([3])
    assert fn.log_prob(torch.ones(2)).tolist() == [0.0] * 3
    with pytest.raises(ValueError, match="support"):
        fn.log_prob(-torch.ones(2))
    with pytest.raises(NotImplementedError, match="cannot be sampled"):
        fn()


@pytest.mark.parametrize("name", ["RelaxedBernoulli", "RelaxedOneHotCategorical"])
def test_straight_through_rounds_the_relaxed_draw(name):
    probs, temperature = PROBS.clone().requires_grad_(), torch.tensor(2.0)
    results = []
    for cls in (getattr(dist, name), getattr(dist, name + "StraightThrough")):
        torch.manual_seed(0)
        draw = cls(temperature, probs).expand([4000, 3])()
        prior = cls(temperature, PROBS.flip(0))
        gradient = torch.autograd.grad(draw[..., 0].sum(), probs)
        results.append((prior.mask(torch.tensor(True)).log_prob(draw), gradient))
    assert_close(*results)
    assert set(draw.flatten().tolist()) == {0.0, 1.0}
    assert_close(draw.reshape(-1, 3).mean(0), PROBS, atol=0.03, rtol=0)


def test_relaxed_one_hot_density_matches_torch():
    fn = dist.RelaxedOneHotCategorical(0.7, PROBS)
    value = fn([5])
    assert_close(
        fn.log_prob(value), td.RelaxedOneHotCategorical(torch.tensor(0.7), PROBS).log_prob(value)
    )


def test_shape_helpers():
    x = torch.ones(2, 3, 4)
    counts = (0, 1, -1, math.inf)
    assert [sum_rightmost(x, n).shape for n in counts] == [(2, 3, 4), (2, 3), (2,), ()]
    assert [sum_leftmost(x, n).shape for n in counts] == [(2, 3, 4), (3, 4), (4,), ()]
    assert broadcast_shape((3,), (2, 3), strict=True) == (2, 3)
    with pytest.raises(ValueError, match="shape mismatch"):
        broadcast_shape((1,), (3,), strict=True)
