"""Contrasts, kept data, gaps and the prior."""

import math

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl.infer import Predictive, config_enumerate, infer_discrete

NAN = math.nan


def test_a_new_label_is_shared_by_calls_but_noise_and_other_labels_are_not(posterior_at):
    def model(names, dose, y=None):
        slope = ppl.sample("slope", dist.Normal(0.0, 1.0))
        with ppl.plate("clinics", labels=names):
            level = ppl.sample("level", dist.Normal(0.0, 5.0))
        with ppl.plate("rows", len(dose)):
            mean = ppl.deterministic("mean", level[-1] + slope * dose)
            ppl.sample("y", dist.Normal(mean, 1.0), obs=y)

    draws = {"slope": torch.randn(100), "level": torch.randn(100, 1)}
    result = posterior_at(model, draws, ["a"], torch.ones(1), torch.ones(1))
    high, low = (
        result.predict(["a", "b"], torch.ones(1)),
        result.predict(["a", "b"], torch.zeros(9)),
    )
    assert torch.allclose(high["mean"][:, 0] - low["mean"][:, 0], high["slope"], atol=1e-5)
    again = result.predict(["a", "b"], torch.ones(1))
    assert (again["y"] - high["y"]).std() == pytest.approx(2**0.5, rel=0.1)
    other = result.predict(["a", "c"], torch.ones(1))
    assert (other["mean"] - high["mean"]).std() == pytest.approx(5 * 2**0.5, rel=0.1)


def with_gaps(names, x, y=None):
    with ppl.plate("rows", len(x), labels=names):
        full = ppl.sample("x", dist.Normal(0.0, 1.0), obs=x, obs_mask=~x.isnan())
        seen = None if y is None else ~y.isnan()
        ppl.sample("y", dist.Normal(2 * full, 0.01), obs=y, obs_mask=seen)


def test_a_covariate_with_gaps_keeps_its_entries_and_an_outcome_does_not(posterior_at):
    x, y = torch.tensor([NAN, 1.0, 2.0]), torch.tensor([14.0, 50.0, NAN])
    draws = {"x_unobserved": [[7.0, 99.0, 99.0]], "y_unobserved": [[99.0, 99.0, 4.0]]}
    result = posterior_at(with_gaps, draws, ["a", "b", "c"], x, y)
    assert list(result.summary()) == [f"{site}[{row}]" for site in "xy" for row in "abc"]
    assert result.predict()["y"].mean(0).tolist() == pytest.approx([14, 2, 4], abs=0.01)
    # Row b now has a gap where the fit had only a placeholder.
    later = result.predict(["b", "a", "d"], torch.tensor([NAN, NAN, -3.0]))["y"]
    assert later.mean(0).tolist() == pytest.approx([0, 14, -6], abs=0.25)
    assert later[:, 0].std() == pytest.approx(2, rel=0.1)
    replicas = result.to_arviz().posterior_predictive["x_observed"].values
    assert replicas.std(axis=(0, 1)) == pytest.approx(1, rel=0.2)


def test_a_site_that_is_merely_named_like_a_part_is_summarised(posterior_at):
    def model():
        ppl.deterministic("cost", 2 * ppl.sample("cost_unobserved", dist.Normal(0.0, 1.0)))

    assert list(posterior_at(model, {"cost_unobserved": [1.0]}).summary()) == [
        "cost_unobserved",
        "cost",
    ]


def mixture(x, y=None):
    centres = ppl.sample("centres", dist.Normal(torch.zeros(2), 5.0).to_event(1))
    with ppl.plate("rows", len(x)):
        z = ppl.sample("z", dist.Categorical(torch.tensor([0.25, 0.75])))
        ppl.sample("x", dist.Normal(centres[z], 1.0), obs=x)
        ppl.sample("y", dist.Bernoulli(0.1 + 0.8 * z), obs=y)


@pytest.mark.parametrize("size", [3, 5])
def test_kept_data_classify_new_rows(posterior_at, size):
    result = posterior_at(mixture, {"centres": [[-1.0, 1.0]]}, torch.ones(size), torch.ones(size))
    x = torch.tensor([-2.0, 0.0, 0.5])
    chance = torch.sigmoid(2 * x + math.log(3))
    for y in (None, torch.zeros(3)):
        found = result.predict(x, y, keep="x", num_samples=3000)
        assert (found["x"] == x).all()
        assert torch.allclose(found["z"].float().mean(0), chance, atol=0.03)
        assert torch.allclose(found["y"].mean(0), 0.1 + 0.8 * chance, atol=0.03)
    with pytest.raises(ValueError, match="'y' is no site with data to keep"):
        result.predict(x, keep=["y"])


def test_kept_data_cannot_inform_a_new_continuous_latent(posterior_at):
    def model(names, y):
        with ppl.plate("units", labels=names):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    result = posterior_at(model, {"z": [[3.0]]}, ["a"], torch.ones(1))
    assert (result.predict(keep="y")["y"] == 1).all()
    with pytest.warns(UserWarning, match="kept data depend on site 'z'"):
        result.predict(["b"], torch.ones(1), keep="y")


def test_an_option_yields_to_a_parameter_of_the_model(posterior_at):
    def model(groups, keep=1.0):
        ppl.deterministic("total", ppl.sample("z", dist.Normal(0.0, 1.0)) + keep * groups)

    result = posterior_at(model, {"z": [0.0]}, groups=2)
    assert (result.predict(3, keep=5.0)["total"] == 15).all()
    assert (result.to_arviz(groups=2).posterior["total"] == 2).all()


def test_a_forecast_extends_labelled_states(posterior_at):
    def model(days, y=None):
        with ppl.plate("time", labels=range(days)):
            level = ppl.sample("rise", dist.Normal(0.0, 1.0)).cumsum(-1)
            ppl.sample("y", dist.Normal(level, 1e-3), obs=y)

    ahead = posterior_at(model, {"rise": [[5.0] * 4]}, 4, torch.ones(4)).predict(8)["y"][:, 3:]
    assert torch.allclose(ahead.mean(0), torch.tensor(20.0), atol=0.2)
    assert torch.allclose(ahead.var(0), torch.arange(5.0), rtol=0.15, atol=1e-3)


@pytest.mark.parametrize("family", [lambda p: dist.Multinomial(9, p), dist.DirichletMultinomial])
def test_each_row_keeps_its_total(posterior_at, family):
    def model(counts):
        chances = ppl.sample("chances", dist.Dirichlet(torch.ones(2)))
        with ppl.plate("rows", len(counts)):
            ppl.sample("counts", family(chances), obs=counts)

    result = posterior_at(model, {"chances": [[0.2, 0.8]]}, torch.tensor([[1, 1], [0, 0], [4, 5]]))
    counts = result.predict()["counts"]
    assert (counts.sum(-1) == torch.tensor([2, 0, 9])).all()
    assert counts[:, 2, 0].mean() == pytest.approx(1.8, abs=0.3)


def test_event_labels_name_entries_and_are_followed(posterior_at):
    def model(names):
        prior = dist.Normal(torch.zeros(2), 1.0).to_event(1)
        with ppl.plate("units", labels=["u"]):
            ppl.sample("beta", prior, labels=names)

    result = posterior_at(model, {"beta": [[[1.0, 2.0]]]}, ["age", "dose"])
    assert result.summary()["beta[u, dose]"]["mean"] == 2
    assert result.to_arviz().posterior["beta"].sel(beta_dim_1="dose").mean() == 2
    assert result.predict(["dose", "age"])["beta"][0].tolist() == [[2, 1]]
    with pytest.raises(ValueError, match="not fitted for the label 'sex'"):
        result.predict(["age", "sex"])
    with pytest.raises(ValueError, match=r"'beta' got 1 labels.*shape \(2,\)"):
        model(["age"])


def test_a_prior_ignores_the_data_and_leaves_the_store_alone(tmp_path):
    def model(x, y=None):
        slope = ppl.sample("slope", dist.Normal(ppl.param("centre", torch.tensor(1.0)), 3.0))
        with ppl.plate("rows", len(x)):
            z = ppl.sample("z", dist.Bernoulli(0.5))
            ppl.sample("y", dist.Normal(slope * x + 0 * z, 4.0), obs=y)

    for y in (None, torch.full((2,), 100.0)):
        result = ppl.prior(model, torch.ones(2), y)
        result.save(tmp_path / "prior")
        assert result.predict()["y"].std() == pytest.approx(5, rel=0.1)
        far = ppl.load(tmp_path / "prior", model).predict(torch.full((3,), 100.0))["y"]
        assert far.std() == pytest.approx(300, rel=0.1)
        assert result.plot_predictive().axes[0].get_xlabel().startswith("y")
    assert result.to_arviz(num_samples=8).prior_predictive["y"].shape == (4, 2, 2)
    assert not len(ppl.get_param_store())


@pytest.mark.parametrize("count", [10, 400])
def test_infer_discrete_under_predictive_sees_the_data(count):
    model = infer_discrete(config_enumerate(mixture), first_available_dim=-2)
    centres = torch.tensor([[-9.0, 9.0], [9.0, -9.0]]).repeat(count // 2, 1)
    z = Predictive(model, {"centres": centres})(torch.tensor([-9.0, 9.0]), torch.ones(2))["z"]
    assert torch.equal(z, (centres > 0).long())
