"""Reparameterisers for series, parts, heavy tails and directions keep the model's distribution."""

import pytest
import scipy.stats
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import MCMC, NUTS, SVI, Trace_ELBO, reparam
from ppl.infer.autoguide import AutoNormal, init_to_value

t = torch.tensor


def rewritten(fn, how, plates=(), inside=False):
    def model():
        with ppl.plate_stack("plate", plates), poutine.reparam(config={"x": how} if inside else {}):
            return ppl.sample("x", fn)

    return model if inside else poutine.reparam(model, {"x": how})


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize(
    ("event", "how", "shapes"),
    [
        (1, reparam.HaarReparam(flip=True), ((2, 3), (5,))),
        (
            1,
            reparam.DiscreteCosineReparam(-2, 1.0, experimental_allow_batch=True),
            ((2, 1), (3, 5)),
        ),
        (0, reparam.HaarReparam(-3, experimental_allow_batch=True), ((), (2, 3, 5))),
        (1, reparam.UnitJacobianReparam(dist.transforms.permute(5)), ((2, 3), (5,))),
    ],
)
def test_new_basis_keeps_the_density_and_the_start(event, how, shapes, inside):
    fn = dist.LogNormal(torch.arange(5.0) / 5, 1.0).to_event(event)
    model = rewritten(fn, how, (2, 3, 5)[: 3 - event], inside)
    trace = poutine.trace(model).get_trace()
    x, new = trace.nodes["x"]["value"], trace.nodes[f"x_{how.suffix}"]["fn"]
    assert (new.batch_shape, new.event_shape) == shapes and x.unique().shape == (30,)
    assert_close(trace.log_prob_sum(), fn.log_prob(x).sum() + x.log().sum(), atol=1e-3, rtol=0)
    guide = AutoNormal(model, init_loc_fn=init_to_value(values={"x": x}))
    assert_close(poutine.condition(model, guide.median())(), x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [reparam.HaarReparam, reparam.DiscreteCosineReparam])
def test_compiled_fit_in_a_new_basis_finds_the_posterior(kind):
    y = torch.randn(6)

    @poutine.reparam(config={"x": kind(experimental_allow_batch=True)})
    def model():
        with ppl.plate("time", 6):
            x = ppl.sample("x", dist.Normal(0.0, 1.0))
            ppl.sample("y", dist.Normal(x, 1.0), obs=y)
        return x

    guide, elbo = AutoNormal(model), Trace_ELBO(32, vectorize_particles=True)
    SVI(model, guide, ppl.optim.Adam(lr=0.01), elbo).run(600, compile=True, progress_bar=False)
    assert_close(poutine.condition(model, guide.median())(), y / 2, atol=0.1, rtol=0)


def test_rows_that_cannot_be_mixed_are_refused():
    def model(batch, mask):
        with ppl.plate("time", 6, batch), poutine.mask(mask=mask):
            ppl.sample("x", dist.Normal(0.0, 1.0))

    with pytest.raises(ValueError, match="experimental_allow_batch"):
        poutine.reparam(model, {"x": reparam.HaarReparam()})(6, True)
    for arguments in [(3, True), (6, torch.arange(6) > 2)]:
        with pytest.raises(ValueError, match="neither subsampled, masked"):
            poutine.reparam(model, {"x": reparam.HaarReparam(experimental_allow_batch=True)})(
                *arguments
            )


def test_student_t_is_a_mixture_of_normals():
    model = rewritten(
        dist.StudentT(t([3.0]), 1.0, 2.0).to_event(1), reparam.StudentTReparam(), [4000]
    )
    trace = poutine.trace(model).get_trace()
    assert trace.stochastic_nodes[-2:] == ["x_gamma", "x"]
    assert scipy.stats.kstest(trace.nodes["x"]["value"][:, 0], "t", (3, 1, 2)).pvalue > 0.001


def test_split_site_keeps_its_density_and_each_parts_bounds():
    high = t([1.0, 2.0, 30.0])
    fn = dist.AffineBeta(1.0, 3.0, 0.0, high).to_event(1)
    mcmc = MCMC(
        NUTS(rewritten(fn, reparam.SplitReparam([1, 2], -1))), 1000, 200, disable_progbar=True
    )
    mcmc.run()
    draws = mcmc.get_samples()
    assert_close(
        torch.cat([draws["x_split_0"], draws["x_split_1"]], -1).mean(0), high / 4, rtol=0.12, atol=0
    )
    with pytest.raises(ValueError, match="cannot cut"):
        rewritten(dist.Dirichlet(high), reparam.SplitReparam(1, -1))()


@pytest.mark.parametrize("strategy", [reparam.MinimalReparam, reparam.AutoReparam])
def test_direction_is_drawn_through_a_normal(strategy):
    fn, start = dist.ProjectedNormal(t([2.0, 0.0, -1.0])), t([0.0, 0.6, 0.8])

    @strategy()
    def model(count):
        with ppl.plate("rows", count):
            ppl.sample("level", dist.Gamma(1.0, 1.0))
            return ppl.sample("x", fn)

    assert_close(model(4000).mean(0), fn.sample([4000]).mean(0), atol=0.04, rtol=0)
    point = AutoNormal(model, init_loc_fn=init_to_value(values={"x": start[None]})).median(1)
    assert {name.removesuffix("_decentered") for name in point} == {"level", "x_normal"}
    assert_close(poutine.condition(model, point)(1)[0], start)
