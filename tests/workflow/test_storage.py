"""Saving, loading and resuming."""

import datetime
from functools import partial
from pathlib import Path

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl.infer.autoguide import AutoNormal
from ppl.infer.posterior import storage

fit = partial(ppl.fit, progress_bar=False)
DAYS = [datetime.date(2024, 2, 28), ("leap", 29)]
Y = torch.tensor([4.0, -2.0])


def daily(days, y=None):
    with ppl.plate("days", labels=days):
        ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def assert_is_posterior(result, y=Y):
    z = result.predict(DAYS[::-1], num_samples=4000)["z"].flip(-1)
    assert torch.allclose(z.mean(0), y / 2, atol=0.08)
    assert torch.allclose(z.std(0), torch.tensor(0.5**0.5), atol=0.06)


def test_loaded_fit_needs_no_data(counties, tmp_path):
    counties.fit.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", counties.model)
    assert dict(loaded.summary()) == dict(counties.fit.summary())
    assert loaded.diagnose() == counties.fit.diagnose() and loaded.converged
    assert torch.equal(loaded.losses, counties.fit.losses)
    assert loaded.sample(5000)["excess"].shape == (5000, 4)
    radon = loaded.predict(["Dodge"], torch.tensor([0]), torch.zeros(1))["radon"]
    assert radon.mean() == pytest.approx(counties.mean[-1], abs=0.07)
    assert loaded.to_arviz().posterior["level"].shape == (4, 1000, 4)
    assert loaded.to_arviz(*counties.data).log_likelihood["radon"].shape == (4, 1000, 40)
    with pytest.raises(TypeError, match=r"holds no data.*fit\.resume"):
        loaded.resume()


@pytest.mark.parametrize("version", range(1, storage.VERSION + 1))
def test_file_of_each_version_still_loads_and_resumes(version):
    loaded = ppl.load(Path(__file__).with_name(f"fit_v{version}.safetensors"), daily)
    assert_is_posterior(loaded)
    steps = len(loaded.losses)
    assert len(loaded.resume(DAYS, Y, steps=10, progress_bar=False).losses) == steps + 10
    assert_is_posterior(loaded)


@pytest.mark.parametrize("guide", [None, AutoNormal])
def test_resuming_from_a_file_goes_on_where_the_fit_was(guide, tmp_path):
    first = fit(daily, DAYS, Y, guide=guide, steps=30, seed=1)
    first.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", daily, guide=guide and guide(daily))
    assert not loaded.converged
    loaded.resume(DAYS, Y, steps=20, progress_bar=False)
    first.resume(steps=20, progress_bar=False)
    assert torch.allclose(loaded.losses, first.losses)
    assert loaded.resume(progress_bar=False).converged and loaded.diagnose().trustworthy
    assert_is_posterior(loaded)


def test_resuming_on_other_data():
    result = fit(daily, DAYS, Y)
    with pytest.raises(ValueError, match="site 'z'"):
        result.resume(DAYS[::-1], Y)
    assert_is_posterior(result)
    assert not result.resume(DAYS, -Y, steps=5, progress_bar=False).converged
    assert result.resume(progress_bar=False).converged
    assert_is_posterior(result, -Y)


def test_network_of_a_model_comes_back(tmp_path):
    def make():
        net = torch.nn.Linear(1, 1)

        def model(x, y=None):
            with ppl.plate("rows", len(x)):
                ppl.sample("y", dist.Normal(ppl.module("net", net)(x)[:, 0], 0.01), obs=y)

        return model

    x = torch.linspace(0, 1, 10)[:, None]
    fit(make(), x, 3 * x[:, 0] - 1).save(tmp_path / "fit")
    predicted = ppl.load(tmp_path / "fit", make()).predict(torch.tensor([[2.0]]))
    assert predicted["y"].mean() == pytest.approx(5.0, abs=0.01)


def test_files_and_arguments_that_do_not_fit(tmp_path, monkeypatch):
    path = tmp_path / "fit"
    ppl.get_param_store().save(path)
    with pytest.raises(ValueError, match=r"not written by fit\.save"):
        ppl.load(path, daily)
    fit(daily, DAYS, Y, guide=AutoNormal, steps=1).save(path)
    with pytest.raises(ValueError, match=r"pass guide= to ppl\.load"):
        ppl.load(path, daily).resume(DAYS, Y)
    monkeypatch.setattr(storage, "VERSION", 0)
    with pytest.raises(ValueError, match="Upgrade"):
        ppl.load(path, daily)
