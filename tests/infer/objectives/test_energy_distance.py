import math

import pyro
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import SVI, EnergyDistance

Y, W = torch.tensor([1.0, 2.0, -1.0]), torch.tensor([0.5, 3.0])


def programs(lib, draws, scale=1.0, mask=(True, True, True)):
    """Predictions are functions of the given draws, so that no random number matters."""
    family = lib.distributions

    def model():
        z = lib.sample("z", family.Normal(0.0, 2.0))
        masked = lib.poutine.mask(mask=torch.tensor(mask))
        with lib.plate("rows", 3), lib.poutine.scale(scale=scale), masked:
            lib.sample("y", family.Delta(z * Y.flip(0)), obs=Y)
        lib.sample("w", family.Delta(z[..., None] ** 2 * torch.ones(2), event_dim=1), obs=W)

    return model, lambda: lib.sample("z", family.Delta(draws[:, None]))


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.floats(0.2, 1.9), st.floats(0, 2), st.floats(0.5, 3), st.tuples(*[st.booleans()] * 3))
def test_loss_and_gradient_follow_the_formula(beta, prior_scale, scale, mask):
    z = torch.tensor([0.3, -1.0, 1.7, 0.9], requires_grad=True)
    loss = EnergyDistance(beta, prior_scale, 4, 1)(*programs(ppl, z, scale, mask))
    root = torch.cat([torch.tensor(mask) * scale**0.5, torch.ones(2)])
    predictions = torch.cat([z[:, None] * Y.flip(0), z[:, None].expand(4, 2) ** 2], 1) * root
    expected = ((predictions - torch.cat([Y, W]) * root).norm(dim=1) ** beta).mean()
    expected = expected - (torch.pdist(predictions) ** beta).mean() / 2
    expected = expected - prior_scale * torch.distributions.Normal(0, 2).log_prob(z).mean()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x, z) for x in (loss, expected)))


def test_agrees_with_pyro():
    z, options = torch.tensor([0.3, -1.0, 1.7]), (2.0, (True, False, True))
    ours, theirs = (
        lib.infer.EnergyDistance(0.7, 0.0, 3, nesting)(*programs(lib, z, *options))
        for lib, nesting in [(ppl, 1), (pyro, 2)]  # Pyro counts the plate of particles here.
    )
    torch.testing.assert_close(ours, theirs)


def test_is_the_crps_of_a_normal():
    def model():
        ppl.sample("y", dist.Normal(0.0, 2.0), obs=torch.tensor(0.0))

    crps = 2 * (math.sqrt(2) - 1) / math.sqrt(math.pi)
    assert EnergyDistance(num_particles=1500).loss(model, lambda: None) == pytest.approx(crps, 0.1)


@pytest.mark.parametrize("how", ["missing", "handler", "method", "event"])
def test_gaps_in_the_data_are_left_out(how):
    data = torch.tensor([4.0, math.nan, 5.0])
    seen = ~data.isnan()

    def model():
        fn = dist.Delta(ppl.param("level", torch.tensor(1.0)).expand(3))
        if how == "event":
            return ppl.sample("y", fn.mask(seen).to_event(1), obs=data)
        with ppl.plate("rows", 3), poutine.mask(mask=seen if how == "handler" else True):
            fn = fn.mask(seen) if how == "method" else fn
            ppl.sample("y", fn, obs=data, missing="skip" if how == "missing" else "error")

    assert EnergyDistance().loss_and_grads(model, lambda: None) == pytest.approx(5)
    assert ppl.param("level").grad.item() == pytest.approx(-7 / 5)


def test_fits_a_simulator_in_native_code():
    class Simulator(dist.Normal):
        def log_prob(self, value):
            raise NotImplementedError

    data = 3 + 2 * torch.randn(200)

    def model():
        loc = ppl.sample("loc", dist.Normal(0.0, 10.0))
        spread = ppl.param("spread", torch.tensor(1.0), constraint=dist.constraints.positive)
        with ppl.plate("rows", 200):
            ppl.sample("y", Simulator(loc, spread), obs=data)

    guide = ppl.infer.autoguide.AutoDelta(model, ppl.infer.autoguide.init_to_feasible)
    svi = SVI(model, guide, ppl.optim.Adam(lr=0.01), EnergyDistance(num_particles=8))
    assert svi.run(1500, compile=True, progress_bar=False).compiled
    assert guide.median()["loc"].item() == pytest.approx(data.mean().item(), abs=0.2)
    assert ppl.param("spread").item() == pytest.approx(data.std().item(), abs=0.3)


@pytest.mark.parametrize(
    "statement, message",
    [
        (lambda: ppl.sample("y", dist.Poisson(1.0), obs=1.0), "Poisson at the observed site 'y'"),
        (lambda: ppl.sample("y", dist.Normal(0.0, 1.0), obs=math.nan), "site 'y' are not finite"),
        (lambda: None, "no observed site"),
        (
            lambda: [ppl.sample("y", dist.Normal(0.0, 1.0), obs=1.0), ppl.factor("f", 1.0)],
            "Factor 'f'",
        ),
    ],
)
def test_refuses_what_it_cannot_compare(statement, message):
    with pytest.raises(ValueError, match=message):
        EnergyDistance().loss(statement, lambda: None)


@pytest.mark.parametrize("option", [{"beta": 2}, {"prior_scale": -1}, {"num_particles": 1}])
def test_refuses_bad_options(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        EnergyDistance(**option)
