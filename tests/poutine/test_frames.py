"""Columns of pandas, polars and Arrow."""

import datetime
import math

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.poutine.frames import naming_unconverted

FRAMES = [dict, pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table]
GRADES, LEVELS = ["high", "low", "high"], ["low", "mid", "high"]
ORDERED = pd.Categorical(GRADES, LEVELS, ordered=True)
ROW = st.tuples(
    st.floats(-9, 9, width=32), st.integers(-9, 9), st.booleans(), st.text("ab", max_size=2)
)


@pytest.mark.parametrize("frame", FRAMES)
@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.lists(ROW, min_size=1, max_size=5))
def test_a_frame_comes_back_from_its_tensors(frame, rows):
    columns = dict(zip("fibs", map(list, zip(*rows, strict=True)), strict=True))
    data = ppl.as_tensors(frame(columns))
    assert [x.dtype for x in data.values()] == [torch.float32, torch.long, torch.bool, torch.long]
    assert all(data[name].tolist() == columns[name] for name in "fib")
    assert [data.labels["s"][i] for i in data["s"]] == columns["s"]
    assert data.matrix("fib").tolist() == [list(row[:3]) for row in rows]


@pytest.mark.parametrize("frame", FRAMES)
def test_gaps_dates_and_known_labels(frame):
    days = [datetime.date(2024, 1, day) for day in (2, 1)]
    data = ppl.as_tensors(frame({"n": [1, None], "ok": [None, True], "day": days, "s": ["y", "x"]}))
    assert np.array_equal(data.matrix(["n", "ok"]), [[1, math.nan], [math.nan, 1]], equal_nan=True)
    assert data.labels == {"day": days[::-1], "s": ["x", "y"]}
    later = ppl.as_tensors(frame({"s": ["a", "y"], "n": [1, 2]}), known=data)
    assert later["s"].tolist() == [2, 1] and later["n"].dtype == torch.float32


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"town": ["a", None]}, "'town' has 1 missing labels"),
        ({"mass": ["1,5", "2,5"]}, "'mass' is mostly numbers.*'1,5'"),
        ({"mass": ["1.5", "n/a", "2"]}, "'mass' is mostly numbers.*'n/a'"),
    ],
)
def test_doubtful_columns_are_named(columns, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ppl.as_tensors(pl.DataFrame(columns))


def ordinal(grades):
    fn = dist.OrderedLogistic(torch.zeros(3), torch.tensor([-1.0, 1.0]))
    return poutine.trace(lambda: ppl.sample("grade", fn, obs=grades))().tolist()


@pytest.mark.parametrize(
    "column",
    [ORDERED, pd.Series(ORDERED), pl.Series(GRADES, dtype=pl.Enum(LEVELS)), pa.array(ORDERED)],
    ids=["categorical", "pandas", "polars", "arrow"],
)
def test_a_declared_order_is_kept(column):
    index, labels = ppl.index_labels(column)
    assert labels == LEVELS
    assert index.tolist() == ordinal(column) == ordinal(ppl.as_tensors(column)) == [2, 0, 2]


def test_an_ordinal_likelihood_refuses_categories_without_order():
    for grades in (pd.Categorical(GRADES), ppl.as_tensors(pl.Series(GRADES))):
        with pytest.raises(ValueError, match="'grade' is ordinal"):
            ordinal(grades)
    assert ordinal(ppl.as_tensors({"g": GRADES}, known={"g": LEVELS})["g"]) == [2, 0, 2]


def line(dose, y):
    slope = ppl.sample("slope", dist.Normal(0.0, 1.0))
    mean = dose @ slope.expand(2) if dose.__class__ is torch.Tensor else slope * dose
    ppl.sample("y", dist.Normal(mean, 1.0).expand([2]).to_event(1), obs=y)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("hold", [np.array, pd.Series, pl.Series, pa.array, torch.DoubleTensor])
def test_a_column_that_meets_a_latent_is_named(hold):
    mcmc = ppl.infer.MCMC(ppl.infer.NUTS(line), 1, disable_progbar=True)
    with pytest.raises((TypeError, RuntimeError), match=r"given dose \(.*ppl.as_tensors"):
        mcmc.run(hold([1.0, 2.0]), torch.ones(2))


@pytest.mark.filterwarnings("ignore:Converting a tensor")
def test_a_model_may_read_a_latent_and_observe_a_column():
    y, slope = pl.Series([1.0]), torch.ones((), requires_grad=True)
    with naming_unconverted(line, (None, y), {}), poutine.trace():
        assert ppl.sample("y", dist.Normal(float(slope), 1.0), obs=y) == 1
