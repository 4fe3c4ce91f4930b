"""Whatever changes between or during calls, compiled code never answers from an earlier state."""

import array
import collections
import copy
import enum
import io
import math
import operator
import os
import pickle
import queue
import re
import sys
import threading
import types

import numpy as np
import pandas as pd
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.nn.utils import rnn

import ppl
import ppl.distributions as dist
from ppl.compiler import jit
from ppl.infer import SVI, JitTrace_ELBO
from ppl.optim import SGD

X = torch.tensor([1.0, 2.0, 3.0])
CASES = {}


def case(make):
    """Registers a generator that yields a function, then the arguments of each call."""
    CASES[make.__name__] = make
    return make


class Box:
    scale = 1.0


@case
def constructor_reads_a_setting(patch):
    config = Box()

    class Wide(dist.Normal):
        def __init__(self, config):
            super().__init__(0.0, config.scale)

    yield lambda: Wide(config).log_prob(X)
    yield from [(), ()]
    config.scale = 2.0
    yield ()


@case
def module_imported_inside(patch):
    module = types.ModuleType("settings_of_a_user")
    patch.setitem(sys.modules, module.__name__, module)

    def function():
        from settings_of_a_user import scale

        return X * scale

    yield function
    for module.scale in (1.0, 1.0, 2.0):
        yield ()


@case
def environment_variable(patch):
    yield lambda: X * float(os.environ["PPL_TEST_SCALE"])
    for text in "112":
        patch.setenv("PPL_TEST_SCALE", text)
        yield ()


@case
def global_that_comes_to_shadow_a_builtin(patch):
    space = {"X": X}
    yield eval("lambda: abs(X)", space)
    yield from [(), ()]
    space["abs"] = torch.neg
    yield ()


@case
def parameter_store_and_handlers(patch):
    ppl.param("weight", torch.ones(3))
    yield lambda: ppl.sample("z", dist.Delta(ppl.param("weight").detach())) * 2
    yield from [(), ()]
    ppl.clear_param_store()
    ppl.param("weight", X)
    yield ()
    with ppl.poutine.condition(data={"z": -X}):
        yield ()


@case
def containers_rearranged(patch):
    table, order = {"a": 1.0}, collections.OrderedDict(a=1.0, b=2.0)
    left, right = [1.0, 2.0], [3.0]
    yield lambda: X * table.get("a", 5.0) * next(iter(order.values())) * sum(left) + sum(right)
    yield from [(), ()]
    table["b"] = table.pop("a")
    yield ()
    order.move_to_end("a")
    yield ()
    for source, target in [(left, right), (right, left)] * 2:
        target.insert(0, source.pop())
        yield ()


@case
def object_rearranged(patch):
    box, read = Box(), operator.attrgetter("scale")
    box.other = 0
    yield lambda: X * read(box)
    yield from [(), ()]
    del box.other
    box.scale = 2.0
    yield ()
    box.__dict__ = {}
    yield ()
    box.__class__ = type("Other", (), {"scale": 3.0})
    yield ()


@case
def buffers_of_many_kinds(patch):
    plain, masked = np.arange(6.0), np.ma.array([1.0, 2.0], mask=False)
    boxes, packed, frame = np.array([Box()]), array.array("d", [1]), pd.DataFrame({"a": [1.0]})
    yield lambda: X * float(plain[1].sum() + masked.sum() + boxes[0].scale + packed[0] + frame.a[0])
    yield from [(), ()]
    masked[0] = np.ma.masked
    yield ()
    boxes[0].scale = 2.0
    yield ()
    packed[0] = 2
    yield ()
    frame.loc[0, "a"] = 7.0
    yield ()


@case
def attributes_of_tensors_and_enums(patch):
    weight, config = torch.ones(3), Box()
    weight.scale = 1.0

    class Kind(enum.Enum):
        ONE = 1

        def scale(self):
            return config.scale

    kind = Kind.ONE
    yield lambda: weight * weight.scale * kind.scale()
    yield from [(), ()]
    weight.scale = 2.0
    yield ()
    config.scale = 3.0
    yield ()


@case
def global_module_hook(patch):
    network = nn.Tanh()
    yield lambda: network(X)
    yield from [(), ()]
    with nn.modules.module.register_module_forward_hook(lambda _, given, result: -result):
        yield ()


@case
def caught_error_of_an_operator(patch):
    def function(matrix):
        try:
            return torch.linalg.cholesky(matrix)
        except RuntimeError:
            return torch.linalg.cholesky(matrix + 5 * torch.eye(2))

    yield function
    yield from [(sign * torch.eye(2),) for sign in (-1, -1, 1, 1, -1, 1)]


@case
def hook_that_reads_its_gradient(patch):
    def function(x):
        x = x.detach().requires_grad_()
        y = x * 1
        y.register_hook(lambda grad: grad / max(grad.tolist()))
        return torch.autograd.grad(y.square().sum(), x)

    yield function
    yield from [(X,), (X,), (X + 1,)]


@case
def sizes_that_torch_reads_directly(patch):
    series, network = torch.randn(4, 3, 3), nn.GRU(3, 2).requires_grad_(False)

    def function(lengths):
        outputs, last = network(rnn.pack_padded_sequence(series, lengths))
        picked = X.new([lengths[1], lengths[2]]) + X[[lengths[2], lengths[2]],]
        return *rnn.pad_packed_sequence(outputs), last, picked, X.tensor_split(lengths[2:])[0]

    yield function
    yield from [(torch.tensor(lengths),) for lengths in ([4, 2, 2], [4, 2, 2], [4, 3, 1])]


@case
def python_arithmetic_on_a_changing_float(patch):
    def function(s):
        t = s
        t *= 2
        return (
            X * (s - 1.7e9),
            X * (1 - s) * 1e8,
            X * (s // 0.1),
            X.double() * s,
            X * t,
            X * (s > 1),
        )

    yield function
    yield from [(s,) for s in (0.15, 0.3, 0.7, 1 - 1e-8, 1 + 1e-9, 1.7e9 + 1, np.float64(1e-60))]


@case
def identity_of_arguments(patch):
    yield lambda a, b: a * (2 if a is b else 3) * (5 if b is X else 7)
    y = X + 1
    yield from [(y, y), (y, y), (y, y + 0), (y, X), (X, X), (y, y)]


@case
def keys_of_a_dict_argument(patch):
    yield lambda table: sum(key * value for key, value in table.items())
    yield from [({key: torch.arange(2)},) for key in (1, 1, 1.0, 2.5, 3.5)]


@case
def forward_replaced_on_an_instance(patch):
    class Network(nn.Module):
        def forward(self, x):
            return x * 2

    network = Network()
    yield lambda: network(X)
    yield from [(), ()]
    network.forward = torch.neg
    yield ()


@case
def registered_divergence(patch):
    config, special = Box(), type("Special", (dist.Normal,), {})
    patch.setitem(
        torch.distributions.kl._KL_REGISTRY, (special, special), lambda p, q: p.loc * config.scale
    )
    yield lambda: dist.kl_divergence(special(X, 1.0), special(X, 1.0))
    for config.scale in (1.0, 1.0, 2.0):
        yield ()


@case
def attribute_of_an_argument(patch):
    yield lambda x: x * x.scale
    y = X + 1
    for y.scale in (1.0, 1.0, 2.0):
        yield (y,)


@case
def function_under_a_context_decorator(patch):
    config = Box()
    yield ppl.validation_enabled(False)(lambda: X * config.scale)
    for config.scale in (1.0, 1.0, 2.0):
        yield ()


@case
def autocast_dtype(patch):
    yield lambda: X[:, None] @ X[None]
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        with torch.autocast("cpu", dtype=dtype):
            yield ()


@pytest.mark.parametrize("name", CASES)
def test_change_between_calls(name, monkeypatch):
    calls = CASES[name](monkeypatch)
    function = next(calls)
    fast = jit(function)
    for args in calls:
        torch.testing.assert_close(fast(*args), function(*args), rtol=1e-5, atol=1e-6)
    assert fast.report.compiled == (name != "hook_that_reads_its_gradient"), fast.report.reason


def reassigns_data():
    weight = torch.ones(3)

    def function():
        weight.data = weight.data + X
        return weight * 1

    return function


def counts_in_a_large_array():
    counts = np.zeros(3000)

    def function():
        counts[0] += 1
        return X * counts[0]

    return function


def alternates():
    box = Box()

    def function():
        box.scale = -box.scale
        return X * 1

    return lambda: (function(), torch.tensor(box.scale))


def takes_from_a_queue():
    waiting = queue.SimpleQueue()
    for number in range(20):
        waiting.put(number)
    return lambda: X * waiting.get_nowait()


def reads_a_stream():
    stream = io.StringIO("\n".join(map(str, range(20))))
    return lambda: X * float(stream.readline())


def writes_under_an_array():
    tensor = torch.zeros(3)
    view = tensor.numpy()
    return lambda: tensor.add_(1) * float(view.sum())


def writes_to_the_store():
    name = f"total_{len(ppl.get_param_store())}"
    ppl.param(name, torch.zeros(()))

    def function():
        ppl.get_param_store()[name] = ppl.param(name).detach() + 1
        return ppl.param(name).detach() * 1

    return function


def applies_python():
    tensor = torch.ones(3)
    return lambda: tensor.apply_(lambda number: 2 * number) * 1


@pytest.mark.parametrize(
    "make",
    [
        reassigns_data,
        counts_in_a_large_array,
        alternates,
        takes_from_a_queue,
        reads_a_stream,
        writes_under_an_array,
        writes_to_the_store,
        applies_python,
    ],
)
def test_change_during_a_call_happens_once(make):
    function, fast = make(), jit(make())
    for _ in range(5):
        torch.testing.assert_close(fast(), function())
    assert not fast.report.compiled


def test_write_to_a_container_among_the_arguments():
    def function(batch):
        batch["twice"] = batch["x"] * 2

    fast, batch = jit(function), {}
    for batch["x"] in (X, X + 1, X + 2):
        fast(batch)
        assert torch.equal(batch["twice"], batch["x"] * 2)


def test_seed_set_after_the_last_draw():
    fast, draws = jit(lambda: torch.manual_seed(0) and X + 1), set()
    for _ in range(3):
        fast()
        draws.add(torch.rand(()).item())
    assert len(draws) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_modes_that_must_see_each_operator():
    fast = jit(lambda x: (x * x, torch.ones(1)))
    fast(X)
    with torch.device("meta"):
        assert fast(X)[1].is_meta
    with forward_ad.dual_level():
        assert torch.equal(
            forward_ad.unpack_dual(fast(forward_ad.make_dual(X, X))[0]).tangent, 2 * X * X
        )


def test_autograd_learns_of_a_native_write():
    fast, data = jit(lambda a: a.mul_(2), strict=True), X.clone()
    fast(data)
    loss = (X.clone().requires_grad_() * data).sum()
    fast(data)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_division_by_a_changing_float_that_reaches_zero():
    fast = jit(lambda s: X * (1 / s))
    for s in (0.1, 0.2, 0.3):
        fast(s)
    with pytest.raises(ZeroDivisionError):
        fast(0.0)


def test_function_that_settles_is_compiled_again():
    fast = jit(lambda i: X * i)
    for i in range(12):
        fast(i)
    assert not fast.report.compiled
    for _ in range(3000):
        fast(1)
    assert fast.report.compiled


def test_global_named_like_an_attribute_causes_no_compilation():
    space = {"X": X}
    fast = jit(eval("lambda: X.mean()", space))
    for space["mean"] in range(4):
        fast()
    assert fast.report.compilations == 1


def test_logging_on_a_module_causes_no_compilation():
    class Trainer(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.history = 2.0, []

        def forward(self, x):
            return x * self.scale

        def log(self, result):
            self.history.append(result)

    trainer = Trainer()
    fast = jit(trainer, strict=True)
    for trainer.scale in (2.0, 2.0, 2.0, 3.0):
        trainer.log(fast(X)[0].item())
    assert trainer.history == [2, 2, 2, 3]
    assert fast.report.compilations == 2


def test_reason_names_the_state_that_keeps_changing():
    box = Box()
    fast = jit(lambda: X * box.scale)
    for box.scale in range(12):
        fast()
    assert re.search(r"'scale' .*test_stale_state.py:\d+\) keeps changing", fast.report.reason)


def test_large_array_in_reach_is_not_checked_at_every_call():
    table = np.zeros(2**22)
    fast = jit(lambda: X * table[0])
    for table[0] in (1, 2):
        assert fast()[0] == table[0]
    assert "32 MB of NumPy data in 'table'" in fast.report.reason


def fit_of(model):
    return SVI(model, lambda: None, SGD(lr=0.1), JitTrace_ELBO())


def test_model_that_reads_the_step_count():
    def model():
        ppl.factor("cost", -ppl.param("weight", torch.ones(())) * 0 - svi.step_count)

    svi = fit_of(model)
    result = svi.run(4, progress_bar=False)
    assert result.losses.tolist() == [0, 1, 2, 3]
    assert "step_count" in result.reason


def test_weights_move_under_autocast():
    network = nn.Linear(3, 1)
    svi = fit_of(lambda: ppl.factor("cost", -ppl.module("net", network)(X / 3).square().sum()))
    for _ in range(30):
        with torch.autocast("cpu"):
            loss = svi.step()
    assert svi.compile_report.compiled
    assert loss < 1e-4


def test_hook_on_the_accumulated_gradient():
    leaf = ppl.param("weight", torch.zeros(())).unconstrained()
    leaf.register_post_accumulate_grad_hook(lambda leaf: leaf.grad.clamp_(-1, 1) is None or None)
    fit_of(lambda: ppl.factor("gain", 50 * ppl.param("weight"))).run(3, progress_bar=False)
    assert leaf.item() == pytest.approx(0.3)


def test_trial_keeps_the_parameters_that_another_thread_declares():
    names = [f"other_{index}" for index in range(3)]

    def function():
        other = threading.Thread(target=ppl.param, args=[names[len(ppl.get_param_store())], X])
        other.start()
        other.join()

    jit(function)()
    assert set(ppl.get_param_store()) == {"other_0", "other_1"}


@jit
def doubled(x):
    return 2 * x


def test_copies_of_a_compiled_function():
    network = nn.Linear(3, 1).requires_grad_(False)
    network.fast = jit(network.forward)
    network.fast(X)
    for twin in (copy.deepcopy(network), pickle.loads(pickle.dumps(network))):
        twin.bias += 1
        torch.testing.assert_close(twin.fast(X), network(X) + 1)
    assert copy.deepcopy(doubled) is doubled


def test_float_that_starts_near_zero_keeps_its_branch():
    fast = jit(lambda s: X * (1 + s) if isinstance(s, float) else X * 1)
    for s in (0.0, 1e-8, 2e-8, 50.0):
        torch.testing.assert_close(fast(s), X * (1 + s))


def test_one_float_may_stay_a_float_while_another_varies():
    fast = jit(lambda a, b: X * torch.tensor(a) * math.exp(b))
    for step in range(25):
        torch.testing.assert_close(
            fast(step / 20, float(step > 3)), X * step / 20 * math.e ** (step > 3)
        )
    assert fast.report.compilations == 3


def test_shapes_that_seldom_come_are_not_compiled():
    fast = jit(torch.sum)
    assert [fast(torch.ones(size)) for size in range(2, 40)] == list(range(2, 40))
    assert fast.report.compilations == 7
    for _ in range(2000):
        fast(torch.ones(2))
    fast(torch.ones(39))
    assert fast.report.compiled


def test_reflection_on_an_instance_stays_within_it():
    class Model:
        def __call__(self):
            return X * getattr(self, "".join(["sca", "le"]), 1.0)

    model = Model()
    fast = jit(model, strict=True)
    for model.scale in (1.0, 1.0, 2.0):
        assert torch.equal(fast(), X * model.scale)


def test_conjugate_view_is_not_taken_for_its_base():
    fast, z = jit(lambda z: z.imag * 2), torch.tensor([1 + 2j])
    assert [fast(z.imag + 0j + z).item(), fast(z).item(), fast(z.conj()).item()] == [4, 4, -4]


def test_equal_handlers_around_each_step_share_a_program():
    svi = fit_of(lambda: ppl.factor("gain", ppl.param("weight", torch.zeros(()))))
    for _ in range(5):
        with ppl.poutine.scale(scale=2.0):
            svi.step()
    assert svi.compile_report.compilations == 1


def test_branch_on_data_in_a_function_that_draws():
    def function(x):
        noise = torch.rand(())
        return noise + 10 if x.sum() > 0 else noise

    streams = []
    for warm_up in ([], [X, -X]):
        fast = jit(function)
        for x in warm_up:
            fast(x)
        torch.manual_seed(0)
        streams.append(torch.stack([fast(x) for x in (X, -X) * 10]))
        assert fast.report.compilations == 2
    assert torch.equal(*streams)
    assert (streams[0] // 10).tolist() == [1, 0] * 10
