"""Censored and truncated data, hurdles, and supports that differ between the parts of a family."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import ppl
import ppl.distributions as dist
from ppl.distributions import transforms
from ppl.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from ppl.infer.autoguide import AutoDelta, AutoNormal

t = torch.tensor
# For each base: how a parameter builds it, SciPy's twin, and that parameter's true value.
BASES = {
    "gamma": (lambda a: dist.Gamma(a, 0.5), lambda a: stats.gamma(a, scale=2), 2.5),
    "student": (lambda a: dist.StudentT(a, 4.0, 2.0), lambda a: stats.t(a, 4, 2), 3.0),
    "normal": (lambda a: dist.Normal(a, 3.0), lambda a: stats.norm(a, 3), 4.0),
    "weibull": (lambda a: dist.Weibull(5.0, a), lambda a: stats.weibull_min(a, scale=5), 1.5),
    "poisson": (dist.Poisson, stats.poisson, 4.5),
    "nbinom": (
        lambda a: dist.NegativeBinomial2(4.0, a),
        lambda a: stats.nbinom(a, a / (a + 4)),
        2.0,
    ),
}
each_base = pytest.mark.parametrize("name", BASES)


def chance(oracle, start, end):
    """Of the range with both its ends, or the density where they are equal."""
    is_count = hasattr(oracle, "pmf")
    mass = oracle.cdf(end) - oracle.cdf(np.subtract(start, is_count))
    return mass if is_count else np.where(np.equal(start, end), oracle.pdf(start), mass)


@each_base
def test_each_row_is_censored_in_its_own_way(name):
    build, twin, a = BASES[name]
    value, left, right = (
        t([3, 3, 3, 3, 3, 1, 9]),
        t([0, 1, 0, 0, 0, 0, 0]),
        t([0, 0, 1, 0, 0, 0, 0]),
    )
    until = t([math.nan, 3, 3, 6, math.inf, 1, 9])
    fn = dist.Censored(build(a), 1, 9, left=left, right=right, until=until)
    expected = chance(
        twin(a), [3, -np.inf, 3, 3, 3, -np.inf, 9], [3, 3, np.inf, 6, np.inf, 1, np.inf]
    )
    assert fn.log_prob(value).exp().numpy() == pytest.approx(expected, rel=1e-5)
    with pytest.raises(ValueError, match="support"):
        fn.log_prob(t(10.0))
    draws = fn([3000])
    assert (draws == 9).float().mean() == pytest.approx(expected[-1], abs=0.01) and draws.min() == 1


@each_base
@pytest.mark.parametrize("low, high", [(2, 6), (None, 1), (40, None)])
def test_truncation(name, low, high):
    build, twin, a = BASES[name]
    fn, oracle = dist.Truncated(build(a), low, high).expand([2000]), twin(a)
    start = -np.inf if low is None else low - hasattr(oracle, "pmf")
    mass = oracle.sf(start) - oracle.sf(np.inf if high is None else high)
    draws = fn()
    x = draws.double().numpy()
    assert fn.log_prob(draws).numpy() == pytest.approx(
        np.log(getattr(oracle, "pmf", getattr(oracle, "pdf", None))(x) / mass), abs=1e-4
    )
    levels = (oracle.sf(start) - oracle.sf(x)) / mass
    assert fn.cdf(draws).numpy() == pytest.approx(levels, abs=1e-5)
    assert np.abs(stats.rankdata(x, "max") / len(x) - levels).max() < 0.04


@each_base
def test_compiled_fit_of_censored_and_truncated_data_finds_the_maximum_likelihood(name):
    build, twin, a = BASES[name]
    y = twin(a).rvs(300, random_state=0)
    y = np.minimum(y[y >= 1], 6)

    def model(y):
        a = ppl.param("a", t(2.0), dist.constraints.positive)
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Censored(dist.Truncated(build(a), low=1), high=6), obs=y)

    def cost(a):
        return -np.log(
            chance(twin(a), y, np.where(y < 6, y, np.inf)) / chance(twin(a), 1, np.inf)
        ).sum()

    svi = SVI(model, lambda y: None, ppl.optim.Adam(lr=0.02), Trace_ELBO())
    result = svi.run(400, t(y, dtype=torch.float32), compile=True, progress_bar=False)
    best = optimize.minimize_scalar(cost, bounds=(0.5, 30))
    assert result.torch_operators == () and result.losses[-1] == pytest.approx(best.fun, abs=0.02)


def test_censored_rows_are_predicted_and_scored_like_any_others():
    def model(days, is_alive):
        rate = ppl.sample("rate", dist.Gamma(2.0, 1.0))
        with ppl.plate("rows", len(days)):
            ppl.sample("days", dist.Censored(dist.Exponential(rate), right=is_alive), obs=days)

    days, is_alive = t([1.0, 2.0, 0.0, 4.0] * 10), t([False, False, True, True] * 10)
    fit = ppl.fit(model, days, is_alive, progress_bar=False)
    rate = fit.sample(1000)["rate"][:, None]
    assert rate.mean() == pytest.approx(22 / 71, rel=0.05)
    torch.testing.assert_close(fit.log_likelihood()["days"], rate.log() * ~is_alive - rate * days)
    assert fit.predict()["days"].mean() == pytest.approx(71 / 21, rel=0.05)


def test_truncated_guide_has_pathwise_gradients():
    shape = t(3.0, requires_grad=True)
    dist.Truncated(dist.Gamma(shape, 1.0), 2.0, 5.0).rsample([4000]).mean().backward()
    means = [stats.gamma(a).expect(lb=2, ub=5, conditional=True) for a in (2.99, 3.01)]
    assert shape.grad == pytest.approx((means[1] - means[0]) / 0.02, rel=0.03)


def test_hurdle_is_predicted_in_batches():
    def model():
        with ppl.plate("rows", 50):
            ppl.sample("y", dist.HurdlePoisson(0.3, 0.8))

    draws, fn = (
        Predictive(model, num_samples=200, parallel=True)()["y"],
        dist.HurdlePoisson(0.3, 0.8),
    )
    assert (draws == 0).float().mean() == pytest.approx(0.3, abs=0.02)
    assert fn.mean == pytest.approx(0.7 * 0.8 / (1 - math.exp(-0.8)))
    assert [draws.mean(), draws.var()] == pytest.approx(
        [fn.mean.item(), fn.variance.item()], rel=0.05
    )


def test_mistakes_are_named():
    for build, message in [
        (lambda: dist.Truncated(dist.Normal(0.0, 1.0), 2, 1), "high - low"),
        (lambda: dist.Truncated(dist.Gamma(1.0, 1.0), high=-1.0).log_prob(t(-2.0)), "support|mass"),
        (lambda: dist.Censored(dist.Dirichlet(torch.ones(2))), "of scalars"),
        (lambda: dist.Censored(dist.Normal(0.0, 1.0), right=t([1, 2])), "right"),
        (lambda: dist.Censored(dist.Normal(0.0, 1.0), until=1.0).log_prob(t(2.0)), "until"),
        (lambda: dist.Censored(torch.distributions.Normal(0, 1), 0).log_prob(t(2.0)), "log_cdf"),
        (lambda: dist.VonMises(0.0, 1.0).cdf(t(0.0)), "VonMises has no cdf"),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            build()


@pytest.mark.parametrize(
    "prior",
    [dist.Censored(dist.Normal(0.0, 1.0), 0.0), dist.HurdleGamma(0.5, 2.0)],
    ids=["limit", "zero"],
)
def test_nuts_refuses_a_prior_with_a_point_mass(prior):
    with pytest.raises((ValueError, NotImplementedError), match="'x'"):
        MCMC(NUTS(lambda: ppl.sample("x", prior)), 10, disable_progbar=True).run()


def test_parts_with_other_supports():
    parts = dist.Uniform(t([0.0, 1.0]), t([1.0, 3.0]))
    mixture = dist.MixtureSameFamily(dist.Categorical(t([0.3, 0.7])), parts)
    assert mixture.log_prob(t([0.5, 2.0])).exp().tolist() == pytest.approx([0.3, 0.35])
    assert 0 < AutoDelta(lambda: ppl.sample("x", mixture))()["x"] < 3
    trials = dist.MixtureSameFamily(dist.Categorical(t([0.5, 0.5])), dist.Binomial(t([1, 3]), 0.5))
    assert trials.log_prob(t([1, 3])).exp().tolist() == pytest.approx([7 / 16, 1 / 16])
    for base, x, density in [
        (dist.Pareto(1.0, 2.0), 2.0, 0.25),
        (dist.Truncated(dist.Geometric(0.5), 2), 3.0, 0.25),
    ]:
        fn = dist.ZeroInflatedDistribution(base, gate=0.2)
        assert fn.log_prob(t([0.0, x])).exp().tolist() == pytest.approx([0.2, 0.8 * density])


@pytest.mark.parametrize(
    "base, transform, ends",
    [
        (dist.Uniform(5.0, 10.0), transforms.PowerTransform(t(-1.0)), (0.1, 0.2)),
        (dist.Pareto(2.0, 1.0), transforms.PowerTransform(t(-1.0)), (0, 0.5)),
        (dist.HalfNormal(1.0), transforms.SigmoidTransform(), (0.5, 1)),
        (dist.Uniform(1.0, math.e), transforms.ExpTransform().inv, (0, 1)),
        (dist.Beta(2.0, 2.0), transforms.TanhTransform(), (0, math.tanh(1))),
    ],
)
def test_bounds_pass_through_a_monotone_transform(base, transform, ends):
    fn = dist.TransformedDistribution(base, transform)
    reached = dist.biject_to(fn.support)(t([-30.0, 30.0]))
    assert reached.tolist() == pytest.approx(ends, abs=1e-6)
    assert ends[0] < AutoNormal(lambda: ppl.sample("x", fn))()["x"] < ends[1]


def test_numbers_are_not_rounded():
    trials, expected = 50_000_001, stats.binom.logpmf(3, 50_000_001, 1 / (1 + math.exp(17)))
    for total in (trials, t(trials), np.array([trials])):
        assert dist.Binomial(total, logits=17.0).log_prob(t(trials - 3)).item() == pytest.approx(
            expected, abs=1e-4
        )
    site = ppl.poutine.trace(lambda: ppl.sample("y", dist.Poisson(1.0), obs=[trials])).get_trace()
    assert site.nodes["y"]["value"].item() == trials
    assert dist.Multinomial(trials, torch.ones(3))().sum().item() == trials
    assert dist.Uniform(1.7e9, 1.7e9 + 100).log_prob(
        t(1.7e9 + 90, dtype=torch.float64)
    ) == pytest.approx(-math.log(100))
    for fn in (
        dist.Uniform(0.1, 0.7),
        dist.Pareto(0.1, 1.0),
        dist.TruncatedNormal(0.0, 1.0, 0.1),
        dist.Truncated(dist.Normal(0.0, 1.0), 0.1),
    ):
        assert fn.log_prob(t([0.1, 0.7], dtype=torch.float64)).isfinite().all()


@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_a_temperature_for_each_row(shape):
    temperature = t([0.5, 1.0, 2.0])
    fn = dist.RelaxedOneHotCategorical(temperature.reshape(shape), torch.ones(3, 2))
    torch.testing.assert_close(fn.log_prob(torch.full((3, 2), 0.5)).exp(), temperature)
    assert fn.expand([4, 3])().shape == (4, 3, 2)


def test_predictive_infers_labels_given_the_posterior_draws():
    def model(y):
        centres = ppl.sample("centres", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with ppl.plate("rows", len(y)):
            label = ppl.sample(
                "label", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"}
            )
            ppl.sample("y", dist.Normal(centres[label], 0.5), obs=y)

    y = t([-3.0, 3.0])
    draws = Predictive(ppl.infer.infer_discrete(model, -2), {"centres": y.expand(30, 2)})(y)
    assert (draws["label"].reshape(30, 2) == t([0, 1])).all()
