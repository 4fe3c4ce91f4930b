"""The native entry to a compiled function."""

import ctypes

import pytest
import torch

from ppl.compiler import CompileError
from ppl.compiler.run.callback import Callback, Recording

EVALUATE = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)


def test_entry_gives_the_result_until_a_guard_fails_and_again_after():
    data = torch.arange(3.0)

    def function(x):
        return x * data.exp() if x.sum() > 0 else -x

    entry, result = Callback(Recording(function, torch.ones(3))), torch.empty(3)
    for call in (entry, lambda *addresses: EVALUATE(entry.address)(entry.handle, *addresses)):
        for x in (torch.rand(3), -torch.rand(3), torch.rand(3)):
            assert call(x.data_ptr(), result.data_ptr()) == (x.sum() > 0)
            if x.sum() > 0:
                torch.testing.assert_close(result, function(x))


def test_function_that_keeps_state_is_refused():
    total = torch.zeros(3)
    with pytest.raises(CompileError, match="outlives"):
        Recording(lambda x: total.add_(x) + 1, torch.ones(3))
    assert not total.any()
