"""Diagnostics against ArviZ, and Pyro's summaries against Pyro and NumPy."""

import warnings

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.ops import stats as theirs
from torch.testing import assert_close

from ppl.ops import stats

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)
    import arviz


def autoregression(seed, chains, draws, memory):
    noise = np.random.default_rng(seed).standard_t(3, (chains, draws))
    for t in range(1, draws):
        noise[:, t] += memory * noise[:, t - 1]
    return noise


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 999),
    chains=st.integers(2, 4),
    draws=st.sampled_from([4, 7, 10, 51, 200]),
    memory=st.sampled_from([-0.9, 0.0, 0.5, 0.99]),
    has_ties=st.booleans(),
)
def test_rank_diagnostics_equal_arviz(seed, chains, draws, memory, has_ties):
    x = autoregression(seed, chains, draws, memory)
    x = (3 * x).round() if has_ties else x
    tensor = torch.from_numpy(x)
    assert stats.rank_normalized_r_hat(tensor).item() == pytest.approx(float(arviz.rhat(x)))
    assert stats.bulk_ess(tensor).item() == pytest.approx(float(arviz.ess(x, method="bulk")))
    tail = arviz.ess(x, method="tail", prob=(0.05, 0.95))
    assert stats.tail_ess(tensor).item() == pytest.approx(float(tail))


DIAGNOSTICS = [stats.rank_normalized_r_hat, stats.bulk_ess, stats.tail_ess]


@pytest.mark.parametrize("diagnostic", DIAGNOSTICS)
def test_entries_are_diagnosed_apart_and_undefined_ones_are_nan(diagnostic):
    x = torch.randn(3, 100, 2, 2)
    x[..., 0, 0], x[0, 5, 0, 1] = 7.0, torch.nan
    found = diagnostic(x)
    assert found[0].isnan().all()
    assert_close(found[1, 1], diagnostic(x[..., 1, 1]))
    assert_close(diagnostic(x.permute(2, 1, 3, 0), -1, 1), found, equal_nan=True)
    assert diagnostic(x[:, :3]).isnan().all()


def test_a_single_chain_needs_its_dim():
    with pytest.raises(ValueError, match=r"draws\[None\]"):
        stats.bulk_ess(torch.randn(10))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("gelman_rubin", ()),
        ("split_gelman_rubin", ()),
        ("effective_sample_size", ()),
        ("autocorrelation", (1,)),
        ("autocovariance", (1,)),
        ("quantile", (0.3, 1)),
        ("quantile", ([0.0, 0.25, 1.0], -2)),
        ("pi", (0.8, 1)),
        ("hpdi", (0.8, 1)),
        ("waic", (None, True, 1)),
        ("waic", (torch.linspace(0, 2, 101).double(), False, 1)),
        ("weighed_quantile", ([0.1, 0.7], torch.linspace(0, 2, 101).double(), 1)),
        ("crps_empirical", (torch.ones(101, 2).double(),)),
        ("energy_score_empirical", (torch.ones(3, 2).double(),)),
    ],
)
def test_function_equals_pyros(name, args):
    x = torch.from_numpy(np.stack([autoregression(seed, 3, 101, 0.6) for seed in (0, 1)], -1))
    expected = getattr(theirs, name)(x, *args)
    assert_close(getattr(stats, name)(x, *args), expected, rtol=1e-5, atol=1e-5, check_dtype=False)


def test_quantiles_of_integers_equal_numpy_and_nan_spreads():
    x = torch.tensor([5, 1, 9, 2])
    assert stats.quantile(x, [0.2, 0.9]).tolist() == pytest.approx(np.quantile(x, [0.2, 0.9]))
    assert stats.quantile(torch.tensor([1.0, 2.0, torch.nan]), 0.1).isnan()
    with pytest.raises(ValueError, match="from 0 to 1"):
        stats.hpdi(x, 90)


def test_resampling_without_replacement_is_a_permutation():
    assert sorted(stats.resample(torch.arange(6)[None], 6, dim=1)[0].tolist()) == list(range(6))


@pytest.mark.parametrize("shape", [-0.3, 0.2, 0.9])
def test_pareto_fit_recovers_its_parameters(shape):
    x = scipy.stats.genpareto.rvs(shape, scale=2.0, size=5000, random_state=0)
    assert stats.fit_generalized_pareto(torch.from_numpy(x)) == pytest.approx((shape, 2), abs=0.1)
