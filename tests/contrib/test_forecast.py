"""Forecasts, against closed forms and Pyro."""

import pyro
import pyro.contrib.forecast as theirs
import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.contrib import forecast
from ppl.contrib.forecast import Forecaster, ForecastingModel, HMCForecaster, backtest


def none(steps):
    return torch.empty(steps, 0)


class Walk(ForecastingModel):
    """A walk of unit steps, seen through unit noise."""

    def model(self, zero_data, covariates):
        with self.time_plate:
            moves = ppl.sample("moves", dist.Normal(0.0, 1.0))
        self.predict(dist.Normal(0.0, 1.0), moves.cumsum(-1).unsqueeze(-1))


class Filtered(ForecastingModel):
    """The same walk, with its steps integrated out."""

    def model(self, zero_data, covariates):
        ppl.sample("unused", dist.Normal(0.0, 1.0))
        unit, one = dist.Normal(torch.zeros(1), 1.0).to_event(1), torch.eye(1)
        start = dist.Normal(torch.zeros(1), 1e-3).to_event(1)
        self.predict(
            dist.GaussianHMM(start, one, unit, one, unit, duration=zero_data.shape[-2]), zero_data
        )


@pytest.mark.parametrize(
    ("kind", "model", "options"),
    [
        (Forecaster, Filtered, {"num_steps": 1}),
        (Forecaster, Walk, {"time_reparam": "dct", "num_particles": 8, "learning_rate": 0.03}),
        (HMCForecaster, Walk, {"num_warmup": 200, "num_chains": 2}),
        (HMCForecaster, Walk, {"num_warmup": 200, "num_chains": 2, "time_reparam": "haar"}),
    ],
)
def test_forecast_of_a_walk_is_the_conditional_normal(kind, model, options):
    data, times = torch.tensor([[1.0], [2.0], [2.5], [4.0]]), torch.arange(1.0, 8)
    joint = torch.minimum(times[:, None], times) + torch.eye(7)
    gain = joint[4:, :4] @ joint[:4, :4].inverse()
    draws = kind(model(), data, none(4), **options)(data, none(7), 4000, batch_size=1500)
    assert draws.shape == (4000, 3, 1)
    assert_close(draws.mean(0), gain @ data, atol=0.15, rtol=0)
    assert_close(draws[..., 0].T.cov(), joint[4:, 4:] - gain @ joint[:4, 4:], atol=0.4, rtol=0)


def stations(library, base, noise):
    d = library.distributions

    class Stations(base):
        def model(self, zero_data, covariates):
            scale = library.sample("scale", d.LogNormal(torch.zeros(2), 1.0).to_event(1))
            with library.plate("stations", len(zero_data), dim=-2):
                level = library.sample("level", d.Normal(torch.zeros(2), 10.0).to_event(1))
                with self.time_plate:
                    jolt = library.sample("jolt", d.Normal(0.0, 0.01))
                fn = d.Normal(torch.zeros(2), scale).to_event(min(noise, 1))
                if noise == 2:
                    one = torch.eye(2)
                    first, later = (
                        d.Normal(torch.zeros(2), 1.0).to_event(1),
                        d.Normal(0, scale).to_event(1),
                    )
                    fn = d.GaussianHMM(
                        first, one / 2, later, one, later, duration=covariates.shape[-2]
                    )
                self.predict(fn, level + jolt.unsqueeze(-1) + covariates)

    return Stations()


@pytest.mark.parametrize("noise", [0, 1, 2])
def test_density_and_shapes_equal_pyros(noise):
    data, covariates = torch.randn(3, 5, 2), torch.randn(8, 1)
    ours, peer = (
        stations(ppl, ForecastingModel, noise),
        stations(pyro, theirs.ForecastingModel, noise),
    )
    with pyro.plate("particles", 4, dim=-3):
        trace = pyro.poutine.trace(peer).get_trace(data, covariates[:5])
    values = {name: trace.nodes[name]["value"] for name in ("scale", "level", "jolt")}
    with ppl.plate("particles", 4, dim=-3):
        found = poutine.trace(poutine.condition(ours, values)).get_trace(data, covariates[:5])
    assert_close(found.log_prob_sum(), trace.log_prob_sum(), rtol=1e-4, atol=0)
    draws = Forecaster(ours, data, covariates[:5], num_steps=2)(data, covariates, 6)
    expected = theirs.Forecaster(peer, data, covariates[:5], num_steps=2)(data, covariates, 6)
    pyro.clear_param_store()
    assert draws.shape == expected.shape and draws.unique().numel() == draws.numel()


def test_minibatches_of_series_compile_and_forecast_every_series():
    def create_plates(data, covariates):
        return ppl.plate("stations", 3, 2, dim=-2)

    levels, covariates = torch.tensor([-3.0, 0.0, 4.0]).view(3, 1, 1), torch.randn(23, 1)
    data = levels + covariates[:20] + 0.3 * torch.randn(3, 20, 2)
    with ppl.settings.context(compile=True):
        model = stations(ppl, ForecastingModel, 0)
        fit = Forecaster(
            model, data, covariates[:20], create_plates=create_plates, learning_rate=0.1
        )
    assert_close(
        fit(data, covariates, 200).mean(0),
        (levels + covariates[20:]).expand(3, 3, 2),
        atol=0.3,
        rtol=0,
    )


def test_warm_start_keeps_the_fitted_steps():
    data = torch.randn(6, 1)
    before = Forecaster(Walk(), data[:4], none(4), num_steps=5).guide.median()["moves"]
    after = Forecaster(Walk(), data, none(6), num_steps=0, warm_start=True).guide.median()["moves"]
    assert after.shape == (6,) and torch.equal(after[:4], before)


@pytest.mark.parametrize(
    "windows",
    [
        {"min_train_window": 5},
        {"train_window": 3, "test_window": 2, "stride": 2},
        {"min_test_window": 6},
    ],
)
def test_backtest_has_pyros_windows_and_scores(windows):
    def forecaster_fn(model, data, covariates, shift):
        def draw(data, covariates, num_samples, batch_size=None):
            return data.mean() + shift + covariates[len(data) :] * torch.randn(num_samples, 1, 1)

        return draw

    arguments = torch.randn(8, 2), torch.randn(8, 2), lambda: None
    options = {"forecaster_fn": forecaster_fn, "transform": lambda *pair: [x.exp() for x in pair]}
    options["forecaster_options"] = lambda t0=0, t1=1, t2=1: {"shift": t1 / t2}
    found, expected = (
        each.backtest(*arguments, **options, **windows) for each in (forecast, theirs)
    )
    for ours, peer in zip(found, expected, strict=True):
        assert ours.keys() == peer.keys()
        for key in ("t0", "t1", "t2", "seed", "num_samples", "mae", "rmse", "crps"):
            assert ours[key] == pytest.approx(peer[key], rel=1e-4)


@pytest.mark.parametrize("warm_start", [False, True])
def test_backtest_fits_each_window(warm_start):
    options = {"num_steps": 3, "warm_start": warm_start}
    results = backtest(
        torch.randn(5, 1), none(5), Walk, min_train_window=3, forecaster_options=options
    )
    assert [each["t1"] for each in results] == [3, 4] and all(each["crps"] > 0 for each in results)


def test_mistakes_are_named():
    class Flat(ForecastingModel):
        def model(self, zero_data, covariates):
            self.predict(dist.Normal(0.0, 1.0), zero_data[:, 0])

    data = torch.randn(4, 1)
    for mistake, message in [
        (lambda: Walk()(data[:, 0], none(4)), "last dim of size 1"),
        (lambda: Flat()(data, none(4)), "unsqueeze"),
        (lambda: Forecaster(Walk(), data, none(6)), "same steps"),
        (lambda: Forecaster(Walk(), data, none(4), num_steps=1)(data, none(4), 2), "run on past"),
        (
            lambda: Forecaster(Walk(), data, none(4), num_steps=1)(data[:2], none(4), 2),
            "were fitted",
        ),
        (lambda: backtest(data, none(4), Walk, train_window=4), "fit in 4 steps"),
    ]:
        ppl.clear_param_store()
        with pytest.raises(ValueError, match=message):
            mistake()
