"""Hamiltonian transitions as native code, written once for every model.

The sampler is a loop with one gradient in each pass and all of its state in memory. So it can
return to Python at any gradient, to be given one or to let a Ctrl-C through, and carry on.

NUTS is the multinomial sampler of Betancourt (2017), without recursion. Number the points of a
trajectory in the order that they are reached: like the carries of a binary counter, each
trailing 1 in a point's number joins two equally long *spans*, which must not make a U-turn. A
span is its first momentum, its last, and the sum of them all. The trajectory before the latest
doubling is the span at level ``depth``.
"""

import ctypes
import math
from collections.abc import Callable
from functools import cache

from ppl.compiler.llvm.builder import BOOL, F64, I64, Function, Module, Reg, Var
from ppl.compiler.llvm.engine import MachineCode
from ppl.infer.mcmc.native.integrator import write_drift, write_kick, write_refresh
from ppl.infer.mcmc.native.state import NativeState, Part, Stat
from ppl.infer.mcmc.native.step_size import write_dual_averaging, write_step_choice

MAX_ENERGY_ERROR = 1000.0
SPAN_VECTORS = 3


def _span(state: NativeState, level: Reg | int) -> list[Reg]:
    """The vectors of the span that waits at ``level``; at -1, of the one being built."""
    first = state.vector(state.spans, (level + 1) * SPAN_VECTORS)
    return [state.vector(first, index) for index in range(SPAN_VECTORS)]


def _start_span(state: NativeState, level: int) -> None:
    momentum, vectors = state.part(Part.MOMENTUM), _span(state, level)
    with state.each() as i:
        value = state.read(momentum, i)
        for vector in vectors:
            state.function.store(value, vector, i)


def _join(state: NativeState, level: Reg) -> Reg:
    """Puts the span at ``level`` in front of the new one, and says whether they turn.

    Each is also checked with the nearest point of the other, which catches a turn that the
    two ends would hide.
    """
    old, new = _span(state, level), _span(state, -1)
    products = [state.zeros() for _ in range(6)]
    with state.each(*products) as i:
        a_first, a_last, a_sum, b_first, b_last, b_sum = (state.read(x, i) for x in old + new)
        whole, early, late = a_sum + b_sum, a_sum + b_first, a_last + b_sum
        sums = whole, whole, early, early, late, late
        ends = a_first, b_last, a_first, b_first, a_last, b_last
        for product, total, end in zip(products, sums, ends, strict=True):
            product.value = total.fma(end, product.value)
        state.function.store(a_first, new[0], i)
        state.function.store(whole, new[2], i)
    turned = state.number(False, BOOL)
    for product in products:
        turned = turned | (product.value.fold("add") <= 0)
    return turned


def _choose_direction(state: NativeState) -> None:
    """Starts a doubling. To go the other way, the two ends of the trajectory change places."""
    function = state.function
    state.new_log_weight = -math.inf
    with function.when(state.random("uniform") < 0.5):
        state.forward = 1 - state.forward
        state.current, state.other_end = state.other_end, state.current
        first, last, _ = _span(state, state.depth)
        with state.each() as i:
            a, b = state.read(first, i), state.read(last, i)
            function.store(b, first, i)
            function.store(a, last, i)


def _accept(state: NativeState, point: Reg) -> None:
    state.copy(state.sample, point)
    state.moved = 1


def _begin(state: NativeState) -> None:
    function = state.function
    state.copy(state.current, state.sample)
    state.start_energy = write_refresh(state)
    state.copy(state.sample, state.current)
    state.depth, state.forward, state.moved = 0, 1, 0
    state.log_weight, state.acceptance_sum = 0, 0
    state.slice_level = -state.random("uniform").log()  # The largest energy error that passes.
    write_step_choice(state)
    steps = state.trajectory_length / state.step
    steps = state.jitters.ne(0).where(steps * state.random("uniform") + 1, steps + 1e-6)
    state.planned_steps = steps.min(state.max_steps.cast(F64)).max(1)
    with function.when(state.max_depth > 0):
        state.copy(state.other_end, state.current)
        _start_span(state, 0)
        _choose_direction(state)


def _extend_tree(state: NativeState, error: Reg, is_over: Var, is_cut: Var) -> None:
    """Adds the current point to a NUTS trajectory."""
    function = state.function
    in_slice = (error <= state.slice_level).where(0, state.number(-math.inf))
    log_weight = state.slices.ne(0).where(in_slice, -error)
    state.new_log_weight = state.new_log_weight.map("logaddexp", log_weight)
    with function.when(state.random("uniform") < (log_weight - state.new_log_weight).exp()):
        state.copy(state.candidate, state.current)
    _start_span(state, -1)
    level = Var(state.number(0, I64))
    with function.repeat(level, is_over) as again:
        again.value = (state.steps.map("lshr", level.value) & 1).ne(0) & ~is_over.value
        with function.when(again.value, level, is_over):
            with function.when(level.value.eq(state.depth)):
                # The doubling is complete. Favouring its points takes the chain further.
                odds = (state.new_log_weight - state.log_weight).exp()
                with function.when(state.random("uniform") < odds):
                    _accept(state, state.candidate)
                state.log_weight = state.log_weight.map("logaddexp", state.new_log_weight)
            is_over.value, level.value = _join(state, level.value), level.value + 1
    has_doubled = level.value > state.depth
    state.depth = state.depth.max(level.value)
    is_cut.value = ~is_over.value & state.depth.eq(state.max_depth)
    is_over.value = is_over.value | is_cut.value
    with function.when(~is_over.value):
        state.copy(_span(state, level.value)[0], _span(state, -1)[0], SPAN_VECTORS)
        with function.when(has_doubled):
            _choose_direction(state)


def _finish(state: NativeState, acceptance: Reg, diverged: Reg, is_cut: Reg) -> None:
    """Writes the transition into the next row of each table."""
    function, row = state.function, state.done
    scalars = state.vector(state.sample, int(Part.SCALARS))
    stats = {
        Stat.lp: function.load(scalars, 0, F64),
        Stat.energy: function.load(scalars, 1, F64),
        Stat.acceptance_rate: acceptance,
        Stat.step_size: state.step,
        Stat.n_steps: state.steps,
        Stat.tree_depth: state.depth,
        Stat.diverging: diverged,
        Stat.reached_max_treedepth: is_cut & state.step.eq(state.step_size),
        Stat.accepted: state.moved,
    }
    for stat, value in stats.items():
        function.store(value.cast(F64), state.stats, row * len(Stat) + int(stat))
    for table, part in ((state.positions, Part.POSITION), (state.gradients, Part.GRADIENT)):
        with function.when(table.ne(0)):
            state.copy(state.vector(table, row), state.vector(state.sample, int(part)), 1)
    with function.when(state.adapts.ne(0)):
        write_dual_averaging(state, acceptance)
    state.done, state.steps = row + 1, 0


def _absorb_gradient(state: NativeState) -> None:
    function = state.function
    error = write_kick(state) - state.start_energy
    diverged = ~((error < MAX_ENERGY_ERROR) & (error > -math.inf))  # So does NaN.
    error = diverged.where(math.inf, error)
    acceptance = (-error).exp().min(1)
    state.steps, state.acceptance_sum = state.steps + 1, state.acceptance_sum + acceptance
    is_tree, is_over, is_cut = state.max_depth > 0, Var(diverged), Var(state.number(False, BOOL))
    with function.when(is_tree & ~diverged, is_over, is_cut):
        _extend_tree(state, error, is_over, is_cut)
    with function.when(~is_tree & (state.steps >= state.planned_steps), is_over):
        is_over.value = state.number(True, BOOL)
        with function.when(error < state.slice_level):  # Metropolis's test.
            _accept(state, state.current)
    with function.when(is_over.value):
        mean = state.acceptance_sum / state.steps.cast(F64)
        _finish(state, is_tree.where(mean, acceptance), diverged, is_cut.value)


def _write_sampler(module: Module) -> str:
    function = Function(module, [(I64, 1)])
    state = NativeState(function.parameters[0])
    with function.repeat() as again:
        was_waiting = state.waiting.ne(0)
        state.waiting = 0
        with function.when(~was_waiting):
            with function.when(state.steps.eq(0)):
                _begin(state)
            write_drift(state)
            state.waiting, state.budget = 1, state.budget - 1
            with function.when(state.evaluate.ne(0)):
                arguments = [state.handle, state.part(Part.POSITION), state.part(Part.GRADIENT)]
                state.waiting = function.call_address(state.evaluate, arguments).eq(0)
        with function.when(state.waiting.eq(0)):
            _absorb_gradient(state)
        again.value = state.waiting.eq(0) & (state.budget > 0) & (state.done < state.count)
    return module.define(function, state.waiting)


@cache
def _compiled() -> tuple[Callable[[int], int], MachineCode]:
    module = Module()
    name = _write_sampler(module)
    code = MachineCode(str(module))
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(code.address(name)), code


def native_sampler() -> Callable[[int], int]:
    """The function that advances the ``State`` at an address, without the GIL.

    It returns 0 once ``count`` transitions are done or the budget is spent. It returns 1 when
    Python has to fill in the gradient and log density of the current point, and call again.
    """
    return _compiled()[0]
