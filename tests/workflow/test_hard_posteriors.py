"""Funnels, long chains and separate modes, against their exact posteriors."""

import math

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from ppl.infer.autoguide import AutoSparseNormal, init_to_value
from ppl.infer.mcmc import ConvergenceWarning

STEPS = 300
SERIES = torch.randn(STEPS, generator=torch.Generator().manual_seed(1)).cumsum(0) * 0.2


def funnel():
    log_scale = ppl.sample("log_scale", dist.Normal(0.0, 1.5))
    with ppl.plate("coordinates", 8):
        ppl.sample("x", dist.Normal(0.0, log_scale.exp()))


def walk():
    level = ppl.sample("level", dist.GaussianRandomWalk(0.2, STEPS))
    ppl.sample("y", dist.Normal(level, 1.0).to_event(1), obs=SERIES)


def check_walk(draws):
    times = torch.arange(1.0, STEPS + 1).double()
    covariance = ((0.04 * times.minimum(times[:, None])).inverse() + torch.eye(STEPS)).inverse()
    sd, draws = covariance.diag().sqrt(), draws.double()
    assert ((draws.mean(0) - covariance @ SERIES.double()) / sd).abs().max() < 0.3
    assert (draws.std(0) / sd - 1).abs().max() < 0.2
    # A mean field has a third of this spread.
    assert draws.sum(1).std() / covariance.sum().sqrt() == pytest.approx(1, abs=0.1)


def two_modes():
    parts = dist.Normal(torch.tensor([[-2.0], [2.0]]).expand(2, 4), torch.tensor([[0.5], [0.2]]))
    weights = dist.Categorical(torch.tensor([0.3, 0.7]))
    ppl.sample("x", dist.MixtureSameFamily(weights, parts.to_event(1)))


def fit(model, **options):
    return ppl.fit(model, seed=0, progress_bar=False, **options)


def sample(kernel, draws=1000):
    mcmc = MCMC(kernel, draws, 500, num_chains=2, disable_progbar=True)
    mcmc.run()
    return mcmc


@pytest.mark.parametrize("method", ["auto", "nuts"])
def test_fit_has_the_whole_funnel(method):
    result = fit(funnel, method=method)
    draws = result.sample(4000)
    assert result.method == method.replace("auto", "svi") and result.diagnose().trustworthy
    assert draws.keys() == {"log_scale", "x"}
    assert draws["log_scale"].std().item() == pytest.approx(1.5, rel=0.1)
    assert (draws["x"] / draws["log_scale"].exp()[:, None]).std() == pytest.approx(1, abs=0.05)


def test_nuts_recentres_on_request_and_else_suggests_it():
    mcmc = sample(NUTS(funnel, recentre=True))
    draws = mcmc.get_samples()
    assert draws["log_scale"].std().item() == pytest.approx(1.5, rel=0.1)
    assert (draws["x"] / draws["log_scale"].exp()[:, None]).std() == pytest.approx(1, abs=0.05)
    with pytest.warns(ConvergenceWarning, match="'x' depends on 'log_scale'.*recentre=True"):
        sample(NUTS(funnel, target_accept_prob=0.5))


def test_fit_keeps_the_correlations_of_a_long_chain():
    check_walk(fit(walk, method="svi").sample(3000)["level"])


def test_so_does_the_sparse_autoguide(tmp_path):
    def build():
        return SVI(walk, AutoSparseNormal(walk), ppl.optim.Adam(lr=0.001), Trace_ELBO())

    svi = build()
    svi.run(300, progress_bar=False)
    check_walk(Predictive(walk, guide=svi.guide, num_samples=3000)()["level"])
    svi.save(tmp_path / "walk")
    expected = svi.run(5, compile=False, progress_bar=False).losses
    ppl.clear_param_store()
    (svi := build()).load(tmp_path / "walk")
    assert svi.run(5, compile=False, progress_bar=False).losses.equal(expected)
    assert svi.guide.quantiles([0.1, 0.9])["level"].diff(dim=0).min() > 0.3


def test_fit_weighs_separate_modes():
    assert (fit(two_modes).sample(4000)["x"][:, 0] > 0).float().mean() == pytest.approx(
        0.7, abs=0.04
    )


def test_nuts_warns_of_a_mode_that_it_has_not_visited():
    start = init_to_value(values={"x": torch.full((4,), -2.0)})
    with pytest.warns(ConvergenceWarning, match="no chain has visited, at other values of 'x'"):
        sample(NUTS(two_modes, init_strategy=start))


def heavy_tails():
    ppl.sample("x", dist.MultivariateStudentT(3.0, torch.zeros(8), torch.eye(8)))


def test_a_failed_check_leads_to_nuts_within_the_budget():
    flagged = fit(heavy_tails, nuts_budget=1e-4)
    assert flagged.method == "svi" and not flagged.diagnose().trustworthy
    assert "nuts_budget" in flagged.diagnose().advice
    sampled = fit(heavy_tails)
    inside = (sampled.sample(4000)["x"].abs() < math.sqrt(3)).float().mean()
    assert sampled.method == "nuts" and inside == pytest.approx(0.5 + 1 / math.pi, abs=0.02)
