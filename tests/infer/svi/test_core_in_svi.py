"""The store, masks and handlers as SVI and the autoguides use them."""

import copy
import math

import pandas as pd
import pytest
import torch
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import poutine
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal
from ppl.nn import PyroModule, PyroParam

DATA = torch.tensor([1.0, math.nan, 2.0])


def sgd(model, guide=lambda: None):
    return SVI(model, guide, ppl.optim.SGD({"lr": 0.1}), Trace_ELBO())


def readings(data=DATA, **options):
    level = ppl.param("level", torch.tensor(0.0))
    with ppl.plate("rows", 3):
        ppl.sample("reading", dist.Normal(level, 1.0), obs=data, **options)


def conjugate():
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ppl.sample("reading", dist.Normal(level, 1.0), obs=10)


@pytest.mark.parametrize(
    "model",
    [
        poutine.mask(readings, ~DATA.isnan()),
        lambda: readings(missing="skip"),
        lambda: readings(pd.Series([1, None, 2], dtype="Int64"), missing="skip"),
    ],
    ids=["mask", "skip", "pandas"],
)
def test_gaps_reach_neither_loss_nor_gradient(model):
    assert sgd(model).step() == pytest.approx(-stats.norm.logpdf([1, 2]).sum())
    assert ppl.param("level").item() == pytest.approx(0.3)


def test_an_unmasked_gap_is_a_short_error():
    with pytest.raises(ValueError, match=r"^Site 'reading' observes 1 NaN[^\n]*$"):
        sgd(readings).step()


def test_the_guide_imputes_a_gap():
    def guide():
        with ppl.plate("rows", 3), poutine.mask(mask=DATA.isnan()):
            ppl.sample("reading_unobserved", dist.Delta(torch.full((3,), 4.0)))

    loss = sgd(lambda: readings(obs_mask=~DATA.isnan()), guide).step()
    assert loss == pytest.approx(-stats.norm.logpdf([1, 4, 2]).sum())
    assert ppl.param("level").item() == pytest.approx(0.7)


@pytest.mark.parametrize("live", [True, False])
def test_loading_reaches_a_guide_before_or_after_its_first_call(live, tmp_path):
    guide, store = AutoNormal(conjugate), ppl.get_param_store()
    svi = sgd(conjugate, guide)
    svi.step()
    best = guide.median()["level"]
    store.save(tmp_path / "best")
    svi.step()
    if not live:
        store.clear()
        guide = AutoNormal(conjugate)
    store.load(tmp_path / "best")
    assert guide.median()["level"] == best


def test_a_second_live_guide_is_reported():
    first, second = AutoNormal(conjugate), AutoNormal(conjugate)
    first()
    with pytest.warns(UserWarning, match=r"AutoNormal\.(locs|scales)\.level"):
        second()


def test_svi_trains_module_local_parameters():
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.level = PyroParam(torch.tensor(0.0))

        def forward(self):
            ppl.sample("reading", dist.Normal(self.level, 1.0), obs=2.0)

    ppl.settings.set(module_local_params=True)
    trained, untouched = Model(), Model()
    sgd(trained).step()
    assert (trained.level.item(), untouched.level.item()) == pytest.approx((0.2, 0))


def test_a_copied_value_can_stand_in_for_its_parameter():
    frozen = {"level": copy.deepcopy(ppl.param("level", torch.tensor(1.0))).requires_grad_(False)}
    loss = sgd(poutine.substitute(lambda: readings(missing="skip"), frozen)).step()
    assert loss == pytest.approx(-stats.norm.logpdf([0, 1]).sum())
    assert ppl.param("level") == 1
