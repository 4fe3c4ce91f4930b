"""Tuning the step size by dual averaging (Hoffman and Gelman, 2014)."""

import math

import numpy as np

from ppl.compiler.llvm.builder import Reg
from ppl.infer.mcmc.native.state import NativeState, State

_SHRINKAGE, _DELAY, _FORGETTING = 0.05, 10, 0.75
_LEAST_FRACTION, _MAX_CAUTIOUS_SHARE = 1 / 8, 0.5
_ORDINARY_KURTOSIS, _EXTREME_KURTOSIS = 3.3, 5.0  # A normal distribution's is 3.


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


def cautious_share(gradients: np.ndarray) -> float:
    """The share of transitions that should take smaller steps than the tuned ones.

    Gradients with heavy tails mark narrow regions, such as the neck of a funnel, in which a chain
    with one step size sticks. A step that is chosen blindly leaves the posterior invariant.
    """
    with np.errstate(all="ignore"):
        squares = (gradients - gradients.mean(0)) ** 2
        kurtosis = np.nan_to_num((squares**2).mean(0) / squares.mean(0) ** 2, nan=3.0).mean()
    ends = _ORDINARY_KURTOSIS, _EXTREME_KURTOSIS
    return float(np.interp(kurtosis, ends, (0, _MAX_CAUTIOUS_SHARE)))


def write_step_choice(state: NativeState) -> None:
    """Sets the step of a transition."""
    chance = state.random("uniform") / state.cautious_share
    fraction = (chance * math.log(_LEAST_FRACTION)).exp()
    state.step = state.step_size * (chance < 1).where(fraction, 1)
