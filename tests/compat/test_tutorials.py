"""Idioms of Pyro's tutorials that go beyond one evaluation of a loss, eager and compiled."""

import math
from functools import partial
from queue import Queue

import pytest
import torch
from scipy import stats
from torch import nn
from torch.testing import assert_close

import ppl as pyro
import ppl.distributions as dist
import ppl.distributions.transforms as T
from ppl import poutine
from ppl.distributions import constraints
from ppl.infer import SVI, Trace_ELBO, TraceEnum_ELBO, config_enumerate, infer_discrete
from ppl.infer.autoguide import AutoDelta, AutoNormalizingFlow
from ppl.ops.indexing import Vindex
from ppl.optim import Adam, ClippedAdam

FLIPS = torch.tensor([1.0] * 6 + [0.0] * 4)


def fit(model, guide, loss, *args, steps=400, optim=None, **kwargs):
    """Takes a few eager steps, and then compiled ones."""
    svi = SVI(model, guide, optim or ClippedAdam({"lr": 0.05, "lrd": 0.995}), loss=loss)
    for _ in range(2):
        svi.step(*args, **kwargs)
    return svi.run(steps, *args, compile=True, progress_bar=False, **kwargs).losses


@pytest.mark.parametrize("has_prior, expected", [(False, 6 / 10), (True, 15 / 28)])
def test_maximum_likelihood_and_map(has_prior, expected):
    def model(flips):
        bias = pyro.sample("bias", dist.Beta(10.0, 10.0).mask(has_prior))
        for i in pyro.plate("flips", len(flips)):
            pyro.sample(f"flip_{i}", dist.Bernoulli(bias), obs=flips[i])

    guide = AutoDelta(model)
    fit(model, guide, Trace_ELBO(), list(FLIPS))
    assert guide.median()["bias"].item() == pytest.approx(expected, abs=1e-3)


def test_mixture_with_restarts_and_then_a_guide_for_memberships():
    points = torch.tensor([0.0, 1.0, 10.0, 11.0, 12.0])

    @config_enumerate
    def model(points):
        with pyro.plate("clusters", 2):
            centres = pyro.sample("centres", dist.Normal(0.0, 100.0))
        with pyro.plate("points", len(points)):
            cluster = pyro.sample("cluster", dist.Categorical(torch.ones(2)))
            pyro.sample("point", dist.Normal(centres[cluster], 1.0), obs=points)

    def restart(seed):
        pyro.set_rng_seed(seed)
        pyro.clear_param_store()
        visible = poutine.block(model, expose=["centres"])
        return AutoDelta(visible, lambda site: points[torch.randperm(5)[:2]].sort().values)

    elbo = TraceEnum_ELBO(max_plate_nesting=1)
    centres = restart(min(range(5), key=lambda seed: elbo.loss(model, restart(seed), points)))
    fit(model, centres, elbo, points)
    assert centres.median()["centres"].tolist() == pytest.approx([0.5, 11], abs=0.01)
    trained = poutine.replay(model, poutine.trace(centres).get_trace(points))
    best = poutine.trace(infer_discrete(trained, first_available_dim=-2, temperature=0))
    assert best.get_trace(points).nodes["cluster"]["value"].tolist() == [0, 0, 1, 1, 1]

    @config_enumerate
    def guide(points):
        with poutine.block(hide_types=["param"]):
            centres(points)
        with pyro.plate("points", len(points)):
            chances = pyro.param("chances", torch.ones(5, 2) / 2, constraints.simplex)
            pyro.sample("cluster", dist.Categorical(chances))

    fit(model, guide, elbo, points)
    assert pyro.param("chances")[:, 1].tolist() == pytest.approx([0, 0, 1, 1, 1], abs=0.02)


def test_second_order_chain_on_minibatches_learns_its_period():
    series = torch.tensor([0.0, 0, 1, 1]).repeat(6, 2)
    lengths = torch.tensor([8, 5, 8, 6, 7, 8])

    def model(series, batch_size):
        moves = pyro.param("moves", torch.ones(2, 2, 2) / 2, constraints.simplex)
        with pyro.plate("series", len(series), batch_size) as batch:
            older = old = torch.tensor(1)
            for t in pyro.markov(range(series.shape[1]), history=2):
                with poutine.mask(mask=t < lengths[batch]):
                    step = dist.Categorical(Vindex(moves)[older, old])
                    older, old = old, pyro.sample(f"x_{t}", step, infer={"enumerate": "parallel"})
                    pyro.sample(f"y_{t}", dist.Bernoulli(0.01 + 0.98 * old), obs=series[batch, t])

    fit(model, lambda *_, **__: None, TraceEnum_ELBO(), series, batch_size=3)
    assert pyro.param("moves").argmax(-1).tolist() == [[1, 1], [0, 0]]


def test_objective_written_with_traces():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=torch.tensor(3.0))

    def guide():
        pyro.sample("z", dist.Normal(pyro.param("loc", torch.tensor(0.0)), 0.01))

    def annealed(model, guide, weight):
        draws = poutine.trace(guide).get_trace()
        prior, data = poutine.trace(poutine.replay(model, draws)).get_trace(), {"y"}
        kl = draws.log_prob_sum() - prior.log_prob_sum(lambda name, _: name not in data)
        return weight * kl - prior.nodes["y"]["fn"].log_prob(prior.nodes["y"]["value"])

    fit(model, guide, annealed, weight=0.2)
    assert pyro.param("loc").item() == pytest.approx(3 / 1.2, abs=0.02)


def test_semi_supervised_labels_by_score_function():
    def model(reading):
        label = pyro.sample("label", dist.OneHotCategorical(torch.ones(2)))
        pyro.sample("reading", dist.Normal(label[..., 1], 1.0), obs=reading)

    def guide(reading):
        pyro.sample("label", dist.OneHotCategorical(logits=pyro.param("logits", torch.zeros(2))))

    fit(model, guide, Trace_ELBO(100, vectorize_particles=True), torch.tensor(2.0))
    assert pyro.param("logits").diff().item() == pytest.approx(1.5, abs=0.15)


def test_recurrent_guide_with_flows_and_ragged_series():
    reader, start = nn.RNN(1, 2, batch_first=True), nn.Linear(2, 2)
    flows = nn.ModuleList([T.affine_autoregressive(2, hidden_dims=[4])])

    def model(series, lengths):
        with pyro.plate("series", len(series)):
            for t, column in enumerate(series.unbind(1)):
                z = pyro.sample(
                    f"z_{t}", dist.Normal(torch.zeros(2), 1).to_event(1).mask(t < lengths)
                )
                pyro.sample(f"y_{t}", dist.Normal(z[:, 0], 1).mask(t < lengths), obs=column)

    def guide(series, lengths):
        pyro.module("networks", nn.ModuleList([reader, start, flows]))
        packed = nn.utils.rnn.pack_padded_sequence(series[..., None], lengths, batch_first=True)
        summaries, _ = nn.utils.rnn.pad_packed_sequence(reader(packed)[0])
        with pyro.plate("series", len(series)):
            for t, summary in enumerate(summaries):
                fn = dist.TransformedDistribution(dist.Normal(start(summary), 1), list(flows))
                pyro.sample(f"z_{t}", fn.mask(t < lengths))

    series = torch.tensor([[1.0, -1.0], [2.0, math.nan]])
    losses = fit(model, guide, Trace_ELBO(), series, torch.tensor([2, 1]), steps=800)
    evidence = stats.norm.logpdf([1, -1, 2], scale=2**0.5).sum()
    assert losses[-200:].mean().item() == pytest.approx(-evidence, abs=0.2)


def test_flow_guide_from_iterated_layers():
    def model():
        pyro.sample("x", dist.Normal(torch.tensor([2.0, -1.0]), 0.5).to_event(1))

    guide = AutoNormalizingFlow(model, partial(T.iterated, 2, T.affine_autoregressive))
    fit(model, guide, Trace_ELBO(), steps=800)
    assert guide.median()["x"].tolist() == pytest.approx([2, -1], abs=0.15)


def test_conditional_density_in_a_torch_loop():
    context = torch.randn(200, 1)
    points = 0.5 * context + 0.3 * torch.randn(200, 1)
    layer = T.conditional_spline(1, context_dim=1)
    fn = dist.ConditionalTransformedDistribution(dist.Normal(torch.zeros(1), 1.0), [layer])
    optim = Adam({"lr": 0.03})
    for _ in range(60):
        layer.zero_grad()
        loss = -fn.condition(context).log_prob(points).mean()
        loss.backward()
        optim(list(layer.parameters()))
        fn.clear_cache()
    assert loss.item() == pytest.approx(stats.norm.entropy(scale=0.3), abs=0.15)


def test_search_of_all_paths_with_a_queue():
    def model():
        if pyro.sample("first", dist.Bernoulli(0.3)):
            pyro.sample("second", dist.Bernoulli(0.5))

    pending, chances = Queue(), []
    pending.put(poutine.Trace())
    while not pending.empty():
        trace = poutine.trace(poutine.queue(model, queue=pending)).get_trace()
        chances.append(trace.log_prob_sum().exp().item())
    assert sorted(chances) == pytest.approx([0.15, 0.15, 0.7])


def test_forecast_of_a_fitted_random_walk():
    series, one = 2 * torch.randn(32, 1).cumsum(0), torch.eye(1)

    def walk(duration):
        shock = dist.Normal(
            0.0, pyro.sample("volatility", dist.LogNormal(0.0, 9.0).mask(False))[None]
        )
        exact = dist.Normal(torch.zeros(1), 1e-3).to_event(1)
        return dist.GaussianHMM(exact, one, shock.to_event(1), one, exact, duration=duration)

    def model():
        pyro.sample("series", walk(len(series)), obs=series)

    guide = AutoDelta(model, lambda site: torch.tensor(1.0))
    fit(model, guide, Trace_ELBO(), steps=150)
    volatility = series.diff(dim=0, prepend=torch.zeros(1, 1)).square().mean().sqrt()
    forecast = poutine.replay(walk, poutine.trace(guide).get_trace())(36)
    last = forecast.prefix_condition(series).sample([4000])[:, -1, 0]
    assert_close([last.mean(), last.std()], [series[-1, 0], 2 * volatility], atol=0.25, rtol=0)
