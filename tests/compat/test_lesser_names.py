"""Small classes and helpers of Pyro's, against closed forms, SciPy or Pyro itself."""

import pyro.contrib.forecast
import pyro.distributions.transforms
import pytest
import scipy.fft
import torch
from ppl.distributions.testing import fakes

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.contrib import forecast, gp
from ppl.distributions import transforms
from ppl.infer.autoguide.utils import helpful_support_errors
from ppl.infer.reparam import ProjectedNormalReparam


@pytest.mark.parametrize("name", ["DiscreteCosineTransform", "HaarTransform"])
@pytest.mark.parametrize("size", [1, 6, 11])
def test_orthonormal_transforms(name, size):
    x, ours = torch.randn(2, size), getattr(transforms, name)()
    torch.testing.assert_close(ours(x), getattr(pyro.distributions.transforms, name)()(x))
    torch.testing.assert_close(ours.inv(ours(x).clone()), x)
    if name == "DiscreteCosineTransform":
        torch.testing.assert_close(ours(x).numpy(), scipy.fft.dct(x.numpy(), norm="ortho"))


@pytest.mark.parametrize("kind", [transforms.Planar, transforms.Radial])
def test_simple_flows_know_their_jacobian(kind):
    flow, x = kind(3), torch.randn(3)
    expected = torch.autograd.functional.jacobian(flow, x).slogdet()[1]
    torch.testing.assert_close(flow.log_abs_det_jacobian(x, flow(x)), expected)


@pytest.mark.parametrize(
    "fake, real",
    [
        (fakes.NonreparameterizedBeta, dist.Beta),
        (fakes.NonreparameterizedGamma, dist.Gamma),
        (fakes.NonreparameterizedNormal, dist.Normal),
    ],
)
def test_fakes_have_the_density_but_no_gradient(fake, real):
    first = torch.tensor(2.0, requires_grad=True)
    value = ppl.sample("x", fake(first, 3.0))
    assert not value.requires_grad and not fake(first, 3.0).expand([2]).has_rsample
    torch.testing.assert_close(fake(first, 3.0).log_prob(value), real(first, 3.0).log_prob(value))


@pytest.mark.parametrize("name", ["eval_crps", "eval_mae", "eval_rmse"])
def test_forecast_scores(name):
    draws, truth = torch.randn(21, 5, 2), torch.randn(5, 2)
    expected = getattr(pyro.contrib.forecast, name)(draws, truth)
    assert getattr(forecast, name)(draws, truth) == pytest.approx(expected, rel=1e-5)


def test_projected_normal_reparam_keeps_the_distribution():
    prior = dist.ProjectedNormal(torch.tensor([1.0, -2.0])).expand([20_000])
    with poutine.reparam(config={"x": ProjectedNormalReparam()}):
        draws = ppl.sample("x", prior)
    expected = (torch.randn(20_000, 2) + torch.tensor([1.0, -2.0])).renorm(2, 0, 1e-3) * 1e3
    torch.testing.assert_close(draws.mean(0), expected.mean(0), atol=0.02, rtol=0)


def test_parameterized_draws_from_its_prior_or_its_guide():
    class Line(gp.Parameterized):
        def __init__(self):
            super().__init__()
            self.slope = ppl.nn.PyroSample(dist.Normal(5.0, 0.001))

        def forward(self, mode):
            self.set_mode(mode)
            return self.slope

    line = Line()
    line.autoguide("slope", dist.Delta)
    line.slope_map.data.fill_(-1.0)
    assert line("model").item() == pytest.approx(5, abs=0.01) and line("guide").item() == -1


def test_support_errors_name_the_site():
    site = poutine.trace(lambda: ppl.sample("die", dist.Poisson(1.0))).get_trace().nodes["die"]
    with pytest.raises(ValueError, match="die"), helpful_support_errors(site):
        dist.biject_to(site["fn"].support)
