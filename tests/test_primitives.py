import gc
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch import nn
from torch.testing import assert_close

import ppl
from ppl import distributions as dist
from ppl import poutine


def trace_of(program, *args):
    return poutine.trace(program).get_trace(*args)


def rows(size=10, latent=True, **how):
    with ppl.plate("rows", size, **how) as index:
        if latent:
            ppl.sample("effect", dist.Normal(0.0, 1.0))
    return index


def test_factor_and_deterministic():
    def model():
        ppl.factor("bonus", 1.5)
        with ppl.plate("rows", 3):
            ppl.factor("each", torch.tensor(2.0))
            return ppl.deterministic("gap", torch.tensor([1.0, math.nan, 3.0]), event_dim=0)

    for program in (model, poutine.uncondition(model)):
        trace = trace_of(program)
        assert trace.log_prob_sum() == 7.5
        assert trace.nodes["gap"]["value"][2] == 3


def test_misuse_of_sample_is_named():
    with pytest.raises(TypeError, match="'x' needs a distribution"):
        ppl.sample("x", dist.Normal)
    with pytest.raises(ValueError, match="'x' got missing"):
        ppl.sample("x", dist.Normal(0.0, 1.0), missing="drop")
    with pytest.warns(RuntimeWarning, match="'x'"):
        assert ppl.sample("x", dist.Normal(0.0, 1.0), obs=2.0) == 2


def test_handlers_do_not_write_to_the_users_infer_dict():
    options = {}
    with poutine.uncondition():
        ppl.sample("x", dist.Normal(0.0, 1.0), obs=1.0, infer=options)
    assert options == {}


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 6)), min_size=1, max_size=3))
@settings(derandomize=True, max_examples=30, deadline=None)
def test_nested_minibatches_scale_up_to_the_full_size(plates):
    def model(remaining):
        if not remaining:
            return ppl.sample("x", dist.Normal(0.0, 1.0), obs=0.0)
        with ppl.plate(f"plate_{len(remaining)}", *remaining[0]) as index:
            assert len(set(index.tolist())) == min(remaining[0])
            model(remaining[1:])

    trace = trace_of(model, plates)
    assert trace.nodes["x"]["fn"].batch_shape == tuple(map(min, reversed(plates)))
    expected = math.prod(size for size, _ in plates) * stats.norm.logpdf(0)
    assert trace.log_prob_sum().item() == pytest.approx(expected, rel=1e-5)


def test_sequential_plate_scales_and_yields_its_rows():
    def model():
        for i in ppl.plate("rows", 6, subsample=[4, 1]):
            ppl.sample(f"x_{i}", dist.Normal(0.0, 1.0))

    trace = trace_of(model)
    assert [trace.nodes[name]["scale"] for name in ("x_4", "x_1")] == [3, 3]


def test_reused_plates_keep_their_dims():
    inner, outer = ppl.plate("inner", 2), ppl.plate("outer", 3)
    with outer, inner:
        assert ppl.sample("both", dist.Normal(0.0, 1.0)).shape == (2, 3)
    with inner:
        assert ppl.sample("one", dist.Normal(0.0, 1.0)).shape == (2, 1)
    with ppl.plate_stack("stack", [4, 5], rightmost_dim=-2), ppl.plate("free"):
        assert ppl.sample("stacked", dist.Normal(torch.zeros(6), 1.0)).shape == (4, 5, 6)


@pytest.mark.parametrize(
    "how",
    [
        {"size": -1},
        {"size": 2.5},
        {"dim": 0},
        {"size": None, "subsample_size": 2},
        {"subsample_size": 0},
        {"subsample_size": 3, "subsample": torch.arange(2)},
        {"subsample": torch.ones(10, dtype=torch.bool)},
    ],
    ids=str,
)
def test_bad_plate_arguments_are_named(how):
    with pytest.raises((TypeError, ValueError), match="'rows'"):
        rows(**how)


def test_plate_conflicts_are_named():
    with ppl.plate("rows", 3):
        with pytest.raises(ValueError, match=r"'rows' at site 'x'.*to_event"):
            ppl.sample("x", dist.Normal(torch.zeros(4), 1.0))
        with (
            pytest.raises(ValueError, match="'columns' and 'rows'"),
            ppl.plate("columns", 3, dim=-1),
        ):
            pass
        with pytest.raises(ValueError, match="'rows'"), ppl.plate("rows", 3):
            pass


def test_a_plate_declared_twice_has_one_index():
    first, second = poutine.trace(lambda: [rows(99, False, subsample_size=5) for _ in "ab"])()
    assert torch.equal(first, second)
    with pytest.raises(ValueError, match="'rows' is declared twice"):
        trace_of(lambda: [rows(size, False) for size in (3, 4)])


@pytest.mark.parametrize("how", [{}, {"subsample_size": 3}, {"subsample": np.array([7, 2, 5])}])
def test_the_model_takes_the_guides_minibatch(how):
    guide = trace_of(lambda: rows(subsample=torch.tensor([7, 2, 5])))
    model = trace_of(poutine.replay(lambda: rows(**how), guide))
    assert model.nodes["_RETURN"]["value"].tolist() == [7, 2, 5]
    assert model.nodes["effect"]["scale"] == pytest.approx(10 / 3)


@pytest.mark.parametrize("how", [{"size": 5}, {"subsample_size": 4}, {"subsample": [0, 1, 2]}])
def test_plates_that_disagree_about_latent_rows_are_an_error(how):
    guide = trace_of(lambda: rows(subsample=[7, 2, 5]))
    with pytest.raises(ValueError, match=r"'rows'.*'effect'"):
        poutine.replay(lambda: rows(**how), guide)()


def test_explicit_subsample_wins():
    guide = trace_of(lambda: rows(latent=False, subsample_size=2))
    model = poutine.condition(lambda: rows(subsample=[9, 8]), {"rows": torch.tensor([0, 1])})
    assert poutine.replay(model, guide)().tolist() == [9, 8]


def test_parameters_and_data_follow_the_minibatch():
    table = torch.arange(12.0).reshape(6, 2)
    with ppl.plate("rows", 6, subsample=[4, 1]):
        local = ppl.param("local", table, event_dim=1)
        assert_close(ppl.subsample(table.numpy(), event_dim=1), table[[4, 1]])
        assert ppl.param("global", table).shape == (6, 2)
        with pytest.raises(ValueError, match=r"'wrong'.*'rows'"):
            ppl.param("wrong", table, event_dim=0)
    local.sum().backward()
    assert local.unconstrained().grad[:, 0].tolist() == [0, 1, 0, 0, 1, 0]


def test_expanding_keeps_has_rsample():
    with poutine.trace() as tracer, ppl.plate("rows", 2):
        ppl.sample("x", dist.Normal(0.0, 1.0).has_rsample_(False))
    assert "x" in tracer.trace.nonreparam_stochastic_nodes


def network():
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))


@pytest.mark.parametrize("when", ["before", "after", "after clearing"])
def test_loading_reaches_a_modules_parameters_and_buffers(when, tmp_path):
    store, saved, fresh = ppl.get_param_store(), network(), network()
    ppl.module("net", saved)(torch.randn(5, 2))
    store.save(tmp_path / "state")
    store.clear()
    if when != "before":
        ppl.module("net", fresh)
    if when == "after clearing":
        store.clear()
    store.load(tmp_path / "state")
    if when != "after":
        ppl.module("net", fresh)
    assert_close(fresh.state_dict(), saved.state_dict())
    assert ppl.param("net$$$0.weight") is fresh[0].weight


def test_a_frozen_module_receives_loaded_values():
    store, saved = ppl.get_param_store(), ppl.module("net", nn.Linear(2, 2))
    state = store.get_state()
    store.clear()
    store.set_state(state)
    assert_close(ppl.module("net", nn.Linear(2, 2).requires_grad_(False)).weight, saved.weight)


def test_second_module_of_one_name_is_reported_and_keeps_its_values():
    first, second = ppl.module("net", nn.Linear(2, 2, bias=False)), nn.Linear(2, 2, bias=False)
    with pytest.warns(UserWarning, match="weight"):
        ppl.module("net", second)
    assert ppl.param("net$$$weight") is second.weight
    assert not torch.equal(first.weight, second.weight)


def test_a_new_network_does_not_take_the_values_of_a_discarded_one():
    ppl.module("net", nn.Linear(2, 2, bias=False))
    gc.collect()
    second = nn.Linear(2, 2, bias=False)
    start = second.weight.detach().clone()
    with pytest.warns(UserWarning, match="weight"):
        ppl.module("net", second)
    assert_close(second.weight, start)


def test_update_module_params_takes_the_stored_leaves():
    weight = ppl.module("net", nn.Linear(2, 2), update_module_params=True).weight
    assert ppl.module("net", nn.Linear(2, 2), update_module_params=True).weight is weight


def test_a_module_under_two_names_is_listed_once():
    layer = nn.Linear(2, 2)
    ppl.module("a", ppl.module("b", layer))
    assert len(ppl.get_param_store().named_parameters()) == 2


def test_random_module_draws_a_copy():
    layer = nn.Linear(2, 1)
    prior = {"weight": dist.Normal(torch.full((1, 2), 50.0), 1.0).to_event(2)}
    trace = trace_of(ppl.random_module("net", layer, prior))
    assert trace.nodes["_RETURN"]["value"].weight is trace.nodes["net$$$weight"]["value"]
    assert trace.stochastic_nodes == ["net$$$weight"]
    assert layer.weight.abs().max() < 1


def test_torchs_own_distributions_can_be_sampled():
    loc = torch.zeros((), requires_grad=True)
    with poutine.trace() as tracer, ppl.plate("rows", 3), poutine.scale(scale=np.arange(1, 4)):
        value = ppl.sample("x", torch.distributions.Normal(loc, 1.0))
    expected = stats.norm.logpdf(value.detach()) @ [1, 2, 3]
    assert value.requires_grad
    assert tracer.trace.log_prob_sum().item() == pytest.approx(expected, rel=1e-5)


def test_a_lazy_module_can_be_registered_before_it_has_shapes():
    layer = ppl.module("net", nn.LazyLinear(2))
    layer(torch.ones(3))
    assert ppl.param("net$$$weight").shape == (2, 3)
