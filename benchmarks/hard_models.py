"""Hard posteriors with seeded data, in float64, for the library that PPL_BACKEND names.

A masked distribution is a flat prior over its support.
"""

import importlib
import math
import os

import numpy as np

BACKEND = os.environ.get("PPL_BACKEND", "ppl")
ppl = importlib.import_module(BACKEND)
dist = importlib.import_module(f"{BACKEND}.distributions")
xp = importlib.import_module("jax.numpy" if BACKEND == "numpyro" else "torch")
if BACKEND == "numpyro":
    ppl.enable_x64()
else:
    xp.set_default_dtype(xp.float64)


def tensors(arrays):
    return [xp.asarray(array) for array in arrays]


def groups_data():
    rng = np.random.default_rng(4)
    group = np.repeat(np.arange(60), rng.integers(1, 4, size=60))
    return [group, rng.normal(1.0, 0.3, size=60)[group] + rng.normal(size=len(group))]


def sparse_groups_centered():
    """Sixty groups of one to three rows, centred; the data allow a spread of zero."""
    group, y = tensors(groups_data())

    def model():
        mu = ppl.sample("mu", dist.Normal(0.0, 5.0))
        tau = ppl.sample("tau", dist.HalfNormal(1.0))
        sigma = ppl.sample("sigma", dist.HalfNormal(1.0))
        with ppl.plate("groups", 60):
            level = ppl.sample("level", dist.Normal(mu, tau))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(level[group], sigma), obs=y)

    return model


def funnel():
    """Neal's funnel. x is judged by log |x|, as 4,000 exact draws cannot pin its sd."""

    def model():
        v = ppl.sample("v", dist.Normal(0.0, 3.0))
        with ppl.plate("coordinates", 9):
            x = ppl.sample("x", dist.Normal(0.0, xp.exp(v / 2)))
        ppl.deterministic("log_abs_x", xp.log(abs(x)))

    return model


def volatility_data():
    rng = np.random.default_rng(5)
    h = [rng.normal() * 0.25 / math.sqrt(1 - 0.95**2)]
    for _ in range(399):
        h.append(0.95 * h[-1] + 0.25 * rng.normal())
    return [np.exp((np.array(h) - 1) / 2) * rng.normal(size=400)]


def stochastic_volatility():
    """Returns whose log variance is a stationary AR(1) over 400 days, centred."""
    (y,) = tensors(volatility_data())

    def model():
        mu = ppl.sample("mu", dist.Normal(0.0, 2.0))
        phi = ppl.deterministic("phi", 2 * ppl.sample("persistence", dist.Beta(20.0, 1.5)) - 1)
        sigma = ppl.sample("sigma", dist.HalfNormal(1.0))
        h = ppl.sample("h", dist.Normal(0.0, 1.0).expand([len(y)]).to_event(1).mask(False))
        ppl.sample("h_first", dist.Normal(mu, sigma / xp.sqrt(1 - phi**2)), obs=h[0])
        ppl.sample("h_next", dist.Normal(mu + phi * (h[:-1] - mu), sigma).to_event(1), obs=h[1:])
        with ppl.plate("days", len(y)):
            ppl.sample("y", dist.Normal(0.0, xp.exp(h / 2)), obs=y)

    return model


def crossed_data():
    rng = np.random.default_rng(6)
    user, item = np.repeat(np.arange(1900), 4), rng.integers(200, size=7600)
    x = rng.normal(size=7600)
    mean = 0.3 + 0.5 * x + rng.normal(0, 0.35, 1900)[user] + rng.normal(0, 0.5, 200)[item]
    return [user, item, x, rng.normal(mean, 1.0)]


def crossed_effects():
    """Ratings by 1,900 users, four each, crossed with 200 items: 2,105 latents, centred."""
    user, item, x, y = tensors(crossed_data())

    def model():
        beta = ppl.sample("beta", dist.Normal(0.0, 2.5).expand([2]).to_event(1))
        sd_user = ppl.sample("sd_user", dist.HalfNormal(1.0))
        sd_item = ppl.sample("sd_item", dist.HalfNormal(1.0))
        sigma = ppl.sample("sigma", dist.HalfNormal(1.0))
        with ppl.plate("users", 1900):
            u = ppl.sample("u", dist.Normal(0.0, sd_user))
        with ppl.plate("items", 200):
            w = ppl.sample("w", dist.Normal(0.0, sd_item))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(beta[0] + beta[1] * x + u[user] + w[item], sigma), obs=y)

    return model


def horseshoe_data():
    rng = np.random.default_rng(7)
    x = 0.5 * rng.normal(size=(40, 1)) + rng.normal(size=(40, 50))
    return [x, x[:, :5] @ [3.0, -2.0, 1.0, 0.6, -0.4] + rng.normal(size=40)]


def horseshoe():
    """Regularised horseshoe with a slab of scale 3: 40 rows, 50 columns, non-centred."""
    x, y = tensors(horseshoe_data())

    def model():
        sigma = ppl.sample("sigma", dist.HalfNormal(2.0))
        tau = ppl.sample("tau", dist.HalfCauchy(0.05))
        with ppl.plate("columns", x.shape[1]):
            scale = tau * ppl.sample("local", dist.HalfCauchy(1.0))
            z = ppl.sample("z", dist.Normal(0.0, 1.0))
        beta = ppl.deterministic("beta", z * scale / xp.sqrt(1 + scale**2 / 9))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(x @ beta, sigma), obs=y)

    return model


def bimodal_widths():
    """A conjugate mixture of a wide and a narrow normal in 6 dims; the narrow mode is heavier."""
    weights = xp.asarray([0.4, 0.6])
    loc, scale = xp.asarray([[-1.5] * 6, [2.0] * 6]), xp.asarray([[0.6], [0.3]])
    y = xp.full((6,), 0.7)

    def model():
        parts = dist.Normal(loc, scale).to_event(1)
        x = ppl.sample("x", dist.MixtureSameFamily(dist.Categorical(weights), parts))
        ppl.sample("y", dist.Normal(x, 4.0).to_event(1), obs=y)

    return model


def heavy_data():
    rng = np.random.default_rng(8)
    x = rng.normal(size=(14, 1)) + rng.normal(size=(14, 10))
    return [x, x @ rng.normal(size=10) + rng.normal(size=14)]


def heavy_tails():
    """Regression with its noise integrated out: a correlated Student-t, 4 degrees of freedom."""
    x, y = tensors(heavy_data())

    def model():
        beta = ppl.sample("beta", dist.Normal(0.0, 1.0).expand([10]).to_event(1).mask(False))
        ppl.factor("y", -len(y) / 2 * xp.log(((y - x @ beta) ** 2).sum()))

    return model


def slopes_data():
    rng = np.random.default_rng(9)
    group = np.repeat(np.arange(30), 6)
    x = np.column_stack([np.ones(180), rng.normal(size=(180, 2))])
    sd = np.array([1.0, 0.5, 0.25])
    correlation = np.array([[1, 0.7, -0.3], [0.7, 1, 0], [-0.3, 0, 1]])
    effects = [1.0, -0.5, 0.3] + rng.normal(size=(30, 3)) @ np.linalg.cholesky(correlation).T * sd
    return [group, x, (x * effects[group]).sum(1) + rng.normal(0, 0.8, 180)]


def lkj_slopes():
    """An intercept and two slopes that vary together over 30 groups, centred."""
    group, x, y = tensors(slopes_data())

    def model():
        mu = ppl.sample("mu", dist.Normal(0.0, 5.0).expand([3]).to_event(1))
        tau = ppl.sample("tau", dist.HalfNormal(1.0).expand([3]).to_event(1))
        factor = ppl.sample("factor", dist.LKJCholesky(3, xp.asarray(2.0)))
        ppl.deterministic("correlation", factor @ factor.T)
        sigma = ppl.sample("sigma", dist.HalfNormal(1.0))
        with ppl.plate("groups", 30):
            b = ppl.sample("b", dist.MultivariateNormal(mu, scale_tril=tau[..., None] * factor))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal((x * b[group]).sum(-1), sigma), obs=y)

    return model
