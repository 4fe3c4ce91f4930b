"""Parameter names, starting values, checkpoints and failures."""

import copy
import gc
import weakref

import pyro
import pyro.distributions
import pytest
import torch
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.infer import SVI, Trace_ELBO
from ppl.infer import autoguide as ag
from ppl.optim import SGD

NAMES = [
    "AutoNormal",
    "AutoDelta",
    "AutoDiagonalNormal",
    "AutoMultivariateNormal",
    "AutoLowRankMultivariateNormal",
    "AutoLaplaceApproximation",
]
GUIDES = [getattr(ag, name) for name in NAMES]


def model(lib=ppl, dtype=torch.float32):
    d, one = lib.distributions, torch.ones((), dtype=dtype)
    spread = lib.sample("net.spread", d.HalfNormal(one))
    lib.sample("weights", d.Dirichlet(one.expand(3)))
    with lib.plate("rows", 4):
        level = lib.sample("level", d.Normal(0.0, spread))
        lib.sample("y", d.Normal(level, 1.0), obs=one.expand(4))


def step(guide):
    return SVI(model, guide, SGD({"lr": 0.01}), Trace_ELBO()).step()


@pytest.mark.parametrize("name", NAMES)
def test_parameters_and_density_equal_pyros(name):
    pyro.clear_param_store()
    theirs, ours = getattr(pyro.infer.autoguide, name)(model), getattr(ag, name)(model)
    theirs(pyro), ours(ppl)
    assert list(ours.state_dict().keys()) == list(theirs.state_dict().keys())
    assert ppl.get_param_store().keys() == pyro.get_param_store().keys()
    ours.load_state_dict(theirs.state_dict())
    totals = []
    for lib, guide in ((pyro, theirs), (ppl, ours)):
        torch.manual_seed(1)
        trace = lib.poutine.trace(guide).get_trace(lib)
        totals.append((trace.nodes["_RETURN"]["value"], trace.log_prob_sum()))
    assert_close(*totals, atol=1e-4, rtol=1e-4)
    pyro.clear_param_store()


@pytest.mark.parametrize("make", [*GUIDES, ag.AutoIAFNormal])
def test_guide_follows_the_models_dtype(make):
    guide = make(model)
    assert {value.dtype for value in guide(dtype=torch.float64).values()} == {torch.float64}
    assert {parameter.dtype for parameter in guide.parameters()} == {torch.float64}


@pytest.mark.parametrize("make", [*GUIDES, ag.AutoIAFNormal])
def test_checkpoint_resumes_exactly(make, tmp_path):
    store, path = ppl.get_param_store(), tmp_path / "fit.safetensors"
    guide = make(model)
    step(guide)
    store.save(path)
    random_state = torch.get_rng_state()
    expected = [step(guide), step(guide)]
    for fresh in (False, True):
        if fresh:
            store.clear()
            guide = make(model)
        store.load(path)
        torch.set_rng_state(random_state)
        assert [step(guide), step(guide)] == expected


@pytest.mark.parametrize("make", GUIDES[:2])
def test_second_guide_of_one_name_is_reported(make):
    first, second = (make(poutine.block(model, expose=["weights"])) for _ in range(2))
    first()
    with pytest.warns(UserWarning, match=make.__name__):
        second()


@pytest.mark.parametrize("make", GUIDES[:3])
def test_recovery_from_failed_first_call(make):
    def coin(flip=None):
        bias = ppl.sample("bias", dist.Beta(2.0, 2.0))
        ppl.sample("flip", dist.Bernoulli(bias), obs=flip)

    guide = make(coin, init_loc_fn=ag.init_to_mean)
    with pytest.raises(ValueError, match="'flip'"):
        guide()
    assert guide.prototype_trace is None
    assert_close(guide.median(torch.tensor(1.0)), {"bias": torch.tensor(0.5)})
    assert_close(guide.prototype_trace.nodes["bias"]["value"], torch.tensor(0.5))


@pytest.mark.parametrize("make", GUIDES[:2])
def test_awkward_site_names(make):
    names = ["type", "model", "median", "a", "a.b", "c.d", "c", "x_unconstrained", "x", "e..f", "0"]

    def awkward():
        for position, name in enumerate(names):
            ppl.sample(name, dist.Normal(float(position), 1.0))

    guide = make(awkward, init_loc_fn=ag.init_to_mean)
    assert [guide.median()[name].item() for name in names] == list(range(len(names)))


def test_guide_keeps_no_data_and_copies_cleanly():
    def regression(y):
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", len(y)):
            ppl.sample("y", dist.Normal(level, 1.0), obs=y)

    guide, data = ag.AutoNormal(regression), torch.ones(5)
    guide(data)
    alive = weakref.ref(data)
    del data
    gc.collect()
    assert alive() is None
    twin = copy.deepcopy(guide)
    ppl.clear_param_store()
    assert twin.median() == {"level": 0.0}


def test_hand_written_part_and_overlapping_parts():
    guide = ag.AutoGuideList(model)
    guide.append(ag.AutoDelta(poutine.block(model, hide=["level"])))

    def local():
        with ppl.plate("rows", 4):
            return {
                "level": ppl.sample("level", dist.Normal(ppl.param("centre", torch.zeros(4)), 1.0))
            }

    guide.append(ag.AutoCallable(model, local, lambda: {"level": ppl.param("centre")}))
    step(guide)
    assert guide.median().keys() == {"net.spread", "weights", "level"}
    assert "AutoGuideList.0.weights" in ppl.get_param_store()
    guide.append(ag.AutoDelta(model))
    with pytest.raises(ValueError, match="'level'"):
        guide()


@pytest.mark.parametrize("make", GUIDES[:2])
def test_loaded_guide_first_called_without_data_is_reported(make):
    def regression(y=None):
        ppl.sample("y", dist.Normal(ppl.sample("level", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    store = ppl.get_param_store()
    make(regression)(torch.tensor(1.0))
    state = store.get_state()
    store.clear()
    store.set_state(state)
    with pytest.warns(UserWarning, match="'y'"):
        make(regression)()


def test_interrupted_set_up_leaves_no_parameters():
    interrupts = [KeyboardInterrupt]

    class Interrupted(ag.AutoDelta):
        def _setup_prototype(self):
            super()._setup_prototype()
            if interrupts:
                raise interrupts.pop()

    guide = Interrupted(lambda: ppl.sample("x", dist.Normal(0.0, 1.0)))
    with pytest.raises(KeyboardInterrupt):
        guide()
    guide()
    assert list(guide.state_dict()) == ["x_unconstrained"]


def test_subclass_in_pyros_style():
    def local_model():
        with ppl.plate("rows", 9, subsample_size=2):
            ppl.sample("width", dist.Uniform(2.0, 4.0))

    class Centred(ag.AutoGuide):
        def forward(self):
            if self.prototype_trace is None:
                self._setup_prototype()
            self._create_plates()
            for name, site in self.prototype_trace.iter_stochastic_nodes():
                centre = dist.biject_to(site["fn"].support)(torch.zeros(2))
                with self.plates["rows"]:
                    ppl.sample(name, dist.Delta(centre))

    nodes = poutine.trace(Centred(local_model)).get_trace().nodes
    assert nodes["width"]["value"].tolist() == [3.0, 3.0]
    assert len(nodes["rows"]["value"]) == 2


def start_of(prior, strategy):
    ppl.clear_param_store()
    return ag.AutoDelta(lambda: ppl.sample("x", prior), strategy).median()["x"]


def test_starting_strategies():
    gamma = dist.Gamma(3.0, 0.01)
    assert start_of(gamma, ag.init_to_feasible) == 1
    assert start_of(gamma, ag.init_to_mean).item() == pytest.approx(300)
    assert start_of(gamma, ag.init_to_median(num_samples=9999)).item() == pytest.approx(
        267.4, abs=8
    )
    assert start_of(gamma, ag.init_to_sample()) != start_of(gamma, ag.init_to_sample())
    assert 0 < start_of(gamma, ag.init_to_uniform(radius=0.1)).log().abs() < 0.1
    generated = ag.init_to_generated(generate=lambda: ag.init_to_value(values={"x": next(values)}))
    values = iter([2, 5])
    assert [start_of(gamma, generated).item() for _ in range(2)] == pytest.approx([2, 5])


def test_strategies_fall_back():
    flat = dist.ImproperUniform(dist.constraints.positive, (), ())
    for strategy in (ag.init_to_mean, ag.init_to_median, ag.init_to_sample):
        assert start_of(flat, strategy) == 1
    assert start_of(dist.HalfCauchy(9.0), ag.init_to_mean(fallback=ag.init_to_feasible)) == 1
    with pytest.raises(ValueError, match="'x'"):
        start_of(flat, ag.init_to_value(values={}, fallback=None))


@pytest.mark.parametrize("value", [-1.0, 0.0, float("nan"), [1.0, 2.0]])
def test_bad_start_is_refused(value):
    with pytest.raises(ValueError, match="'x'"):
        start_of(dist.HalfNormal(1.0), ag.init_to_value(values={"x": value}))


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="init_scale"):
        ag.AutoNormal(model, init_scale=0.0)
    with pytest.raises(ValueError, match="rank"):
        ag.AutoLowRankMultivariateNormal(model, rank=0)
    with pytest.raises(TypeError, match="create_plates"):
        ag.AutoNormal(model, create_plates=lambda: None)()
    with pytest.raises(RuntimeError, match="no continuous latent"):
        ag.AutoDiagonalNormal(lambda: None)()
