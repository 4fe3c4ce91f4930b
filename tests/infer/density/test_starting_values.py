"""A misspelt name among starting values is reported; a spare one is not."""

import pytest

import ppl
import ppl.distributions as dist
from ppl.infer.autoguide import AutoDelta, init_to_value


def model():
    ppl.sample("spread", dist.HalfNormal(1.0))
    ppl.sample("level1", dist.Normal(0.0, 1.0))


def test_misspelt_name_draws_a_warning():
    with pytest.warns(UserWarning, match="'spraed'.*'spread'"):
        AutoDelta(model, init_to_value(values={"spraed": 2.0}))()


def test_names_of_other_sites_are_ignored():
    start = init_to_value(values={"spread": 2.0, "level2": 0.0, "noise": 1.0})
    assert AutoDelta(model, start)()["spread"].item() == pytest.approx(2.0)
