"""Many short Hamiltonian chains that start from a fit's draws.

If the fit is the posterior, the chains keep its means and spreads. If not, they move towards the
true ones, and the move is a lower bound on the error (Wang, Kasprzak and Huggins 2023).
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from ppl.workflow.density import Density
from ppl.workflow.guide import MAX_FULL_RANK
from ppl.workflow.search import Array, normals

_MAX_LEAPS = 10
_TARGET_ACCEPTANCE = 0.8


class Walk(NamedTuple):
    positions: Array  # Shaped (steps, chains, size), without the first steps.
    memory: float  # How much of the start is left at the end: 0 if the chains have mixed.


def walk(density: Density, draws: Array) -> Walk | None:
    """None if the model is undefined at most of ``draws``."""
    size = draws.shape[1]
    budget = density.affordable(0.8, 1500, 24_000 if size < 2000 else 6000)
    chains = min(max(budget // 250, 12), 64)
    center, root = draws.mean(0), _square_root(draws)

    def unwhiten(u: Array) -> Array:
        return center + (u @ root.T if root.ndim == 2 else u * root)

    def evaluate(u: Array) -> tuple[Array, Array]:
        values, slopes = density.at(unwhiten(u))
        return values, slopes[:, :size] @ root if root.ndim == 2 else slopes[:, :size] * root

    offsets = draws[: 2 * chains] - center
    start = np.linalg.solve(root, offsets.T).T if root.ndim == 2 else offsets / root
    values, slopes = evaluate(start)
    usable = np.flatnonzero(values > -math.inf)[:chains]
    if len(usable) < chains:
        return None
    start, values, slopes = start[usable], values[usable], slopes[usable]
    u, step, visited = start, 1.2 * size**-0.25, list[Array]()
    with np.errstate(all="ignore"):
        while budget > 0 and len(visited) < 100:
            leaps = min(math.ceil(1.7 / step), _MAX_LEAPS)
            # Unequal steps keep paths from closing, and let some chains into narrow places.
            steps = step * np.exp(0.3 * normals(chains, 1))
            momentum = normals(chains, size)
            energy = (momentum**2).sum(1) / 2 - values
            new, new_slopes = u, slopes
            for _ in range(leaps):
                momentum = momentum + steps / 2 * new_slopes
                new = new + steps * momentum
                new_values, new_slopes = evaluate(new)
                momentum = momentum + steps / 2 * new_slopes
            gain = np.nan_to_num(energy - (momentum**2).sum(1) / 2 + new_values, nan=-math.inf)
            chance = np.exp(np.minimum(gain, 0))
            taken = torch.rand(chains, dtype=torch.float64, device="cpu").numpy() < chance
            u, slopes = (
                np.where(taken[:, None], new, u),
                np.where(taken[:, None], new_slopes, slopes),
            )
            values = np.where(taken, new_values, values)
            visited.append(u)
            step *= math.exp(2 * (chance.mean() - _TARGET_ACCEPTANCE) / math.sqrt(len(visited)))
            budget -= leaps * chains
    late = np.mean(visited[-len(visited) // 4 :], 0)
    return Walk(unwhiten(np.stack(visited[len(visited) // 3 :])), _memory(start, late))


def _square_root(draws: Array) -> Array:
    """Of the covariance, or of its diagonal if there are too few draws for more."""
    scale = draws.std(0)
    if draws.shape[1] > min(MAX_FULL_RANK, len(draws) // 8):
        return scale
    correlation = np.atleast_2d(np.corrcoef(draws.T)) + 1e-12 * np.eye(len(scale))
    return scale[:, None] * np.linalg.cholesky(correlation)


def _memory(start: Array, end: Array) -> float:
    """The slope of where chains end on where they began, over all directions."""
    start = start - start.mean(0)
    return float((start * end).sum() / (start**2).sum())
