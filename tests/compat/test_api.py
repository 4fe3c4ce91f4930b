"""Each name and keyword in ``api.txt``, which lists what Pyro's tutorials and examples use."""

import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import autoguide, mcmc

LINES = Path(__file__).with_name("api.txt").read_text().splitlines()
ENTRIES = [line for line in LINES if not line.startswith("#")]
DATA = torch.tensor([1.0, 2.0, 3.0])


def model():
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    with ppl.plate("rows", 3):
        ppl.sample("y", dist.Normal(level, 1.0), obs=DATA)


def called(guide):
    guide()
    return guide


def owners(kind, member):
    """Objects of the kind that an entry puts in angle brackets."""
    if kind == "AutoGuide":
        parts = autoguide.AutoGuideList(model)
        parts.add(autoguide.AutoDelta(model))
        others = [autoguide.AutoNormal(model), autoguide.AutoMultivariateNormal(model)]
        return map(called, [parts] if member == "add" else [parts, *others])
    if kind == "Distribution":
        normal = dist.Normal(DATA, 1.0)
        conditional = dist.ConditionalTransformedDistribution(normal, [])
        return {
            "condition": [conditional],
            "clear_cache": [conditional, dist.TransformedDistribution(normal, [])],
        }.get(member, [normal, normal.to_event(1), normal.mask(False), dist.Categorical(DATA)])
    infer = ppl.infer
    return {
        "handler": [poutine.trace(model)],
        "Trace": [poutine.trace(model).get_trace()],
        "ParamStore": [ppl.get_param_store()],
        "ELBO": [infer.Trace_ELBO(), infer.TraceEnum_ELBO(), infer.TraceMeanField_ELBO()],
        "SVI": [infer.SVI(model, model, ppl.optim.SGD({"lr": 0.1}), infer.Trace_ELBO())],
    }[kind]


def parameters_of(target):
    """The named parameters, also of the base classes that ``**kwargs`` leads to."""
    found = dict(inspect.signature(target).parameters)
    if isinstance(target, type) and any(p.kind is p.VAR_KEYWORD for p in found.values()):
        return found | parameters_of(target.__mro__[1])
    return found


# These are keys of a dict, or go through ``**kwargs``. The tests below use them.
PASSED_ON = {
    "ppl.sample": {"infer[enumerate]", "infer[baseline]"},
    "ppl.infer.SVI.evaluate_loss": {"num_particles"},
    "ppl.infer.SMCFilter.init": {"initial"},
    "ppl.distributions.util.logsumexp": {"dim"},
    "ppl.settings.set": {"module_local_params"},
}


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.split()[0])
def test_name_exists_and_takes_its_keywords(entry):
    name, *keywords = re.findall(r"[^\s(),]+", entry)
    if match := re.fullmatch(r"<(\w+)>\.(\w+)", name):
        assert all(hasattr(owner, match[2]) for owner in owners(*match.groups()))
        return
    target = pkgutil.resolve_name(name)
    if named := set(keywords) - PASSED_ON.get(name, set()):
        assert named <= parameters_of(target).keys()


def test_keywords_that_are_passed_on():
    assert dist.util.logsumexp(torch.zeros(2, 1), dim=1).tolist() == [0, 0]
    ppl.settings.set(module_local_params=True)
    assert ppl.settings.get("module_local_params") is True

    def weigh(num_particles):
        ppl.factor("cost", torch.tensor(-float(num_particles)))

    svi = ppl.infer.SVI(weigh, lambda **_: None, ppl.optim.SGD({}), loss=ppl.infer.Trace_ELBO())
    assert svi.evaluate_loss(num_particles=7) == 7


@pytest.mark.parametrize(
    "infer, elbo",
    [
        ({"enumerate": "parallel"}, ppl.infer.TraceEnum_ELBO),
        ({"baseline": {"use_decaying_avg_baseline": True}}, ppl.infer.TraceGraph_ELBO),
    ],
)
def test_infer_options_at_the_exact_posterior(infer, elbo):
    def coin():
        ppl.sample("face", dist.Bernoulli(0.3), infer=infer)

    assert elbo().loss_and_grads(coin, coin) == pytest.approx(0, abs=1e-6)


def test_sampler_from_an_initialised_model():
    options = {"num_chains": 1, "jit_compile": False, "skip_jit_warnings": True}
    start, potential, transforms, _ = mcmc.util.initialize_model(model, model_args=(), **options)
    kernel = ppl.infer.NUTS(potential_fn=potential, step_size=0.5, ignore_jit_warnings=True)
    sampler = ppl.infer.MCMC(
        kernel,
        num_samples=1000,
        warmup_steps=50,
        initial_params=start,
        transforms=transforms,
        disable_progbar=True,
    )
    sampler.run()
    draws = sampler.get_samples(group_by_chain=True)
    table = mcmc.util.summary(draws, prob=0.5, group_by_chain=True)
    assert table["level"]["mean"].item() == pytest.approx(6 / 4, abs=0.2)
    assert sampler.diagnostics()["level"]["r_hat"] < 1.1


def test_particle_filter_passes_on_its_initial_state():
    class Walk:
        def init(self, state, initial):
            state["x"] = ppl.sample("start", dist.Delta(initial))

        def step(self, state, y):
            state["x"] = ppl.sample("x", dist.Normal(state["x"], 1.0))
            ppl.sample("y", dist.Normal(state["x"], 1.0), obs=y)

    class Proposal:
        def init(self, state, initial):
            ppl.sample("start", dist.Delta(initial))

        def step(self, state, y):
            ppl.sample("x", dist.Normal(y, 2.0))

    smc = ppl.infer.SMCFilter(Walk(), Proposal(), num_particles=2000, max_plate_nesting=0)
    smc.init(initial=torch.tensor(1.0))
    smc.step(torch.tensor(3.0))
    assert smc.get_empirical()["x"].mean.item() == pytest.approx(2.0, abs=0.1)
