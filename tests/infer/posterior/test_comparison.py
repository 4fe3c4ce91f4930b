"""The pointwise log likelihood, and its way into ArviZ."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.common.optional import import_extra
from ppl.infer import log_likelihood

az = import_extra("arviz", "arviz")
Y, CENTRES, WEIGHTS = torch.tensor([-1.0, 0.3, 2.0]), np.array([-1.0, 1.5]), np.array([0.3, 0.7])
JOINT = np.log(WEIGHTS) + stats.norm.logpdf(Y[:, None], CENTRES)  # By row and component.
DRAWS = {"centres": torch.tensor(CENTRES).float()[None]}


def component(name="z", how="parallel"):
    return ppl.sample(
        name, dist.Categorical(torch.tensor(WEIGHTS).float()), infer={"enumerate": how}
    )


def centres():
    return ppl.sample("centres", dist.Normal(torch.zeros(2), 1.0).to_event(1))


@pytest.mark.parametrize("how", ["parallel", "sequential"])
@pytest.mark.parametrize("batch", [None, 2])
def test_a_rows_discrete_latent_is_summed_out(posterior_at, how, batch):
    def model(y):
        loc = centres()
        with ppl.plate("rows", len(y), subsample_size=batch) as rows:
            ppl.sample("y", dist.Normal(loc[component(how=how)], 1.0), obs=y[rows])

    expected, result = special.logsumexp(JOINT, 1), posterior_at(model, DRAWS, Y)
    assert np.allclose(log_likelihood(model, DRAWS, Y)["y"], expected, atol=1e-5)
    assert np.allclose(result.to_arviz().log_likelihood["y"], expected, atol=1e-5)
    assert np.allclose(result.log_likelihood(Y[1:], num_samples=3)["y"], expected[1:], atol=1e-5)


def test_a_loop_over_rows_is_summed_out_too(posterior_at):
    def model():
        loc = centres()
        for i in ppl.plate("rows", 3):
            ppl.sample(f"y_{i}", dist.Normal(loc[component(f"z_{i}")], 1.0), obs=Y[i])

    data = posterior_at(model, DRAWS).to_arviz(join=True, groups="log_likelihood")
    assert np.allclose(data.log_likelihood["joint"], special.logsumexp(JOINT, 1), atol=1e-5)


def test_sites_that_share_a_latent_are_scored_together_given_continuous_ones(posterior_at):
    def model():
        loc = centres()
        with ppl.plate("rows", 3, dim=-2):
            mean = loc[component()]
            w = ppl.sample("w", dist.Normal(mean, 1.0))
            ppl.sample("a", dist.Normal(mean + w, 1.0), obs=torch.zeros(3, 1))
            with ppl.plate("repeats", 2):
                ppl.sample("b", dist.Normal(mean, 2.0), obs=torch.ones(3, 2))

    evidence = stats.norm.logpdf(0, CENTRES + Y[:, None].numpy()) + 2 * stats.norm.logpdf(
        1, CENTRES, 2
    )
    expected = special.logsumexp(JOINT + evidence, 1) - special.logsumexp(JOINT, 1)
    scores = posterior_at(model, DRAWS | {"w": Y[None, :, None]}).to_arviz().log_likelihood["a+b"]
    assert scores.dims == ("chain", "draw", "rows") and np.allclose(scores, expected, atol=1e-5)


@pytest.mark.parametrize("by_mask", [False, True])
def test_censored_rows_count_once_in_one_variable(posterior_at, by_mask):
    times, is_seen = torch.tensor([0.5, 1.0, 3.0]), torch.tensor([True, True, False])

    def model():
        rate = ppl.sample("rate", dist.Exponential(1.0))
        if by_mask:
            with ppl.plate("rows", 3):
                ppl.sample("time", dist.Exponential(rate).mask(is_seen), obs=times)
                with poutine.mask(mask=~is_seen):
                    ppl.factor("survival", -rate * times)
            return
        with ppl.plate("failed", 2):
            ppl.sample("time", dist.Exponential(rate), obs=times[:2])
        with ppl.plate("running", 1):
            ppl.factor("survival", -rate * times[2:])

    law, result = stats.expon(scale=0.5), posterior_at(model, {"rate": [2.0]})
    (scores,) = result.to_arviz().log_likelihood.data_vars.values()
    assert np.allclose(scores, [*law.logpdf([0.5, 1.0]), law.logsf(3.0)])
    assert set(result.to_arviz(join=False).log_likelihood.data_vars) == {"time", "survival"}


def test_export_takes_any_name_a_number_of_draws_and_groups(posterior_at):
    names = ["chain", "chain_", "draw", "a/b", "a_b", "y_dim_0"]

    def model():
        with ppl.plate("p/q", labels=[1, "1"]):
            for name in names:
                ppl.sample(name, dist.Normal(0.0, 1.0))
        ppl.sample("y", dist.Normal(torch.zeros(3), 1.0).to_event(1), obs=Y)

    result = posterior_at(
        model, {name: torch.full((1, 2), 1.0 * i) for i, name in enumerate(names)}
    )
    data = result.to_arviz(num_samples=10, groups=["posterior", "observed_data"])
    variables = data.posterior.data_vars.values()
    assert [float(x.mean()) for x in variables] == list(range(6))
    assert {x.shape for x in variables} == {(2, 5, 2)} and len(result.summary()) == 12
    assert not hasattr(data, "log_likelihood") and np.array_equal(data.observed_data["y"], Y)
    with pytest.raises(ValueError, match="Did you mean 'log_likelihood'"):
        result.to_arviz(groups=["loglikelihood"])
