"""Many short Hamiltonian chains that start from a fit's draws.

If the fit is the posterior, the chains keep its means and spreads. If not, they move towards the
true ones, and the move is a lower bound on the error (Wang, Kasprzak and Huggins 2023).
"""

import math
from typing import NamedTuple

import numpy as np

from ppl.infer.density.search import MAX_FULL_RANK
from ppl.infer.density.surface import Array
from ppl.infer.mcmc.chain import Chain, Tuning, draw_key
from ppl.infer.mcmc.native.metric import Metric
from ppl.infer.mcmc.native.state import Stat
from ppl.workflow.density import Density

_MAX_LEAPS = 10
_TUNING_STEPS, _MAX_LENGTH = 60, 100


class Walk(NamedTuple):
    positions: Array  # Shaped (steps, chains, size), without the first steps.
    memory: float  # How much of the start is left at the end: 0 if the chains have mixed.
    step_size: float


def walk(density: Density, draws: Array, effort: int = 1) -> Walk | None:
    """None if the model is undefined at most of ``draws``."""
    size = draws.shape[1]
    budget = effort * density.affordable(0.8, 1500, 24_000 if size < 2000 else 6000)
    count = min(max(budget // 250, 12), 64 * effort, len(draws) // 2)
    starts = draws[: 2 * count][density.at(draws[: 2 * count])[0] > -math.inf][:count]
    if len(starts) < count:
        return None
    metric = metric_of(draws)
    tuning = Tuning(
        step_size=1.2 * size**-0.25,
        adapt_step_size=True,
        adapt_metric=False,
        target=0.8,
        trajectory_length=math.pi,  # On average, a draw of a normal then forgets the last.
        max_steps=_MAX_LEAPS,
        jitters=True,
        metric=metric,
        cautious_share=0.15,  # Smaller steps let some chains into narrow places.
    )
    # One sampler serves all chains in turn. It tunes its step by a transition from each start.
    chain = Chain(tuning, draw_key(), starts[0], _TUNING_STEPS, count * _MAX_LENGTH)

    def walk_from(start: Array, length: int) -> None:
        chain.move_to(start)
        chain.advance(density.target.evaluators[0], math.inf, chain.done + length)
        density.tick(length * _MAX_LEAPS // 2)

    for step in range(_TUNING_STEPS):
        walk_from(starts[step % count], 1)
    leaps = chain.stats[_TUNING_STEPS // 2 : _TUNING_STEPS, Stat.n_steps].mean()
    length = min(math.ceil(budget / (count * leaps)), _MAX_LENGTH)
    for start in starts:
        walk_from(start, length)
    visited = chain.draws.reshape(count, length, size).swapaxes(0, 1)
    first, late = (metric.whiten(x) for x in (starts, visited[-length // 4 :].mean(0)))
    return Walk(visited[length // 3 :], _memory(first, late), chain.step_size)


def metric_of(draws: Array, least_stretch: float = 1.0) -> Metric:
    """The draws' covariance, or its diagonal if there are too few for more."""
    scale = draws.std(0)
    if draws.shape[1] > min(MAX_FULL_RANK, len(draws) // 8):
        return Metric.diagonal(scale)
    variances, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(draws.T)))
    stretches = np.sqrt(variances.clip(1e-12))
    matters = np.maximum(stretches, 1 / stretches) >= least_stretch
    return Metric(scale, axes.T[matters], stretches[matters])


def _memory(start: Array, end: Array) -> float:
    """The slope of where chains end on where they began, over all directions."""
    start = start - start.mean(0)
    return float((start * end).sum() / (start**2).sum())
