"""Plate labels, and prediction for known and new ones."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl
import ppl.distributions as dist

fit = partial(ppl.fit, progress_bar=False)
LABELS = st.text(max_size=2) | st.integers(-2, 2)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(LABELS), st.lists(LABELS, unique=True))
def test_indices_lead_back_to_the_column(column, known):
    index, labels = ppl.index_labels(column, known)
    assert index.dtype == torch.long and (index >= 0).all()
    assert [labels[i] for i in index] == column
    assert labels[: len(known)] == known and len(set(labels)) == len(labels)


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pd.Categorical, pd.Index])
def test_columns_of_any_kind(wrap):
    index, labels = ppl.index_labels(wrap(["b", "a", "b"]))
    assert index.tolist() == [1, 0, 1] and labels == ["a", "b"] and type(labels[0]) is str
    assert ppl.plate("p", labels=wrap(["b", "a"])).index(wrap(["a", "a"])).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ppl.plate("p", labels=["a"]).index(["a", "z"]), "'p' has no label 'z'"),
        (lambda: ppl.plate("p", 2).index(["a"]), "no labels"),
        (lambda: ppl.plate("p", labels=["a", "b", "a"]), r"repeated labels \['a'\]"),
        (lambda: ppl.plate("p", 3, labels=["a"]), "size 3 but 1 labels"),
        (lambda: ppl.plate("p", labels={"a", "b"}), "in order"),
        (lambda: ppl.index_labels(pd.Series(["a", None])), "missing labels.*position 1"),
        (lambda: ppl.index_labels(pd.array([1, None], "Int64")), "missing"),
        (lambda: ppl.index_labels(pd.to_datetime(["2020-01-01", None])), "missing"),
    ],
)
def test_bad_labels_are_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_known_labels_keep_their_posterior_and_new_ones_follow_the_prior(counties):
    draws = counties.fit.predict(
        ["Zumbro", "Dodge", "Aitkin"], torch.arange(3), torch.zeros(3), num_samples=4000
    )
    mean, sd = counties.mean[[0, 5, 2]], counties.sd[[0, 5, 2]]
    sd = np.sqrt(sd**2 + [2.0**2, 0, 0] + 0.5**2)
    assert (np.abs(draws["radon"].mean(0).numpy() - mean) < 0.08 * sd).all()
    assert draws["radon"].std(0).numpy() == pytest.approx(sd, rel=0.06)
    assert draws["excess"][:, 0].std() == pytest.approx(2.0, rel=0.05)


def test_observed_sites_are_drawn_afresh(counties):
    for draws in (counties.fit.predict(), counties.fit.predict(*counties.data)):
        assert draws["radon"].shape == (1000, 40) and (draws["radon"].std(0) > 0.45).all()


def test_labels_of_another_type_draw_a_warning(counties):
    with pytest.warns(UserWarning, match="another type"):
        counties.fit.predict([1, 2], torch.arange(2), torch.zeros(2))


def test_crossed_plates_are_matched_along_each_dim():
    def model(rows, columns, y=None):
        with ppl.plate("rows", labels=rows, dim=-2), ppl.plate("columns", labels=columns):
            z = ppl.sample("z", dist.Normal(0.0, 100.0).expand([2]).to_event(1))
            ppl.sample("y", dist.Normal(z, 0.01).to_event(1), obs=y)

    y = torch.arange(12.0).reshape(2, 3, 2)
    result = fit(model, pd.Index(["a", "b"]), np.array([10, 20, 30]), y)
    z = result.predict(["b", "c"], [30, 40, 10])["z"]
    assert torch.allclose(z[:, 0, [0, 2]].mean(0), y[1, [2, 0]], atol=0.01)
    assert (z[:, 1].std(0) > 80).all() and (z[:, 0, 1].std(0) > 80).all()
    assert result.summary()["z[b, 20, 1]"]["mean"] == pytest.approx(9, abs=0.01)
    assert "compiled" in repr(result)


def test_plates_without_labels():
    def model(x, y=None, groups=2):
        with ppl.plate("groups", groups):
            ppl.sample("group", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", len(x)):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(x, 10.0)), 0.1), obs=y)

    x, y = torch.zeros(3), torch.tensor([5.0, -5.0, 9.0])
    result = fit(model, x, y)
    assert torch.allclose(result.predict(x.clone())["z"].mean(0), y, atol=0.05)
    for other in (torch.zeros(4), x + 1):
        with pytest.warns(UserWarning, match="taken as new rows.*labels="):
            assert (result.predict(other)["z"].std(0) > 9).all()
    with pytest.raises(ValueError, match=r"'groups', which now has 3.*labels="):
        result.predict(x, groups=3)


def test_entries_that_cannot_be_predicted_are_refused():
    def model(names, steps):
        with ppl.plate("units", labels=names):
            z = ppl.sample("z", dist.Normal(0.0, 1.0).mask(False))
            ppl.sample("y", dist.Normal(z, 1.0), obs=torch.zeros(len(names)))
        for i in ppl.plate("steps", labels=steps):
            ppl.sample(f"step_{i}", dist.Normal(0.0, 1.0))

    result = fit(model, ["a"], ["x", "y"], steps=1)
    with pytest.raises(ValueError, match="'z' has a flat prior"):
        result.predict(["a", "b"], ["x", "y"])
    with pytest.raises(ValueError, match=r"'step_0'.*after its label"):
        result.predict(["a"], ["y", "x"])


@pytest.mark.parametrize("engine", ["svi", "mcmc"])
def test_predictive_follows_labels(engine):
    def model(names, y=None):
        with ppl.plate("groups", labels=names):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, 10.0)), 0.1), obs=y)

    data = ["a", "b"], torch.tensor([5.0, -5.0])
    if engine == "svi":
        guide = ppl.infer.autoguide.AutoNormal(model)
        svi = ppl.infer.SVI(model, guide, ppl.optim.Adam(lr=0.05), ppl.infer.Trace_ELBO())
        svi.run(1000, *data, progress_bar=False)
        predictive = ppl.infer.Predictive(model, guide=guide, num_samples=50)
    else:
        mcmc = ppl.infer.MCMC(ppl.infer.NUTS(model), 5000, 200, disable_progbar=True)
        mcmc.run(*data)
        predictive = ppl.infer.Predictive(model, mcmc.get_samples(50))
    assert predictive(["b", "a"])["y"].mean(0).tolist() == pytest.approx([-5, 5], abs=0.3)


def test_rate_of_a_parameter_does_not_follow_its_name():
    def losses(name):
        def model():
            ppl.sample("y", dist.Normal(ppl.param(name, torch.tensor(0.0)), 1.0), obs=3.0)

        return ppl.fit(model, guide=lambda: None, steps=20, progress_bar=False).losses

    assert torch.equal(losses("weight"), losses("height"))
