import copy

import pyro
import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from ppl.infer.autoguide import (
    AutoHierarchicalNormalMessenger,
    AutoMessenger,
    AutoNormalMessenger,
    AutoRegressiveMessenger,
    mean_field_entropy,
)
from ppl.infer.autoguide.utils import deep_setattr
from ppl.poutine.guide import GuideMessenger

GUIDES = [AutoNormalMessenger, AutoHierarchicalNormalMessenger, AutoRegressiveMessenger]
THREE = torch.tensor(3.0)


def chain(y=None):
    """Given y=3, log(top) and mid have means 1 and 2, variances 2/3 and covariance 1/3."""
    top = ppl.sample("top", dist.LogNormal(0.0, 1.0))
    mid = ppl.sample("mid", dist.Normal(top.log(), 1.0))
    ppl.sample("y", dist.Normal(mid, 1.0), obs=y)


@pytest.mark.parametrize("kind", GUIDES)
def test_fits_a_chain_in_native_code(kind):
    guide, elbo = kind(chain), Trace_ELBO(16, vectorize_particles=True)
    svi = SVI(chain, guide, ppl.optim.ClippedAdam(lr=0.05, lrd=0.998), elbo)
    assert svi.run(3000, THREE, compile=True, progress_bar=False).compiled
    draws = Predictive(chain, guide=copy.deepcopy(guide), num_samples=4000, parallel=True)
    with pytest.warns(UserWarning, match="belongs to another module"):
        draws = draws()
    pair = torch.stack([draws["top"].log(), draws["mid"]])
    assert pair.mean(1).tolist() == pytest.approx([1, 2], abs=0.06)
    expected = [1 / 2, 0, 0, 1 / 2] if kind is AutoNormalMessenger else [2 / 3, 1 / 3, 1 / 3, 2 / 3]
    if kind is not AutoRegressiveMessenger:  # Its one scale sets both slope and noise.
        assert pair.cov().flatten().tolist() == pytest.approx(expected, abs=0.06)
    assert (draws["y"] - draws["mid"]).std().item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("amortized", [(), ("rows",)])
@pytest.mark.parametrize("kind", GUIDES)
def test_has_the_parameters_and_density_of_pyros(kind, amortized):
    def model(lib):
        top = lib.sample("top", lib.distributions.LogNormal(1.0, 0.5))
        with lib.plate("rows", 5, subsample=torch.tensor([3, 1])):
            lib.sample("mid", lib.distributions.Normal(top, 2.0))
            lib.sample("shares", lib.distributions.Dirichlet(torch.tensor([1.0, 2.0, 3.0])))

    pyro.clear_param_store()
    theirs = getattr(pyro.infer.autoguide, kind.__name__)(model, amortized_plates=amortized)
    ours = kind(model, amortized_plates=amortized)
    theirs(pyro), ours(ppl)
    torch.testing.assert_close(ours.locs.top, theirs.locs.top)
    state = {name: x + 0.1 * torch.randn_like(x) for name, x in theirs.state_dict().items()}
    theirs.load_state_dict(state), ours.load_state_dict(state)
    values = theirs(pyro)
    trace = poutine.trace(poutine.condition(ours, values)).get_trace(ppl)
    expected = theirs.get_traces()[1].log_prob_sum()
    torch.testing.assert_close(trace.log_prob_sum(), expected, rtol=1e-4, atol=1e-3)


def test_a_guide_of_ones_own_is_exact():
    class Exact(GuideMessenger):
        def get_posterior(self, name, prior):
            (y,), _ = self.args_kwargs
            if name == "top":
                return dist.LogNormal(y / 3, (2 / 3) ** 0.5)
            return dist.Normal((self.upstream_value("top").log() + y) / 2, 0.5**0.5)

    guide, evidence = Exact(chain), dist.Normal(0.0, 3**0.5).log_prob(THREE).item()
    assert -Trace_ELBO().loss(chain, guide, THREE) == pytest.approx(evidence, abs=1e-4)
    assert list(guide(THREE)) == ["top", "mid", "y"]
    model_trace, guide_trace = guide.get_traces()
    weight = model_trace.log_prob_sum() - guide_trace.log_prob_sum()
    assert list(guide_trace) == ["top", "mid"] and weight == pytest.approx(evidence, abs=1e-4)


def test_a_posterior_may_be_a_value_from_an_auxiliary_site():
    class Shared(AutoMessenger):
        def get_posterior(self, name, prior):
            if name == "top":
                return ppl.sample("u", dist.Normal(0.0, 1.0), infer={"is_auxiliary": True}).exp()
            return self.upstream_value("u")

    guide = Shared(chain)
    mid, top, y = guide.call(THREE)
    assert mid.exp() == top and y == 3
    assert [list(trace) for trace in guide.get_traces()] == [
        ["top", "mid", "y"],
        ["u", "top", "mid"],
    ]


def test_follows_branches_and_leaves_enumerated_sites_to_the_model():
    def model(long):
        side = ppl.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        for name in ["a", "b"] if long else ["a"]:
            level = ppl.sample(name, dist.Normal(4.0, 1.0))
        ppl.sample("y", dist.Normal(level + side, 1.0), obs=THREE)

    guide = AutoNormalMessenger(model)
    for long in (False, True):
        TraceEnum_ELBO(max_plate_nesting=0).loss(model, guide, long)
    assert set(ppl.get_param_store()) == {"locs.a", "locs.b", "scales.a", "scales.b"}
    assert guide.median(True)["b"] == 4


def test_refuses_sites_that_it_cannot_draw():
    with pytest.raises(ValueError, match="discrete site 'face'"):
        AutoNormalMessenger(lambda: ppl.sample("face", dist.Bernoulli(0.5)))()
    with pytest.raises(ValueError, match="site 'wild' has no finite mean"):
        AutoHierarchicalNormalMessenger(lambda: ppl.sample("wild", dist.Cauchy(0.0, 1.0)))()


def test_a_loaded_guide_warns_when_it_takes_data_for_a_latent():
    AutoNormalMessenger(chain)(THREE)
    with pytest.warns(UserWarning, match="none for site 'y'"):
        AutoNormalMessenger(chain)()


def test_helpers():
    module = ppl.nn.PyroModule()
    deep_setattr(module, "a.b.c", ppl.nn.PyroParam(THREE, dist.constraints.positive))
    assert isinstance(module.a.b, ppl.nn.PyroModule) and module.a.b.c.item() == pytest.approx(3)
    assert ppl.infer.autoguide.guides.deep_setattr is deep_setattr
    entropy = mean_field_entropy(chain, [THREE], whitelist=["mid"])
    assert entropy.item() == pytest.approx(0.5 * (1 + torch.tensor(2 * torch.pi).log().item()))
