"""Importance sampling against closed forms, and the particle filter against Kalman's."""

import math

import pytest
import torch
from scipy import stats

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import EmpiricalMarginal, Importance, SMCFilter
from ppl.infer.importance import psis_diagnostic, vectorized_importance_weights
from ppl.infer.smcfilter import SMCFailed

LOG_EVIDENCE = stats.norm.logpdf(1.0, scale=2**0.5)


def model():
    z = ppl.sample("z", dist.Normal(0.0, 1.0))
    ppl.sample("x", dist.Normal(z, 1.0), obs=torch.tensor(1.0))
    return 2 * z


def normal_guide(scale):
    return lambda: ppl.sample("z", dist.Normal(0.5, scale))


def test_exact_guide_gives_equal_weights_and_the_evidence():
    posterior = Importance(model, normal_guide(0.5**0.5), num_samples=20).run()
    assert posterior.get_log_normalizer().item() == pytest.approx(LOG_EVIDENCE, abs=1e-5)
    assert posterior.get_ESS().item() == pytest.approx(20)
    assert posterior.get_normalized_weights().tolist() == pytest.approx([0.05] * 20, abs=1e-6)
    assert list(posterior().nodes) == ["_INPUT", "z", "_RETURN"]


@pytest.mark.parametrize("guide", [None, lambda: None], ids=["no guide", "guide without the site"])
def test_prior_is_the_proposal_where_there_is_no_other(guide):
    posterior = Importance(model, guide, num_samples=1500).run()
    z = EmpiricalMarginal(posterior, "z")
    assert (z.mean.item(), z.variance.item()) == pytest.approx((0.5, 0.5), abs=0.07)
    assert posterior.get_log_normalizer().item() == pytest.approx(LOG_EVIDENCE, abs=0.05)
    assert posterior.marginal().empirical["_RETURN"].mean.item() == pytest.approx(2 * z.mean.item())
    assert EmpiricalMarginal(posterior, ["z", "x"]).event_shape == (2,)
    penalty = 0.25  # The variance of (z - 1)^2 / 2 for z from N(0.5, 0.5).
    assert posterior.information_criterion()["p_waic"].item() == pytest.approx(penalty, abs=0.08)


def test_flat_prior_is_not_taken_for_its_base():
    def flat():
        z = ppl.sample("z", dist.Normal(0.0, 2.0).mask(False))
        ppl.sample("x", dist.Normal(z, 1.0), obs=torch.tensor(1.0))

    posterior = Importance(flat, num_samples=1000).run()
    assert posterior.get_log_normalizer().item() == pytest.approx(0, abs=0.1)


def test_scale_of_a_guide_does_not_change_the_weights():
    guide = poutine.scale(normal_guide(0.5**0.5), scale=3.0)
    log_weights, *_ = vectorized_importance_weights(model, guide, num_samples=7)
    assert log_weights.tolist() == pytest.approx([LOG_EVIDENCE] * 7, abs=1e-5)


def test_pareto_shape_tells_a_narrow_guide_from_a_wide_one():
    shapes = [psis_diagnostic(model, normal_guide(x), num_particles=20_000) for x in (0.2, 1.0)]
    assert shapes[0] > 0.7 and shapes[1] < 0


def test_what_cannot_be_weighed_is_an_error():
    def subsampled():
        with ppl.plate("rows", 10, subsample_size=2):
            ppl.sample("x", dist.Normal(0.0, 1.0), obs=torch.zeros(2))

    with pytest.raises(ValueError, match="subsampled plate 'rows'"):
        Importance(subsampled, num_samples=2).run()
    with pytest.raises(RuntimeError, match=r"run\(\)"):
        Importance(model, num_samples=2).get_ESS()
    with pytest.raises(ValueError, match="no site 'w'"):
        EmpiricalMarginal(Importance(model, num_samples=2).run(), "w")
    with pytest.raises(ValueError, match="cannot be normalised"):
        Importance(lambda: ppl.factor("never", -math.inf), num_samples=2).run().get_ESS()


class Walk:
    def init(self, state):
        state["z"] = ppl.sample("z", dist.Normal(0.0, 1.0))

    def step(self, state, y):
        state["z"] = ppl.sample("z", dist.Normal(0.9 * state["z"], 0.5))
        ppl.sample("y", dist.Normal(state["z"], 0.7), obs=y)


class Lookahead:
    def init(self, state):
        pass

    def step(self, state, y):
        ppl.sample("z", dist.Normal((state["z"] + y) / 2, 0.8))


@pytest.mark.parametrize("nesting", [0, 1])
def test_filter_follows_the_kalman_filter(nesting):
    smc = SMCFilter(Walk(), Lookahead(), num_particles=20_000, max_plate_nesting=nesting)
    smc.init()
    mean, variance, log_evidence = 0.0, 1.0, 0.0
    for y in torch.randn(20).cumsum(0) / 2:
        smc.step(y)
        mean, variance = 0.9 * mean, 0.81 * variance + 0.25
        log_evidence += stats.norm.logpdf(y, mean, (variance + 0.49) ** 0.5)
        gain = variance / (variance + 0.49)
        mean, variance = mean + gain * (y.item() - mean), (1 - gain) * variance
        z = smc.get_empirical()["z"]
        assert (z.mean.item(), z.variance.item()) == pytest.approx((mean, variance), abs=0.03)
    assert smc.get_log_normalizer().item() == pytest.approx(log_evidence, abs=0.1)


def test_failed_step_leaves_the_filter_as_it_was():
    class Impossible(Walk):
        def step(self, state, y):
            super().step(state, y)
            ppl.factor("never", -math.inf)

    smc = SMCFilter(Impossible(), Lookahead(), 10, 0)
    smc.init()
    before = smc.state["z"]
    with pytest.raises(SMCFailed, match="never"):
        smc.step(torch.tensor(0.0))
    assert smc.state["z"] is before


def test_state_is_the_models_alone_and_has_a_row_for_each_particle():
    with pytest.raises(RuntimeError, match="only the model"):
        SMCFilter(Walk(), Walk(), 10, 0).init()
    smc = SMCFilter(Walk(), Lookahead(), 10, 0)
    with pytest.raises(RuntimeError, match=r"init\(\)"):
        smc.step(torch.tensor(0.0))
    with pytest.raises(ValueError, match="10 particles"):
        smc.state["z"] = torch.zeros(3)
