"""Objectives and checkpoints follow their inputs, and not torch's default dtype and device.

The "meta" device holds no values, so a tensor that lands there by default cannot go unnoticed.
"""

import math

import numpy as np
import pytest
import torch
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import infer, poutine
from ppl.distributions import constraints

ESTIMATORS = ["Trace_ELBO", "TraceMeanField_ELBO", "TraceEnum_ELBO", "TraceGraph_ELBO", "RenyiELBO"]
OPTIONS = [{}, {"num_particles": 3, "vectorize_particles": True}, {"kl_weight": lambda step: 1.0}]
DATA = torch.tensor([0.1, 2.0, math.nan], dtype=torch.float64)
PROBS = torch.tensor([0.3, 0.7], dtype=torch.float64)
ZERO, ONE = torch.tensor([0.0, 1.0], dtype=torch.float64)


def weighted_model():
    level = ppl.sample("level", dist.Normal(ZERO, ONE))
    with ppl.plate("rows", 3, device="cpu"):
        ppl.sample("y", dist.Normal(level, ONE), obs=DATA, missing="skip")
        with poutine.mask(mask=np.array([True, False, True])), poutine.scale(scale=[0.1, 1, 0.3]):
            ppl.sample("w", dist.Normal(level, ONE), obs=[0.1, None, 0.3])


def point_guide():
    ppl.sample("level", dist.Delta(ppl.param("loc", ZERO)))


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_step_and_checkpoint(estimator, options, tmp_path):
    with torch.device("meta"):
        elbo = getattr(infer, estimator)(strict_enumeration_warning=False, **options)
        svi = infer.SVI(weighted_model, point_guide, ppl.optim.Adam(), elbo)
        loss = svi.step()
        svi.save(tmp_path / "fit")
        following = svi.step()
        svi.load(tmp_path / "fit")
        assert svi.step() == following
    expected = stats.norm.logpdf([0, 0.1, 2, 0.1, 0.3]) @ [1, 1, 1, 0.1, 0.3]
    assert loss == pytest.approx(-expected, rel=1e-13)


@pytest.mark.parametrize("how", ["parallel", "sequential"])
def test_enumeration(how):
    def model():
        with ppl.plate("rows", 2, device="cpu"):
            z = ppl.sample("z", dist.Categorical(PROBS), infer={"enumerate": how})
            ppl.sample("y", dist.Normal(2 * z.double(), ONE), obs=DATA[:2])
        return z

    joint = PROBS.numpy() * stats.norm.pdf(DATA[:2, None], [0, 2])
    with torch.device("meta"):
        elbo = infer.TraceEnum_ELBO(path_derivative=True)
        loss = elbo.differentiable_loss(model, lambda: None).item()
        marginal = elbo.compute_marginals(model, lambda: None)["z"].probs
        best = infer.infer_discrete(model, temperature=0)()
    assert loss == pytest.approx(-np.log(joint.sum(1)).sum(), rel=1e-13)
    assert marginal.detach().numpy() == pytest.approx(joint / joint.sum(1)[:, None], rel=1e-12)
    assert best.tolist() == joint.argmax(1).tolist()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("map_location", "device", "dtype"),
    [(None, "meta", torch.float64), ("cpu", "cpu", torch.float32)],
)
def test_loaded_parameter_follows_its_declaration(map_location, device, dtype, lazy, tmp_path):
    store, start = ppl.get_param_store(), torch.ones(2, device="meta", dtype=torch.float64)
    ppl.param("width", torch.ones(2), constraints.interval(torch.zeros(2), torch.full((2,), 3.0)))
    store.save(tmp_path / "store")
    store.clear()
    store.load(tmp_path / "store", map_location)
    width = ppl.param("width", (lambda: start * 1) if lazy else start)
    assert (width.device.type, width.dtype) == (device, dtype)
    assert store.param_name(width.unconstrained()) == "width"


def test_float64_data_in_a_float32_product_is_explained():
    def model():
        ppl.factor("fit", (torch.ones(3, 2).double() @ ppl.param("weight", torch.ones(2))).sum())

    with pytest.raises(RuntimeError) as caught:
        infer.Trace_ELBO().loss(model, lambda: None)
    assert "ppl.as_tensors or .float()" in caught.value.__notes__[-1]
