"""The native loop that runs a program's kernels, step after step.

A program is data: arrays of 64-bit words that this fixed code walks.

- A *task* is ``(function, table)``. A function of 0 stands for a call into torch: the driver
  returns the table to Python, and carries on from there when it is called again.
- A *slot* is ``(base, stride, flip)``, and stands for the address ``base + step * stride +
  (step % 2) * flip``. Inputs and outputs with one row per step have a stride. State has a
  flip: a step reads one copy and writes the other, so a rejected step has changed nothing.
- A *patch* ``(entry, slot, offset)`` keeps an entry of some table at a slot's address.
- A *copy* ``(slot, bytes)`` brings state home after an odd number of steps.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch

from ppl.compiler.llvm.builder import I64, Function, Module, Reg, Var
from ppl.compiler.llvm.engine import MachineCode, is_x86
from ppl.compiler.llvm.words import records

_FLUSH_TO_ZERO = 1 << 15


class Plan(IntEnum):
    """The words of the array that describes a run. Each range ends where the next starts."""

    STEPS = 0  # How many to run.
    DONE = 1  # How many have been committed.
    RESUME = 2  # The task to carry on from, or 0 between runs.
    FAILED = 3
    PROLOGUE = 4  # Tasks that run once.
    BODY = 5  # Tasks that run each step.
    FIXED_PATCHES = 6
    MOVING_PATCHES = 7
    COPIES = 8
    END = 9
    FLUSHES = 10  # Whether results below the smallest normal float become 0.


class Failure(IntEnum):
    """The bits of ``Plan.FAILED``: why a step was rejected."""

    BY_CHANCE = 1
    FOR_ANY_DRAWS = 2


class Tiles(IntEnum):
    """The words of the table of a tiled stage."""

    COUNT = 0
    PARALLEL_FOR = 1  # torch's thread pool, or 0 to stay on this thread.
    FAILED = 2
    FIRST_TASK = 3
    END_OF_TASKS = 4
    NEXT = 5  # The first tile that no thread has taken.
    FLUSHES = 6  # As on the calling thread.


class Driver(NamedTuple):
    """``advance(plan)`` gives the table of the next call into torch, or 0 when the run is over.

    ``abandon(plan)`` ends a run that Python has left halfway, keeping the committed steps.
    """

    advance: Callable[[int], int]
    abandon: Callable[[int], int]
    advance_address: int
    run_tiles: int
    code: MachineCode


@contextmanager
def _flushing(is_wanted: Reg | None, function: Function) -> Iterator[Reg]:
    """Flushes subnormal results in a block, since x86 takes a hundred times as long over them.

    It yields whether they are flushed, which a caller may have asked for already.
    """
    if not is_x86():
        yield function.constant(0)
        return
    cell = function.scratch()
    old = function.float_mode(cell)
    new = old if is_wanted is None else old | is_wanted * _FLUSH_TO_ZERO
    function.float_mode(cell, new)
    yield (new & _FLUSH_TO_ZERO).ne(0).cast(I64)
    function.float_mode(cell, old)


def _patch(start: Reg, stop: Reg, step: Reg) -> None:
    function = start.function
    with records(start, stop, 3) as (entry, slot, offset):
        base, stride, flip = (function.load(slot, word) for word in range(3))
        function.store(base + step * stride + (step & 1) * flip + offset, entry)


def _finish(plan: Reg) -> None:
    function = plan.function
    is_odd = (function.load(plan, Plan.DONE) & 1).ne(0)
    with function.when(is_odd & function.load(plan, Plan.RESUME).ne(0)):
        copies = function.load(plan, Plan.COPIES), function.load(plan, Plan.END)
        with records(*copies, 2) as (slot, size):
            home = function.load(slot)
            function.call("memmove", [home, home + function.load(slot, 2), size], I64, 1)
    function.store(function.constant(0), plan, Plan.RESUME)


def _write_abandon(module: Module) -> str:
    function = Function(module, [(I64, 1)])
    _finish(function.parameters[0])
    return module.define(function, function.constant(0))


def _write_advance(module: Module) -> str:
    function = Function(module, [(I64, 1)])
    (plan,) = function.parameters
    zero = function.constant(0)
    steps, done, task, failed, prologue, body, end, moving, copies = (
        Var(function.load(plan, word)) for word in range(Plan.END)
    )
    with function.when(task.value.eq(0), done, task, failed):
        _patch(end.value, copies.value, zero)
        done.value, task.value, failed.value = zero, prologue.value, zero
    request = Var(zero)
    flushes = function.load(plan, Plan.FLUSHES)
    with _flushing(flushes, function), function.repeat(done, task, failed, request) as again:
        is_task, running = task.value < end.value, Var(task.value.ne(0))
        with function.when(~is_task, done, task, running):
            done.value = done.value + failed.value.eq(0).cast(I64)
            running.value = failed.value.eq(0) & (done.value < steps.value)
            with function.when(running.value):
                _patch(moving.value, copies.value, done.value)
            task.value = body.value
        with function.when(is_task, task, failed, request):
            kernel, table = function.load(task.value), function.load(task.value, 1)
            with function.when(kernel.ne(0), failed):
                failed.value = failed.value | function.call_address(kernel, [table, zero])
            request.value, task.value = kernel.eq(0).where(table, 0), task.value + 16
        again.value = running.value & request.value.eq(0)
    for word, variable in ((Plan.DONE, done), (Plan.RESUME, task), (Plan.FAILED, failed)):
        function.store(variable.value, plan, word)
    with function.when(request.value.eq(0)):
        _finish(plan)
    return module.define(function, request.value)


def _write_run_tiles(module: Module) -> str:
    worker = Function(module, [(I64, 1)] * 3)
    table = worker.parameters[2]
    tasks = worker.load(table, Tiles.FIRST_TASK), worker.load(table, Tiles.END_OF_TASKS)
    count = worker.load(table, Tiles.COUNT)
    # Threads take tiles as they go, whatever range they were dealt, so none waits for a slow one.
    share = (count >> 5) + 1
    with _flushing(worker.load(table, Tiles.FLUSHES), worker), worker.repeat() as again:
        start = worker.fetch_and_add(share, table, Tiles.NEXT)
        again.value = start < count
        with (
            worker.when(again.value),
            worker.count(start, (start + share).min(count)) as tile,
            records(*tasks, 2) as (kernel, kernel_table),
        ):
            failed = worker.call_address(kernel, [kernel_table, tile])
            with worker.when(failed.ne(0)):
                worker.store(failed, table, Tiles.FAILED)
    worker_name = module.define(worker, worker.constant(0))

    function = Function(module, [(I64, 1)] * 2)
    table, zero = function.parameters[0], function.constant(0)
    count, pool = function.load(table, Tiles.COUNT), function.load(table, Tiles.PARALLEL_FOR)
    work = function.address_of(worker_name)
    with _flushing(None, function) as flushes:
        function.store(flushes, table, Tiles.FLUSHES)
    for word in (Tiles.FAILED, Tiles.NEXT):
        function.store(zero, table, word)
    with function.when(pool.eq(0)):
        function.call_address(work, [zero, count, table])
    with function.when(pool.ne(0)):
        function.call_address(pool, [zero, count, function.constant(1), work, table], torch.int32)
    return module.define(function, function.load(table, Tiles.FAILED))


@cache
def driver() -> Driver:
    """The driver, compiled on first use. Its functions release the GIL."""
    module = Module()
    names = [write(module) for write in (_write_advance, _write_abandon, _write_run_tiles)]
    code = MachineCode(str(module))
    advance, abandon, run_tiles = map(code.address, names)
    wrap = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
    return Driver(wrap(advance), wrap(abandon), advance, run_tiles, code)
