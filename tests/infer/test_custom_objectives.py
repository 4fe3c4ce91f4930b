"""The pieces from which Pyro's tutorials build objectives, optimizers and guides of their own."""

import itertools
import sys
import types
import warnings

import pyro
import pytest
import torch
from ppl.infer.inspect import get_dependencies

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer.enum import get_importance_trace, iter_discrete_traces
from ppl.infer.util import torch_backward, torch_item
from ppl.util import ExperimentalWarning, check_site_shape, ignore_experimental_warning


@pytest.mark.parametrize("detach", [False, True])
def test_importance_traces_give_the_evidence_at_the_posterior(detach):
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 1):
            ppl.sample("y", dist.Normal(level, 1.0), obs=torch.tensor([3.0]))

    def guide():
        ppl.sample("level", dist.Normal(ppl.param("loc", torch.tensor(1.5)), 0.5**0.5))

    p, q = get_importance_trace("flat", 1, model, guide, (), {}, detach)
    assert "rows" not in p and p.nodes["level"]["value"].requires_grad != detach
    weight = p.nodes["y"]["log_prob_sum"] + p.nodes["level"]["log_prob"]
    weight = weight - q.nodes["level"]["score_parts"].log_prob
    assert torch_item(weight) == pytest.approx(dist.Normal(0.0, 2**0.5).log_prob(torch.tensor(3.0)))
    torch_backward(weight), torch_backward(2.0), torch_backward(torch.ones(()))
    assert ppl.param("loc").grad is not None and torch_item(2.0) == 2.0


def test_discrete_traces_cover_the_sequential_sites():
    def model():
        for name, size in [("a", 2), ("b", 3)]:
            ppl.sample(name, dist.Categorical(torch.ones(size)), infer={"enumerate": "sequential"})
        ppl.sample("free", dist.Bernoulli(0.5))

    traces = iter_discrete_traces("flat", model)
    found = sorted(tuple(trace.nodes[x]["value"].item() for x in "ab") for trace in traces)
    assert found == list(itertools.product(range(2), range(3)))


def test_check_site_shape():
    trace = poutine.trace(lambda: ppl.sample("x", dist.Normal(torch.zeros(3), 1.0))).get_trace()
    trace.compute_log_prob()
    with pytest.raises(ValueError, match="belongs to no plate"):
        check_site_shape(trace.nodes["x"], max_plate_nesting=float("inf"))


def test_only_experimental_warnings_are_ignored():
    with ignore_experimental_warning():
        warnings.warn("new", ExperimentalWarning, stacklevel=1)
        with pytest.raises(UserWarning):
            warnings.warn("old", stacklevel=1)


def tangle(lib):
    family = lib.distributions
    a = lib.sample("a", family.Normal(0.0, lib.param("w", torch.ones(()))))
    with lib.plate("i", 2, dim=-1):
        b = lib.sample("b", family.Normal(a, 1.0))
        e = lib.sample("e", family.Delta(lib.deterministic("d", 2 * b, event_dim=0) + 1))
    k = lib.sample("k", family.Bernoulli(0.5))
    with lib.plate("j", 3, dim=-2):
        c = lib.sample("c", family.Normal(e.sum(), 1.0))
        o = lib.sample("o", family.Normal(c + b.sum() + k, 1.0), obs=torch.zeros(3, 1))
    lib.sample("p", family.Normal(o.sum(), 1.0))
    lib.factor("f", a * k)


def test_dependencies_are_those_that_pyro_finds():
    assert get_dependencies(tangle, (ppl,)) == pyro.infer.inspect.get_dependencies(tangle, (pyro,))
    prior = get_dependencies(tangle, (ppl,), include_deterministic=True)["prior_dependencies"]
    assert [set(prior[name]) for name in "dec"] == [set("bd"), set("de"), set("ec")]


def test_horovod_optimizer_updates_by_the_reduced_gradient(monkeypatch):
    def model():
        ppl.factor("cost", -(ppl.param("x", torch.tensor(1.0)) ** 2))

    optim = ppl.optim.HorovodOptimizer(ppl.optim.SGD(lr=0.1), op="mean")
    svi = ppl.infer.SVI(model, lambda: None, optim, ppl.infer.Trace_ELBO())
    monkeypatch.setitem(sys.modules, "horovod.torch", None)
    with pytest.raises(ImportError, match="pip install horovod"):
        svi.step()
    # Another rank has the gradient 4.
    stand_in = types.SimpleNamespace(allreduce=lambda grad, name, op: (grad + 4) / 2)
    monkeypatch.setitem(sys.modules, "horovod.torch", stand_in)
    svi.step()
    assert ppl.param("x").item() == pytest.approx(0.7)
