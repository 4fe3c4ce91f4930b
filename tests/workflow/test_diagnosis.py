"""Fits that are known to be wrong are flagged, each for its own reason."""

import math
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch

import ppl
import ppl.distributions as dist
from ppl.common.optional import import_extra
from ppl.infer.autoguide import AutoDelta, AutoNormal
from ppl.ops.psis import effective_share, pareto_khat

fit = partial(ppl.fit, progress_bar=False)


@pytest.mark.parametrize("shape", [0.1, 0.5, 0.9])
def test_khat_recovers_a_pareto_tail_and_equals_arviz(shape):
    log_weights = np.log(scipy.stats.genpareto.rvs(shape, size=40_000, random_state=0))
    khat = pareto_khat(torch.tensor(log_weights))
    assert khat == pytest.approx(shape, abs=0.15)
    arviz = import_extra("arviz", "arviz")
    if hasattr(arviz, "psislw"):
        expected = arviz.psislw(log_weights)[1]
    else:  # It takes log likelihoods, and negates them.
        expected = import_extra("arviz_stats.base", "arviz").array_stats.psislw(-log_weights)[1]
    assert khat == pytest.approx(float(expected), abs=0.01)


def test_degenerate_weights():
    assert pareto_khat(torch.zeros(1000)) == -math.inf
    assert pareto_khat(torch.arange(1000.0) * 1e4) == math.inf
    assert pareto_khat(torch.full([1000], math.nan)) == math.inf
    assert effective_share(torch.tensor([0.0, 0.0, -math.inf, math.nan])) == 0.5


def funnel():
    v = ppl.sample("v", dist.Normal(0.0, 3.0))
    with ppl.plate("dims", 5):
        ppl.sample("x", dist.Normal(0.0, (v / 2).exp()))


def ridge():
    a = ppl.sample("a", dist.Normal(0.0, 1.0))
    ppl.sample("b", dist.Normal(a, 0.1))


def two_roots():
    root = ppl.sample("root", dist.Normal(0.0, 3.0))
    ppl.sample("square", dist.Normal(root**2, 0.3), obs=torch.tensor(4.0))


def unidentified():
    ppl.sample("free", dist.Normal(0.0, 1.0).mask(False))
    ppl.sample("held", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize(
    ("model", "guide", "reason"),
    [
        (funnel, AutoNormal, "of the sd"),
        (ridge, AutoNormal, "of the sd"),
        (ridge, AutoDelta, "no spread"),
        (two_roots, AutoNormal, "another mode"),
    ],
)
def test_wrong_fit_is_flagged(model, guide, reason):
    result = fit(model, guide=guide)
    verdict = result.diagnose()
    assert not verdict.trustworthy and reason in verdict.reason
    assert str(verdict).startswith("Not trustworthy") and "Next:" in str(verdict)
    assert "see fit.diagnose()" in str(result.summary())


def test_improper_posterior_is_reported_at_once():
    with pytest.warns(RuntimeWarning, match="broken down.*'free'.*improper"):
        result = fit(unidentified)
    assert not result.converged and not result.diagnose().trustworthy


def test_posterior_narrower_than_float32_is_reported_at_once():
    def model():
        ppl.sample("level", dist.Normal(1e6, 1e-4))

    with pytest.warns(RuntimeWarning, match="broken down.*'level'.*one value.*float64"):
        result = fit(model)
    assert not result.diagnose().trustworthy


def test_site_that_can_take_only_one_value_has_not_collapsed():
    def model():
        share = ppl.sample("share", dist.Dirichlet(torch.ones(1)))
        ppl.sample("level", dist.Normal(share[0], 1.0))

    assert fit(model).diagnose().trustworthy


def test_swapped_labels_of_a_mixture_are_no_fault():
    y = torch.cat([torch.randn(60) - 4, torch.randn(140) + 4])

    def model():
        weight = ppl.sample("weight", dist.Beta(2.0, 2.0))
        with ppl.plate("components", 2):
            center = ppl.sample("center", dist.Normal(0.0, 10.0))
        with ppl.plate("rows", len(y)):
            side = ppl.sample("side", dist.Bernoulli(weight)).long()
            ppl.sample("y", dist.Normal(center[side], 1.0), obs=y)

    result = fit(model, restarts=8)
    centers = result.sample()["center"].mean(0).sort().values
    assert centers.tolist() == pytest.approx([y[:60].mean().item(), y[60:].mean().item()], abs=0.05)
    assert result.diagnose().trustworthy and "swap labels" in " ".join(result.diagnose().notes)


def test_amortised_guide_is_said_to_be_beyond_khat():
    encoder, y = torch.nn.Linear(1, 2), 2 * torch.randn(200)

    def model():
        with ppl.plate("rows", 200, subsample_size=50) as rows:
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows])

    def guide():
        ppl.module("encoder", encoder)
        with ppl.plate("rows", 200, subsample_size=50) as rows:
            loc, log_scale = encoder(y[rows, None]).unbind(-1)
            ppl.sample("z", dist.Normal(loc, log_scale.exp()))

    result = fit(model, guide=guide)
    assert torch.allclose(result.sample(4000)["z"].mean(0), y / 2, atol=0.1)
    verdict = result.diagnose()
    assert "amortised" in verdict.reason and math.isnan(verdict.khat) and not verdict.trustworthy


@pytest.mark.parametrize("steps", [None, 1])
def test_guide_of_a_discrete_site_is_judged_by_its_weights(steps):
    def model():
        ppl.sample("y", dist.Normal(ppl.sample("k", dist.Bernoulli(0.5)), 0.5), obs=1.0)

    def guide():
        logit = ppl.param("logit", torch.tensor(-2.0))
        ppl.sample("k", dist.Bernoulli(logits=logit))

    result = fit(model, guide=guide, steps=steps)
    is_right = abs(result.sample(4000)["k"].mean() - torch.tensor(2.0).sigmoid()) < 0.03
    assert result.diagnose().trustworthy == is_right == (steps is None)


def test_comparison_with_nuts(counties):
    table = counties.fit.check_against_nuts(*counties.data)
    assert table.agrees
    assert table["level[Dodge]"]["NUTS sd"] == pytest.approx(counties.sd[-1], rel=0.1)
    table = fit(ridge, guide=AutoNormal).check_against_nuts(num_samples=500)
    assert not table.agrees and "differs from NUTS at a, b" in str(table)
    assert table["a"]["ratio"] == pytest.approx(101**-0.5, rel=0.2)
