"""Masks, score parts, expansion and the KL divergences of the wrappers."""

import itertools
import math

import pytest
import torch
import torch.distributions as td
from scipy import stats
from torch.testing import assert_close

import ppl.distributions as dist
from ppl.distributions import constraints, transforms
from ppl.distributions.masking import masked_log_prob, masked_score_parts
from ppl.distributions.score_parts import ScoreParts
from ppl.distributions.util import scale_and_mask

MASK = torch.tensor([True, False, True])


class Shifted(dist.TorchDistribution):
    """A user's class without ``expand``: ``loc`` plus a unit exponential."""

    has_rsample = True

    def __init__(self, loc):
        self.loc = loc
        super().__init__(loc.shape)

    @property
    def support(self):
        return constraints.greater_than(self.loc)

    def rsample(self, sample_shape=()):
        return self.loc + torch.empty(self.shape(sample_shape)).exponential_()

    def log_prob(self, value):
        self._validate_sample(value)
        return self.loc - value


def weights(p):
    return torch.stack([p, 1 - p, p])


BUILDERS = {
    "plain torch": lambda p: td.Gamma(p, 1.0),
    "plain torch event": lambda p: td.Independent(td.LogNormal(weights(p), 1.0), 1),
    "independent": lambda p: dist.Beta(weights(p), 2.0).to_event(1),
    "expanded": lambda p: Shifted(p).expand([2]).to_event(1),
    "narrow transformed": lambda p: dist.TransformedDistribution(
        dist.Normal(p, 1.0), [transforms.ExpTransform(), transforms.AffineTransform(5.0, p)]
    ),
    "ordered": lambda p: dist.TransformedDistribution(
        dist.Normal(weights(p), 1.0), transforms.OrderedTransform()
    ),
    "dirichlet": lambda p: dist.Dirichlet(weights(p) + 1),
    "categorical": lambda p: dist.Categorical(weights(p)),
    "one hot": lambda p: dist.OneHotCategorical(weights(p)),
    "straight through": lambda p: dist.OneHotCategoricalStraightThrough(weights(p)),
    "multinomial": lambda p: dist.Multinomial(4, weights(p)),
    "dirichlet multinomial": lambda p: dist.DirichletMultinomial(weights(p), 4),
    "normal vector": lambda p: dist.MultivariateNormal(weights(p), weights(p).diag()),
    "low rank": lambda p: dist.LowRankMultivariateNormal(weights(p), torch.ones(3, 1), weights(p)),
    "t vector": lambda p: dist.MultivariateStudentT(4.0, weights(p), weights(p).diag()),
    "logistic normal": lambda p: dist.LogisticNormal(weights(p), 1.0),
    "lkj factor": lambda p: dist.LKJCholesky(3, p + 1),
    "lkj": lambda p: dist.LKJ(3, p + 1),
    "wishart": lambda p: dist.Wishart(6.0, weights(p).diag()),
    "relaxed": lambda p: dist.RelaxedOneHotCategorical(p + 1, weights(p)),
    "relaxed coin": lambda p: dist.RelaxedBernoulli(p + 1, p),
    "folded": lambda p: dist.FoldedDistribution(dist.Normal(p, 1.0)),
    "mixture": lambda p: dist.MixtureSameFamily(
        dist.Categorical(weights(p)), dist.Gamma(weights(p) + 1, 1.0)
    ),
    "masked mixture": lambda p: dist.MaskedMixture(
        torch.tensor(True), dist.Normal(p, 1.0), dist.Pareto(p + 3, 2.0)
    ),
    "zero inflated": lambda p: dist.ZeroInflatedPoisson(p, gate=p),
    "hmm": lambda p: dist.DiscreteHMM(
        weights(p), weights(p).diag(), dist.Poisson(weights(p)), duration=4
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_masked_rows_take_no_part(name):
    p = torch.tensor(0.3, requires_grad=True)
    fn = BUILDERS[name](p)
    clean = fn.expand([3]).sample()
    padded = clean.clone()
    padded[1] = math.nan if clean.is_floating_point() else -1
    expected = fn.log_prob(clean) * MASK
    (expected_grad,) = torch.autograd.grad(expected.sum(), p, retain_graph=True)
    for actual in (
        masked_log_prob(fn, padded, MASK),
        masked_score_parts(fn, padded, MASK).log_prob,
        dist.MaskedDistribution(fn, MASK).log_prob(padded),
    ):
        assert_close(actual, expected)
        assert_close(torch.autograd.grad(actual.sum(), p, retain_graph=True)[0], expected_grad)


def test_nested_masks_and_masks_inside_an_event():
    inner = torch.tensor([[True, False], [True, True], [False, True]])
    value = torch.tensor([[1.0, -1.0], [math.nan, -5.0], [math.nan, 3.0]])
    fn = dist.Exponential(1.0).mask(inner).to_event(1)
    assert masked_log_prob(fn, value, MASK).tolist() == [-1.0, 0.0, -3.0]


def test_unmasked_entries_and_shapes_are_still_checked():
    with pytest.raises(ValueError, match="support"):
        dist.Exponential(1.0).mask(MASK).log_prob(torch.tensor([-1.0, 1.0, 1.0]))
    with pytest.raises(ValueError, match="event_shape"):
        dist.Dirichlet(torch.ones(2)).mask(MASK).log_prob(torch.full((3, 1), 0.5))
    with pytest.raises(ValueError, match=r"mask of shape \(3,\) does not fit"):
        masked_log_prob(dist.Normal(0.0, 1.0), torch.zeros(4), MASK)
    with pytest.raises(ValueError, match="bools only"):
        dist.Normal(0.0, 1.0).mask(torch.tensor([0.5]))


def test_mask_keeps_a_cached_preimage():
    fn = dist.TransformedDistribution(
        dist.Normal(torch.full((3,), 30.0), 1.0), transforms.TanhTransform(cache_size=1)
    )
    draw = fn()  # It rounds to 1, whose inverse is infinite.
    assert_close(fn.mask(MASK).log_prob(draw), fn.log_prob(draw) * MASK)


def test_masked_distribution_keeps_its_base():
    fn = dist.Binomial(2, torch.tensor([0.1, 0.5, 0.9]))
    masked = fn.mask(MASK)
    assert_close((masked.mean, masked.variance), (fn.mean, fn.variance))
    for expand in (True, False):
        assert_close(masked.enumerate_support(expand), fn.enumerate_support(expand))
    assert masked.expand([2, 3])([4]).shape == (4, 2, 3)
    assert_close(fn.mask(True).log_prob(torch.ones(3)), fn.log_prob(torch.ones(3)))


def test_false_mask_does_not_evaluate_the_base():
    fn = Shifted(torch.zeros(3, 2)).to_event(1).mask(False)
    value = torch.full((4, 1, 2), -1.0)
    assert_close(fn.log_prob(value), torch.zeros(4, 3))
    assert_close(fn.score_parts(value).entropy_term, torch.zeros(4, 3))


@pytest.mark.parametrize("scale", [2.0, torch.tensor([2.0, math.inf, 2.0])])
def test_scale_and_mask_gives_exact_zeros(scale):
    tensor = torch.tensor([1.0, math.nan, -math.inf])
    assert scale_and_mask(tensor, scale, MASK).tolist() == [2.0, 0.0, -math.inf]
    assert scale_and_mask(tensor, scale, False).tolist() == [0.0] * 3
    assert scale_and_mask(tensor, 1.0, True) is tensor


def test_score_function_is_neither_scaled_nor_masked():
    ones = torch.ones(3)
    parts = ScoreParts(ones, ones, 2 * ones).scale_and_mask(3.0, MASK)
    assert [term.tolist() for term in parts] == [[3, 0, 3], [1, 1, 1], [6, 0, 6]]
    parts = dist.Bernoulli(0.25).mask(MASK).to_event(1).score_parts(ones)
    assert [float(term) for term in parts] == pytest.approx(
        [2 * math.log(0.25), 3 * math.log(0.25), 0]
    )


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: d.to_event(1), lambda d: d.mask(MASK)])
@pytest.mark.parametrize("cls", [dist.Normal, dist.LogNormal, dist.Gumbel])
def test_switching_rsample_off_survives_expansion(cls, wrap):
    loc = torch.zeros(3, requires_grad=True)
    fn = wrap(cls(loc, 1.0)).has_rsample_(False).expand_by([2])
    draw = fn()
    assert not draw.requires_grad
    assert fn.score_parts(draw).entropy_term == 0


def test_expanded_copies_are_independent_and_in_place():
    loc = torch.tensor([[0.0], [100.0]])
    fn = Shifted(loc).expand([2, 3]).expand([4, 2, 3])
    noise = fn([2000]) - loc
    assert stats.kstest(noise.flatten(), "expon").pvalue > 0.01
    assert_close(noise.reshape(2000, -1).T.corrcoef(), torch.eye(24), atol=0.1, rtol=0)
    assert fn.log_prob(torch.tensor(200.0)).shape == (4, 2, 3)
    with pytest.raises(ValueError, match="broadcast"):
        fn.expand([2, 3])


def test_to_event_merges_and_undoes():
    fn = dist.Normal(torch.zeros(2, 3), 1.0)
    assert fn.to_event(1).to_event(1).base_dist is fn
    assert fn.to_event().to_event(-2) is fn
    with pytest.raises(ValueError, match=r"to_event\(3\)"):
        fn.to_event(3)


@pytest.mark.parametrize(
    "first, second",
    list(itertools.product([True, False, MASK, torch.tensor([True, True, False])], repeat=2)),
)
def test_kl_of_masked_distributions(first, second):
    p, q = dist.Normal(torch.zeros(3), 1.0), dist.Normal(torch.full((3,), 2.0), 1.0)
    expected = torch.full((3,), 2.0) * first * second
    assert_close(dist.kl_divergence(p.mask(first), q.mask(second)), expected)


def test_kl_of_delta_and_independent():
    q = dist.Normal(torch.ones(2, 3), 1.0)
    delta = dist.Delta(torch.zeros(2, 3), torch.full((2,), 0.5), event_dim=1)
    expected = 0.5 - 3 * stats.norm.logpdf(1)
    assert dist.kl_divergence(delta, q.to_event(1)).tolist() == pytest.approx([expected] * 2)
    assert dist.kl_divergence(delta.to_event(1), q.to_event(2)).item() == pytest.approx(
        2 * expected
    )
    standard = dist.MultivariateNormal(torch.zeros(3), torch.eye(3))
    assert dist.kl_divergence(q.to_event(1), standard).tolist() == pytest.approx([1.5] * 2)


def test_delta_and_unit():
    delta = dist.Delta(torch.tensor([1.0, 2.0]), 0.5, event_dim=1).expand([2])
    assert delta.log_prob(torch.tensor([[1.0, 2.0], [1.0, 3.0]])).tolist() == [0.5, -math.inf]
    unit = dist.Unit(torch.tensor([1.0, math.nan, 3.0])).expand([2, 3])
    assert unit().shape == (2, 3, 0)
    assert masked_log_prob(unit, unit(), MASK).tolist() == [[1.0, 0.0, 3.0]] * 2


def test_kl_of_folded_distributions_is_not_that_of_their_bases():
    p, q = (dist.FoldedDistribution(dist.Normal(loc, 1.0)) for loc in (1.0, -1.0))
    with pytest.raises(NotImplementedError):
        dist.kl_divergence(p, q)


def test_masked_enumeration_of_a_categorical():
    probs = torch.tensor([[0.2, 0.8], [0.5, 0.5], [0.9, 0.1]])
    fn = dist.Categorical(probs).mask(MASK)
    assert_close(fn.log_prob(fn.enumerate_support(expand=False)), probs.T.log() * MASK)


def test_mask_on_the_base_of_a_transformed_distribution():
    loc, value = torch.zeros(3, requires_grad=True), torch.tensor([2.0, math.nan, 2.0])
    base = dist.Normal(loc, 1.0).mask(MASK)
    fn = dist.TransformedDistribution(base.to_event(1), transforms.ExpTransform())
    log_prob = fn.log_prob(value)
    log_prob.backward()
    assert log_prob.item() == pytest.approx(2 * stats.lognorm.logpdf(2, 1))
    assert_close(loc.grad, math.log(2) * MASK)
    folded = dist.FoldedDistribution(base).log_prob(value)
    assert_close(folded, float(stats.halfnorm.logpdf(2)) * MASK)
