"""Names, easy guides, aliases and helpers."""

import importlib
import io
import pickle
import sys
from types import SimpleNamespace

import pyro
import pyro.contrib.autoname
import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.contrib.autoname import name_count, named, scope
from ppl.contrib.easyguide import EasyGuide, easy_guide
from ppl.contrib.examples import util as examples
from ppl.distributions.flows import import_zuko
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

t = torch.tensor


@pytest.mark.parametrize("inner", [False, True])
def test_scopes_and_counts_give_pyros_names(inner):
    def names(library):
        autoname, fn = library.contrib.autoname, library.distributions.Normal(0.0, 1.0)

        @autoname.scope(inner=inner)
        def tree(depth):
            library.param("weight", t(1.0))
            with autoname.scope(prefix="leaf"), library.plate("rows", 2):
                library.sample("x", fn)
            for _ in range(2):
                library.sample("y", fn)
                if depth:
                    tree(depth - 1)

        return list(library.poutine.trace(autoname.name_count(tree)).get_trace(2).nodes)

    assert names(ppl) == names(pyro)
    pyro.clear_param_store()


def test_one_part_used_twice_is_fitted_twice():
    @scope
    def part(y):
        with ppl.plate("rows", len(y), 2) as rows:
            ppl.sample("y", dist.Normal(ppl.sample("x", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows])

    first, second = t([2.0, 4.0, 6.0]), -torch.arange(4.0)
    model = name_count(lambda: (part(first), part(second)))
    guide = AutoNormal(model)
    svi = SVI(model, guide, ppl.optim.ClippedAdam(lr=0.05, lrd=0.999), Trace_ELBO())
    svi.run(4000, compile=True, progress_bar=False)
    assert_close(guide.median(), {"part/x": first / 2, "part__1/x": second / 2}, atol=0.2, rtol=0)


def test_containers_name_sites_by_their_paths():
    state, fn = named.Object("state"), dist.Normal(0.0, 1.0)
    with poutine.trace() as tracer:
        state.rows, state.by = named.List(), named.Dict()
        first, second = state.rows.add().sample_(fn), state.rows.add().x.param_(t(1.0))
        state.by["a"] = named.List()
        third = state.by["a"].add().sample_(fn, obs=t(2.0))
        named.Dict("free")[3].sample_(fn)
    paths = ["state.rows[0]", "state.rows[1].x", "state.by['a'][0]", "free[3]"]
    assert list(tracer.trace.nodes) == paths
    assert state.rows[0] is first and state.rows[1].x is second and state.by["a"] == [third]
    with pytest.raises(RuntimeError, match=r"overwrite state.rows\[0\]"):
        state.rows[0] = 1
    with pytest.raises(RuntimeError, match="no name"):
        named.List().add()


def nested():
    ppl.sample("scale", dist.LogNormal(0.0, 1.0))
    with ppl.plate("rows", 5, 3, dim=-1):
        ppl.sample("z_shares", dist.LogisticNormal(torch.zeros(2), 1.0))
        with ppl.plate("columns", 2, dim=-2):
            ppl.sample("z_size", dist.LogNormal(t([[0.0], [1.0]]), 1.0))


class Exact(EasyGuide):
    def guide(self):
        self.group("scale").sample("outer", dist.Normal(torch.zeros(1), 1.0).to_event(1))
        return self.group("z_").sample("inner", dist.Normal(t([0.0, 0, 0, 1]), 1.0).to_event(1))


@pytest.mark.parametrize("particles", [1, 7])
def test_groups_that_equal_the_prior_have_no_loss(particles):
    guide = Exact(nested)
    loss = Trace_ELBO(particles, vectorize_particles=True).loss(nested, guide)
    assert loss == pytest.approx(0, abs=1e-3)
    vector, values = pickle.loads(pickle.dumps(guide))()
    assert_close(values["z_size"], vector[:, 2:].T.exp())
    with pytest.raises(ValueError, match="'rows' is subsampled"):
        guide.group()
    with pytest.raises(ValueError, match="matches none"):
        guide.group("w")


def test_point_estimates_follow_minibatches():
    y = t([2.0, 4.0, -6.0])

    def model():
        with ppl.plate("rows", 3, 2) as rows:
            ppl.sample(
                "y", dist.Normal(ppl.sample("model", dist.Normal(0.0, 1.0)), 1.0), obs=y[rows]
            )

    @easy_guide(model)
    def guide(self):
        return self.group().map_estimate()

    SVI(model, guide, ppl.optim.SGD(lr=0.1), Trace_ELBO()).run(
        200, compile=True, progress_bar=False
    )
    assert_close(list(guide.parameters()), [y / 2])


def test_zuko_flow_is_scored_as_zuko_scores_it():
    flow = import_zuko().flows.MAF(2, hidden_features=[4])
    fn = ppl.contrib.zuko.ZukoToPyro(dist=flow()).expand([3])
    value = fn()
    assert_close(fn.log_prob(value), flow().log_prob(value))


def test_tensor_shorthands():
    util, x = ppl.contrib.util, t([1.0, 2.0])
    assert_close(util.lexpand(x, 3, 1), x.repeat(3, 1, 1))
    assert_close(util.rexpand(x, 1, 2), t([[[1.0, 1.0]], [[2.0, 2.0]]]))
    assert util.rvv(x, util.rmv(x.diag(), x)) == 9


def test_paths_lead_to_the_names_or_say_what_is_left_out():
    from ppl.contrib.autoguide import AutoNormal as alias
    from ppl.contrib.gp.models.model import GPModel

    assert alias is AutoNormal and GPModel is ppl.contrib.gp.models.GPModel
    for name in ["epidemiology", "mue", "tracking", "oed", "cevae", "timeseries", "funsor"]:
        with pytest.raises(ModuleNotFoundError, match="leaves these parts"):
            importlib.import_module(f"ppl.contrib.{name}.anything")
        with pytest.raises(AttributeError, match="leaves these parts"):
            getattr(ppl.contrib, name)
    with pytest.raises(ModuleNotFoundError, match="leaves these parts"):
        from ppl.contrib import mue  # noqa: F401


def test_example_helpers(monkeypatch, tmp_path, capsys):
    log = io.StringIO()
    examples.print_and_log(log, "done")
    assert log.getvalue() == capsys.readouterr().out == "done\n"
    assert examples.get_data_directory(str(tmp_path / "script.py")) == str(tmp_path / ".data")
    monkeypatch.setitem(sys.modules, "torchvision", None)
    with pytest.raises(ImportError, match="pip install torchvision"):
        from ppl.contrib.examples.util import MNIST  # noqa: F401

    def digits(root, train, transform, download):
        return [transform[1](transform[0]([index])) for index in range(5 if train else 3)]

    steps = SimpleNamespace(Compose=list, ToTensor=lambda: t)
    vision = SimpleNamespace(datasets=SimpleNamespace(MNIST=digits), transforms=steps)
    monkeypatch.setitem(sys.modules, "torchvision", vision)
    loader = examples.get_data_loader("MNIST", "", 2, [torch.neg], False, False)
    assert [batch.tolist() for batch in loader] == [
        [[0], [-1]],
        [[-2]],
    ] and examples.MNIST is digits
