"""A closed-form KL is used where it is exact, and only there."""

import math

import pytest
import torch
import torch.distributions as td
from scipy import stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import Trace_ELBO, TraceMeanField_ELBO

FIRST, SECOND = torch.tensor([True, False]), torch.tensor([False, True])


def mean_loss(model, guide, kind=TraceMeanField_ELBO):
    return kind(num_particles=40_000, vectorize_particles=True).differentiable_loss(model, guide)


def site(fn, scale=1.0, mask=True):
    def program():
        with ppl.plate("rows", 2), poutine.scale(scale=scale), poutine.mask(mask=mask):
            ppl.sample("code", fn)

    return program


def cross_entropy(q_loc, q_scale, p_loc=0.0):
    return -stats.norm.logpdf(q_loc, p_loc) + q_scale**2 / 2


@pytest.mark.parametrize("event", [(), (3,)])
def test_one_particle_is_exact_under_equal_weights(event):
    p, q = (dist.Normal(*x).expand(event).to_event() for x in [(0.0, 1.0), (2.0, 0.5)])
    model = site(p, torch.tensor([3.0, 4.0]), FIRST.clone())
    guide = site(q.mask(FIRST), torch.tensor([3.0, 4.0]))
    expected = 3 * math.prod(event) * (cross_entropy(2.0, 0.5) - stats.norm.entropy(scale=0.5))
    assert TraceMeanField_ELBO().loss(model, guide) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("in_model", "in_guide", "weights"),
    [
        ({"scale": 3.0}, {}, (6, 2)),
        ({}, {"scale": torch.tensor([1.0, 2.0])}, (2, 3)),
        ({"mask": FIRST}, {}, (1, 2)),
        ({"mask": FIRST}, {"mask": SECOND}, (1, 1)),
        ({}, {"mask": False}, (2, 0)),
    ],
)
def test_weight_on_one_side_only(in_model, in_guide, weights):
    loss = mean_loss(site(dist.Normal(0.0, 1.0), **in_model), site(dist.Normal(2, 0.5), **in_guide))
    expected = weights[0] * cross_entropy(2.0, 0.5) - weights[1] * stats.norm.entropy(scale=0.5)
    assert loss.item() == pytest.approx(expected, abs=0.1)


class Shifted(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value - 1)


def moved(base, loc):
    return dist.TransformedDistribution(base, [td.AffineTransform(loc, 1.0)])


PAIRS = {
    "subclass": lambda x: (Shifted(0.0, 1.0), dist.Normal(x, 0.5)),
    "equal transforms": lambda x: (
        moved(dist.Normal(0.0, 1.0), torch.tensor(1.0)),
        moved(dist.Normal(2.0, 1.0), x),
    ),
    "masks within an event": lambda x: (
        dist.Normal(0.0, 1.0).mask(FIRST).to_event(1),
        dist.Normal(x, 0.5).mask(SECOND).to_event(1),
    ),
    "jacobian": lambda x: (dist.LogNormal(0.0, 1.0), dist.Delta(x.exp(), log_density=-x)),
    "log normal": lambda x: (dist.LogNormal(0.0, 1.0), dist.LogNormal(x, 0.5)),
    "no closed form": lambda x: (dist.StudentT(3.0), dist.Normal(x, 0.5)),
}


@pytest.mark.parametrize("pair", PAIRS)
def test_loss_and_gradient_equal_the_sampled_ones(pair):
    results = []
    for kind in (Trace_ELBO, TraceMeanField_ELBO):
        x = torch.tensor(1.0, requires_grad=True)
        loss = mean_loss(*map(site, PAIRS[pair](x)), kind)
        results.append((loss, torch.autograd.grad(loss, x)))
    assert_close(*results, atol=0.06, rtol=0)


def test_guide_that_reverses_a_dependency():
    def model():
        ppl.sample("child", dist.Normal(ppl.sample("parent", dist.Normal(0.0, 1.0)), 1.0))

    def guide():
        ppl.sample("parent", dist.Normal(ppl.sample("child", dist.Normal(0.0, 1.0)), 0.5))

    expected = math.log(2 * math.pi) + 0.75 - stats.norm.entropy(scale=[1.0, 0.5]).sum()
    assert mean_loss(model, guide).item() == pytest.approx(expected, abs=0.03)


def test_positive_latent_behind_an_auxiliary_site_keeps_its_jacobian():
    def guide():
        free = ppl.sample("free", dist.Normal(2.0, 0.1), infer={"is_auxiliary": True})
        ppl.sample("width", dist.Delta(free.exp(), log_density=-free))

    loss = mean_loss(lambda: ppl.sample("width", dist.LogNormal(1.0, 1.0)), guide)
    expected = cross_entropy(2.0, 0.1, 1.0) - stats.norm.entropy(scale=0.1)
    assert loss.item() == pytest.approx(expected, abs=0.02)


def test_guide_without_rsample_is_refused():
    with pytest.raises(NotImplementedError, match="'code' has a Bernoulli"):
        TraceMeanField_ELBO().loss(site(dist.Bernoulli(0.5)), site(dist.Bernoulli(0.5)))


@pytest.mark.parametrize(("padding", "validate"), [(math.inf, True), (math.nan, False)])
def test_padding_in_a_masked_prior_stays_out_of_the_gradient(padding, validate):
    ppl.enable_validation(validate)
    loc = torch.tensor(1.0, requires_grad=True)

    def program(means):
        with ppl.plate("rows", 2), poutine.mask(mask=FIRST):
            ppl.sample("code", dist.Normal(means, 1.0))

    elbo = TraceMeanField_ELBO(20_000, vectorize_particles=True)
    elbo.loss_and_grads(lambda: program(torch.tensor([0.0, padding])), lambda: program(loc))
    assert loc.grad.item() == pytest.approx(1.0, abs=0.03)
