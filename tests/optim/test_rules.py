"""Our own update rules equal torch's and Pyro's, eagerly and as recorded."""

import contextlib
import itertools
from unittest import mock

import pyro.optim
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl import optim
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import DispatchMode

SHAPES = [(), (3,), (2, 2), (0,)]
CHOICES = {
    "SGD": {
        "momentum": [0, 0.8],
        "dampening": [0, 0.3],
        "nesterov": [False, True],
        "weight_decay": [0, 0.2],
        "maximize": [False, True],
    },
    "Adam": {
        "betas": [(0.9, 0.999), (0.0, 0.5)],
        "amsgrad": [False, True],
        "weight_decay": [0, 0.2],
        "decoupled_weight_decay": [False, True],
        "maximize": [False, True],
    },
    "AdamW": {"amsgrad": [False, True], "eps": [1e-8, 0.1], "foreach": [None, True]},
    "RMSprop": {
        "alpha": [0.99, 0.5],
        "momentum": [0, 0.8],
        "centered": [False, True],
        "weight_decay": [0, 0.2],
        "maximize": [False, True],
    },
    "Adagrad": {
        "lr_decay": [0, 0.3],
        "initial_accumulator_value": [0, 2.0],
        "weight_decay": [0, 0.2],
        "maximize": [False, True],
    },
    "ClippedAdam": {
        "clip_norm": [10.0, 0.5],
        "lrd": [1.0, 0.7],
        "weight_decay": [0, 0.2],
        "centered_variance": [False, True],
        "eps": [1e-8, 0.1],
    },
    "AdagradRMSProp": {"eta": [1.0, 0.2], "delta": [1e-16, 0.1], "t": [0.1, 0.6]},
}


class Log(DispatchMode):
    """Lists each operator with its arguments that are not tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default
        self.calls.append((op, [arg for arg in args if isinstance(arg, float | int)], kwargs))
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def recording():
    with mock.patch("ppl.optim.rule_state.is_recording", return_value=True), Log() as log:
        yield log


def all_options(name):
    for values in itertools.product(*CHOICES[name].values()):
        options = dict(zip(CHOICES[name], values, strict=True))
        if not options.get("nesterov") or (options["momentum"] and not options["dampening"]):
            yield options


def twins(dtype=torch.float64, shapes=SHAPES):
    ours = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return ours, [param.detach().clone().requires_grad_() for param in ours]


def reference(name):
    if hasattr(torch.optim, name):
        return getattr(torch.optim, name)
    return getattr(pyro.optim, name)({}).pt_optim_constructor


def compare(name, options, mode=contextlib.nullcontext, dtype=torch.float64, **tolerance):
    ours, theirs = twins(dtype)
    optimizer = getattr(optim, name)(options)
    expected = [reference(name)([param], **options) for param in theirs]
    optimizer.prepare(ours)
    for step in range(5):
        start = step % 2  # The first parameter misses steps, so its count falls behind.
        grads = [torch.randn_like(param) for param in ours[start:]]
        copies = [grad.clone() for grad in grads]
        with mode():
            optimizer.update(ours[start:], grads)
        torch.testing.assert_close(grads, copies, rtol=0, atol=0)
        for index, grad in enumerate(copies, start):
            theirs[index].grad = grad
            expected[index].step()
    torch.testing.assert_close(ours, theirs, **(tolerance or {"rtol": 1e-10, "atol": 1e-12}))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, recording])
@pytest.mark.parametrize("name", CHOICES)
def test_every_combination_of_options(name, mode):
    for options in all_options(name):
        compare(name, options, mode)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, recording])
@pytest.mark.parametrize("name", CHOICES)
def test_float32(name, mode):
    compare(name, {}, mode, torch.float32, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["SGD", "Adam", "RMSprop", "Adagrad"])
def test_complex_parameters(name):
    compare(name, {"weight_decay": 0.1}, dtype=torch.complex128)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    lr=st.floats(0, 1),
    betas=st.tuples(st.floats(0, 0.9999), st.floats(0, 0.9999)),
    eps=st.floats(1e-10, 1),
)
def test_adam_at_any_setting(lr, betas, eps):
    compare("Adam", {"lr": lr, "betas": betas, "eps": eps}, recording, rtol=1e-8, atol=1e-9)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop", "ClippedAdam"])
def test_recorded_update_is_the_same_program_along_a_schedule(name):
    ours, theirs = twins()
    schedule = {"max_lr": 0.3, "total_steps": 10}
    optimizer = optim.OneCycleLR(optimizer=getattr(optim, name), **schedule)
    expected = torch.optim.lr_scheduler.OneCycleLR(reference(name)(theirs), **schedule)
    optimizer.prepare(ours)
    snapshot, programs = Snapshot([optimizer]), []
    for _ in range(6):
        grads = [torch.randn_like(param) for param in ours]
        with recording() as log:
            optimizer.update(ours, grads)
        programs.append(log.calls)
        for param, grad in zip(theirs, grads, strict=True):
            param.grad = grad
        expected.optimizer.step()
        optimizer.step()
        expected.step()
    assert optimizer.recordable
    assert Snapshot([optimizer]).key == snapshot.key
    assert all(program == programs[0] for program in programs)
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("name", ["ClippedAdam", "AdagradRMSProp"])
def test_pyros_rules_as_torch_optimizers(name):
    options = list(all_options(name))[-1]
    ours, theirs = twins()
    constructors = getattr(optim, name)().pt_optim_constructor, reference(name)
    for params, constructor in zip((ours, theirs), constructors, strict=True):
        optimizer = constructor(params, *([0.1] if name == "ClippedAdam" else []), **options)
        for _ in range(4):
            optimizer.zero_grad()
            sum(param.sin().sum() for param in params).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Adam", {"learning_rate": 0.1}, "learning_rate"),
        ("Adam", {"lr": -0.1}, "lr"),
        ("Adam", {"lr": float("nan")}, "lr"),
        ("Adam", {"lr": "0.1"}, "lr"),
        ("Adam", {"betas": (0.9, 1.0)}, "betas"),
        ("ClippedAdam", {"betas": 0.9}, "betas"),
        ("SGD", {"nesterov": True}, "momentum"),
    ],
)
def test_bad_options_are_named_at_once(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(optim, name)(options)
