"""A plain loop compiles by itself where that is safe, and no compiled step goes stale."""

import collections
import copy
import dataclasses
import datetime
import functools
import logging
import math
import operator
import os
import sys
import threading
import time
import types
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.compiler import CompileError, jit
from ppl.compiler.run.policy import COST
from ppl.infer import SVI, JitTrace_ELBO, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

SETTLED = COST + 10
Y = torch.tensor([2.0, 3.0, 2.5])


def no_guide(*args):
    pass


def svi_whose_loss_is(read, elbo=Trace_ELBO, **options):
    def model(*args):
        ppl.factor("cost", -read(*args) * ppl.param("one", torch.tensor(1.0)))

    return SVI(model, no_guide, ppl.optim.SGD(lr=0.0), elbo(), **options)


def level_model(y):
    level = ppl.sample("level", dist.Normal(0.0, 10.0))
    with ppl.plate("rows", len(y)):
        ppl.sample("y", dist.Normal(level, 1.0), obs=y)


def fresh(model=level_model, guide=None, elbo=Trace_ELBO, **options):
    ppl.clear_param_store()
    ppl.set_rng_seed(0)
    return SVI(model, guide or AutoNormal(model), ppl.optim.Adam(lr=0.05), elbo(), **options)


def loop(svi, *args, steps=SETTLED):
    return [svi.step(*args) for _ in range(steps)]


# Each holder takes a value, and gives a function that reads it and one that replaces it.
def by_item(make, key):
    def hold(value):
        box = make(value)
        return (lambda: box[key]), functools.partial(operator.setitem, box, key)

    return hold


def by_attribute(make, read=lambda box: box.held):
    def hold(value):
        box = make()
        box.held = value
        return (lambda: read(box)), functools.partial(setattr, box, "held")

    return hold


def in_a_cell(value):
    def write(new):
        nonlocal value
        value = new

    return (lambda: value), write


def in_globals(value, source="lambda: held"):
    space = {"held": value}
    return eval(source, space), functools.partial(space.__setitem__, "held")


def in_defaults(value):
    def read(held=value):
        return held

    return read, lambda new: setattr(read, "__defaults__", (new,))


def in_a_partial(value):
    read = functools.partial(lambda held: held, held=value)
    return read, functools.partial(read.keywords.__setitem__, "held")


def in_a_metaclass(value):
    meta = type("Meta", (type,), {"held": staticmethod(value), "__call__": lambda cls: cls.held})
    return meta("Kind", (), {}), lambda new: setattr(meta, "held", staticmethod(new))


def in_a_constructor(value):
    read, write = in_globals(value, "lambda self: setattr(self, 'copy', held)")
    instance = type("Kind", (), {"__init__": read})()
    return (lambda: type(instance)().copy), write


def behind_a_cache(value):
    hidden, write = in_a_cell(value)
    cached = functools.lru_cache(hidden)
    return cached, lambda new: (write(new), cached.cache_clear())


def in_a_generator(value):
    read, write = in_a_cell(value)

    def values():
        yield read()

    return (lambda: next(values())), write


class Plain:
    @property
    def alias(self):
        return self.held


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object = None


NAME = "dleh"[::-1]
HOLDERS = [
    by_item(lambda x: [x], 0),
    by_item(lambda x: {"k": x}, "k"),
    by_item(lambda x: collections.deque([x]), 0),
    by_item(lambda x: collections.defaultdict(int, k=x), "k"),
    by_item(lambda x: collections.ChainMap({}, {"k": x}), "k"),
    by_item(lambda x: collections.UserDict(k=x), "k"),
    by_item(lambda x: np.array([None, x], dtype=object), 1),
    *map(by_attribute, [Plain, Slotted, types.SimpleNamespace, nn.Module, threading.local]),
    by_attribute(lambda: types.ModuleType("config")),
    by_attribute(lambda: type("Config", (), {})),
    by_attribute(lambda: lambda: None),
    by_attribute(lambda: type("Number", (float,), {})(1)),
    by_attribute(lambda: type("Table", (dict,), {})()),
    by_attribute(lambda: torch.zeros(1)),
    by_attribute(Exception),
    by_attribute(Plain, lambda box: box.alias),
    by_attribute(Plain, lambda box: getattr(box, NAME)),
    by_attribute(Plain, lambda box: vars(box)[NAME]),
    by_attribute(Plain, operator.attrgetter("held")),
    by_attribute(Plain, lambda box: copy.copy(box).held),
    in_a_cell,
    in_globals,
    functools.partial(in_globals, source="lambda: globals()['dleh'[::-1]]"),
    in_defaults,
    in_a_partial,
    in_a_metaclass,
    in_a_constructor,
    behind_a_cache,
    in_a_generator,
]


def check_chain(holders, changed, way):
    """Each holder keeps the function that reads the next, and the last function gives a number."""

    def chain(holders, number):
        def read():
            return number

        writers = []
        for holder in reversed(holders):
            get, write = holder(read)
            read, writers = (lambda get=get: get()()), [write, *writers]
        return read, writers

    ppl.clear_param_store()
    read, writers = chain(holders, 1.0)
    svi = svi_whose_loss_is(read, JitTrace_ELBO if way == "jit" else Trace_ELBO)
    svi.run(1, compile=True, progress_bar=False)  # Spares the wait for a program.
    assert svi.step() == 1
    writers[changed](chain(holders[changed + 1 :], 5.0)[0])
    loss = svi.run(2, progress_bar=False).losses[0] if way == "run" else svi.step()
    assert loss == read() == 5


@pytest.mark.parametrize("way", ["step", "run"])
@pytest.mark.parametrize("holder", HOLDERS)
def test_change_in_each_holder_is_seen(holder, way):
    check_chain([holder], 0, way)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(HOLDERS), min_size=2, max_size=4), st.data())
def test_change_along_a_random_chain_is_seen(holders, data):
    changed = data.draw(st.integers(0, len(holders) - 1))
    check_chain(holders, changed, data.draw(st.sampled_from(["step", "run", "jit"])))


def hidden_number(tmp_path):
    (path := tmp_path / "number.txt").write_text("1")
    return (lambda: float(np.loadtxt(path))), lambda: path.write_text("5")


def test_hidden_state_keeps_steps_eager_and_runs_right(tmp_path):
    read, change = hidden_number(tmp_path)
    svi = svi_whose_loss_is(read)
    loop(svi)
    assert "loadtxt" in svi.compile_report.reason and "Jit" in svi.compile_report.reason
    assert svi.run(2000, progress_bar=False).compiled
    change()
    assert svi.step() == 5
    result = svi.run(2000, progress_bar=False)
    assert result.compiled and result.losses[0] == 5


def test_audit_finds_a_stale_jit_step(tmp_path):
    read, change = hidden_number(tmp_path)
    svi = svi_whose_loss_is(read, JitTrace_ELBO)
    loop(svi, steps=20)
    change()
    with pytest.warns(RuntimeWarning, match="out of date for up to 32 calls"):
        losses = loop(svi, steps=40)
    assert losses[-1] == 5 and "cannot see" in svi.compile_report.reason


def test_resumed_fit_verifies_its_step(tmp_path):
    read, change = hidden_number(tmp_path)

    def model():
        ppl.sample("z", dist.Normal(read(), 0.1))

    fit = ppl.fit(model, progress_bar=False, guide=AutoNormal)
    change()
    fit.resume(progress_bar=False)
    assert fit.summary()["z"]["mean"] == pytest.approx(5, abs=0.05)


@pytest.mark.parametrize(
    ("read", "culprit"),
    [
        (lambda: 1 + 0 * time.time(), "time"),
        (lambda: 1 + 0 * datetime.datetime.now().year, "datetime"),
        (lambda: float(os.environ.get("NO_SUCH_VARIABLE", "1")), "os"),
        (lambda: float(sys._getframe() is not None), "_getframe"),
        (lambda: pd.Series([1.0]).sum(), "pandas"),
        (lambda: 1 + 0 * torch.get_num_threads(), "get_num_threads"),
        (lambda: logging.getLogger("model").debug("step") or 1, "logging"),
    ],
)
def test_what_is_not_vetted_stays_eager_and_is_named(read, culprit):
    svi = svi_whose_loss_is(read)
    loop(svi)
    assert not svi.compile_report.compilations and culprit in svi.compile_report.reason


def test_attribute_of_a_library_is_watched(monkeypatch):
    svi = svi_whose_loss_is(lambda: math.tau)
    loop(svi)
    assert svi.compile_report.compiled
    monkeypatch.setattr(math, "tau", 5.0)
    assert svi.step() == 5


@pytest.mark.parametrize("method", ["step", "run"])
@pytest.mark.parametrize("logs", [False, True])
def test_model_goes_on_printing_and_logging(method, logs, capsys, caplog):
    svi = svi_whose_loss_is(lambda: (logging.warning("hello") if logs else print("hello")) or 1)
    loop(svi, steps=300) if method == "step" else svi.run(300, progress_bar=False)
    assert len(caplog.records) + capsys.readouterr().out.count("hello") == 300


def test_line_that_does_not_run_is_no_obstacle(capsys):
    options = {"verbose": False}

    def read():
        if options["verbose"]:
            print("hello")
        return 1.0

    svi = svi_whose_loss_is(read)
    loop(svi)
    assert svi.compile_report.compiled
    options["verbose"] = True
    loop(svi, steps=2 * SETTLED)
    assert capsys.readouterr().out.count("hello") == 2 * SETTLED


def test_debugger_sees_each_step():
    svi, names = fresh(), []
    loop(svi, Y)
    try:
        sys.settrace(lambda frame, *_: names.append(frame.f_code.co_name))
        loop(svi, Y, steps=3)
    finally:
        sys.settrace(None)
    assert names.count("level_model") == 3 and "debugger" in svi.compile_report.reason


def test_switches():
    with ppl.settings.context(compile=False):
        assert not fresh(elbo=JitTrace_ELBO).run(SETTLED, Y, progress_bar=False).compiled
        loop(svi := fresh(compile=True), Y, steps=1)
        assert svi.compile_report.compiled
    loop(svi := fresh(compile=False), Y)
    assert svi.compile_report.reason == "compile=False"
    assert svi.run(1, Y, compile=True, progress_bar=False).compiled
    with pytest.raises(CompileError, match="reads a number"):
        svi_whose_loss_is(lambda: torch.rand(()).item(), compile=True).step()
    with pytest.raises(ValueError, match="'yes'"):
        fresh(compile="yes")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.drop = nn.Dropout(0.0)

    def forward(self, batch, weight):
        ppl.module("net", self)
        x, y, lengths = batch
        self.noise = ppl.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        mean = self.drop(self.layers(x))[:, 0]
        with ppl.plate("rows", len(x)), poutine.scale(scale=weight):
            for t in range(lengths.max()):
                ppl.sample(f"y_{t}", dist.Normal(mean + t, self.noise), obs=y)


def test_common_idioms_compile_and_equal_the_eager_loop():
    def script(compile):
        torch.manual_seed(0)
        x = torch.randn(40, 2).double()
        loader = DataLoader(TensorDataset(x, x.sum(1) + x[:, 0].sin(), torch.full((40,), 2)), 10)
        ppl.clear_param_store()
        model, history = Network().double(), []
        svi = SVI(model, no_guide, ppl.optim.SGD(lr=1e-3), Trace_ELBO(), compile=compile)
        for _ in range(70):
            model.train()
            for batch in loader:
                loss = svi.step(batch, min(1.0, (1 + svi.step_count) / 250))
                history.append((loss, model.noise))
            model.eval()
            history.append((svi.evaluate_loss(batch, 1.0), model.noise))
        assert svi.compile_report.compiled == bool(compile), svi.compile_report.reason
        return [number for loss, noise in history for number in (loss, noise.item())]

    assert script("auto") == pytest.approx(script(False), rel=1e-4)


def test_attribute_that_is_read_before_it_is_assigned_stays_right():
    box = types.new_class("Box")()
    box.total = torch.tensor(0.0)

    def read():
        box.total = box.total + 1
        return box.total

    assert loop(svi_whose_loss_is(read, JitTrace_ELBO), steps=5) == [1, 2, 3, 4, 5]


def test_named_tuples_are_batches():
    batch = collections.namedtuple("batch", "y")
    svi = fresh(lambda batch: level_model(batch.y))
    for _ in range(SETTLED):
        svi.step(batch(Y + torch.randn(3)))
    assert svi.compile_report.compiled


@pytest.mark.parametrize(("elbo", "programs"), [(Trace_ELBO, 0), (JitTrace_ELBO, 1)])
def test_batches_of_many_lengths_build_few_programs(elbo, programs):
    svi = fresh(elbo=elbo)
    for size in [*range(2, 42)] * 8:
        svi.step(torch.ones(size))
    assert svi.compile_report.compilations == programs


@pytest.mark.parametrize("stop", [1, 99, 106, 199, 203, 204, 260])
def test_resumed_loop_with_annealing_and_a_short_batch_is_exact(stop, tmp_path):
    def model(y, weight):
        with poutine.scale(scale=weight):
            level_model(y)

    def advance(svi):
        step = svi.step_count
        return svi.step(Y[:2] if step % 50 == 49 else Y, min(1.0, (1 + step) / 230))

    svi = fresh(model)
    for _ in range(stop):
        advance(svi)
    svi.save(tmp_path / "fit")
    unbroken = [advance(svi) for _ in range(stop, 280)]
    assert svi.compile_report.compiled
    (svi := fresh(model)).load(tmp_path / "fit")
    assert [advance(svi) for _ in range(stop, 280)] == unbroken


def test_end_of_a_broken_run_is_exact(tmp_path):
    unbroken = fresh().run(300, Y, progress_bar=False).losses
    (svi := fresh()).run(290, Y, progress_bar=False, checkpoint=tmp_path / "fit")
    (svi := fresh()).load(tmp_path / "fit")
    assert torch.equal(svi.run(10, Y, progress_bar=False).losses, unbroken[290:])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: x * 0 if t in {0.0, 1.0} else x * t,
        lambda x, t: x * {1.0: 7.0}.get(t, t),
        lambda x, t: x * 0.1 ** ((t > 0.5) + (t > 0.9)),
        lambda x, t: x * 0 if isinstance(t, float) and t > 0.9 else x * t,
        lambda x, t: x * 0 if not torch.is_tensor(t) and t > 0.9 else x * t,
    ],
)
def test_float_that_varies_acts_as_a_float(function):
    fast = jit(function)
    for t in (0.1, 0.2, 0.3, 1.0, 0.0):
        torch.testing.assert_close(fast(Y, t), function(Y, t))


class Regression(ppl.nn.PyroModule):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(1, 1), nn.BatchNorm1d(1)

    def forward(self, x, y):
        noise = ppl.param("noise", torch.tensor(1.0), constraint=dist.constraints.positive)
        with ppl.plate("rows", len(x)):
            ppl.sample("y", dist.Normal(self.linear(self.norm(x))[:, 0], noise), obs=y)


def test_elbo_module_in_a_torch_loop():
    def script(elbo):
        ppl.clear_param_store()
        torch.manual_seed(0)
        module = elbo(Regression(), no_guide)
        module(Y[:, None], Y)
        optimizer, losses = torch.optim.SGD(module.parameters(), 0.01), []
        for step in range(6):
            optimizer.zero_grad()
            loss = module(Y[:, None] + step, Y)
            (loss / 2).backward()
            optimizer.step()
            losses.append(loss.item())
        assert module.compile_report.compiled == elbo.jit
        weight = module.model.linear.weight
        (slope,) = torch.autograd.grad(module(Y[:, None], Y), weight, create_graph=True)
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            losses.append(copy.deepcopy(module)(Y[:, None], Y).item())
        return [*losses, torch.autograd.grad(slope, weight)[0].item()]

    assert script(JitTrace_ELBO()) == pytest.approx(script(Trace_ELBO()), rel=1e-4)


def test_elbo_module_passes_gradients_to_its_arguments():
    module, shift = JitTrace_ELBO()(level_model, AutoNormal(level_model)), torch.zeros(())
    shift.requires_grad_()
    for _ in range(3):
        shift.grad = None
        module(Y + shift.exp()).backward()
        assert shift.grad > 0
