import contextlib
import functools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import ppl
from ppl import distributions as dist
from ppl import settings, util

LIMIT = 3


@pytest.mark.parametrize("family", [dist.Normal, torch.distributions.Normal])
def test_one_switch_governs_validation(family):
    with ppl.validation_enabled(False):
        assert family(0.0, -1.0).scale == -1
        assert not ppl.poutine.is_validation_enabled()
        assert settings.get("validate_infer") is False
    with pytest.raises(ValueError, match="scale"):
        family(0.0, -1.0)


def test_a_bad_setting_changes_nothing():
    with pytest.raises(KeyError, match="typo"):
        settings.set(module_local_params=True, typo=1)
    with pytest.raises(TypeError, match="True or False"):
        settings.set(module_local_params=True, validate="no")
    assert settings.get("module_local_params") is False


def test_registered_setting_is_checked_and_restored(monkeypatch):
    monkeypatch.setattr(settings, "_SETTINGS", dict(settings._SETTINGS))

    @settings.register("limit", __name__, "LIMIT")
    def check(value):
        if value < 0:
            raise ValueError("negative")

    with pytest.raises(ZeroDivisionError), settings.context(limit=0):
        _ = 1 / sys.modules[__name__].LIMIT
    with pytest.raises(ValueError, match="negative"):
        settings.set(limit=-1)
    assert LIMIT == 3


def test_seed_and_state_cover_all_three_generators():
    def draw():
        return torch.rand(()).item(), random.random(), np.random.rand()

    ppl.set_rng_seed(2**40)
    state, first = util.get_rng_state(), draw()
    util.set_rng_state(state)
    assert draw() == first
    ppl.set_rng_seed(2**40)
    assert draw() == first


def test_warnings_about_nan_and_infinity():
    with pytest.warns(UserWarning, match="NaN: loss"):
        util.warn_if_nan(torch.tensor([0.0, torch.nan]), "loss")
    with pytest.warns(UserWarning, match=r"\+inf: loss"):
        util.warn_if_inf(torch.inf, "loss", allow_neginf=True)
    assert util.warn_if_inf(-torch.inf, allow_neginf=True) == -torch.inf


def test_suspended_validation_stays_in_its_thread():
    with settings.suspend_validation(), ThreadPoolExecutor(1) as pool:
        assert dist.Normal(0.0, -1.0).scale == -1
        assert pool.submit(settings.validation_enabled).result()
    assert settings.validation_enabled()


@pytest.mark.parametrize("seed", [np.int32(3), torch.tensor(3)])
def test_seed_may_be_any_integer(seed):
    ppl.set_rng_seed(seed)
    assert np.random.rand() == np.random.RandomState(3).rand()


def test_warning_through_the_standard_library_points_at_the_user():
    observe = functools.partial(ppl.sample, "y", dist.Normal(0.0, 1.0), obs=1.0)
    with pytest.warns(RuntimeWarning) as caught, contextlib.ExitStack() as stack:
        stack.callback(observe)
    assert caught[0].filename == __file__
