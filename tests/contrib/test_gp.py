"""Gaussian processes, against scikit-learn, Pyro and closed forms."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.contrib.gp as their_gp
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process import kernels as sk
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.contrib import gp
from ppl.contrib.gp.kernels import RBF, Matern32
from ppl.contrib.gp.models import GPLVM, GPRegression, SparseGPRegression
from ppl.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceMeanField_ELBO
from ppl.nn import PyroSample

t = torch.tensor


@pytest.fixture(autouse=True)
def doubles():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
    pyro.clear_param_store()


def data(count=12, width=2):
    X = torch.randn(count, width)
    return X, X.sum(-1).sin() + 0.1 * torch.randn(count)


def loss_of(model):
    return TraceMeanField_ELBO().differentiable_loss(model.model, model.guide)


KERNELS = {
    "RBF": lambda k: k.RBF(2, t(1.3), t([0.7, 2.0])),
    "Exponential": lambda k: k.Exponential(2, t(1.3), t(0.7)),
    "Matern32": lambda k: k.Matern32(1, t(1.3), t(0.7), active_dims=[1]),
    "Matern52": lambda k: k.Matern52(2, t(1.3), t([0.7, 2.0])),
    "RationalQuadratic": lambda k: k.RationalQuadratic(2, t(1.3), t(0.7), t(2.5)),
    "Cosine": lambda k: k.Cosine(1, t(1.3), t(0.7)),
    "Periodic": lambda k: k.Periodic(2, t(1.3), t([0.7, 2.0]), t([1.5, 0.9])),
    "Linear": lambda k: k.Linear(2, t(1.3)),
    "Polynomial": lambda k: k.Polynomial(2, t(1.3), t(0.4), 3),
    "Constant": lambda k: k.Constant(2, t(1.3)),
    "WhiteNoise": lambda k: k.WhiteNoise(2, t(1.3)),
    "Brownian": lambda k: k.Brownian(1, t(1.3)),
    "Coregionalize": lambda k: k.Coregionalize(2, components=t([[0.5], [-1.0]])),
    "Sum": lambda k: k.Sum(k.Sum(k.RBF(1), k.Linear(1, active_dims=[1])), 2.0),
    "Product": lambda k: k.Product(k.Product(k.RBF(1), k.Periodic(2)), 2),
    "Exponent": lambda k: k.Exponent(k.RBF(2)),
    "VerticalScaling": lambda k: k.VerticalScaling(k.RBF(2), lambda x: x.sum(-1)),
    "Warping": lambda k: k.Warping(k.RBF(2), torch.tanh, [1, 0, 3]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_kernel_equals_pyros(name):
    ours, theirs = KERNELS[name](gp.kernels), KERNELS[name](their_gp.kernels)
    X, Z = torch.randn(5, 2), torch.randn(3, 2)
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for arguments in [(X,), (X, Z), (X, None, True)]:
        assert_close(ours(*arguments), theirs(*arguments), atol=1e-5, rtol=1e-5)
    grads = torch.autograd.grad(ours(X.requires_grad_()).sum(), list(ours.parameters()))
    assert all(grad.isfinite().all() for grad in grads)


@settings(deadline=None, derandomize=True, max_examples=15)
@given(st.integers(1, 8), st.sampled_from([0.0, 2000.0]), st.booleans())
def test_distances_keep_their_digits_in_float32_far_from_the_origin(width, offset, each):
    X, scales = (torch.randn(6, width) + offset).float(), torch.rand(width if each else 1) + 0.5
    ppl.clear_param_store()
    found = Matern32(width, lengthscale=scales).float()(X)
    expected = sk.Matern(scales.numpy(), nu=1.5)(X.double().numpy())
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found.detach(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (KERNELS["RBF"], sk.RBF([0.7, 2.0])),
        (KERNELS["Exponential"], sk.Matern(0.7, nu=0.5)),
        (KERNELS["Matern52"], sk.Matern([0.7, 2.0], nu=2.5)),
        (KERNELS["RationalQuadratic"], sk.RationalQuadratic(0.7, 2.5)),
        (KERNELS["Polynomial"], sk.DotProduct(0.4**0.5) ** 3),
    ],
)
def test_regression_equals_scikit_learns(ours, theirs):
    (X, y), Xnew = data(), torch.randn(4, 2)
    model = GPRegression(X, y, ours(gp.kernels), noise=0.1, jitter=0.0)
    peer = GaussianProcessRegressor(1.3 * theirs, alpha=0.1, optimizer=None).fit(X.numpy(), y)
    mean, covariance = map(t, peer.predict(Xnew.numpy(), return_cov=True))
    assert -loss_of(model).item() == pytest.approx(peer.log_marginal_likelihood_value_)
    assert_close(model(Xnew, full_cov=True), (mean, covariance))
    assert_close(model(Xnew, noiseless=False), (mean, covariance.diag() + 0.1))


@pytest.mark.parametrize("optimizer", [None, torch.optim.LBFGS])
def test_training_finds_scikit_learns_optimum(optimizer):
    X, y = data(30, 1)
    peer = GaussianProcessRegressor(1.0 * sk.RBF() + sk.WhiteKernel()).fit(X.numpy(), y)
    model = GPRegression(X, y, RBF(1))
    optimizer = optimizer and optimizer(model.parameters(), line_search_fn="strong_wolfe")
    losses = gp.util.train(model, optimizer, num_steps=3 if optimizer else 2000)
    assert -losses[-1] == pytest.approx(peer.log_marginal_likelihood_value_, abs=1e-3)
    found = [model.kernel.variance.item(), model.kernel.lengthscale.item(), model.noise.item()]
    assert found == pytest.approx(np.exp(peer.kernel_.theta), rel=0.02)


def build(library, name, X, y):
    kernel, models, kinds = library.kernels.Matern32(2), library.models, library.likelihoods
    options, Xu = {"mean_function": lambda x: x[:, 0]}, X[:4] + 0.1
    if name == "exact":
        return models.GPRegression(X, torch.stack([y, -y]), kernel, **options)
    if name in ("VFE", "FITC", "DTC"):
        y = y if name == "VFE" else torch.stack([y, -y])
        return models.SparseGPRegression(X, y, kernel, Xu, approx=name, **options)
    if name == "GPLVM":
        return models.GPLVM(models.SparseGPRegression(X, y, kernel, Xu))
    size, kind, *whiten = name.split()
    y, likelihood, shape = {
        "Gaussian": (torch.stack([y, -y]), kinds.Gaussian(), None),
        "Binary": ((y > 0).double(), kinds.Binary(), None),
        "Poisson": ((3 * y).abs().round(), kinds.Poisson(), None),
        "MultiClass": ((y + 1.5).long(), kinds.MultiClass(3), torch.Size([3])),
    }[kind]
    options |= {"whiten": bool(whiten), "latent_shape": shape}
    if size == "full":
        return models.VariationalGP(X, y, kernel, likelihood, **options)
    return models.VariationalSparseGP(X, y, kernel, Xu, likelihood, num_data=50, **options)


MODELS = ["exact", "VFE", "FITC", "DTC", "GPLVM", "full Gaussian", "full Binary whiten"]
MODELS += ["sparse Gaussian whiten", "sparse Poisson", "sparse MultiClass whiten"]


@pytest.mark.parametrize("name", MODELS)
def test_loss_gradient_and_prediction_equal_pyros(name):
    (X, y), Xnew = data(), torch.randn(3, 2)
    ours, theirs = build(gp, name, X, y), build(their_gp, name, X, y)
    state = {key: x + 0.1 * torch.randn_like(x) for key, x in theirs.state_dict().items()}
    results = []
    for model, library in [(ours, ppl), (theirs, pyro)]:
        model.load_state_dict(state)
        torch.manual_seed(1)
        elbo = library.infer.TraceMeanField_ELBO(max_plate_nesting=0)
        loss = elbo.differentiable_loss(model.model, model.guide)
        loss.backward()
        grads = {key: x.grad for key, x in model.named_parameters()}
        results.append([loss, grads, model(Xnew=Xnew), model(Xnew=Xnew, full_cov=True)])
    assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["exact", "GPLVM", "sparse MultiClass whiten"])
def test_step_compiles_also_after_a_prediction(name):
    model = build(gp, name, *data())
    getattr(model, "base_model", model).kernel.variance = PyroSample(dist.LogNormal(0.0, 1.0))
    svi = SVI(model.model, model.guide, ppl.optim.Adam(lr=0.02), TraceMeanField_ELBO())
    first = svi.run(200, compile=True, progress_bar=False)
    model(Xnew=torch.zeros(1, 2))
    second = svi.run(200, compile=True, progress_bar=False)
    assert second.compiled and second.losses.mean() < first.losses[:20].mean()


def test_sparse_bound_counts_its_penalty_for_each_output():
    X, y = data()

    def loss(y, Xu):
        ppl.clear_param_store()
        return loss_of(SparseGPRegression(X, y, Matern32(2), Xu)).item()

    assert loss(torch.stack([y, y]), X[:3]) == pytest.approx(2 * loss(y, X[:3]))
    exact = -scipy.stats.multivariate_normal.logpdf(y, cov=sk.Matern()(X.numpy()) + np.eye(12))
    assert loss(y, X) == pytest.approx(exact, abs=1e-4)


def sample(model, draws=3000):
    mcmc = MCMC(NUTS(model.model), draws, 300, disable_progbar=True)
    mcmc.run()
    return mcmc.get_samples()


def test_nuts_matches_quadrature_of_the_lengthscale():
    X, y = data(10, 1)
    model = GPRegression(X, y, RBF(1), noise=0.05)
    model.kernel.lengthscale = PyroSample(dist.Uniform(0.2, 4.0))
    grid = np.linspace(0.2, 4.0, 200)
    covariances = [sk.RBF(each)(X.numpy()) + 0.05 * np.eye(10) for each in grid]
    weights = [scipy.stats.multivariate_normal.pdf(y, cov=each) for each in covariances]
    draws = sample(model)
    assert draws["kernel.lengthscale"].mean() == pytest.approx(np.average(grid, 0, weights), 0.06)
    model.kernel.lengthscale_map = t(3.9)
    mean, _ = poutine.condition(model, {"kernel.lengthscale": t(grid[0])})(X)
    np.testing.assert_allclose(
        mean.detach(), y - 0.05 * np.linalg.solve(covariances[0], y), 0, 1e-4
    )


@pytest.mark.parametrize("sparse", [False, True])
def test_nuts_on_a_variational_model_learns_from_the_data(sparse):
    X, ones, likelihood = torch.zeros(1, 1), torch.ones(5, 1), gp.likelihoods.Binary()
    if sparse:  # The function at the inducing point has correlation exp(-1/2) with that at X.
        model = gp.models.VariationalSparseGP(X, ones, RBF(1), X + 1, likelihood, latent_shape=())
    else:
        model = gp.models.VariationalGP(X, ones, RBF(1), likelihood, latent_shape=())
    grid = torch.linspace(-8, 8, 801)
    weights = (-(grid**2) / 2).exp() * grid.sigmoid() ** 5
    expected = (grid * weights).sum() / weights.sum() * (np.exp(-0.5) if sparse else 1)
    site = "u" if sparse else "f"
    draws = sample(model)[site]
    assert draws.mean().item() == pytest.approx(expected.item(), abs=0.1)
    mean, _ = poutine.condition(model, {site: draws[0]})(X + sparse)
    assert_close(mean, draws[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", [dist.Normal, dist.MultivariateNormal])
def test_guide_that_equals_the_prior_has_no_loss(family):
    model = GPRegression(torch.randn(3, 2), None, RBF(2))
    model.kernel.lengthscale = PyroSample(dist.LogNormal(torch.zeros(2), 1.0))
    model.kernel.autoguide("lengthscale", family)
    model.kernel.lengthscale_loc.data.zero_()
    assert not any("map" in key for key in model.state_dict())
    assert Trace_ELBO().loss(model.model, model.guide) == pytest.approx(0, abs=1e-9)


def test_mode_chooses_prior_or_guide_also_in_copies():
    model = GPRegression(*data(), RBF(2))
    model.kernel.set_prior("variance", dist.LogNormal(0.0, 1.0))
    for each in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert each.kernel.variance != each.kernel.variance
        each.mode = "guide"
        assert each.kernel.variance == model.kernel.variance_map
    model.kernel.variance = torch.nn.Parameter(t(2.0))
    assert "kernel.variance_map_unconstrained" not in model.state_dict()
    assert not poutine.trace(model.guide).get_trace().stochastic_nodes


def test_random_function_has_the_posterior_and_agrees_with_itself():
    X, y = data(5, 1)
    model, Xnew = GPRegression(X, y.expand(4000, -1), RBF(1), noise=0.3), t([[0.5], [1.0]])
    function = model.iter_sample()
    values = torch.cat([function(Xnew[:1]), function(Xnew[1:])], -1)
    mean, covariance = model(Xnew, full_cov=True)
    assert_close((values.mean(0), values.T.cov()), (mean[0], covariance[0]), atol=0.03, rtol=0)
    assert_close(function(Xnew), values, atol=0.01, rtol=0)


def test_conditional_equals_pyros():
    arguments = torch.randn(3, 2), torch.randn(4, 2)
    loc, scale = torch.randn(2, 4), torch.rand(2, 4, 4).tril()
    for options in [{}, {"f_scale_tril": scale}, {"f_scale_tril": scale, "full_cov": True}]:
        ppl.clear_param_store()
        assert_close(
            gp.util.conditional(*arguments, RBF(2), loc, **options),
            their_gp.util.conditional(*arguments, their_gp.kernels.RBF(2), loc, **options),
        )


def test_frames_and_integers_give_the_result_of_tensors():
    frame = pd.DataFrame({"day": [1, 2, 4, 7], "sales": [3, 1, 4, 1]})
    expected = GPRegression(t([1.0, 2, 4, 7]), t([3.0, 1, 4, 1]), RBF(1))(t([3.0]))
    ppl.clear_param_store()
    assert_close(GPRegression(frame[["day"]], frame.sales, RBF(1))([[3]]), expected)


def test_mistakes_are_named():
    X, y = data()
    model = GPRegression(X, y, RBF(2))
    model.kernel.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    for mistake, message in [
        (lambda: GPRegression(X, y[:, None], RBF(2)), "pass y.T"),
        (lambda: RBF(3)(X), r"columns \[0, 1, 2\]"),
        (lambda: RBF(1, lengthscale=torch.ones(2))(X), "one for each"),
        (lambda: model(X[:, 0]), "Xnew must have"),
        (lambda: model.autoguide("noise", dist.Normal), "no prior"),
        (
            lambda: Trace_ELBO(2, vectorize_particles=True).loss(model.model, model.guide),
            "one draw at a time",
        ),
        (lambda: GPRegression(X, y, RBF(2), None, lambda x: x[:, :1])(X), "squeeze"),
        (lambda: gp.likelihoods.MultiClass(3)(y, y, y), "latent_shape"),
        (lambda: GPLVM(GPRegression(y, y, RBF(1))), "matrix"),
    ]:
        ppl.clear_param_store()
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.raises(torch.linalg.LinAlgError, match="larger jitter"):
        gp.util.conditional(X, torch.zeros(2, 2), RBF(2), y[:2], jitter=0.0)
