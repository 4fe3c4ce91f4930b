"""A fit that meets other arguments, or another model, must not answer as if they were its own."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl.workflow import Fit

fit = partial(ppl.fit, seed=0, steps=1, restarts=1, progress_bar=False)
resume = partial(Fit.resume, steps=1, progress_bar=False)
Y = torch.tensor([5.0, -5.0, 9.0])


@pytest.mark.parametrize("subsample", [None, torch.tensor([1, 0])])
def test_rows_of_a_parameter_follow_their_labels(subsample):
    def model(names, y=None, rows=None, event_dim=0):
        with ppl.plate("units", labels=names, subsample=rows):
            level = ppl.param("level", torch.zeros(len(names)), event_dim=event_dim)
            ppl.sample("y", dist.Normal(level, 0.1), obs=y)

    result = fit(model, ["a", "b", "c"], Y)
    expected = Y[[2, 0, 1]] if subsample is None else Y[[0, 2]]
    predicted = result.predict(["c", "a", "b"], rows=subsample)["y"]
    assert torch.allclose(predicted.mean(0), expected, atol=0.05)
    assert torch.allclose(result.predict(["c", "a"])["y"].mean(0), Y[[2, 0]], atol=0.05)
    with pytest.raises(ValueError, match=r"'level' has no value for the new label 'd'"):
        result.predict(["a", "b", "d"])
    with pytest.warns(UserWarning, match="'level' keeps its order"):
        result.predict(["c", "a", "b"], event_dim=None)


def test_new_rows_are_noticed_inside_an_object():
    @dataclass(slots=True)
    class Rows:
        x: torch.Tensor
        y: torch.Tensor | None = None

    def model(data):
        with ppl.plate("rows", len(data.x)):
            ppl.sample(
                "y", dist.Normal(ppl.sample("z", dist.Normal(data.x, 10.0)), 0.1), obs=data.y
            )

    result, other = fit(model, Rows(torch.zeros(3), Y)), SimpleNamespace(x=torch.ones(3), y=None)
    other.itself = other
    assert torch.allclose(result.predict(Rows(torch.zeros(3)))["z"].mean(0), Y, atol=0.05)
    for data in (Rows(torch.ones(3)), other):
        with pytest.warns(UserWarning, match="taken as new rows"):
            assert (result.predict(data)["z"].std(0) > 9).all()


def test_new_rows_in_a_loop_draw_a_warning():
    def model(x):
        for i in ppl.plate("rows", len(x)):
            z = ppl.sample(f"z_{i}", dist.Normal(x[i], 1.0))
            ppl.sample(f"y_{i}", dist.Normal(z, 1.0), obs=Y[i])

    result = fit(model, torch.zeros(1))
    assert result.predict()["z_0"].mean() == pytest.approx(2.5, abs=0.1)
    with pytest.warns(UserWarning, match="loop over plate 'rows'"):
        result.predict(torch.ones(1))


def test_a_changed_model_is_noticed():
    names = {"plate": "units", "site": "z", "param": "offset"}

    def model():
        offset = ppl.param(names["param"], torch.tensor(0.0))
        with ppl.plate(names["plate"], 3):
            z = ppl.sample(names["site"], dist.Normal(offset, 1.0))
            ppl.sample("y", dist.Normal(z, 1.0), obs=Y)

    result = fit(model)
    names["param"] = "shift"
    with pytest.warns(UserWarning, match="no parameter 'shift'"):
        result.predict()
    names |= {"param": "offset", "site": "level"}
    with pytest.warns(UserWarning, match="lacks the fitted site 'z', and has a site 'level'"):
        result.predict()
    names |= {"site": "z", "plate": "groups"}
    with pytest.raises(ValueError, match="'z' was fitted in plate 'units'"):
        result.predict()


@pytest.mark.parametrize("method", ["to_arviz", "check_against_nuts"])
def test_draws_are_not_laid_over_reordered_labels(counties, method):
    names, county, *rest = counties.data
    with pytest.raises(ValueError, match=r"'level'.*other labels"):
        getattr(counties.fit, method)(names[::-1], 3 - county, *rest)


def test_resuming_on_changed_arguments_forgets_convergence(tmp_path):
    def model(y, scale):
        ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, scale)), 1.0), obs=y)

    y = torch.tensor(1.0)
    result = fit(model, y, 10.0, steps=None)
    result.save(tmp_path / "fit")
    assert resume(ppl.load(tmp_path / "fit", model), y, 10.0).converged
    assert not resume(ppl.load(tmp_path / "fit", model), y, 0.01).converged
    y.add_(50)
    assert not resume(result).converged
    assert result.summary()["z"]["mean"] == pytest.approx(51 * 100 / 101, abs=0.1)


def test_resuming_on_other_data_moves_the_parameters():
    def model(y):
        ppl.sample("y", dist.Normal(ppl.param("loc", torch.tensor(0.0)), 1.0), obs=y)

    assert resume(fit(model, Y[0]), Y[1]).params["loc"] == pytest.approx(-5, abs=0.01)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [np.array, pd.Series])
def test_arithmetic_with_a_foreign_array_gets_advice(wrap):
    def model(x):
        mean = ppl.sample("slope", dist.Normal(0.0, 1.0)) * x
        ppl.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=Y)

    with pytest.raises((TypeError, RuntimeError), match="needs a tensor"):
        fit(model, wrap([1.0, 2.0, 3.0]))


def test_a_site_computed_from_a_discrete_one_is_no_mismatch():
    def model():
        loc = ppl.deterministic("loc", 2 * ppl.sample("k", dist.Bernoulli(0.5)) - 1)
        ppl.sample("y", dist.Normal(loc, 1.0), obs=torch.tensor(0.5))

    assert fit(model).sample(2000)["loc"].mean() == pytest.approx(np.tanh(0.5), abs=0.06)


def test_mirrored_modes_of_a_scalar_are_not_swapped_labels():
    def model():
        ppl.sample("other", dist.Normal(0.0, 1.0))  # Only some of its draws could be a weight.
        p = ppl.sample("p", dist.Uniform(0.0, 1.0))
        ppl.sample("y", dist.Normal(p * (1 - p), 0.003), obs=torch.tensor(0.16))

    draws = fit(model, steps=None, restarts=None).sample(2000)["p"]
    assert (draws < 0.5).float().mean() == pytest.approx(0.5, abs=0.05)
    assert (draws - 0.5).abs().mean() == pytest.approx(0.3, abs=0.01)
