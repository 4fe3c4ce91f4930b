"""Tuning the step size by dual averaging (Hoffman and Gelman, 2014)."""

import math

from ppl.compiler.native.builder import Reg
from ppl.infer.mcmc.state import NativeState, State

_SHRINKAGE, _DELAY, _FORGETTING = 0.05, 10, 0.75


def restart_averaging(state: State) -> None:
    """Forgets what has been learnt, except for the present step size."""
    state.centre = state.mean_log_step = math.log(state.step_size)
    state.updates = state.shortfall = 0


def write_dual_averaging(state: NativeState, acceptance: Reg) -> None:
    """Moves the step size so that the mean acceptance nears its target."""
    state.updates = updates = state.updates + 1
    miss = state.target - acceptance
    state.shortfall = state.shortfall + (miss - state.shortfall) / (updates + _DELAY)
    step_size = (state.centre - state.shortfall * updates.sqrt() / _SHRINKAGE).exp()
    state.step_size = step_size.max(state.min_step).min(state.max_step)
    weight = (updates.log() * -_FORGETTING).exp()
    state.mean_log_step = weight.fma(
        state.step_size.log() - state.mean_log_step, state.mean_log_step
    )
