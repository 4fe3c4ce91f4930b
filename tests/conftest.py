"""Every test starts from an empty store and a fixed seed, and leaves no handler active."""

import pytest

import ppl
from ppl.poutine.runtime import HANDLER_STACK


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
