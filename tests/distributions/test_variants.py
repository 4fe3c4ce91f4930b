"""The less common families, against SciPy, quadrature and Pyro."""

import math

import mpmath
import numpy as np
import pyro.distributions as theirs
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from ppl.distributions.testing import fakes
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.distributions.util import deep_to
from ppl.infer import SVI, Trace_ELBO

t = torch.tensor


@pytest.mark.parametrize(
    ("name", "parameters", "peer"),
    [
        ("SoftLaplace", (1.0, 2.0), scipy.stats.hypsecant(1, 2)),
        ("SkewLogistic", (1.0, 2.0, 0.3), scipy.stats.genlogistic(0.3, 1, 2)),
        ("AffineBeta", (2.0, 0.7, -1.0, 3.0), scipy.stats.beta(2, 0.7, -1, 3)),
        ("NanMaskedNormal", (1.0, 2.0), scipy.stats.norm(1, 2)),
    ],
)
def test_continuous_family(name, parameters, peer):
    fn = getattr(dist, name)(*t(parameters).double()).expand([3])
    levels = t([1e-9, 0.4, 1 - 1e-6], dtype=torch.float64)
    points = t(peer.ppf(levels))
    np.testing.assert_allclose(fn.log_prob(points), peer.logpdf(points), 1e-5)
    np.testing.assert_allclose([fn.mean[0], fn.variance[0]], peer.stats(), 1e-6)
    assert scipy.stats.kstest(fn.rsample([1000]).flatten(), peer.cdf).pvalue > 0.001
    if name != "AffineBeta":
        np.testing.assert_allclose(fn.cdf(points), levels, 1e-5)
        np.testing.assert_allclose(fn.icdf(levels), points, 1e-5)


@pytest.mark.parametrize("loc", [0.0, -2.0, 1000.0])
def test_affine_beta_draws_stay_off_the_ends(loc):
    fn = dist.AffineBeta(0.02, 0.02, loc, t([2.0, 0.3]))
    assert fn.log_prob(fn.sample([500])).isfinite().all()


def test_extended_counts_give_the_impossible_no_mass_and_no_gradient():
    counts, values = t([[-1], [0], [3]]), torch.arange(-2, 6)
    chance = t(0.3, requires_grad=True)
    for fn, peer in [
        (dist.ExtendedBinomial(counts, chance), scipy.stats.binom(counts, 0.3)),
        (dist.ExtendedBetaBinomial(chance, 2.0, counts), scipy.stats.betabinom(counts, 0.3, 2)),
    ]:
        mass = fn.expand([3, 8]).log_prob(values).exp()
        np.testing.assert_allclose(mass.detach(), np.nan_to_num(peer.pmf(values)), 1e-5)
        assert torch.autograd.grad(mass.sum(), chance)[0].item() == pytest.approx(0, abs=1e-5)


def test_nan_is_left_out_of_a_compiled_fit():
    def model(y):
        with ppl.plate("rows", 3):
            ppl.sample("y", dist.NanMaskedNormal(ppl.param("loc", t(0.0)), 1.0), obs=y)

    svi = SVI(model, lambda y: None, ppl.optim.SGD(lr=0.1), Trace_ELBO())
    svi.run(100, t([1.0, math.nan, 2.0]), compile=True, progress_bar=False)
    assert ppl.param("loc").item() == pytest.approx(1.5)


def test_log_normal_negative_binomial():
    fn = dist.LogNormalNegativeBinomial(t(3.0).double(), 0.2, 0.4, num_quad_points=30).expand([1])
    values = torch.arange(400.0).double()
    mass = fn.mask(t([True])).log_prob(values).exp()
    expected = scipy.stats.norm(0.2, 0.4).expect(
        lambda x: scipy.stats.nbinom.pmf(5, 3, 1 / (1 + np.exp(min(x, 30))))
    )
    assert mass[5].item() == pytest.approx(expected)
    assert_close(fn.mean[0], mass @ values)
    assert_close(fn.variance[0], mass @ (values - fn.mean) ** 2)
    assert fn.sample([5000]).mean().item() == pytest.approx(fn.mean.item(), rel=0.05)


@settings(deadline=None, derandomize=True, max_examples=25)
@given(st.sampled_from([2, 3, 7, 50]), st.floats(0, 30), st.floats(0, math.pi))
def test_projected_normal_equals_the_integral_along_a_ray(size, length, angle):
    centre, value = torch.zeros(2, size, dtype=torch.float64)
    centre[0], value[0], value[1] = length, math.cos(angle), math.sin(angle)
    along = length * math.cos(angle)
    integral = mpmath.gamma(size) * mpmath.exp(along**2 / 4) * mpmath.pcfd(-size, -along)
    expected = mpmath.log(integral) - length**2 / 2 - size * math.log(2 * math.pi) / 2
    assert dist.ProjectedNormal(centre).log_prob(value).item() == pytest.approx(expected, abs=1e-6)


def test_projected_normal_has_pyros_draws_and_gradients():
    centre, results = t([1.0, -0.5, 0.3], requires_grad=True), []
    for library in (dist, theirs):
        torch.manual_seed(0)
        fn = library.ProjectedNormal(centre).expand([4])
        value = fn.rsample()
        results.append([value, fn.mean, torch.autograd.grad(fn.log_prob(value).sum(), centre)])
    assert_close(*results, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="Sphere"):
        dist.ProjectedNormal(centre).log_prob(torch.ones(3))
    assert ppl.param("x", t([0.6, 0.8]), dist.constraints.sphere).norm() == 1


def test_independent_hmm_equals_pyros():
    moves, value = torch.rand(3, 1, 1, 1), torch.randn(2, 5, 3)

    def build(library):
        noise = library.Normal(torch.zeros(1), 1.0).to_event(1)
        return library.IndependentHMM(
            library.GaussianHMM(noise, moves, noise, moves, noise, duration=5)
        )

    fn, peer = build(dist).expand([2]), build(theirs)
    assert_close(fn.log_prob(value), peer.log_prob(value))
    assert fn([7]).shape == (7, 2, 5, 3)
    future = fn.prefix_condition(value[:, :4])
    assert_close(
        future.log_prob(value[:, 4:]),
        theirs.IndependentHMM(peer.base_dist.prefix_condition(value[:, :4].mT[..., None])).log_prob(
            value[:, 4:]
        ),
    )


def test_older_name_of_lkj():
    fn = dist.LKJCorrCholesky(3, t(2.0)).expand([2])
    value = fn.sample()
    assert_close(fn.log_prob(value), torch.distributions.LKJCholesky(3, 2.0).log_prob(value))


@pytest.mark.parametrize("name", ["Beta", "Gamma", "Normal"])
def test_fakes_draw_without_gradients(name):
    fn = getattr(fakes, f"Nonreparameterized{name}")(t(2.0, requires_grad=True), 1.0).expand([2])
    assert not fn().requires_grad and fn.score_parts(fn()).score_function.requires_grad


def test_deep_to_converts_a_copy():
    x = torch.ones(2, requires_grad=True)
    before = {"fn": dist.Normal(2 * x, 1.0), "net": ppl.nn.AutoRegressiveNN(2, [2]), "pair": [x, x]}
    after = deep_to(before, torch.float64)
    assert after["fn"].sample().dtype == after["net"](after["pair"][0])[0].dtype == torch.float64
    assert after["pair"][0] is after["pair"][1] and after["net"].permutation.dtype == torch.long
    assert before["net"].layers[0].weight.dtype == torch.float32
