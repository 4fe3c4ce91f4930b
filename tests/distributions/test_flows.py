"""Zuko's flows as distributions."""

import copy
import gc

import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.distributions import flow_layers, transforms
from ppl.distributions.flows import FlowDistribution, import_zuko
from ppl.infer import SVI, Trace_ELBO


def test_torch_validation_survives_zuko():
    import_zuko()
    with pytest.raises(ValueError, match="scale"):
        torch.distributions.Normal(0.0, -1.0)


def test_density_integrates_to_one():
    fn = FlowDistribution(import_zuko().flows.MAF(2, hidden_features=[4])())
    axis = torch.linspace(-10, 10, 201)
    assert fn.log_prob(torch.cartesian_prod(axis, axis)).exp().sum().item() * 0.01 == pytest.approx(
        1, abs=0.01
    )


@pytest.mark.parametrize("context", [torch.ones(1), torch.arange(5.0)[:, None]])
def test_conditional_flow_in_a_plate(context):
    flow = import_zuko().flows.NSF(2, context=1, transforms=1, hidden_features=[4])

    def model():
        with ppl.plate("rows", 5):
            ppl.sample("z", FlowDistribution(ppl.module("flow", flow)(context)))

    trace = poutine.trace(model).get_trace()
    trace.compute_log_prob()
    site = trace.nodes["z"]
    assert len(site["value"].unique(dim=0)) == 5
    assert_close(site["log_prob"], flow(context).log_prob(site["value"]), atol=1e-4, rtol=0)
    with pytest.raises(TypeError, match="Call the flow"):
        FlowDistribution(flow)


LAYERS = ["spline", "affine_autoregressive", "affine_coupling", "spline_autoregressive"]


def standard(size):
    return dist.Normal(torch.zeros(size), 1.0).to_event(1)


@pytest.mark.parametrize(
    "name", [*LAYERS, "spline_coupling", "permute", *(f"conditional_{name}" for name in LAYERS)]
)
def test_layer_has_the_density_that_its_jacobian_implies(name):
    build = getattr(transforms, name)
    layer = build(3, 2).condition(torch.randn(2)) if "conditional" in name else build(3)
    fn, x = dist.TransformedDistribution(standard(3), [layer]), torch.randn(3, requires_grad=True)
    jacobian = torch.autograd.functional.jacobian(layer, x)
    expected, y = standard(3).log_prob(x) - jacobian.slogdet().logabsdet, layer(x)
    assert_close(fn.log_prob(y), expected, atol=1e-4, rtol=0)
    assert_close(fn.log_prob(y.clone()), expected, atol=1e-4, rtol=0)


def test_coupling_keeps_the_first_entries():
    x = torch.randn(4)
    assert (transforms.affine_coupling(4, split_dim=3)(x) == x).tolist() == [1, 1, 1, 0]


def test_layer_forgets_a_draw_when_it_is_trained_or_the_draw_is_dropped():
    layer = transforms.iterated(2, transforms.affine_autoregressive, 2)
    fn = dist.TransformedDistribution(standard(2), [layer])
    draw = fn()
    fn.log_prob(draw).backward()
    copy.deepcopy(layer)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1
    assert_close(fn.log_prob(draw), fn.log_prob(draw.detach().clone()))
    del draw
    gc.collect()
    assert not flow_layers._PASSES


def test_layer_in_a_guide_recovers_a_correlated_target():
    target = dist.MultivariateNormal(torch.ones(2), torch.tensor([[1.0, 0.8], [0.8, 1.0]]))
    layer = transforms.affine_autoregressive(2)

    def guide():
        ppl.sample("z", dist.TransformedDistribution(standard(2), [ppl.module("layer", layer)]))

    elbo = Trace_ELBO(num_particles=32, vectorize_particles=True)
    svi = SVI(lambda: ppl.sample("z", target), guide, ppl.optim.Adam(lr=0.01), elbo)
    losses = svi.run(1000, compile=True, progress_bar=False).losses
    assert losses[-200:].mean().item() == pytest.approx(0, abs=0.03)
