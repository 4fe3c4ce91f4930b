import copy
import io
import math
import pickle
import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ppl
from ppl.distributions import constraints
from ppl.params.state import same_constraint

store = ppl.get_param_store()

STARTS = [
    (constraints.real, torch.tensor([-1.0, 2.0])),
    (constraints.positive, torch.tensor(2.0)),
    (constraints.softplus_positive, torch.tensor(2.0)),
    (constraints.less_than(-1.0), torch.tensor(-3.0)),
    (constraints.interval(torch.zeros(2), torch.tensor([1.0, 9.0])), torch.tensor([0.5, 7.0])),
    (constraints.independent(constraints.unit_interval, 1), torch.tensor([0.25, 0.5])),
    (constraints.simplex, torch.tensor([0.25, 0.0, 0.75])),
    (constraints.lower_cholesky, torch.tensor([[1.0, 0.0], [3.0, 2.0]])),
    (constraints.corr_cholesky, torch.tensor([[1.0, 0.0], [0.6, 0.8]])),
    (constraints.cat([constraints.real, constraints.positive], 0, [1, 1]), torch.ones(2)),
]


def through_torch_save(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    stream.seek(0)
    return torch.load(stream)


@pytest.mark.parametrize(("constraint", "start"), STARTS, ids=lambda x: type(x).__name__)
@pytest.mark.parametrize("route", ["file", "torch.save"])
def test_value_and_constraint_survive_a_round_trip(constraint, start, route, tmp_path):
    leaf = ppl.param("p", start, constraint=constraint).unconstrained()
    store.save(tmp_path / "state")
    state = through_torch_save(store.get_state())
    store.clear()
    store.load(tmp_path / "state") if route == "file" else store.set_state(state)
    assert_close(ppl.param("p", start, constraint=constraint), start)
    assert torch.equal(ppl.param("p").unconstrained(), leaf)


@given(low=st.floats(-50, 50), width=st.floats(0.1, 50), fraction=st.floats(0.01, 0.99))
@hypothesis_settings(derandomize=True, max_examples=30, deadline=None)
def test_interval_parameter_is_held_as_its_logit(low, width, fraction):
    store.clear()
    start = torch.tensor(low + width * fraction, dtype=torch.float64)
    value = ppl.param("p", start, constraint=constraints.interval(low, low + width))
    assert value.unconstrained().item() == pytest.approx(
        math.log(fraction / (1 - fraction)), abs=1e-6
    )


@pytest.mark.parametrize(
    ("constraint", "start"),
    [
        (constraints.positive, -1.0),
        (constraints.positive, 0.0),
        (constraints.nonnegative, 0.0),
        (constraints.unit_interval, 1.5),
        (constraints.real, math.nan),
        (constraints.simplex, [-1.0, -3.0]),
        (constraints.simplex, [0.0, 0.0]),
        (constraints.simplex, 1.0),
        (constraints.lower_cholesky, [[1.0, 1.0], [1.0, 1.0]]),
        (constraints.boolean, 1.0),
    ],
)
def test_bad_start_is_refused_and_not_stored(constraint, start):
    with pytest.raises(ValueError, match="'spread'"):
        ppl.param("spread", torch.tensor(start), constraint=constraint)
    assert not store


def test_unnormalised_simplex_start_is_accepted():
    share = ppl.param("share", torch.tensor([1.0, 3.0]), constraint=constraints.simplex)
    assert_close(share, torch.tensor([0.25, 0.75]))


@pytest.mark.parametrize(
    "start", [2, 2.0, np.array(2.0), torch.tensor(2), lambda: torch.tensor(2.0)]
)
def test_start_may_be_any_number(start):
    assert_close(ppl.param("p", start), torch.tensor(2.0))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_start_is_copied(requires_grad):
    start = torch.zeros((), requires_grad=requires_grad)
    left, right = ppl.param("left", start), ppl.param("right", start)
    with torch.no_grad():
        left += 1
    assert (start.item(), right.item(), ppl.param("left").item()) == (0, 0, 1)


def test_lazy_start_runs_once():
    starts = [torch.ones(2)]
    for _ in range(2):
        assert ppl.param("p", starts.pop).shape == (2,)


def test_declaring_again_with_another_shape_or_constraint_is_reported():
    ppl.param("centres", torch.ones(3), constraint=constraints.greater_than(0.5))
    with pytest.raises(ValueError, match=r"'centres'.*\(5,\).*\(3,\)"):
        ppl.param("centres", torch.ones(5))
    with pytest.warns(UserWarning, match="'centres'"):
        ppl.param("centres", torch.ones(3), constraint=constraints.greater_than(0.25))
    ppl.param("centres", torch.ones(3), constraint=constraints.greater_than(0.5))


def test_a_value_can_be_saved_and_copied():
    value = ppl.param("p", torch.ones(2))
    assert_close(through_torch_save(value), value)
    assert_close(copy.deepcopy(value), value)


def test_mapping_methods():
    ppl.param("a.x", torch.tensor(2.0), constraint=constraints.positive)
    store["b"] = torch.zeros(2)
    store["a.x"] = torch.tensor(3.0)
    assert list(store) == list(store.keys()) == list(store.get_all_param_names()) == ["a.x", "b"]
    assert_close(dict(store.items())["a.x"], torch.tensor(3.0))
    leaves = dict(store.named_parameters())
    assert_close(leaves["a.x"], torch.tensor(3.0).log())
    assert store.param_name(leaves["b"]) == "b"
    assert list(store.match("a")) == ["a.x"]
    store.replace_param("b", torch.ones(2), store["b"])
    assert store.param_name(leaves["b"]) is None
    del store["a.x"]
    assert [value.tolist() for value in store.values()] == [[1, 1]]
    with pytest.raises(KeyError, match=r"a\.x"):
        ppl.param("a.x")


def test_state_is_a_snapshot_that_loads_in_place():
    leaf = ppl.param("p", torch.ones(2))
    state = store.get_state()
    with torch.no_grad():
        leaf += 1
    store.set_state(state)
    assert ppl.param("p") is leaf
    assert leaf.tolist() == [1, 1]


@pytest.mark.parametrize("fault", ["shape", "constraint", "class", "layout"])
def test_a_mismatched_state_changes_nothing(fault):
    ppl.param("first", torch.zeros(()))
    ppl.param("second", torch.ones(2), constraint=constraints.positive)
    state = store.get_state()
    state["params"]["first"] += 1
    if fault == "shape":
        state["params"]["second"] = torch.ones(3)
    elif fault == "constraint":
        state["constraints"]["second"] = constraints.real
    elif fault == "class":
        state["constraints"]["second"]["class"] = "collections.Counter"
    else:
        del state["constraints"]["second"]
    with pytest.raises(ValueError, match=r"'second'|get_state"):
        store.set_state(state)
    assert ppl.param("first") == 0


def test_same_constraint_compares_bounds():
    assert same_constraint(constraints.greater_than(0), constraints.positive)
    assert not same_constraint(constraints.nonnegative, constraints.positive)
    assert not same_constraint(constraints.greater_than(torch.ones(2)), constraints.positive)


def test_scopes_are_private_and_resume_with_the_same_leaves():
    ppl.param("outer", torch.zeros(()))
    with store.scope() as first:
        leaf = ppl.param("p", torch.ones(()))
        assert list(store) == ["p"]
        with ppl.get_param_store().scope():
            assert not store
    assert list(store) == ["outer"]
    with store.scope(first):
        assert ppl.param("p") is leaf


def test_a_scope_stays_in_its_thread():
    seen = []
    ppl.param("shared", torch.zeros(()))
    with store.scope():
        ppl.param("private", torch.zeros(()))
        worker = threading.Thread(target=lambda: seen.extend(ppl.get_param_store()))
        worker.start()
        worker.join()
    assert seen == ["shared"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_store_is_a_store_of_its_own(clone):
    net = ppl.module("net", torch.nn.Linear(1, 1, bias=False))
    weight, best = net.weight.item(), clone(ppl.get_param_store())
    torch.nn.init.zeros_(net.weight)
    assert [(name, leaf.item()) for name, leaf in best.named_parameters()] == [
        ("net$$$weight", weight)
    ]
