"""A lowered graph as machine code and the tables that drive it."""

import ctypes
import math
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.compiler.cpu.calls import TorchCall, tensor_at
from ppl.compiler.cpu.driver import Failure, Plan, Tiles, driver
from ppl.compiler.cpu.kernel import Address, write_kernel
from ppl.compiler.cpu.memory import Arena
from ppl.compiler.cpu.pipeline import make_schedule
from ppl.compiler.cpu.repeat import LOOP, LoopBody, NativeLoop, loop_task
from ppl.compiler.cpu.tiling import Stage
from ppl.compiler.ir.graph import Delegation, Node, Value
from ppl.compiler.llvm.builder import Module
from ppl.compiler.llvm.engine import compile_module
from ppl.compiler.llvm.words import words
from ppl.compiler.lower import Lowered
from ppl.compiler.torch_internals import parallel_for_address


class _Task(NamedTuple):
    function: str | None  # None for a call into torch.
    table: list[Address]


class Program:
    """Runs steps. A step is committed whole, or rejected without changing anything.

    With ``hoist``, what depends on neither state nor draws is computed once a run. The inputs
    named in ``per_step`` and all outputs have one row for each step.
    """

    def __init__(self, lowered: Lowered, per_step: Collection[Hashable], hoist: bool) -> None:
        once, body, pinned = make_schedule(lowered, hoist)
        self._constants = lowered.constants
        self._make_slots(lowered, per_step)
        arena = Arena([*once, *body], pinned, self._slot_of)
        self._offsets = arena.offsets
        self._arena = torch.zeros(arena.size, dtype=torch.uint8, device="cpu")
        module = Module()
        tasks = [self._write(module, stage) for stage in (*once, *body)]
        self._code, self._driver = compile_module(str(module)), driver()
        self._link([*once, *body], tasks, len(once))
        self._draws, self._float_reads = lowered.draws, lowered.float_reads
        self.reads_floats = bool(lowered.float_reads)
        self.steps_natively = not any(map(self._needs_python, body))
        calls = [kernel.nodes[0] for stage in (*once, *body) for kernel in stage.kernels]
        names = {
            str(x.of(Delegation).operation.op)
            for x in calls
            if x.op == "call" and x not in self._loops
        }
        self.torch_operators: list[str] = sorted(
            names.union(*(x.program.torch_operators for x in self._loops.values()))
        )

    def _needs_python(self, stage: Stage) -> bool:
        node = stage.kernels[0].nodes[0]
        return node.op == "call" and (
            node not in self._loops or bool(self._loops[node].program.torch_operators)
        )

    def walk(self, source: Hashable, stride: int, flip: int) -> int:
        """Says how a slot moves from step to step, and gives the address of its base."""
        slot = self._slots_by_source[source]
        self._slots[slot + 1 : slot + 3] = [stride, flip]
        return ctypes.addressof(self._slots) + 8 * slot

    def bind(self, source: Hashable, address: int) -> None:
        """Says where an input lies, or for ``("output", i)`` where that output goes."""
        slot = self._slots_by_source[source]
        self._slots[slot] = address
        shadow = self._shadows.get(source)
        if shadow is not None:
            flip = shadow.data_ptr() - address
            self._slots[slot + 2 : slot + 6] = [flip, address + flip, 0, -flip]

    def run(self, steps: int) -> int:
        """Runs up to ``steps`` steps, stopping at a rejected one; gives the number committed."""
        plan, advance = self._plan, self._driver.advance
        plan[0], plan[1] = steps, 0  # Plan.STEPS and Plan.DONE, without the cost of an enum.
        try:
            while request := advance(self.plan_address):
                call, table = self._calls[request]
                if not call(table[1:]):
                    plan[Plan.FAILED] |= Failure.BY_CHANCE
        except BaseException:
            self._driver.abandon(self.plan_address)
            raise
        return int(plan[1])

    def run_again(self) -> int:
        """Runs one more step, trusting what the last run computed once."""
        self._plan[Plan.RESUME], self._plan[Plan.FAILED] = self._plan[Plan.BODY], 0
        return self.run(1)

    def flush_subnormals(self) -> None:
        """Lets results below the smallest normal float be 0, which spares x86 its slow path."""
        self._plan[Plan.FLUSHES] = 1

    def stay_on_one_thread(self) -> None:
        """Keeps large loops off torch's thread pool."""
        for header in self._tile_headers:
            header[Tiles.PARALLEL_FOR] = 0
        for loop in self._loops.values():
            loop.program.stay_on_one_thread()

    @property
    def committed(self) -> int:
        """How many steps the last run committed, even if it was interrupted."""
        return int(self._plan[Plan.DONE])

    @property
    def fails_for_any_draws(self) -> bool:
        """Whether a check that depends on no draw rejected the last step."""
        return bool(self._plan[Plan.FAILED] & Failure.FOR_ANY_DRAWS)

    def draws(self) -> dict[int, list[Tensor]]:
        """What each random operator gave on the last step, by its position on the tape."""
        return {at: [self._tensor(view) for view in views] for at, views in self._draws.items()}

    def calibrate(self) -> None:
        """Runs a step without committing it, and expects its floats of later steps."""
        end = self._plan[Plan.END]
        self._plan[Plan.END] = self._plan[Plan.COPIES]  # So that the step is not committed.
        try:
            self.run(1)
            for view, expected in self._float_reads:
                expected.copy_(self._tensor(view))
        finally:
            self._plan[Plan.END] = end

    def _tensor(self, view: Value) -> Tensor:
        slot = self._slot_of.get(view.node)
        start = self._fixed_address(view.node) if slot is None else self._slots[slot]
        return tensor_at(start + view.offset * view.dtype.itemsize, view).clone()

    def _make_slots(self, lowered: Lowered, per_step: Collection[Hashable]) -> None:
        self._slot_of: dict[Node, int] = {}
        self._slots_by_source: dict[Hashable, int] = {}
        self._shadows: dict[Hashable, Tensor] = {}
        self._moving: set[Node] = set()
        content: list[int] = []

        def add(node: Node, moving: bool, has_rows: bool) -> int:
            self._slot_of[node] = len(content)
            content.extend([0, has_rows * math.prod(node.shape) * node.dtype.itemsize, 0])
            self._moving.update([node] * moving)
            return self._slot_of[node]

        for source, node in lowered.inputs.items():
            update, has_rows = lowered.updates.get(source), source in per_step
            self._slots_by_source[source] = add(node, has_rows or update is not None, has_rows)
            if update is not None:
                add(update, True, False)
                self._shadows[source] = torch.empty(node.shape, dtype=node.dtype, device="cpu")
        for position, output in enumerate(lowered.outputs):
            self._slots_by_source["output", position] = add(output.node, True, True)
        self._slots = words(content)

    def _write(self, module: Module, stage: Stage) -> list[_Task]:
        first = stage.kernels[0].nodes[0]
        if first.op == "call":
            return [_Task(None, [Address(v.node, v.offset) for v in TorchCall(first).views])]
        return [
            _Task(*write_kernel(module, kernel, stage, self._offsets, self._slot_of))
            for kernel in stage.kernels
        ]

    def _fixed_address(self, node: Node) -> int:
        if node in self._offsets:
            return self._arena.data_ptr() + self._offsets[node]
        return self._constants[node].data_ptr() if node in self._constants else 0

    def _link(self, stages: list[Stage], tasks: list[list[_Task]], once: int) -> None:
        """Lays out the tables, tasks, patches and copies that the driver walks."""
        self._tables: list[object] = []
        self._tile_headers: list[ctypes.Array[ctypes.c_int64]] = []
        self._calls: dict[int, tuple[TorchCall | NativeLoop, ctypes.Array[ctypes.c_int64]]] = {}
        self._loops: dict[Node, NativeLoop] = {}
        patches: dict[bool, list[int]] = {False: [], True: []}
        slots = ctypes.addressof(self._slots)

        def allocate(content: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
            self._tables.append(array := words([*content] or [0]))
            return array

        def link_task(task: _Task, stage: Stage) -> list[int]:
            shifts = [at * (1 if n.op == "iota" else n.dtype.itemsize) for n, at in task.table]
            nodes = [node for node, _ in task.table]
            table = allocate(
                [0, *(self._fixed_address(n) + s for n, s in zip(nodes, shifts, strict=True))]
            )
            start = ctypes.addressof(table) + 8  # The word before it is for a loop's header.
            for entry, (node, shift) in enumerate(zip(nodes, shifts, strict=True)):
                if node in self._slot_of:
                    patch = start + 8 * entry, slots + 8 * self._slot_of[node], shift
                    patches[node in self._moving] += patch
            if task.function is not None:
                return [self._code.address(task.function), start]
            call = TorchCall(node := stage.kernels[0].nodes[0])
            self._calls[start] = call, table
            if call.op is LOOP:
                _, number, length, reverse = call.entry.args
                self._loops[node] = loop = NativeLoop(LoopBody.known[number], Program)
                self._calls[start], table[0] = (loop, table), loop.lay_out(length, reverse)
            return [0 if self._needs_python(stage) else loop_task()[0], start]

        content: list[int] = []
        for stage, stage_tasks in zip(stages, tasks, strict=True):
            linked = [word for task in stage_tasks for word in link_task(task, stage)]
            if stage.tiles > 1:
                first = ctypes.addressof(allocate(linked))
                header = dict.fromkeys(Tiles, 0) | {
                    Tiles.COUNT: stage.tiles,
                    Tiles.PARALLEL_FOR: (stage.is_parallel and parallel_for_address()) or 0,
                    Tiles.FIRST_TASK: first,
                    Tiles.END_OF_TASKS: first + 8 * len(linked),
                }
                self._tile_headers.append(allocate([*header.values()]))
                linked = [self._driver.run_tiles, ctypes.addressof(self._tile_headers[-1])]
            content += linked
        ends = [0, 2 * once, len(content)]
        copies = [
            word
            for source, shadow in self._shadows.items()
            for word in (slots + 8 * self._slots_by_source[source], shadow.nbytes)
        ]
        for section in (patches[False], patches[True], copies):
            content += section
            ends.append(len(content))
        start = ctypes.addressof(allocate(content))
        self._plan = words([0] * Plan.PROLOGUE + [start + 8 * end for end in ends] + [0])
        self.plan_address = ctypes.addressof(self._plan)
