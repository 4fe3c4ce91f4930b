"""Draws against posteriors that are known in closed form or by quadrature."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.distributions import constraints
from ppl.infer import HMC, MCMC, NUTS, RandomWalkKernel
from ppl.infer.autoguide import init_to_mean
from ppl.infer.mcmc.util import initialize_model
from ppl.infer.reparam import LocScaleReparam
from ppl.nn import PyroModule, PyroSample
from ppl.ops.stats import bulk_ess

pytestmark = pytest.mark.filterwarnings("ignore::ppl.infer.mcmc.ConvergenceWarning")


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def run(kernel, *args, draws=4000, **options):
    mcmc = MCMC(kernel, draws, 500, disable_progbar=True, **options)
    mcmc.run(*args)
    return mcmc


def assert_moments(draws, mean, sd, tolerance=0.1):
    draws, mean, sd = draws.double().numpy(), np.asarray(mean), np.asarray(sd)
    assert np.abs((draws.mean(0) - mean) / sd).max() < tolerance
    assert np.abs(draws.std(0) / sd - 1).max() < tolerance


def on_grid(log_density, *grids):
    """The mean and sd of each argument, by quadrature."""
    points = np.meshgrid(*grids, indexing="ij")
    log_weights = log_density(*points)
    weights = np.exp(log_weights - log_weights.max())
    means = [np.average(x, weights=weights) for x in points]
    pairs = zip(points, means, strict=True)
    return [(mean, np.average((x - mean) ** 2, weights=weights) ** 0.5) for x, mean in pairs]


def skewed():
    ppl.sample("rate", dist.Gamma(2.0, 3.0))
    ppl.sample("shares", dist.Dirichlet(torch.tensor([1.0, 2.0, 5.0])))


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: NUTS(skewed),
        lambda: NUTS(skewed, use_multinomial_sampling=False),
        lambda: NUTS(skewed, full_mass=True),
        lambda: NUTS(skewed, step_size=1.1, adapt_step_size=False, adapt_mass_matrix=False),
        lambda: NUTS(skewed, max_tree_depth=2),
        lambda: HMC(skewed),
        lambda: HMC(skewed, step_size=0.6, num_steps=3, adapt_step_size=False),
    ],
)
def test_every_kernel_leaves_the_distribution_invariant(kernel):
    draws = run(kernel(), draws=60_000).get_samples()
    rate, share = draws["rate"][::6].numpy(), draws["shares"][::6, 0].numpy()
    assert stats.kstest(rate, stats.gamma(2, scale=1 / 3).cdf).statistic < 0.025
    assert stats.kstest(share, stats.beta(1, 7).cdf).statistic < 0.025
    assert_moments(draws["rate"], 2 / 3, 2**0.5 / 3, tolerance=0.03)


def test_random_walk():
    mcmc = run(RandomWalkKernel(lambda: ppl.sample("x", dist.Beta(2.0, 4.0))), draws=2000)
    assert_moments(mcmc.get_samples()["x"], 1 / 3, stats.beta(2, 4).std(), tolerance=0.2)
    assert mcmc.diagnostics()["acceptance rate"]["chain 0"] == pytest.approx(0.234, abs=0.1)


def test_chains_get_out_of_the_neck_of_a_funnel():
    def funnel():
        spread = ppl.sample("spread", dist.Exponential(torch.ones(5)))
        ppl.sample("x", dist.StudentT(5.0, 0.0, spread))

    mcmc = run(NUTS(funnel), num_chains=4)
    assert all(len(steps.unique()) > 1000 for steps in mcmc.get_sample_stats(True)["step_size"])
    assert_moments(mcmc.get_samples()["spread"], 1, 1, tolerance=0.15)


def test_simulation_based_calibration():
    """If data come from the prior, the true values rank uniformly among the draws."""
    x, replicates = torch.linspace(-1, 2, 5), 24

    def model(y=None):
        with ppl.plate("replicates", replicates, dim=-2):  # Independent problems, solved at once.
            slope = ppl.sample("slope", dist.StudentT(5.0, 0.0, 1.0))
            noise = ppl.sample("noise", dist.Gamma(4.0, 4.0))
            with ppl.plate("rows", len(x), dim=-1):
                ppl.sample("y", dist.Normal(slope * x, noise), obs=y)

    ranks = {"slope": [], "noise": []}
    for _ in range(12):
        truth = poutine.trace(model).get_trace().nodes
        draws = run(NUTS(model), truth["y"]["value"], draws=380).get_samples()
        for name, found in ranks.items():
            found += (draws[name][::20] < truth[name]["value"]).sum(0).flatten().tolist()
    for found in ranks.values():
        assert stats.chisquare(np.bincount(np.array(found) // 2, minlength=10)).pvalue > 0.01


@pytest.mark.parametrize("full_mass", [None, True, [("b", "a")]])
def test_correlated_flat_regression_takes_few_gradients(full_mass, float64):
    year = torch.arange(1990.0, 2020.0)
    y = 0.3 * year + torch.randn(30)

    def model():
        a = ppl.sample("a", dist.ImproperUniform(constraints.real, (), ()))
        b = ppl.sample("b", dist.Normal(0.0, 1.0).mask(False))
        ppl.sample("other", dist.Normal(torch.zeros(2), 3.0))
        ppl.factor("likelihood", -0.5 * (y - a - b * year).square().sum())

    kernel = NUTS(model, full_mass=full_mass)
    mcmc = run(kernel)
    design = np.stack([np.ones(30), year], 1)
    covariance = np.linalg.inv(design.T @ design)
    draws = torch.stack([mcmc.get_samples()[name] for name in "ab"], 1)
    assert_moments(draws, np.linalg.lstsq(design, y)[0], np.diag(covariance) ** 0.5)
    assert mcmc.get_sample_stats()["n_steps"].double().mean() < 10
    assert bulk_ess(draws[None]).min() > 2000
    if isinstance(full_mass, list):
        blocks = kernel.inverse_mass_matrix
        assert blocks["b", "a"].numpy() == pytest.approx(covariance[::-1, ::-1], rel=0.05)
        assert blocks["other",].tolist() == pytest.approx([9, 9], rel=0.4)


def test_ordered_vector_has_the_law_of_order_statistics():
    def model():
        base = dist.Normal(torch.zeros(2), 1.0).to_event(1)
        ordered = dist.TransformedDistribution(base, [dist.transforms.OrderedTransform()])
        pair = ppl.sample("pair", ordered.mask(False))
        ppl.sample("prior", base, obs=pair)

    mean = math.pi**-0.5
    assert_moments(run(NUTS(model)).get_samples()["pair"], [-mean, mean], (1 - mean**2) ** 0.5)


def test_matrix_supports():
    def model():
        ppl.sample("factor", dist.LKJCholesky(3, 2.0))
        ppl.sample("scatter", dist.Wishart(torch.tensor(6.0), torch.eye(2)))

    draws = run(NUTS(model)).get_samples()
    assert_moments((draws["factor"] @ draws["factor"].mT)[:, 2, 1], 0, 6**-0.5)
    assert_moments(draws["scatter"][:, 1], [0, 6], [6**0.5, 12**0.5])


def test_gaussian_process_by_cholesky(float64):
    x = torch.linspace(0, 5, 8)
    y, distance = x.sin(), (x[:, None] - x) ** 2

    def model():
        length = ppl.sample("length", dist.Gamma(4.0, 3.0))
        factor = torch.linalg.cholesky((-distance / length**2).exp() + 0.1 * torch.eye(8))
        ppl.sample("y", dist.MultivariateNormal(torch.zeros(8), scale_tril=factor), obs=y)

    @np.vectorize
    def log_density(length):
        covariance = np.exp(-distance.numpy() / length**2) + 0.1 * np.eye(8)
        prior = stats.gamma.logpdf(length, 4, scale=1 / 3)
        return prior + stats.multivariate_normal.logpdf(y, cov=covariance)

    (expected,) = on_grid(log_density, np.linspace(0.02, 6, 200))
    assert_moments(run(NUTS(model)).get_samples()["length"], *expected)


def test_moving_average_loop_escapes_starts_at_which_it_explodes(float64):
    noise = torch.randn(61)
    y = noise[1:] + 0.4 * noise[:-1]

    def residuals(theta, series):
        errors = [series[0] + 0 * theta]
        for value in series[1:]:
            errors.append(value - theta * errors[-1])
        return errors

    def model():
        theta = ppl.sample("theta", dist.Normal(0.0, 2.0))
        ppl.sample("errors", dist.Normal(0.0, 1.0), obs=torch.stack(residuals(theta, y)))

    def log_density(theta):
        return -(theta**2) / 8 - np.square(residuals(theta, y.numpy())).sum(0) / 2

    (expected,) = on_grid(log_density, np.linspace(-1, 1, 400))
    assert_moments(run(NUTS(model), draws=1000, num_chains=8).get_samples()["theta"], *expected)


def bounded():
    ceiling = ppl.sample("ceiling", dist.Gamma(3.0, 1.0))
    amount = ppl.sample("amount", dist.Uniform(0.0, ceiling))
    ppl.sample("meter", dist.Normal(amount, 0.5), obs=torch.tensor(4.0))


@pytest.mark.parametrize("by_potential", [False, True])
def test_support_that_moves_with_another_latent(by_potential):
    if by_potential:
        start, potential, transforms, _ = initialize_model(bounded, num_chains=2)
        options = {"initial_params": start, "transforms": transforms, "num_chains": 2}
        mcmc = run(NUTS(potential_fn=potential), draws=15_000, **options)
        with pytest.raises(ValueError, match="'amount' depends on other sites"):
            transforms["amount"].inv(torch.zeros(()))
    else:
        mcmc = run(NUTS(bounded), draws=30_000)

    def log_density(c, a):
        return np.where(a < c, np.log(c) - c - 2 * (a - 4) ** 2, -np.inf)

    expected = on_grid(log_density, np.linspace(0.01, 20, 900), np.linspace(0, 7, 500))
    for draws, moments in zip(mcmc.get_samples().values(), expected, strict=True):
        assert_moments(draws, *moments)


@pytest.mark.parametrize("strategy", [None, "sequential"])
def test_discrete_sites_are_summed_out(strategy):
    y = torch.tensor([-0.3, 0.2, 2.5, 3.1, 3.3])

    def model():
        share = ppl.sample("share", dist.Beta(2.0, 2.0))
        with ppl.plate("rows", len(y)):
            infer = {"enumerate": strategy} if strategy else {}
            z = ppl.sample("z", dist.Bernoulli(share), infer=infer)
            ppl.sample("y", dist.Normal(3 * z, 1.0), obs=y)

    def log_density(p):
        mixed = p[:, None] * stats.norm.pdf(y, 3) + (1 - p[:, None]) * stats.norm.pdf(y)
        return np.log(p * (1 - p)) + np.log(mixed).sum(1)

    mcmc = run(NUTS(model))
    assert list(mcmc.get_samples()) == ["share"] and mcmc.compile_report.compiled
    (expected,) = on_grid(log_density, np.linspace(0.001, 0.999, 300))
    assert_moments(mcmc.get_samples()["share"], *expected)


def test_python_branch_on_the_position_is_followed():
    def model():
        x = ppl.sample("x", dist.Normal(0.0, 1.0))
        ppl.factor("step", torch.tensor(math.log(3) if x > 0 else 0.0))

    mcmc = MCMC(NUTS(model), 500, 50, disable_progbar=True)
    mcmc.run()
    assert (mcmc.get_samples()["x"] > 0).float().mean().item() == pytest.approx(0.75, abs=0.1)
    assert not mcmc.get_sample_stats()["diverging"].any()


def test_missing_data_are_imputed_and_the_seen_entries_do_not_wander():
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 3):
            y, seen = torch.tensor([1.0, 0.0, 2.0]), torch.tensor([True, False, True])
            ppl.sample("y", dist.Normal(level, 1.0), obs=y, obs_mask=seen)

    mcmc = run(NUTS(model))
    assert_moments(mcmc.get_samples()["y_unobserved"][:, 1], 1, (4 / 3) ** 0.5)
    assert mcmc.get_sample_stats()["n_steps"].double().mean() < 10


def masked_by_a_coin():
    with poutine.mask(mask=ppl.sample("coin", dist.Bernoulli(0.5)).bool()):
        ppl.sample("x", dist.Beta(8.0, 2.0))  # Or else uniform.


def masked_by_itself():
    x = ppl.sample("x", dist.Uniform(0.0, 1.0))
    ppl.sample("other", dist.Beta(2.0, 2.0).mask(x > 0.9))


def read_past_a_hinge():
    x = ppl.sample("x", dist.Uniform(0.0, 1.0).mask(torch.tensor(False)))
    ppl.factor("hinge", -(x - 0.9).relu())


@pytest.mark.parametrize(
    ("model", "mean", "sd"),
    [
        (masked_by_a_coin, 0.65, 0.267),
        (masked_by_itself, 0.5, 0.289),
        (read_past_a_hinge, 0.5, 0.288),
    ],
)
def test_masked_latent_that_matters_keeps_its_flat_prior(model, mean, sd):
    mcmc = run(NUTS(model, init_strategy=init_to_mean), draws=20_000)
    assert_moments(mcmc.get_samples()["x"], mean, sd, tolerance=0.06)


def test_reparameterised_funnel_and_scaled_likelihood():
    def model():
        spread = ppl.sample("spread", dist.LogNormal(0.0, 1.0))
        ppl.sample("x", dist.Normal(0.0, spread))
        with poutine.scale(scale=3.0):
            ppl.sample("gauge", dist.Normal(spread.log(), 1.0), obs=torch.tensor(2.0))

    draws = run(NUTS(poutine.reparam(model, {"x": LocScaleReparam(0.0)}))).get_samples()
    assert_moments(draws["spread"].log(), 1.5, 0.5)
    assert_moments(draws["x_decentered"], 0, 1)


def test_module_with_a_prior_and_a_fixed_parameter():
    layer = PyroModule[torch.nn.Linear](1, 1)
    layer.weight = PyroSample(dist.Normal(torch.zeros(1, 1), 1.0).to_event(2))

    def model():
        ppl.sample("y", dist.Normal(layer(torch.ones(1)), 1.0), obs=torch.tensor([2.0]))

    mcmc = run(NUTS(model))
    assert mcmc.compile_report.compiled and layer.bias.grad is None
    assert_moments(mcmc.get_samples()["weight"], (2 - layer.bias.item()) / 2, 0.5**0.5)


def test_float32_terms_are_added_in_float64():
    def model():
        x = ppl.sample("x", dist.Normal(0.0, 2**0.5))
        ppl.factor("constant", torch.tensor(-1e9))  # Neighbouring floats are 64 apart here.
        pair = dist.Normal(torch.stack([x, torch.tensor(1e5)]), 2**0.5).to_event(1)
        ppl.sample("pair", pair, obs=torch.zeros(2))

    mcmc = run(NUTS(model))
    assert mcmc.get_samples()["x"].dtype == torch.float32
    assert_moments(mcmc.get_samples()["x"], 0, 1)


def test_operator_that_stays_with_torch():
    def model():
        x = ppl.sample("x", dist.Normal(0.0, 1.0))
        ppl.factor("tilt", torch.linalg.matrix_exp(torch.eye(2) * x)[0, 0].log())

    mcmc = run(NUTS(model), draws=1000)
    assert mcmc.compile_report.torch_operators
    assert_moments(mcmc.get_samples()["x"], 1, 1, tolerance=0.2)
