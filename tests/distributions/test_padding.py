"""Padding in parameters, and in the data of a likelihood that cannot be sampled."""

import math

import pytest
import torch
from scipy import stats

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import SVI, Predictive, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

KEEP = torch.tensor([True, False, True])
DATA = torch.tensor([1.0, math.nan, 2.0])

# Each takes a learnt number and a known column.
FAMILIES = {
    "normal": lambda p, known: dist.Normal(p, known),
    "log normal": lambda p, known: dist.LogNormal(p, known),
    "gamma": lambda p, known: dist.Gamma(known, p),
    "beta binomial": lambda p, known: dist.BetaBinomial(p, p, known),
    "binomial": lambda p, known: dist.Binomial(known, logits=p),
    "cauchy": lambda p, known: dist.Cauchy(p, known),
    "zero inflated": lambda p, known: dist.ZeroInflatedPoisson(known, gate_logits=p),
    "masked twice": lambda p, known: dist.Normal(p, known).mask(torch.ones(3, dtype=torch.bool)),
}


def fit(family, known, compile):
    def model():
        p = ppl.param("p", torch.tensor(0.5))
        with ppl.plate("copies", 2, dim=-2), ppl.plate("rows", 3), poutine.mask(mask=KEEP):
            ppl.sample("y", family(p, known), obs=DATA)

    ppl.clear_param_store()
    svi = SVI(model, lambda: None, ppl.optim.SGD(lr=0.01), Trace_ELBO())
    return svi.run(5, compile=compile, progress_bar=False).losses.tolist()


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("padding, compile", [(math.nan, True), (-1.0, False)])
@pytest.mark.parametrize("name", FAMILIES)
def test_padded_parameter_changes_no_loss_or_gradient(name, padding, compile, validate):
    ppl.enable_validation(validate)
    expected = fit(FAMILIES[name], torch.tensor([3.0, 4.0, 5.0]), False)
    actual = fit(FAMILIES[name], torch.tensor([3.0, padding, 5.0]), compile)
    assert actual == pytest.approx(expected, rel=1e-5)


def test_invalid_parameter_of_an_unmasked_row_is_an_error():
    with pytest.raises(ValueError, match="parameter scale"):
        fit(dist.Normal, torch.tensor([-3.0, math.nan, 5.0]), False)


@pytest.mark.parametrize("event_dim", [0, 1])
def test_mask_must_cover_the_padding_once_the_event_is_known(event_dim):
    scale = torch.ones(3, 3)
    scale[1] = math.nan

    def model():
        with poutine.mask(mask=KEEP):
            ppl.sample("y", dist.Normal(0.0, scale).to_event(event_dim), obs=torch.zeros(3, 3))

    trace = poutine.trace(model).get_trace()
    if event_dim:
        assert trace.log_prob_sum().item() == pytest.approx(6 * stats.norm.logpdf(0))
    else:
        with pytest.raises(ValueError, match="parameter scale"):
            trace.log_prob_sum()


def test_padding_is_an_error_where_no_mask_applies():
    with poutine.mask(mask=KEEP):
        fn = dist.Normal(0.0, DATA)
    with pytest.raises(ValueError, match="parameter scale"):
        fn.expand([2, 3]).log_prob(torch.zeros(3))


def test_nan_covariate_is_refused_with_its_remedy():
    with pytest.raises(ValueError, match="NaN covariate must be filled"):
        fit(lambda p, known: dist.Normal(p * known, 1.0), DATA, False)


def test_autoguide_of_a_latent_with_a_padded_scale():
    def model():
        with ppl.plate("rows", 3), poutine.mask(mask=KEEP):
            ppl.sample("z", dist.Normal(0.0, DATA))

    guide = AutoNormal(model)
    svi = SVI(model, guide, ppl.optim.Adam(lr=0.02), Trace_ELBO(path_derivative=True))
    svi.run(1000, compile=True, progress_bar=False)
    assert guide.scales.z.tolist() == pytest.approx([1, 0.1, 2], abs=0.05)


def test_prediction_leaves_padding_as_it_is():
    def model():
        with ppl.plate("rows", 3), poutine.mask(mask=KEEP):
            ppl.sample("y", dist.Normal(0.0, DATA))

    assert Predictive(model, num_samples=2)()["y"].isfinite().all(0).tolist() == KEEP.tolist()


@pytest.mark.parametrize("compile", [False, True])
def test_bare_likelihood_under_a_mask(compile):
    class Rayleigh(dist.TorchDistribution):
        def __init__(self, scale, known):
            self.scale = scale
            super().__init__()

        def log_prob(self, value):
            return (value / self.scale**2).log() - (value / self.scale) ** 2 / 2

    losses = fit(Rayleigh, None, compile)
    assert losses[0] == pytest.approx(-2 * stats.rayleigh.logpdf([1, 2], scale=0.5).sum())
    assert losses[-1] < losses[0]
