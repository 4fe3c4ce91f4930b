"""Reparameterising changes a model's coordinates, and not its distribution."""

import math

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import Predictive, log_likelihood
from ppl.infer import autoguide as ag
from ppl.infer.reparam import AutoReparam, LocScaleReparam, NeuTraReparam, TransformReparam

CASES = [
    (dist.Normal(2.0, 3.0), stats.norm(2, 3), LocScaleReparam(0.0), "x_decentered"),
    (dist.StudentT(4.0, 2.0, 3.0), stats.t(4, 2, 3), LocScaleReparam(0.3), "x_decentered"),
    (dist.Laplace(2.0, 3.0), stats.laplace(2, 3), LocScaleReparam(), "x_decentered"),
    (dist.Cauchy(2.0, 3.0), stats.cauchy(2, 3), LocScaleReparam(1), "x"),
    (dist.LogNormal(0.0, 0.5), stats.lognorm(0.5), TransformReparam(), "x_base"),
    (dist.LogNormal(0.0, 0.5), stats.lognorm(0.5), None, "x_base_decentered"),
    (dist.Gamma(2.0, 1.0), stats.gamma(2), None, "x"),
]


@pytest.mark.parametrize(("fn", "law", "reparam", "latent"), CASES)
def test_law_and_starting_value_are_kept(fn, law, reparam, latent):
    def model():
        with ppl.plate("rows", 2000):
            ppl.sample("x", fn.expand([2]).to_event(1))

    model = AutoReparam()(model) if reparam is None else poutine.reparam(model, {"x": reparam})
    trace = poutine.util.prune_subsample_sites(poutine.trace(model).get_trace())
    assert trace.stochastic_nodes == [latent]
    assert trace.nodes[latent]["fn"].event_shape == (2,)
    assert stats.kstest(trace.nodes["x"]["value"].detach().flatten(), law.cdf).pvalue > 0.001
    start = torch.tensor([1.5, 4.0])
    guide = ag.AutoDelta(model, ag.init_to_value(values={"x": start}))
    assert_close(Predictive(model, guide=guide, num_samples=1)()["x"], start.expand(1, 2000, 2))


def funnel(y=None):
    spread = ppl.sample("spread", dist.LogNormal(0.0, 1.0))
    with ppl.plate("rows", 3):
        effect = ppl.sample("effect", dist.Normal(1.0, spread))
        ppl.sample("y", dist.Normal(effect, 1.0), obs=y)


def test_decentred_density_and_likelihood():
    y, noise = torch.randn(2, 3)
    model = poutine.reparam(funnel, dict.fromkeys(["effect", "y"], LocScaleReparam(0)))
    point = {"spread": torch.tensor(2.0), "effect_decentered": noise}
    likelihood = stats.norm.logpdf(y, 1 + 2 * noise)
    expected = stats.lognorm.logpdf(2.0, 1) + stats.norm.logpdf(noise).sum() + likelihood.sum()
    trace = poutine.trace(poutine.condition(model, point)).get_trace(y)
    assert trace.log_prob_sum().item() == pytest.approx(expected, abs=1e-4)
    draws = {name: value[None] for name, value in point.items()}
    assert_close(log_likelihood(model, draws, y), {"y": torch.tensor(likelihood).float()[None]})


def test_conditioning_a_replaced_site_keeps_its_density():
    model = poutine.reparam(funnel, {"effect": LocScaleReparam(0)})
    effect = torch.tensor([0.0, 1.0, 5.0])
    trace = poutine.trace(poutine.condition(model, {"spread": 2.0, "effect": effect})).get_trace()
    trace.compute_log_prob()
    assert_close(
        trace.nodes["effect"]["log_prob"], torch.tensor(stats.norm.logpdf(effect, 1, 2)).float()
    )


def test_prediction_recomputes_a_replaced_site_if_it_can():
    model = poutine.reparam(funnel, {"effect": LocScaleReparam(0)})
    draws = {"spread": torch.tensor([2.0]), "effect": torch.zeros(1, 3)}
    assert_close(Predictive(model, draws)()["effect"], torch.zeros(1, 3))
    draws["effect_decentered"] = torch.ones(1, 3)
    assert_close(Predictive(model, draws)()["effect"], torch.full((1, 3), 3.0))


def test_unsuitable_sites_are_refused():
    with pytest.raises(TypeError, match=r"'spread'.*LogNormal"):
        poutine.reparam(funnel, {"spread": LocScaleReparam()})()
    with pytest.raises(TypeError, match="'effect'"):
        poutine.reparam(funnel, {"effect": TransformReparam()})()
    with pytest.raises(TypeError, match="'effect'"):
        poutine.reparam(funnel, {"effect": LocScaleReparam})()
    with pytest.raises(ValueError, match="centered"):
        LocScaleReparam(1.5)
    with pytest.raises(TypeError, match="AutoNormal"):
        NeuTraReparam(ag.AutoNormal(funnel))


def bounded():
    with ppl.plate("rows", 2):
        ceiling = ppl.sample("ceiling", dist.Gamma(2.0, 1.0))
    amount = ppl.sample("amount", dist.Uniform(0.0, ceiling.sum(-1)))
    ppl.sample("y", dist.Normal(amount, 1.0), obs=torch.tensor(1.0))


@pytest.mark.parametrize(
    "make",
    [
        ag.AutoDiagonalNormal,
        ag.AutoMultivariateNormal,
        ag.AutoLowRankMultivariateNormal,
        ag.AutoIAFNormal,
    ],
)
@pytest.mark.parametrize("model", [bounded, lambda: funnel(torch.ones(3))])
def test_neutra_density_is_the_change_of_variables(make, model):
    guide = make(model)
    first = next(iter(guide()))
    neutra = NeuTraReparam(guide.requires_grad_(False))
    noise = torch.randn(guide.latent_dim)

    def flat(z):
        return torch.cat([value.flatten() for value in neutra.transform_sample(z).values()])

    def density(program, point):
        return poutine.trace(poutine.condition(program, point)).get_trace().log_prob_sum()

    jacobian = torch.stack(
        [(flat(noise + h) - flat(noise - h)) / 0.04 for h in 0.02 * torch.eye(len(noise))]
    )
    expected = density(model, neutra.transform_sample(noise)) + jacobian.slogdet()[1]
    actual = density(neutra.reparam(model), {f"{first}_shared_latent": noise})
    assert_close(actual, expected, atol=0.01, rtol=0)
    many = neutra.transform_sample(noise.expand(2, 5, -1))
    assert_close(
        {name: value[1, 4] for name, value in many.items()}, neutra.transform_sample(noise)
    )


def test_neutra_keeps_a_models_masks_and_scales_off_its_jacobian():
    keep = torch.tensor([True, False, True])

    def model():
        with ppl.plate("rows", 3), poutine.mask(mask=keep), poutine.scale(scale=3.0):
            ppl.sample("size", dist.LogNormal(0.0, 1.0))

    guide = ag.AutoDiagonalNormal(model, init_scale=0.5)
    guide()
    trace = poutine.trace(NeuTraReparam(guide).reparam(model)).get_trace()
    size = trace.nodes["size"]["value"].detach()
    kept, padding = size[keep].log(), size[~keep].log()
    expected = (3 * (stats.norm.logpdf(kept) - kept.numpy()) + kept.numpy()).sum()
    expected += stats.norm.logpdf(padding).sum() + 3 * math.log(0.5)
    assert trace.log_prob_sum().item() == pytest.approx(expected, abs=1e-4)


def test_auto_reparam_keeps_the_rounding_of_a_straight_through_site():
    fn = dist.RelaxedBernoulliStraightThrough(1.0, torch.full((9,), 0.5)).to_event(1)
    assert set(AutoReparam()(lambda: ppl.sample("z", fn))().tolist()) == {0, 1}
