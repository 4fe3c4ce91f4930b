"""Arrays of 64-bit words, which Python fills and native code walks."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ppl.compiler.llvm.builder import Reg, Var


def words(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    """An array for native code to read."""
    array = (ctypes.c_int64 * len(values))()
    array[:] = list(values)
    return array


@contextmanager
def records(start: Reg, stop: Reg, size: int, *variables: Var) -> Iterator[list[Reg]]:
    """A loop over the records of ``size`` words between two addresses."""
    function = start.function
    with (
        function.when(start < stop, *variables),
        function.count(start, stop, *variables, step=8 * size) as record,
    ):
        yield [function.load(record, word) for word in range(size)]
