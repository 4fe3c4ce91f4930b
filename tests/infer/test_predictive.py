"""Predictive gives draw i from posterior sample i and the present inputs."""

import math

import numpy as np
import pyro
import pyro.distributions
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import Predictive, log_likelihood
from ppl.infer import autoguide as ag

both_ways = pytest.mark.parametrize("parallel", [False, True])


def regression(x, county, y=None, noise=1e-4, lib=ppl):
    d = lib.distributions
    beta = lib.sample("beta", d.Normal(torch.zeros(x.shape[1]), 1.0).to_event(1))
    mean = lib.sample("mean", d.Normal(0.0, 1.0))
    with lib.plate("counties", 3):
        level = lib.sample("level", d.Normal(mean, 1.0))
    lib.deterministic("total", level.sum())
    with lib.plate("rows", len(x)):
        trend = lib.deterministic("trend", level[county] + x @ beta)
        lib.sample("y", d.Normal(trend, noise), obs=y)
    return mean


def problem(draws=3, rows=3, columns=3):
    posterior = {
        "beta": torch.randn(draws, columns),
        "mean": torch.randn(draws),
        "level": torch.randn(draws, 3),
    }
    x, county = torch.randn(rows, columns), torch.randint(3, (rows,))
    return posterior, x, county, posterior["level"][:, county] + posterior["beta"] @ x.T


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_draws_never_pair_up_with_rows(draws, rows, columns, parallel):
    posterior, x, county, expected = problem(draws, rows, columns)
    result = Predictive(regression, posterior, parallel=parallel)(x, county)
    assert_close(result["y"], expected, atol=1e-2, rtol=0)
    assert_close(result["total"], posterior["level"].sum(1, keepdim=True))


@both_ways
@pytest.mark.parametrize("return_sites", [(), None, ["_RETURN", "beta"]])
def test_names_and_shapes_equal_pyros(parallel, return_sites):
    posterior, x, county, _ = problem(5, 4, 2)
    del posterior["level"]
    ours = Predictive(regression, posterior, return_sites=return_sites, parallel=parallel)(
        x, county
    )
    theirs = pyro.infer.Predictive(regression, posterior, return_sites=return_sites)(
        x, county, lib=pyro
    )
    assert {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}


@both_ways
@pytest.mark.parametrize("make", [ag.AutoNormal, ag.AutoMultivariateNormal])
def test_draws_from_a_guide_feed_back(parallel, make):
    _, x, county, _ = problem(rows=4)
    guide = make(regression, init_loc_fn=ag.init_to_mean, init_scale=2.0)
    guide(x, county, torch.zeros(4))
    draws = Predictive(regression, guide=guide, num_samples=200, parallel=parallel)(x, county)
    assert stats.kstest(draws["mean"].flatten(), stats.norm(0, 2).cdf).pvalue > 0.001
    del draws["y"]
    again = Predictive(regression, draws, parallel=parallel)(x + 10, county)
    expected = draws["level"][:, county] + draws["beta"][:, 0] @ (x + 10).T
    assert_close(again["trend"], expected, atol=1e-3, rtol=0)
    assert_close(again["y"], expected, atol=1e-2, rtol=0)


LAWS = [
    (dist.Normal(1.0, 2.0), stats.norm(1, 2)),
    (dist.Cauchy(1.0, 2.0), stats.cauchy(1, 2)),
    (dist.Laplace(1.0, 2.0), stats.laplace(1, 2)),
    (dist.Exponential(2.0), stats.expon(0, 0.5)),
    (dist.Gamma(3.0, 2.0), stats.gamma(3, 0, 0.5)),
    (dist.StudentT(3.0), stats.t(3)),
    (dist.Uniform(1.0, 2.0), stats.uniform(1, 1)),
    (dist.HalfNormal(2.0), stats.halfnorm(0, 2)),
    (dist.Poisson(3.0), stats.poisson(3)),
    (dist.Bernoulli(0.3), stats.bernoulli(0.3)),
    (dist.Binomial(5, 0.3), stats.binom(5, 0.3)),
    (dist.NegativeBinomial(5, 0.3), stats.nbinom(5, 0.7)),
    (dist.Categorical(torch.ones(4)), stats.randint(0, 4)),
]


@pytest.mark.parametrize(("fn", "law"), LAWS, ids=[type(fn).__name__ for fn, _ in LAWS])
def test_parallel_draws_are_independent_and_take_one_pass(fn, law):
    calls = []

    def model():
        calls.append(None)
        ppl.sample("x", fn)

    draws = Predictive(model, num_samples=4000, parallel=True)()["x"].numpy()
    assert len(calls) == 2
    for point in law.ppf([0.2, 0.5, 0.8]):
        assert (draws <= point).mean() == pytest.approx(law.cdf(point), abs=0.035)


@pytest.mark.parametrize(
    "compute",
    [lambda x: x if x > 0 else -x, lambda x: torch.tensor(abs(x.item())), lambda x: x.abs()],
)
def test_parallel_serves_models_that_read_values(compute):
    values = torch.tensor([1.0, -2.0, 3.0])

    def model():
        ppl.deterministic("size", compute(ppl.sample("x", dist.Normal(0.0, 1.0))))

    assert_close(Predictive(model, {"x": values}, parallel=True)()["size"], values.abs())


@pytest.mark.parametrize(
    ("fn", "law"),
    [(dist.Beta(3.0, 2.0), stats.beta(3, 2)), (dist.VonMises(0.0, 2.0), stats.vonmises(2))],
)
def test_parallel_draws_from_rejection_samplers(fn, law):
    draws = Predictive(lambda: ppl.sample("x", fn), num_samples=200, parallel=True)()["x"]
    assert stats.kstest(draws, law.cdf).pvalue > 0.001


def test_parallel_does_not_freeze_numpy_randomness():
    def model():
        ppl.deterministic("noise", torch.tensor(np.random.rand()))

    assert len(Predictive(model, num_samples=5, parallel=True)()["noise"].unique()) == 5


@both_ways
def test_invalid_parameter_in_a_later_draw_is_reported(parallel):
    def model():
        ppl.sample("y", dist.Normal(0.0, ppl.sample("spread", dist.Normal(0.0, 1.0))))

    with pytest.raises(ValueError, match="scale"):
        Predictive(model, {"spread": torch.tensor([1.0, -1.0])}, parallel=parallel)()


def minibatch_model(batch=None):
    with ppl.plate("rows", 20, subsample_size=4, subsample=batch) as rows:
        effect = ppl.sample("effect", dist.Normal(0.0, 10.0))
        ppl.deterministic("gap", effect - rows, event_dim=0)


@both_ways
@pytest.mark.parametrize("batch", [None, torch.tensor([7, 1, 2, 9])])
def test_local_latents_stay_with_their_rows(parallel, batch):
    rows = torch.arange(20.0)
    guide = ag.AutoDelta(minibatch_model, ag.init_to_value(values={"effect": rows}))
    for source in (
        {"guide": guide, "num_samples": 3},
        {"posterior_samples": {"effect": rows.expand(3, 20)}},
    ):
        gap = Predictive(minibatch_model, **source, parallel=parallel)(batch)["gap"]
        assert_close(gap, torch.zeros(3, 4))


@both_ways
def test_each_draw_has_its_own_minibatch(parallel):
    rows = Predictive(minibatch_model, num_samples=5, return_sites=["rows"], parallel=parallel)()
    assert len(rows["rows"].unique(dim=0)) == 5


def test_minibatch_draws_need_their_rows():
    def guide():
        with ppl.plate("rows", 20, subsample_size=4) as rows:
            ppl.sample("effect", dist.Delta(rows.float()))

    draws = Predictive(
        minibatch_model, guide=guide, num_samples=3, return_sites=["rows", "effect"]
    )()
    assert_close(Predictive(minibatch_model, draws)()["gap"], torch.zeros(3, 4))
    with pytest.raises(ValueError, match=r"'effect'.*'rows'"):
        Predictive(minibatch_model, {"effect": draws["effect"]})()


def test_latents_of_other_rows_are_refused():
    def model(size):
        with ppl.plate("rows", size):
            ppl.sample("effect", dist.Normal(0.0, 1.0))

    guide = ag.AutoNormal(model)
    guide(1)
    for predictive in (
        Predictive(model, {"effect": torch.zeros(5)}),
        Predictive(model, guide=guide, num_samples=5),
    ):
        with pytest.raises(ValueError, match="'effect'"):
            predictive(5)


def test_bad_requests():
    posterior, x, county, _ = problem()
    with pytest.raises(ValueError, match=r"'tremd'.*'trend'"):
        Predictive(regression, posterior, return_sites=["tremd"])(x, county)
    with pytest.warns(UserWarning, match=r"'levels'.*'level'"):
        Predictive(regression, {"levels": posterior["level"]})(x, county)
    with pytest.warns(UserWarning, match="num_samples"):
        Predictive(regression, posterior, num_samples=9)
    with pytest.raises(ValueError, match="'mean': 2"):
        Predictive(regression, posterior | {"mean": torch.zeros(2)})
    with pytest.raises(ValueError, match="num_samples"):
        Predictive(regression)
    with pytest.raises(ValueError, match="both"):
        Predictive(regression, posterior, guide=regression)
    with pytest.raises(TypeError, match="guide="):
        Predictive(regression, regression)


def test_vectorized_trace():
    def model(x, y):
        slope = ppl.sample("slope", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 3):
            ppl.sample("y", dist.Normal(ppl.deterministic("trend", slope * x), 1.0), obs=y)

    slopes, x, y = torch.randn(3, 3)
    trace = Predictive(model, {"slope": slopes}).get_vectorized_trace(x, y)
    trace.compute_log_prob()
    assert_close(
        trace.nodes["y"]["log_prob"], torch.tensor(stats.norm.logpdf(y, slopes.outer(x))).float()
    )
    trace = Predictive(model, guide=ag.AutoNormal(model), num_samples=7).get_vectorized_trace(x, y)
    assert trace.nodes["y"]["fn"].batch_shape == (7, 3)


@pytest.mark.parametrize("draws", [3, 5])
def test_vectorized_trace_refuses_to_mix_draws(draws):
    def model():
        with ppl.plate("counties", 3):
            level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 3):
            ppl.sample("y", dist.Normal(level[torch.tensor([1, 1, 0])], 1.0))

    with pytest.raises(ValueError, match="'y'"):
        Predictive(model, {"level": torch.randn(draws, 3)}).get_vectorized_trace()


@both_ways
def test_log_likelihood_is_pointwise(parallel):
    posterior, x, county, trend = problem()
    y = torch.tensor([1.0, 2.0, 3.0])
    stale = {"y": torch.zeros(3, 3), "trend": torch.zeros(3, 3)}
    result = log_likelihood(
        regression, posterior | stale, x, county, y, noise=2.0, parallel=parallel
    )
    assert_close(result, {"y": torch.tensor(stats.norm.logpdf(y, trend, 2.0)).float()})
    del posterior["mean"]
    with pytest.raises(ValueError, match="'mean'"):
        log_likelihood(regression, posterior, x, county, y, parallel=parallel)


@both_ways
def test_log_likelihood_masks_and_does_not_scale(parallel):
    y = torch.tensor([1.0, math.nan])

    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 2), poutine.scale(scale=9.0):
            ppl.sample("y", dist.Normal(level, 1.0), obs=y, missing="skip")

    result = log_likelihood(model, {"level": np.array([0.0, 1.0])}, parallel=parallel)["y"]
    assert_close(result, torch.tensor([[stats.norm.logpdf(d), 0.0] for d in (1, 0)]).float())


@both_ways
@pytest.mark.parametrize("handed_its_batch", [False, True])
def test_log_likelihood_columns_are_fixed_rows(parallel, handed_its_batch):
    y, levels = torch.arange(6.0), torch.randn(4)

    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 6, subsample_size=2) as rows:
            ppl.sample("y", dist.Normal(level, 1.0), obs=y[:2] if handed_its_batch else y[rows])

    expected = stats.norm.logpdf(y[:2] if handed_its_batch else y, levels[:, None])
    actual = log_likelihood(model, {"level": levels}, parallel=parallel)["y"]
    assert_close(actual, torch.tensor(expected).float())


@both_ways
def test_model_that_changes_a_value_in_place_leaves_the_draws_alone(parallel):
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        level += 1
        ppl.deterministic("raised", level)

    draws = {"level": torch.arange(3.0)}
    assert Predictive(model, draws, parallel=parallel)()["raised"].tolist() == [1, 2, 3]
    assert draws["level"].tolist() == [0, 1, 2]
