"""The leapfrog step, in the two halves that lie on either side of a gradient."""

from ppl.compiler.llvm.builder import F64, Reg
from ppl.infer.mcmc.native.metric import write_stretch
from ppl.infer.mcmc.native.state import LANES, NativeState, Part


def _signed_step(state: NativeState) -> Reg:
    return state.forward.ne(0).where(state.step, -state.step)


def write_refresh(state: NativeState) -> Reg:
    """Draws a momentum for the current point, and gives its energy."""
    function, momentum = state.function, state.part(Part.MOMENTUM)
    with state.each() as i:
        is_real = function.vector(range(LANES)) + i < state.size
        function.store(is_real.where(state.random("normal", LANES), 0), momentum, i)
    return _write_kick(state, state.number(0))  # The metric may have changed the force.


def write_drift(state: NativeState) -> None:
    """Moves the momentum by half a step, and then the position by a whole one."""
    function, read, step = state.function, state.read, _signed_step(state)
    position, momentum, force = map(state.part, (Part.POSITION, Part.MOMENTUM, Part.FORCE))
    velocity, scale, half = state.scratch, state.scale, step * 0.5
    with state.each() as i:
        halfway = read(force, i).fma(half, read(momentum, i))
        function.store(halfway, momentum, i)
        function.store(halfway, velocity, i)
    write_stretch(state, velocity)
    with state.each() as i:
        moved = (read(scale, i) * read(velocity, i)).fma(step, read(position, i))
        function.store(moved, position, i)


def write_kick(state: NativeState) -> Reg:
    """Completes the step once the new gradient is in place, and gives the energy."""
    return _write_kick(state, _signed_step(state) * 0.5)


def _write_kick(state: NativeState, duration: Reg) -> Reg:
    function, read, scale = state.function, state.read, state.scale
    gradient, momentum, force = map(state.part, (Part.GRADIENT, Part.MOMENTUM, Part.FORCE))
    with state.each() as i:
        function.store(read(scale, i) * read(gradient, i), force, i)
    write_stretch(state, force)
    squares = state.zeros()
    with state.each(squares) as i:
        kicked = read(force, i).fma(duration, read(momentum, i))
        function.store(kicked, momentum, i)
        squares.value = kicked.fma(kicked, squares.value)
    scalars = state.part(Part.SCALARS)
    energy = squares.value.fold("add") * 0.5 - function.load(scalars, 0, F64)
    function.store(energy, scalars, 1)
    return energy
