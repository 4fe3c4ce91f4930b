"""Every test starts from an empty store and a fixed seed, and leaves no handler active."""

import gc
import os
import signal

import pytest
import torch

import ppl
from ppl.ambient import HANDLER_STACK
from ppl.compiler.ir import verifier


def pytest_configure(config):
    verifier.enabled = True
    # Pyro, which many tests compare with, needs this decorator to import. torch 2.16 has none.
    vars(torch.jit).setdefault("script", lambda function: function)
    # Workers and their subprocesses inherit this. With a thread a core in each, they would spend
    # their time spinning on each other.
    if config.getoption("numprocesses", None):
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    # A shell's background job ignores SIGINT, and the tests of Ctrl-C would wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    # Spares each later full collection all the objects of imported libraries and test items.
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_state():
    ppl.clear_param_store()
    ppl.set_rng_seed(0)
    with ppl.settings.context(**ppl.settings.get()):
        yield
    ppl.clear_param_store()
    leaked = HANDLER_STACK.get()
    HANDLER_STACK.set(())
    assert not leaked
