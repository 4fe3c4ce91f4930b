"""The tail-adaptive divergence, the MMD and wake-sleep, on draws that are known beforehand."""

import math

import pyro
import pytest
import torch
from torch.distributions import Normal

import ppl
import ppl.distributions as dist
from ppl.infer import SVI, ReweightedWakeSleep, Trace_MMD, TraceTailAdaptive_ELBO

DATA = torch.tensor([0.8, -0.2, 1.5])
NOISE = torch.arange(4.0).sin()


def fixed_normal(lib):
    class Fixed(lib.distributions.Normal):
        def expand(self, shape, _instance=None):
            return Fixed(self.loc.expand(shape), self.scale.expand(shape))

        def rsample(self, shape=()):
            noise = torch.arange(float(self.batch_shape.numel())).sin()
            return self.loc + self.scale * noise.reshape(self.batch_shape)

    return Fixed


def programs(lib, family):
    def model(observations={"x": DATA}):  # noqa: B006
        z = lib.sample("z", family(0.0, 2.0))
        with lib.plate("rows", 3):
            bias = lib.param("bias", torch.tensor(0.1))
            lib.sample("x", lib.distributions.Normal(z + bias, 1.0), obs=observations["x"])

    def guide(observations=None):
        scale = lib.param("scale", torch.tensor(1.0))
        lib.sample("z", family(lib.param("loc", torch.tensor(0.3)), scale))

    return model, guide


def gradients(lib):
    return {name: leaf.grad for name, leaf in lib.get_param_store().named_parameters()}


def gaussian_kernel(x, y=None):
    return (-(x[:, None] - (x if y is None else y)).square().sum(-1) / 2).exp()


@pytest.mark.parametrize("beta", [-1.0, -0.4, 0.0])
def test_tail_adaptive_gradient_is_that_of_the_paper(beta):
    elbo = TraceTailAdaptive_ELBO(4, 1, vectorize_particles=True, tail_adaptive_beta=beta)
    loss = elbo.loss_and_grads(*programs(ppl, fixed_normal(ppl)))
    leaves = {"loc": 0.3, "scale": 1.0, "bias": 0.1}
    loc, scale, bias = (torch.tensor(x, requires_grad=True) for x in leaves.values())
    z = loc + scale * NOISE
    log_weights = Normal(0, 2).log_prob(z) + Normal(z[:, None] + bias, 1).log_prob(DATA).sum(1)
    log_weights = log_weights - Normal(loc.detach(), scale.detach()).log_prob(z)
    shares = torch.empty(4)
    shares[log_weights.argsort(descending=True)] = torch.arange(1.0, 5) ** beta
    expected = torch.autograd.grad(-(shares * log_weights).sum() / shares.sum(), [loc, scale, bias])
    assert loss == pytest.approx(-log_weights.mean().item())
    torch.testing.assert_close(gradients(ppl), dict(zip(leaves, expected, strict=True)))


def test_wake_sleep_agrees_with_pyro():
    pyro.clear_param_store()
    ours, theirs = (
        lib.infer.ReweightedWakeSleep(4, max_plate_nesting=1).loss_and_grads(
            *programs(lib, fixed_normal(lib))
        )
        for lib in (ppl, pyro)
    )
    assert ours == pytest.approx(theirs, rel=1e-5)
    torch.testing.assert_close(gradients(ppl), gradients(pyro))


def test_mmd_agrees_with_pyro():
    pyro.clear_param_store()
    from pyro.contrib.gp.kernels import RBF

    theirs = pyro.infer.Trace_MMD(RBF(1), 1.5, 4, 1)
    theirs = theirs.loss_and_grads(*programs(pyro, fixed_normal(pyro)))
    ours = Trace_MMD({"z": gaussian_kernel}, {"z": 1.5}, 4, 1)
    assert ours.loss_and_grads(*programs(ppl, fixed_normal(ppl))) == pytest.approx(theirs, rel=1e-5)
    for name, grad in gradients(ppl).items():
        torch.testing.assert_close(grad, gradients(pyro)[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("vectorize", [True, False])
def test_mmd_of_two_normals_has_its_closed_form(vectorize):
    def at(loc):
        return lambda: ppl.sample("z", dist.Normal(loc, 1.0))

    loss = Trace_MMD(gaussian_kernel, 1, 300, vectorize_particles=vectorize).loss(at(0.0), at(2.0))
    assert loss == pytest.approx(2 * (1 - math.exp(-4 / 6)) / math.sqrt(3), abs=0.12)


@pytest.mark.parametrize(
    "objective",
    [
        lambda: TraceTailAdaptive_ELBO(20, vectorize_particles=True),
        lambda: TraceTailAdaptive_ELBO(4),
        lambda: ReweightedWakeSleep(50).differentiable_loss,
    ],
)
def test_an_autoguide_reaches_the_posterior_in_native_code(objective):
    def model():
        rate = ppl.sample("rate", dist.LogNormal(0.0, 1.0))
        ppl.sample("y", dist.Normal(rate.log(), 1.0), obs=torch.tensor(2.0))

    guide = ppl.infer.autoguide.AutoNormal(model, init_scale=1.0)
    svi = SVI(model, guide, ppl.optim.ClippedAdam(lr=0.05, lrd=0.998), objective())
    assert svi.run(2500, compile=True, progress_bar=False).compiled
    assert guide.locs.rate.item() == pytest.approx(1.0, abs=0.05)
    assert guide.scales.rate.item() == pytest.approx(0.5**0.5, abs=0.05)


def test_mmd_compiles():
    ppl.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    svi = SVI(*programs(ppl, dist.Normal), ppl.optim.Adam(lr=0.02), Trace_MMD(gaussian_kernel))
    assert svi.run(1000, compile=True, progress_bar=False).compiled
    assert (ppl.param("loc") + ppl.param("bias")).item() == pytest.approx(DATA.mean(), abs=0.25)


@pytest.mark.parametrize("insomnia, vectorize", [(0.0, True), (0.5, True), (0.0, False)])
def test_sleep_teaches_a_discrete_guide_bayes_rule(insomnia, vectorize):
    def model(observations):
        ill = ppl.sample("ill", dist.Bernoulli(0.3))
        ppl.sample("test", dist.Bernoulli(0.1 + 0.7 * ill), obs=observations["test"])

    def guide(observations):
        logits = ppl.param("logits", torch.zeros(2))
        ppl.sample("ill", dist.Bernoulli(logits=logits[0].lerp(logits[1], observations["test"])))

    rws = ReweightedWakeSleep(50 if vectorize else 3, insomnia, False, None, vectorize)
    svi = SVI(model, guide, ppl.optim.ClippedAdam(lr=0.05, lrd=0.999), rws.differentiable_loss)
    data = {"test": torch.tensor(1.0)}
    svi.run(4000, observations=data, compile=True, progress_bar=False)
    assert ppl.param("logits").sigmoid().tolist() == pytest.approx([6 / 69, 24 / 31], abs=0.03)
    losses = SVI(model, guide, ppl.optim.Adam(lr=0.01), rws).step(observations=data)
    assert len(losses) == 2 and (losses[0] == 0) == (insomnia == 0)


@pytest.mark.parametrize("objective", [TraceTailAdaptive_ELBO(2), Trace_MMD(gaussian_kernel)])
def test_a_discrete_guide_is_refused(objective):
    def coin():
        ppl.sample("face", dist.Bernoulli(0.5))

    with pytest.raises(ValueError, match="Bernoulli at site 'face' has no rsample"):
        objective.loss(coin, coin)


@pytest.mark.parametrize("objective", [TraceTailAdaptive_ELBO(2), ReweightedWakeSleep()])
def test_a_minibatch_is_refused(objective):
    def model():
        with ppl.plate("rows", 3, subsample_size=2) as rows:
            ppl.sample("x", dist.Normal(0.0, 1.0), obs=DATA[rows])

    with pytest.raises(ValueError, match="subsampled plate 'rows'"):
        objective.loss(model, lambda: None)


def test_sleep_refuses_a_guide_that_it_cannot_score():
    model, _ = programs(ppl, dist.LogNormal)
    with pytest.raises(ValueError, match="site 'z_unconstrained'"):
        ReweightedWakeSleep(insomnia=0.5).loss(model, ppl.infer.autoguide.AutoNormal(model))
