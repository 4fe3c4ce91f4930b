"""A labelled hierarchical model whose posterior is exactly normal, fitted once for many tests."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import ppl
import ppl.distributions as dist

NAMES = ["Aitkin", "Becker", "Carver", "Dodge"]


def county_model(names, county, floor, radon=None):
    mean = ppl.sample("mean", dist.Normal(0.0, 5.0))
    slope = ppl.sample("slope", dist.Normal(0.0, 5.0))
    with ppl.plate("county", labels=names):
        level = ppl.sample("level", dist.Normal(mean, 2.0))
        ppl.deterministic("excess", level - mean)
    with ppl.plate("homes", len(county)):
        ppl.sample("radon", dist.Normal(level[county] + slope * floor, 0.5), obs=radon)


@pytest.fixture(scope="session")
def counties():
    """The model, its data, a fit, and the exact mean and sd of (mean, slope, *level)."""
    random = np.random.default_rng(0)
    county, floor = np.arange(40) % 4, random.integers(2, size=40)
    radon = np.array([-2.0, 0.0, 1.0, 4.0])[county] - 0.7 * floor + random.normal(0, 0.5, 40)
    design = np.column_stack([np.zeros(40), floor, np.eye(4)[county]])
    contrasts = np.column_stack([-np.ones(4), np.zeros(4), np.eye(4)])
    precision = design.T @ design / 0.25 + contrasts.T @ contrasts / 4
    covariance = np.linalg.inv(precision + np.diag([1, 1, 0, 0, 0, 0]) / 25)
    data = NAMES, torch.tensor(county), torch.tensor(floor).float(), torch.tensor(radon).float()
    return SimpleNamespace(
        model=county_model,
        data=data,
        fit=ppl.fit(county_model, *data, seed=0, progress_bar=False),
        mean=covariance @ design.T @ radon / 0.25,
        sd=np.sqrt(np.diag(covariance)),
    )
