"""SVI and MCMC lead to the same interface as ``ppl.fit``."""

import copy
import datetime
import enum
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl.infer import MCMC, NUTS, SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

NAMES, Y = ["a", "b"], torch.tensor([-4.0, 4.0])


def levels(names, y=None):
    with ppl.plate("group", labels=names):
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        ppl.deterministic("double", 2 * level)
        ppl.sample("y", dist.Normal(level, 1.0), obs=y)


def by_svi():
    optimizer = ppl.optim.ClippedAdam(lr=0.05, lrd=0.998)
    svi = SVI(levels, AutoNormal(levels), optimizer, Trace_ELBO())
    svi.run(2000, NAMES, Y, progress_bar=False)
    with pytest.raises(ValueError, match="other labels of plate 'group'"):
        svi.posterior(NAMES[::-1], Y)
    return svi.posterior(NAMES, Y)


def by_mcmc():
    mcmc = MCMC(NUTS(levels), 1000, 300, num_chains=2, disable_progbar=True)
    mcmc.run(NAMES, Y)
    return mcmc.posterior()


@pytest.mark.parametrize("engine", [by_svi, by_mcmc])
def test_each_engine_summarises_predicts_and_is_kept(engine, tmp_path):
    result = engine()
    ppl.clear_param_store()
    result.save(tmp_path / "result")
    loaded = ppl.load(tmp_path / "result", levels)
    for twin in (result, loaded, copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        row = twin.summary()["double[b]"]
        assert (row["mean"], row["sd"]) == pytest.approx((4.0, 2**0.5), abs=0.2)
        predicted = twin.predict(["b", "new", "a"])
        assert predicted["y"].mean(0).tolist() == pytest.approx([2.0, 0.0, -2.0], abs=0.2)
        assert torch.equal(predicted["level"][:, 0], result.sample()["level"][:, 1])


@pytest.mark.parametrize("kind", ["param", "module", "model"])
def test_training_on_neither_changes_a_result_nor_is_undone_by_it(kind):
    class Model(ppl.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.centre = ppl.nn.PyroParam(torch.zeros(1))

        def forward(self, y):
            ppl.sample("y", dist.Normal(self.centre[0], 0.01), obs=y)

    net = torch.nn.ParameterList([torch.zeros(1)])

    def model(y):
        centre = ppl.param("c", torch.zeros(1)) if kind == "param" else ppl.module("net", net)[0]
        ppl.sample("y", dist.Normal(centre[0], 0.01), obs=y)

    svi = SVI(
        Model() if kind == "model" else model, lambda y: 0, ppl.optim.SGD(lr=1e-4), Trace_ELBO()
    )
    svi.step(torch.tensor(1.0))  # At this rate a step lands on the datum.
    result = svi.posterior(torch.tensor(1.0))
    svi.step(torch.tensor(5.0))
    assert result.predict()["y"].mean() == pytest.approx(1.0, abs=0.01)
    assert svi.evaluate_loss(torch.tensor(5.0)) < 0


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


@pytest.mark.parametrize(
    "labels",
    [
        pd.period_range("2024Q1", periods=2, freq="Q"),
        pd.interval_range(0.0, 1.0, 2),
        pd.to_timedelta([1, 2], "D"),
        np.array([1, 2], "timedelta64[h]").astype("timedelta64[ns]"),
        pd.date_range("2024-03-31", periods=2, tz="Europe/Paris"),
        pd.MultiIndex.from_product([pd.period_range("2024", periods=2, freq="Y"), ["a"]]),
        [datetime.time(1), Decimal("2.5")],
        [frozenset("ab"), b"ab"],
        list(Colour),
    ],
    ids=lambda labels: type(labels[0]).__name__,
)
def test_labels_of_any_kind_are_saved(labels, posterior_at, tmp_path):
    result = posterior_at(levels, {"level": Y[None]}, labels, Y)
    result.save(tmp_path / "once")
    ppl.load(tmp_path / "once", levels).save(tmp_path / "twice")
    loaded = ppl.load(tmp_path / "twice", levels)
    assert list(loaded.summary()) == list(result.summary())
    assert (loaded.predict(labels[::-1], num_samples=2)["level"] == Y.flip(0)).all()
    assert loaded.to_arviz(labels, Y, num_samples=2).log_likelihood["y"].shape == (2, 1, 2)
