"""Eager fits follow the device and dtype of their inputs. The CUDA cases skip without a GPU."""

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl import infer, optim, poutine
from ppl.compiler import CompileError
from ppl.infer import SVI, Predictive, autoguide

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_cuda)]
DATA = torch.tensor([0.5, 1.5, 2.5, 3.5, 4.0, -1.0])
GUIDES = [
    autoguide.AutoDelta,
    autoguide.AutoNormal,
    autoguide.AutoDiagonalNormal,
    autoguide.AutoMultivariateNormal,
    autoguide.AutoLowRankMultivariateNormal,
]


def model(data, enumerates=False):
    zero, one = data.new_zeros(()), data.new_ones(())
    scale = ppl.sample("scale", dist.LogNormal(zero, one))
    with ppl.plate("rows", len(data), subsample_size=4):
        loc = ppl.sample("loc", dist.Normal(zero, one))
        batch, side = ppl.subsample(data, event_dim=0), 0
        if enumerates:
            weights = dist.Categorical(logits=data.new_zeros(2))
            side = ppl.sample("side", weights, infer={"enumerate": "parallel"})
        with poutine.mask(mask=batch > 0):
            ppl.sample("y", dist.Normal(loc + side, scale), obs=batch)


def make(guide=autoguide.AutoNormal, elbo=None):
    return SVI(model, guide(model), optim.Adam(lr=0.05), elbo or infer.Trace_ELBO())


def homes(tensors):
    return {(tensor.device.type, tensor.dtype) for tensor in tensors}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("guide", "elbo"),
    [
        *((guide, infer.Trace_ELBO) for guide in GUIDES),
        (autoguide.AutoNormal, infer.TraceMeanField_ELBO),
        (autoguide.AutoNormal, infer.TraceGraph_ELBO),
        (autoguide.AutoNormal, infer.TraceEnum_ELBO),
        (autoguide.AutoNormal, infer.RenyiELBO),
    ],
)
def test_fit_follows_its_inputs_and_not_the_defaults(device, dtype, guide, elbo):
    args = DATA.to(device, dtype), elbo is infer.TraceEnum_ELBO
    svi = make(guide, elbo(num_particles=2, vectorize_particles=True))
    torch.set_default_dtype(torch.float64 if dtype is torch.float32 else torch.float32)
    try:
        losses = svi.run(2, *args, progress_bar=False).losses
        draws = Predictive(model, guide=svi.guide, num_samples=2)(args[0])
        found = [losses, *ppl.get_param_store().values(), *svi.guide.median().values()]
    finally:
        torch.set_default_dtype(torch.float32)
    assert homes([*found, *draws.values()]) == {(device, dtype)}
    assert losses.isfinite().all()


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=needs_cuda)])
def test_tensor_off_the_cpu_keeps_a_run_eager_and_says_why(device):
    def climb(far):
        height = ppl.param("height", torch.zeros((), device="cpu" if far.is_meta else far.device))
        ppl.factor("climb", height)

    far = torch.zeros(1, device=device)
    svi = SVI(climb, lambda far: None, optim.SGD(lr=1.0), infer.Trace_ELBO())
    result = svi.run(200, far, progress_bar=False)
    assert (result.compiled, result.compilations) == (False, 0)
    assert f"tensors on {device}" in result.reason
    with pytest.raises(CompileError, match="only on the CPU"):
        svi.run(1, far, compile=True, progress_bar=False)
    assert ppl.param("height") == 200


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    ("source", "target"),
    [
        (("cpu", torch.float32), ("cpu", torch.float64)),
        (("cpu", torch.float64), ("cpu", torch.float32)),
        pytest.param(("cpu", torch.float32), ("cuda", torch.float32), marks=needs_cuda),
        pytest.param(("cuda", torch.float32), ("cpu", torch.float32), marks=needs_cuda),
    ],
)
def test_checkpoint_moves_to_the_fit_that_loads_it(source, target, has_run, tmp_path):
    make().run(3, DATA.to(*source), progress_bar=False, checkpoint=tmp_path / "fit")
    saved = {name: value.detach().to(*target) for name, value in ppl.get_param_store().items()}
    ppl.clear_param_store()
    svi, data = make(), DATA.to(*target)
    if has_run:
        svi.step(data)
    svi.load(tmp_path / "fit")
    svi.evaluate_loss(data)
    torch.testing.assert_close(dict(ppl.get_param_store().items()), saved)
    svi.step(data)
    assert svi.step_count == 4
    assert homes(ppl.get_param_store().values()) == {target}
