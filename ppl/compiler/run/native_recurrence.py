"""A recurrence whose step is recorded once, and run as a native loop, forwards and backwards.

The step is recorded at each call, so it is never stale. Only building its program is cached.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl import settings
from ppl.compiler.cpu.program import Program
from ppl.compiler.cpu.repeat import LIBRARY, LOOP, LoopBody, NativeLoop, Role
from ppl.compiler.errors import CompileError
from ppl.compiler.ir.tape import Tape
from ppl.compiler.record.recorder import Recorder
from ppl.compiler.run.self_check import require_working_compiler
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import (
    dispatch_modes,
    has_other_derivatives,
    is_plain,
    modes_set_aside,
    traits,
    tree_map_only,
    without_dispatch_modes,
)
from ppl.ops.batching import index_without_reading
from ppl.ops.dependence import graph_leaves
from ppl.ops.provenance import tensors_in

Tensors = list[Tensor]
#: From the carries and one row of each input to the next carries, followed by any other results.
Step = Callable[[Tensors, Tensors], Tensors]

_SMALL = 1024  # Gradients of so few entries are added up in float64.


def in_python(step: Step, carries: Tensors, rows: Tensors, length: int, reverse: bool) -> Tensors:
    """The meaning of a recurrence: each carry's ``length + 1`` values, and the other results."""
    count, order = len(carries), -1 if reverse else 1
    columns, results = [x.unbind() for x in rows], []
    first = carries
    for t in range(length)[::order]:
        results.append(step([x.clone() for x in carries], [column[t] for column in columns]))
        carries = results[-1][:count]
    each = [[*first[i : i + 1], *steps] for i, steps in enumerate(zip(*results, strict=True))]
    return [torch.stack(steps[::order]) for steps in each]


class _Closure(TorchFunctionMode):
    """Puts a stand-in for each tensor that a step reads from outside, which cuts its history."""

    def __init__(self, own: Sequence[Tensor], stand_in: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._own, self._make = {id(x): x for x in own}, stand_in
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def inside(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._own:
            return tensor
        if id(tensor) not in self.pairs:
            with without_dispatch_modes():
                self.pairs[id(tensor)] = tensor, (stand_in := self._make(tensor))
                self._own[id(stand_in)] = stand_in
        return self.pairs[id(tensor)][1]

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if any(id(x) not in self._own for x in tensors_in([args, kwargs])):
            args, kwargs = tree_map_only(Tensor, self.inside, (args, kwargs))
        func = index_without_reading if func is Tensor.__getitem__ else func
        result = func(*args, **(kwargs or {}))
        self._own.update((id(x), x) for x in tensors_in(result))
        return result


def _buffer(tensor: Tensor, is_trained: bool | None = None) -> Tensor:
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    return copy.requires_grad_(tensor.requires_grad if is_trained is None else is_trained)


class _Recorded(NamedTuple):
    """A step's two loops. Its inputs are the carries, the rows, and then ``captured``."""

    forward: LoopBody
    backward: LoopBody | None
    captured: Tensors
    is_random: bool
    trained: list[int]  # The inputs that get a gradient.
    scored: list[int]  # The outputs that take one.


def _record(step: Step, carries: Tensors, rows: Tensors) -> _Recorded:
    has_grad, count = torch.is_grad_enabled(), len(carries)
    inputs = [_buffer(x, has_grad and x.is_floating_point()) for x in carries]
    inputs += [_buffer(x[0]) for x in rows]
    recorder, closure = Recorder(Snapshot([])), _Closure(inputs, _buffer)
    trained, scored, taped = list[int](), list[int](), 0
    passed, seeds, sums = Tensors(), Tensors(), Tensors()

    def both_ways() -> tuple[Tensors, Tensors]:
        nonlocal taped
        with closure:
            results = [x.contiguous() for x in step(inputs[:count], inputs[count:])]
        taped, first_fixed = len(recorder.tape.entries), len(inputs)
        inputs.extend(stand_in for _, stand_in in closure.pairs.values())
        if not (has_grad and any(x.requires_grad for x in (*carries, *inputs[count:]))):
            return [x.detach() for x in results], []
        if not {*map(id, graph_leaves(*results))} <= {*map(id, inputs)}:
            raise CompileError("a gradient leaves the step by a way that ppl cannot follow")
        trained.extend(i for i, x in enumerate(inputs) if x.requires_grad)
        scored.extend(
            i for i, x in enumerate(results) if x.requires_grad or (i < count and i in trained)
        )
        with without_dispatch_modes():
            seeds.extend(torch.zeros_like(results[i]) for i in scored)
            passed.extend(torch.zeros_like(results[i]) for i in scored if i < count)
            sums.extend(_zero_sum(inputs[i]) for i in trained if i >= first_fixed)
        # A carry's gradient comes from the next step, and from those who read its history.
        whole = [*map(torch.add, passed, seeds), *seeds[len(passed) :]]
        live = [
            (results[i], x) for i, x in zip(scored, whole, strict=True) if results[i].requires_grad
        ]
        wanted = [inputs[i] for i in trained]
        grads = _grads(live, wanted)
        by_input = dict(zip(trained, grads, strict=True))
        totals = [
            x + by_input[i]
            for x, i in zip(sums, (i for i in trained if i >= first_fixed), strict=True)
        ]
        of_rows = [by_input[i] for i in trained if count <= i < first_fixed]
        back = [*(by_input[i] for i in trained if i < count), *totals, *of_rows]
        return [x.detach() for x in results], [x.contiguous() for x in back]

    results, back = recorder.run(both_ways)
    tape = recorder.tape
    is_random = any(x.op is not None and traits(x.op).is_random for x in tape.entries)
    if recorder.refusal or any(x.written or not x.size for x in tape.storages if x.source):
        raise CompileError(recorder.refusal or "the step writes to a tensor from outside")
    if any(not x.numel() for x in (*inputs, *results)):
        raise CompileError("a tensor is empty")
    if is_random and any(x.op is None for x in tape.entries):  # Drawing again would be biased.
        raise CompileError("the step may branch on a random value")

    def body(end: int, outputs: list[Any], sources: list[tuple[Tensor, Role]]) -> LoopBody:
        places: dict[Any, int] = {id(x.untyped_storage()): i for i, (x, _) in enumerate(sources)}
        known = places.keys() | {id(x.untyped_storage()) for x in (*passed, *seeds, *sums)}
        if any(x.source is not None and x.source not in known for x in tape.storages):
            raise CompileError("the step reads a tensor by a way that ppl cannot follow")
        storages = [replace(x, source=places.get(x.source), trainable=False) for x in tape.storages]
        roles = [role for _, role in sources] + [Role.KEYS] * is_random
        return _kept(LoopBody(Tape(tape.entries[:end], storages, outputs), roles))

    roles = [Role.HISTORY] * count + [Role.ROWS] * len(rows) + [Role.FIXED] * len(closure.pairs)
    forward = body(taped, tape.outputs[: len(results)], [*zip(inputs, roles, strict=True)])
    backward = None
    if back:
        sources = [(x, Role.CARRIED) for x in (*passed, *sums)] + [(x, Role.ROWS) for x in seeds]
        sources += [
            (x, Role.FIXED if role is Role.FIXED else Role.ROWS)
            for x, role in zip(inputs, roles, strict=True)
        ]
        backward = body(len(tape.entries), tape.outputs[len(results) :], sources)
    captured = [tensor for tensor, _ in closure.pairs.values()]
    return _Recorded(forward, backward, captured, is_random, trained, scored)


def _grads(
    seeded: Sequence[tuple[Tensor, Tensor]], inputs: Tensors, again: bool = False
) -> Sequence[Tensor]:
    if not seeded:
        return [torch.zeros_like(x) for x in inputs]
    outputs, seeds = zip(*seeded, strict=True)
    return torch.autograd.grad(outputs, inputs, seeds, create_graph=again, materialize_grads=True)


def _zero_sum(like: Tensor) -> Tensor:
    return torch.zeros_like(like, dtype=torch.float64 if like.numel() <= _SMALL else like.dtype)


def _kept(body: LoopBody) -> LoopBody:
    """The one body that equals this, with a program. Building that may raise."""
    body = LoopBody.known.setdefault(body.number, body)
    _runner(body)
    return body


@lru_cache(maxsize=32)
def _runner(body: LoopBody) -> tuple[NativeLoop, threading.Lock]:
    return NativeLoop(body, Program), threading.Lock()


def _run_loop(inputs: Tensors, number: int, length: int, reverse: bool) -> Tensors:
    loop, lock = _runner(LoopBody.known[number])
    results = loop.body.new_results(length)
    with lock:
        loop.lay_out(length, reverse)
        loop([x.data_ptr() for x in (*inputs, *results)])
    return results


LIBRARY.impl("loop", _run_loop, "CompositeExplicitAutograd")


class _Job(NamedTuple):
    step: Step
    recorded: _Recorded
    length: int
    reverse: bool

    def count(self, role: Role) -> int:
        return self.recorded.forward.roles.count(role)


class _Loop(torch.autograd.Function):
    """The results of the forward loop, and then its flag."""

    @staticmethod
    def forward(ctx: Any, job: _Job, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = LOOP(inputs, job.recorded.forward.number, job.length, job.reverse)
        ctx.job, count = job, job.count(Role.HISTORY)
        ctx.save_for_backward(*inputs, *results[:count])
        ctx.mark_non_differentiable(
            *(x for i, x in enumerate(results) if i not in job.recorded.scored)
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        job, count = ctx.job, ctx.job.count(Role.HISTORY)
        recorded, saved = job.recorded, ctx.saved_tensors
        inputs, histories = saved[: len(saved) - count], saved[len(saved) - count :]
        first_fixed = count + job.count(Role.ROWS)
        if torch.is_grad_enabled():
            found = _differentiable_grads(job, inputs, grads)
        else:
            # Row t of a history belongs to the result of step t, or forwards to that of step t - 1.
            before, after = (
                (slice(1, None), slice(-1)) if job.reverse else (slice(-1), slice(1, None))
            )
            carried = [i for i in recorded.scored if i < count]
            fixed = [i for i in recorded.trained if i >= first_fixed]
            starts = [
                *(torch.zeros_like(inputs[i]) for i in carried),
                *(_zero_sum(inputs[i]) for i in fixed),
            ]
            seeds = [grads[i][after] if i < count else grads[i] for i in recorded.scored]
            sources = [*starts, *seeds, *(x[before] for x in histories), *inputs[count:]]
            *results, _ = LOOP(
                [x.contiguous() for x in sources],
                recorded.backward.number,
                job.length,
                not job.reverse,
            )
            ends = [x[job.length % 2] for x in results[: len(starts)]]
            found = {
                i: x + grads[i][-1 if job.reverse else 0]
                for i, x in zip(carried, ends, strict=False)
            }
            found |= {
                i: x.to(inputs[i].dtype) for i, x in zip(fixed, ends[len(carried) :], strict=True)
            }
            found |= zip(
                (i for i in recorded.trained if i not in found), results[len(starts) :], strict=True
            )
        return None, *(found.get(i) for i in range(len(inputs)))


def _differentiable_grads(
    job: _Job, inputs: Sequence[Tensor], grads: Sequence[Tensor]
) -> dict[int, Tensor]:
    """For second derivatives, the recurrence runs again in Python."""
    count, first_fixed = job.count(Role.HISTORY), job.count(Role.HISTORY) + job.count(Role.ROWS)
    own = [x.view_as(x) for x in inputs]
    stand_ins = dict(zip(map(id, job.recorded.captured), own[first_fixed:], strict=False))
    if job.recorded.is_random:
        raise NotImplementedError(_SECOND_DERIVATIVES)

    def stand_in(tensor: Tensor) -> Tensor:
        if id(tensor) not in stand_ins:
            raise NotImplementedError(_SECOND_DERIVATIVES)
        return stand_ins[id(tensor)]

    def step(carries: Tensors, rows: Tensors) -> Tensors:
        with _Closure([*carries, *rows], stand_in):
            return [x.contiguous() for x in job.step(carries, rows)]

    results = in_python(step, own[:count], own[count:first_fixed], job.length, job.reverse)
    wanted = [i for i, x in enumerate(own) if x.requires_grad]
    seeded = [(x, seed) for x, seed in zip(results, grads, strict=False) if x.requires_grad]
    return dict(zip(wanted, _grads(seeded, [own[i] for i in wanted], again=True), strict=True))


_SECOND_DERIVATIVES = (
    "A native scan has no second derivatives if its body draws, or if a variable that its body "
    "reads has been assigned since. Run it under ppl.settings.context(compile=False)."
)


def natively(
    step: Step, carries: Tensors, rows: Tensors, length: int, reverse: bool
) -> Tensors | None:
    """What :func:`in_python` gives, or None if native code cannot be shown to give the same."""
    if (
        has_other_derivatives()
        or settings.compile_choice() is False
        or torch.is_autocast_enabled("cpu")
        or not all(isinstance(mode, Recorder) for mode in dispatch_modes())
        or not all(x.is_cpu and is_plain(x) for x in (*carries, *rows))
    ):
        return None
    with modes_set_aside(), torch.random.fork_rng(devices=[]):
        try:
            require_working_compiler()
            recorded = _record(step, carries, rows)
        except Exception:  # If the fault is the step's, the loop in Python will meet it again.
            return None
    inputs = [x.contiguous() for x in (*carries, *rows, *recorded.captured)]
    if recorded.is_random:
        inputs.append((torch.rand(length, dtype=torch.float64, device="cpu") * 2.0**62).long())
    *results, has_passed = _Loop.apply(_Job(step, recorded, length, reverse), *inputs)
    return results if has_passed else None
