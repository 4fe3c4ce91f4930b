"""Zuko's flows as distributions."""

import pytest
import torch
from torch.testing import assert_close

import ppl
from ppl import poutine
from ppl.distributions.flows import FlowDistribution, import_zuko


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
