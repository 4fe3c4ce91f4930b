"""A compiled call equals the eager call, or runs eagerly and says why."""

import collections
import dataclasses
import gc
import itertools
import random
import threading
import types
import weakref

import numpy as np
import pytest
import torch

from ppl.compiler import CompileError, jit
from ppl.compiler.record import recorder

SCALE = 1.0


def check(function, *calls, compiled=True):
    """Runs ``calls`` through one compiled function, against eager."""
    fast = jit(function)
    for args in calls:
        torch.testing.assert_close(fast(*args), function(*args))
    assert fast.report.compiled == compiled, fast.report.reason
    return fast.report


def test_new_data_reuses_the_program_and_new_shapes_do_not():
    data = torch.randn(23, 3)
    report = check(lambda x: x.exp().sum(0) / len(data), *([batch] for batch in data.split(5)))
    assert report.compilations == 2
    assert report.compile_seconds > 0


def test_nested_arguments_and_results():
    def function(pair, *, options):
        return {"sum": pair[0] + pair[1] * options["weight"], "rest": (None, 3, [pair[0]])}

    fast = jit(function, strict=True)
    for _ in range(2):
        pair, options = [torch.randn(2), torch.randn(2)], {"weight": torch.randn(())}
        torch.testing.assert_close(fast(pair, options=options), function(pair, options=options))


def test_method_decorator():
    class Affine:
        def __init__(self, shift):
            self.shift = shift

        @jit
        def apply(self, x):
            return x + self.shift

    assert [Affine(shift).apply(torch.ones(())).item() for shift in (1, 5)] == [2, 6]


def test_changing_float_is_compiled_once_more():
    report = check(lambda x, w: x * w + (1 - w), *([torch.ones(3), 0.1 * i] for i in range(20)))
    assert report.compilations == 2


@pytest.mark.parametrize(
    "function",
    [lambda x, w: x * round(w, 1), lambda x, w: x + 1 if isinstance(w, float) else x * w],
)
def test_changing_float_that_must_stay_a_float(function):
    check(function, *([torch.ones(3), 0.3 * i] for i in range(20)), compiled=False)


READS = {
    "branch": lambda x: x * 2 if x.sum() > 0 else x - 1,
    "item": lambda x: x * x.std().item(),
    "tolist": lambda x: x * x.tolist()[0],
    "numpy": lambda x: x * float(x.numpy().max()),
    "asarray": lambda x: x + torch.from_numpy(np.asarray(x) ** 2),
    "nested": lambda x: torch.tensor([x[0], x[1]]),
    "legacy constructor": lambda x: torch.Tensor([x[0], x[1]]),
    "index": lambda x: x[: (x > 0).sum()],
    "mask": lambda x: x[x > 0],
    "equal": lambda x: x + torch.equal(x, x.abs()),
    "allclose": lambda x: x + torch.allclose(x, x.abs()),
    "format": lambda x: x + len(f"{x[0]:.0f}"),
}


@pytest.mark.parametrize("name", READS)
def test_python_reads_are_guarded(name):
    x, y = torch.tensor([1.0, 2.0, 0.7]), torch.tensor([-30.0, 2.0, -1.0])
    assert check(READS[name], [x], [x], [y], [x], [y]).compilations == 2


@pytest.mark.parametrize("name", ["item", "tolist", "numpy", "nested", "mask"])
def test_reading_a_random_number_is_refused_by_line(name):
    with pytest.raises(CompileError, match=r"test_jit\.py:\d+"):
        jit(lambda: READS[name](torch.randn(40)), strict=True)()


def test_branch_on_a_rare_draw_keeps_its_probability():
    fast = jit(lambda: torch.ones(()) if torch.rand(()) < 0.1 else torch.zeros(()))
    outcomes = torch.stack([fast() for _ in range(3000)])
    assert outcomes.mean() == pytest.approx(0.1, abs=0.02)
    assert not fast.report.compiled


def test_rejected_call_is_repeated_with_the_same_draws():
    def function():
        u = torch.rand(())
        return u if u < 0.98 else -u

    fast = jit(function)
    draws = []
    while not draws or fast.report.compiled:
        draws.append(fast())
    assert len(draws) > 1
    assert draws[-1] <= -0.98
    assert "branches on a random value" in fast.report.reason


def test_writing_through_numpy_is_noticed():
    def function(x):
        scale = torch.ones(2)
        scale.numpy()[0] = 5
        return x * scale

    check(function, [torch.ones(2)], [torch.ones(2)], compiled=False)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value


def holders():
    """Pairs of functions that read and write one piece of Python state."""
    cell = None

    def set_cell(value):
        nonlocal cell
        cell = value

    def set_global(value):
        global SCALE
        SCALE = value

    yield lambda: cell, set_cell
    yield lambda: SCALE, set_global
    for box in ({0: 0}, [0], collections.deque([0]), collections.OrderedDict({0: 0})):
        yield (lambda box=box: box[0]), lambda value, box=box: box.__setitem__(0, value)
    module = types.ModuleType("config")
    kind = type("Config", (), {})
    for box in (Slotted(0), Plain(0), types.SimpleNamespace(), torch.nn.Module(), module, kind):
        yield (lambda box=box: box.value), lambda value, box=box: setattr(box, "value", value)


@pytest.mark.parametrize(("read", "write"), list(holders()))
def test_state_changed_between_calls_is_seen(read, write):
    fast = jit(lambda x: x * read(), strict=True)
    for value in (2.0, 2.0, 3.0, torch.tensor(4.0), torch.tensor(5.0)):
        write(value)
        assert fast(torch.ones(())) == value
    assert fast.report.compilations == 3


@pytest.mark.parametrize(("read", "write"), list(holders()))
def test_counter_runs_as_it_does_eagerly(read, write):
    def function(x):
        write(read() + 1)
        return x * (read() > 4)

    write(0)
    fast = jit(function)
    assert [fast(torch.ones(())).item() for _ in range(6)] == [0, 0, 0, 0, 1, 1]
    assert read() == 6
    assert "changes Python state" in fast.report.reason


def test_data_changed_in_place_is_seen():
    tensor, array = torch.ones(2), np.ones(2, dtype=np.float32)
    fast = jit(lambda: tensor * torch.as_tensor(array), strict=True)
    assert fast().tolist() == [1, 1]
    tensor[0], array[1] = 2, 3
    assert fast().tolist() == [2, 3]
    tensor.data = torch.zeros(2)
    assert fast().tolist() == [0, 0]


def test_counters_of_the_training_loop_cause_no_compilation():
    class Trainer:
        def __init__(self):
            self.weight, self.history = torch.ones(()), []
            self.loss = jit(self.model, strict=True)

        def model(self, x):
            return x * self.weight

        def fit(self):
            for _ in range(5):
                self.history.append(self.loss(torch.ones(())).item())

    trainer = Trainer()
    trainer.fit()
    assert trainer.loss.report.compilations == 1


@pytest.mark.parametrize("source", [random, np.random, random.Random(), np.random.RandomState()])
def test_other_generators_give_their_eager_stream(source):
    def function():
        return torch.tensor(source.random() < 0.9)

    fast, runs = jit(function), []
    for call in (function, fast):
        source.seed(1)
        runs.append([call().item() for _ in range(30)])
    assert runs[0] == runs[1]
    assert "random numbers outside torch" in fast.report.reason


def test_iterator_is_advanced_once_a_call():
    numbers = itertools.count()
    fast = jit(lambda: torch.tensor(next(numbers) // 3))
    assert [fast().item() for _ in range(5)] == [0, 0, 0, 1, 1]


def test_function_that_seeds_itself():
    def function():
        torch.manual_seed(0)
        return torch.randn(3)

    check(function, [], [], compiled=False)


def test_writes_to_existing_tensors_happen_once_a_call():
    norm, twin = torch.nn.BatchNorm1d(3, affine=False), torch.nn.BatchNorm1d(3, affine=False)

    def function(x, total):
        total[1:] += norm(x).square().sum(0)

    fast, total = jit(function), torch.zeros(4)
    for x in torch.randn(3, 8, 3):
        fast(x, total)
        twin(x)
    assert fast.report.compiled
    torch.testing.assert_close(norm.state_dict(), twin.state_dict())
    assert total.tolist() == pytest.approx([0, 24, 24, 24], abs=0.01)


def test_aliased_arguments_that_are_written():
    def function(a, b):
        a.add_(1)
        return b * 2

    fast = jit(function)
    assert fast(torch.zeros(2), torch.zeros(2)).tolist() == [0, 0]
    shared = torch.zeros(2)
    assert fast(shared, shared).tolist() == [2, 2]


def test_backward_accumulates_as_it_does_eagerly():
    weight = torch.ones(2, requires_grad=True)
    fast = jit(lambda x: (weight * x).sum().backward())
    for _ in range(3):
        fast(torch.tensor([1.0, 2.0]))
    assert weight.grad.tolist() == [3, 6]


def test_result_that_needs_a_gradient_keeps_it():
    weight = torch.ones(2, requires_grad=True)
    fast = jit(lambda x: (weight * x).sum())
    for _ in range(2):
        fast(torch.tensor([1.0, 2.0])).backward()
    assert weight.grad.tolist() == [2, 4]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x.gather(0, i),
        lambda x, i: x.index_add(0, i, torch.ones(2)),
        lambda x, i: x.index_put((i,), torch.ones(2)),
        lambda x, i: x.scatter(0, i, 1.0),
    ],
)
@pytest.mark.parametrize("bad", [5, -6, 2**40, -(2**62)])
def test_index_out_of_range_is_an_error(function, bad):
    fast, x, good = jit(function, strict=True), torch.arange(5.0), torch.tensor([4, 0])
    fast(x, good)
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        fast(x, torch.tensor([0, bad]))
    assert torch.equal(fast(x, good), function(x, good))


def test_errors_of_operators_reach_the_user():
    fast = jit(lambda a, b: (torch.linalg.cholesky(a), 6 // b))
    fast(torch.eye(2), torch.tensor(1))
    with pytest.raises(torch.linalg.LinAlgError):
        fast(-torch.eye(2), torch.tensor(1))
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        fast(torch.eye(2), torch.tensor(0))


def test_strict_names_the_operator_left_to_torch():
    with pytest.raises(CompileError, match=r"aten\.sort"):
        jit(lambda x: x.sort().values, strict=True)(torch.randn(3))


def test_long_program_runs_eagerly_and_says_so(monkeypatch):
    monkeypatch.setattr(recorder, "MAX_OPERATORS", 50)
    report = check(lambda x: sum(x * i for i in range(40)), [torch.ones(2)], compiled=False)
    assert "more than 50 operators" in report.reason


def test_no_argument_is_kept_alive():
    fast, batch = jit(lambda x: x.sum(), strict=True), torch.randn(9)
    fast(batch)
    storage = weakref.ref(batch.untyped_storage())
    del batch
    gc.collect()
    assert storage() is None


def test_threads_can_share_a_function():
    fast, results = jit(lambda x: x.exp().log().sum(), strict=True), {}

    def work(level):
        results[level] = {round(fast(torch.full((5000,), level)).item()) for _ in range(200)}

    workers = [threading.Thread(target=work, args=[level]) for level in (1.0, 2.0, 3.0)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert results == {level: {5000 * level} for level in (1.0, 2.0, 3.0)}


@pytest.mark.parametrize("start", range(0, 11))
def test_batch_that_overlaps_written_state(start):
    def function(batch):
        for part in parts:
            part.add_(1)
        return batch * 2

    memory = np.zeros(14, dtype=np.float32)
    parts = [torch.from_numpy(memory[at : at + 2]) for at in (3, 5, 8)]
    fast = jit(function)
    for batch in (torch.zeros(3), torch.zeros(3), torch.from_numpy(memory[start : start + 3])):
        assert torch.equal(fast(batch), batch * 2)
    assert fast.report.compiled == (start in (0, 10))
