import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ppl
from ppl import distributions as dist
from ppl import poutine
from ppl.poutine.messenger import Messenger, make_handler
from ppl.poutine.reentrant_messenger import ReentrantMessenger
from ppl.poutine.runtime import am_i_wrapped, effectful, get_plates


class LogMessenger(Messenger):
    def __init__(self, log, label):
        self.log, self.label = log, label

    def _pyro_double(self, msg):
        self.log.append((self.label, msg["value"]))

    _pyro_post_double = _pyro_double


@effectful(type="double")
def double(x):
    return 2 * x


def test_a_message_goes_outwards_and_returns_with_its_value():
    log, handler = [], make_handler(LogMessenger)
    assert handler(handler(double, log, "inner"), log, "outer")(2) == double(2) == 4
    assert log == [("inner", None), ("outer", None), ("outer", 4), ("inner", 4)]


def test_hooks_can_be_registered():
    class Constant(Messenger):
        pass

    Constant.register(lambda msg: msg.update(value=7), type="double")
    assert Constant()(double)(1) == 7
    Constant.unregister(type="double")
    assert Constant()(double)(1) == 2


def test_only_a_reentrant_handler_can_be_entered_twice():
    with ReentrantMessenger() as again:
        with again:
            pass
        assert am_i_wrapped()
    with Messenger() as once, pytest.raises(ValueError, match="already active"), once:
        pass


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_exception_leaves_no_handler_behind(error):
    def model():
        steps = enumerate(ppl.plate("steps", 2))  # The traceback keeps this loop unfinished.
        with ppl.plate("rows", 3), poutine.scale(scale=5.0):
            for _ in steps:
                raise error

    with pytest.raises(error) as caught:
        poutine.trace(poutine.condition(model, {"level": torch.tensor(7.0)}))()
    assert not am_i_wrapped()
    with ppl.plate("rows", 2):
        del caught  # Closing the old loop now must not disturb the new plate.
        assert ppl.sample("level", dist.Delta(torch.tensor(1.0))).tolist() == [1, 1]


def test_an_interrupt_while_entering_leaves_no_handler_behind():
    class Interrupted(Messenger):
        def __enter__(self):
            super().__enter__()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Interrupted()(double)(1)
    assert not am_i_wrapped()


def test_loops_over_plates_may_break_and_interleave():
    for _ in ppl.plate("steps", 3):
        break
    for i, _ in zip(ppl.plate("a", 2), ppl.plate("b", 2), strict=False):
        assert [(f.name, f.counter) for f in get_plates()] == [("a", i + 1), ("b", i + 1)]
    assert not am_i_wrapped()


def test_threads_share_a_wrapped_model_but_no_handler_state():
    together = threading.Barrier(2, timeout=120)

    def model(size):
        with ppl.plate("rows", size):
            together.wait()
            ppl.sample("level", dist.Delta(torch.tensor(float(size))))
            together.wait()
            ppl.sample("twin", dist.Normal(0.0, 1.0))

    shared = poutine.trace(poutine.equalize(model, ["level", "twin"]))
    with poutine.condition(data={"level": torch.tensor(7.0)}), ThreadPoolExecutor(2) as pool:
        traces = list(pool.map(shared.get_trace, [2, 3]))
    assert [trace.nodes["twin"]["value"].tolist() for trace in traces] == [[2, 2], [3, 3, 3]]


def test_threads_share_a_reentrant_handler():
    handler, turns, left = ReentrantMessenger(), threading.Barrier(2, timeout=120), []

    def work():
        with handler:
            turns.wait()
            with handler:
                turns.wait()
            left.append(am_i_wrapped())
            turns.wait()
        left.append(not am_i_wrapped())

    worker = threading.Thread(target=work)
    worker.start()
    work()
    worker.join()
    assert left == [True] * 4
