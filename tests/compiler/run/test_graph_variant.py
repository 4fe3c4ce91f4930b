"""Steps as FX graphs draw what eager steps draw, so the two can be compared step by step."""

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl.compiler import CompileError, jit
from ppl.infer import SVI, Trace_ELBO, TraceEnum_ELBO, autoguide

DATA = torch.tensor([0.5, -1.0, 2.5, 3.0])


@pytest.fixture(autouse=True)
def graphs(fresh_state):
    ppl.settings.set(backend="fx")


def model(y):
    factor = ppl.sample("factor", dist.LKJCholesky(2, 2.0))
    locs = ppl.sample("locs", dist.MultivariateNormal(torch.zeros(2), factor @ factor.mT))
    noise = ppl.sample("noise", dist.Gamma(2.0, 2.0))
    with ppl.plate("rows", 4, subsample_size=3) as rows:
        k = ppl.sample("k", dist.Categorical(torch.ones(2)), infer={"enumerate": "parallel"})
        ppl.sample("y", dist.Normal(locs[k], noise), obs=y[y > -5][rows])


@pytest.mark.parametrize("optimizer", [ppl.optim.ClippedAdam, ppl.optim.RMSprop])
@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
def test_losses_equal_the_eager_ones(kind, optimizer):
    def fit(compiles):
        ppl.clear_param_store()
        ppl.set_rng_seed(0)
        elbo = TraceEnum_ELBO(kl_weight=lambda step: min(step / 6, 1))
        svi = SVI(model, kind(model), optimizer({"lr": 0.02}), elbo)
        result = svi.run(10, DATA, compile=compiles, progress_bar=False)
        assert result.compiled == compiles
        return result.losses

    torch.testing.assert_close(fit(True), fit(False))


def test_a_rejected_step_changes_nothing_and_keeps_its_draws():
    def sometimes_nan():
        ppl.factor("cost", -ppl.sample("x", dist.Normal(1.0, 1.0)).sqrt())

    def guide():
        ppl.sample("x", dist.Normal(ppl.param("loc", torch.tensor(1.0)), 1.0))

    def fit(compiles, steps):
        ppl.clear_param_store()
        ppl.set_rng_seed(0)
        svi = SVI(sometimes_nan, guide, ppl.optim.Adam(lr=0.05), Trace_ELBO())
        with pytest.warns(RuntimeWarning, match="skipped"):
            losses = svi.run(steps, compile=compiles, progress_bar=False).losses
        return losses, ppl.param("loc").detach()

    ppl.settings.set(validate=False)
    steps = int(fit(False, 30)[0].isnan().nonzero()[0]) + 1
    assert steps > 1
    torch.testing.assert_close(fit(True, steps), fit(False, steps), equal_nan=True)


def test_branches_on_data_are_guarded():
    fast = jit(lambda x: x.exp() if x.sum() > 0 else x.sin())
    for x in (DATA, -DATA, DATA + 1):
        torch.testing.assert_close(fast(x), x.exp() if x.sum() > 0 else x.sin())


def test_shapes_that_depend_on_values_are_refused():
    with pytest.raises(CompileError, match="would have to wait"):
        jit(torch.unique, strict=True)(DATA)
