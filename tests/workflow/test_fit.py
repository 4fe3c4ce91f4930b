"""Fits against exact posteriors, for each kind of model and each choice that a user can make."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.stats
import torch

import ppl
import ppl.distributions as dist
from ppl.infer import RenyiELBO, Trace_ELBO
from ppl.infer.autoguide import AutoNormal
from ppl.workflow.guide import WhitenedNormal

fit = partial(ppl.fit, progress_bar=False)
READINGS = torch.tensor([2.9, 3.4, 2.7, 3.8])
MEAN, SD = 12.8 / 4.01, 4.01**-0.5


def level_model(readings):
    level = ppl.sample("level", dist.Normal(0.0, 10.0))
    with ppl.plate("rows", len(readings)):
        ppl.sample("reading", dist.Normal(level, 1.0), obs=readings)


def assert_matches(draws, mean, sd, tolerance=0.12):
    draws = draws.double().numpy()
    assert np.abs((draws.mean(0) - mean) / sd).max() < tolerance
    assert np.abs(draws.std(0) / sd - 1).max() < tolerance


def test_hierarchical_posterior_is_exact(counties):
    draws = counties.fit.sample(4000)
    assert {name: x.shape[1:] for name, x in draws.items()} == {
        "mean": (),
        "slope": (),
        "level": (4,),
        "excess": (4,),
    }
    flat = torch.column_stack([draws["mean"], draws["slope"], draws["level"]])
    assert_matches(flat, counties.mean, counties.sd)
    assert torch.allclose(draws["excess"], draws["level"] - draws["mean"][:, None], atol=1e-5)
    assert counties.fit.converged and "full rank" in repr(counties.fit)
    assert counties.fit.diagnose().trustworthy and counties.fit.diagnose().khat < 0.7


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_badly_scaled_regression_with_flat_priors(dtype):
    random = np.random.default_rng(0)
    x = np.column_stack([np.ones(100), random.normal(2000, 10, 100), random.normal(0, 1e-3, 100)])
    y = x @ [5e4, 30.0, 1e6] + random.normal(0, 2000, 100)

    def model(x, y):
        flat = dist.Normal(x.new_zeros(3), 1.0).to_event(1).mask(False)
        beta = ppl.sample("beta", flat)
        sigma = ppl.sample("sigma", dist.HalfNormal(x.new_ones(())).mask(False))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    result = fit(model, torch.tensor(x, dtype=dtype), torch.tensor(y, dtype=dtype))
    beta, (residual,), *_ = np.linalg.lstsq(x, y)
    sd = np.sqrt(np.diag(np.linalg.inv(x.T @ x)) * residual / (100 - 3 - 3))
    draws = result.sample(4000)["beta"]
    assert_matches(draws, beta, sd)
    assert draws.dtype == dtype and result.diagnose().trustworthy


def test_discrete_sites_are_summed_out_and_drawn_from_their_posterior():
    y, centers = torch.tensor([-2.1, -1.7, -2.4, 0.2, 1.9, 2.2] * 5), torch.tensor([-2.0, 2.0])

    def model():
        weight = ppl.sample("weight", dist.Beta(2.0, 2.0))
        with ppl.plate("rows", len(y)):
            side = ppl.sample("side", dist.Bernoulli(weight))
            ppl.sample("y", dist.Normal(centers[side.long()], 1.0), obs=y)

    grid = np.linspace(0, 1, 2001)[1:-1, None]
    left, right = (scipy.stats.norm.pdf(y, c) * w for c, w in ((-2, 1 - grid), (2, grid)))
    mass = (left + right).prod(1) * (grid * (1 - grid))[:, 0]
    mass /= mass.sum()
    mean = mass @ grid[:, 0]
    draws = fit(model).sample(4000)
    assert_matches(draws["weight"], mean, np.sqrt(mass @ (grid[:, 0] - mean) ** 2))
    assert draws["side"].mean(0).numpy() == pytest.approx(mass @ (right / (left + right)), abs=0.03)


def test_model_that_branches_on_its_only_latent():
    def model():
        rain = ppl.sample("rain", dist.Bernoulli(0.2))
        ppl.sample("wet", dist.Bernoulli(0.9 if rain else 0.1), obs=torch.tensor(1.0))

    result = fit(model)
    assert result.converged and result.diagnose().trustworthy
    assert result.sample(300)["rain"].mean() == pytest.approx(0.18 / 0.26, abs=0.08)


def test_parameters_alone_reach_the_maximum_likelihood():
    x = torch.linspace(100, 200, 50)
    y = 300 + 0.02 * x + torch.randn(50)

    def model():
        line = ppl.param("a", torch.tensor(0.0)) + ppl.param("b", torch.tensor(0.0)) * x
        noise = ppl.param("noise", torch.tensor(1.0), dist.constraints.positive)
        with ppl.plate("rows", 50):
            ppl.sample("y", dist.Normal(line, noise), obs=y)

    result, exact = fit(model), scipy.stats.linregress(x.double(), y.double())
    assert result.converged and len(ppl.get_param_store()) == 0
    assert result.params["a"] == pytest.approx(exact.intercept, abs=0.1 * exact.intercept_stderr)
    assert result.summary()["b"]["mean"] == pytest.approx(exact.slope, abs=0.1 * exact.stderr)
    assert "point estimates" in str(result.diagnose())
    assert result.predict()["y"].std(0).mean() == pytest.approx(
        result.params["noise"].item(), rel=0.05
    )


def test_minibatches_give_the_posterior_of_all_rows():
    y = 50 + torch.randn(6000)

    def model():
        level = ppl.sample("level", dist.Normal(0.0, 100.0))
        with ppl.plate("rows", len(y), subsample_size=300) as rows:
            ppl.deterministic("residual", y[rows] - level)
            ppl.sample("y", dist.Normal(level, 1.0), obs=y[rows])

    result = fit(model)
    draws = result.sample(1000)
    assert_matches(draws["level"], y.mean().item(), 6000**-0.5, 0.2)
    assert draws["residual"].shape == (1000, 6000) and result.converged
    assert list(result.summary()) == ["level"] and len(result.summary("residual")) == 6000


@pytest.mark.parametrize(
    ("size", "loss", "family"),
    [(300, None, "sparse"), (2100, None, "sparse"), (2100, Trace_ELBO(), "mean field")],
)
def test_family_follows_size(size, loss, family):
    y = 3 * torch.randn(size)

    def model():
        with ppl.plate("rows", size):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    result = fit(model, loss=loss)
    assert family in repr(result) and result.converged
    assert_matches(result.sample(3000)["z"], y.numpy() / 2, 0.5**0.5)
    if size > 1000:
        assert "2,100 latents it means little" in result.diagnose().notes[0]


@pytest.mark.parametrize("size", [300, 2100])
def test_own_path_derivative_is_that_of_the_whitened_density(size):
    guide = WhitenedNormal(lambda: ppl.sample("z", dist.Normal(torch.zeros(size), 1).to_event(1)))
    guide()
    guide.double()
    for leaf in guide.parameters():
        leaf.detach().normal_(std=0.2)
    u, log_density = guide._draw_with_path_derivative()
    point = u.detach().requires_grad_()
    expected = guide._whitened().log_prob(point)
    assert log_density.item() == pytest.approx(expected.item())
    assert torch.allclose(
        *(torch.autograd.grad(*x)[0] for x in ((log_density, u), (expected, point)))
    )


def test_bent_noise_has_the_density_and_slope_that_its_jacobian_gives():
    def model():
        ppl.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        ppl.sample("scales", dist.HalfNormal(torch.ones(2)).to_event(1))

    guide = WhitenedNormal(model)
    guide()
    guide.double()
    for leaf in guide.parameters():
        leaf.detach().normal_()

    def jacobian(noise):
        return torch.autograd.functional.jacobian(lambda x: guide._bend(x)[0], noise, True)

    noise = torch.randn(5, dtype=torch.float64, requires_grad=True)
    expected = dist.Normal(0.0, 1.0).log_prob(noise).sum() - jacobian(noise).slogdet()[1]
    _, log_density, slope = guide._bend(noise)
    assert log_density.item() == pytest.approx(expected.item())
    assert torch.allclose(slope @ jacobian(noise), -torch.autograd.grad(expected, noise)[0])


def test_scale_of_a_hierarchy_gets_its_true_spread():
    y = torch.tensor(np.random.default_rng(0).normal(0, 2**0.5, 60), dtype=torch.float32)

    def model():
        spread = ppl.sample("spread", dist.HalfNormal(2.0))
        with ppl.plate("groups", 60):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, spread)), 0.8), obs=y)

    grid = np.linspace(0.01, 4, 1000)
    mass = scipy.stats.norm.pdf(y[:, None], 0, np.hypot(grid, 0.8)).prod(0) * np.exp(-(grid**2) / 8)
    mass /= mass.sum()
    sd = np.sqrt(mass @ (grid - mass @ grid) ** 2)
    assert_matches(fit(model).sample(4000)["spread"], mass @ grid, sd)


def test_model_that_cannot_compile_still_fits():
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 10.0))
        seen.append(level.tolist())
        ppl.sample("reading", dist.Normal(level, 1.0).expand([4]).to_event(1), obs=READINGS)

    seen = []
    result = fit(model)
    assert "eagerly" in repr(result) and result.converged
    assert_matches(result.sample(4000)["level"], MEAN, SD)


def written_guide(readings):
    loc = ppl.param("loc", torch.tensor(-40.0))
    scale = ppl.param("scale", torch.tensor(1.0), dist.constraints.positive)
    ppl.sample("level", dist.Normal(loc, scale))


@pytest.mark.parametrize(
    "choices",
    [
        lambda: {"guide": written_guide},
        lambda: {"guide": AutoNormal},
        lambda: {"guide": AutoNormal(level_model), "restarts": 2},
        lambda: {"optim": ppl.optim.Adam(lr=0.002)},
        lambda: {"loss": RenyiELBO(0.9, num_particles=4, vectorize_particles=True)},
    ],
    ids=["function", "class", "restarted", "optim", "loss"],
)
def test_choices_of_the_user(choices):
    result = fit(level_model, READINGS, **choices())
    assert result.converged and result.diagnose().trustworthy
    assert_matches(result.sample(4000)["level"], MEAN, SD)


def test_given_steps_optimizer_and_loss_are_used_as_they_are():
    def shifted(model, guide, *args):
        return Trace_ELBO().differentiable_loss(model, guide, *args) + 1e6

    frozen = ppl.optim.SGD(lr=0.0)
    result = fit(level_model, READINGS, guide=written_guide, optim=frozen, loss=shifted, steps=1234)
    assert len(result.losses) == 1234 and result.losses.min() > 1e6
    assert result.sample()["level"].mean() == pytest.approx(-40, abs=0.2)
    assert not result.converged


@pytest.mark.parametrize("options", [{"steps": 7}, {"steps": 1600, "guide": written_guide}])
def test_running_out_of_steps_is_not_convergence(options):
    result = fit(level_model, READINGS, optim=ppl.optim.Adam(lr=1e-4), **options)
    assert len(result.losses) == options["steps"]
    assert not result.converged and not result.diagnose().trustworthy
    assert "resume" in str(result.diagnose()) and "not converged" in str(result.summary())


def test_restarts_find_the_better_mode():
    def model():
        z = ppl.sample("z", dist.Normal(0.0, 10.0))
        wells = dist.Normal(torch.tensor([0.0, 12.0]), 0.5).log_prob(z) + torch.tensor([0.0, 20.0])
        ppl.factor("wells", wells.logsumexp(-1))

    assert fit(model, restarts=30).sample()["z"].mean() == pytest.approx(12, abs=0.2)


def test_ordered_mixture_finds_every_cluster_unaided():
    clusters = [-20 + 2 * torch.randn(50), 5 + torch.randn(100), 30 + 4 * torch.randn(50)]

    def model(y):
        weights = ppl.sample("weights", dist.Dirichlet(torch.ones(3)))
        mu = ppl.sample("mu", dist.ImproperUniform(dist.constraints.ordered_vector, (), (3,)))
        with ppl.plate("components", 3):
            ppl.sample("mu_prior", dist.Normal(0.0, 30.0), obs=mu)
            parts = dist.Normal(mu, ppl.sample("sigma", dist.HalfNormal(5.0)))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.MixtureSameFamily(dist.Categorical(weights), parts), obs=y)

    found = fit(model, torch.cat(clusters)).sample()["mu"].mean(0)
    assert found.tolist() == pytest.approx([x.mean().item() for x in clusters], abs=0.1)


def test_seeded_fits_in_threads_equal_lone_ones_and_leave_no_trace():
    def run(seed):
        result = fit(level_model, READINGS + seed, guide=written_guide, steps=40, seed=seed)
        return torch.cat([result.losses, result.sample(5)["level"]])

    ppl.param("loc", torch.tensor(7.0))
    state, alone = torch.get_rng_state(), [run(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, alone, pool.map(run, range(3))))
    assert dict(ppl.get_param_store().items()) == {"loc": 7.0}
    assert torch.equal(state, torch.get_rng_state())


def test_fits_that_share_a_guide_keep_their_own_values():
    guide = AutoNormal(level_model)
    first = fit(level_model, READINGS, guide=guide)
    second = fit(level_model, -READINGS, guide=guide)
    assert_matches(first.sample(4000)["level"], MEAN, SD)
    assert_matches(second.sample(4000)["level"], -MEAN, SD)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fit(level_model, READINGS, steps=0), "steps must be"),
        (lambda: fit(level_model, READINGS, restarts=1.5), "restarts must be"),
        (lambda: fit(level_model, READINGS / 0 * 0), "'reading'.*NaN"),
        (lambda: fit(lambda: ppl.sample("n", dist.Poisson(3.0))), "sum out.*'n'"),
        (lambda: fit(lambda: None), "nothing to fit"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_keyword_of_the_model_is_not_taken_for_an_option_of_svi():
    with pytest.raises(TypeError, match="'checkpoint'"):
        fit(lambda checkpoint: level_model(READINGS), checkpoint="file")


def test_handlers_around_the_call_are_not_ignored_silently():
    with pytest.warns(UserWarning, match="ignores the handlers"), ppl.poutine.scale(scale=2.0):
        fit(level_model, READINGS, guide=written_guide, steps=1)
