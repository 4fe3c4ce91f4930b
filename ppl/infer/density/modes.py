"""Tells which ends of a search are separate modes, and which of those some draws have missed."""

import itertools
from collections.abc import Iterable

import numpy as np
import torch

from ppl.infer.density.log_density import ModelDensity
from ppl.infer.density.search import Mode, are_apart
from ppl.infer.density.surface import Array, Surface, normals

#: A mode whose ELBO is lower than another's by more than this has too little weight to matter.
NEGLIGIBLE_GAP = 4.0
_NEAREST_DRAWS = 5


def spread_of(mode: Mode) -> Array:
    return mode.scale if mode.scale.ndim == 1 else np.linalg.norm(mode.scale, axis=1)


def differing_site(surface: Surface, mode: Mode, position: Array) -> str:
    """The site at which a position is furthest from a mode."""
    owners = [name for name, shape in surface.space.shapes.items() for _ in range(shape.numel())]
    return owners[(np.abs(mode.loc - position) / spread_of(mode)).argmax()]


def is_relabelling(surface: Surface, mode: Mode, other: Mode) -> bool:
    """Whether two modes of a mixture hold the same values in another order.

    A factor may hide a mixture that was summed by hand.
    """
    density = surface.function
    if not (isinstance(density, ModelDensity) and (density.is_mixture or density.has_factor)):
        return False
    around = mode.loc + spread_of(mode) * normals(30, len(mode.loc))
    points = torch.from_numpy(np.concatenate([around, other.loc[None]]))
    moved = []
    for value in density.constrain(surface.space.unflatten(points)).values():
        rows = value.reshape(len(points), -1).cpu().double()
        if not _is_typical(rows):  # A swap turns the one weight p of two components into 1 - p.
            is_weight = rows.shape[1] == 1 and bool(((rows > 0) & (rows < 1)).all())
            moved.append(rows.minimum(1 - rows) if is_weight else rows)
    if sum(rows.shape[1] for rows in moved) < 2:
        return False
    return _is_typical(torch.cat(moved, 1).sort().values)


def _is_typical(rows: torch.Tensor) -> bool:
    """Whether the last row lies among the others."""
    return bool(((rows[-1] - rows[:-1].mean(0)).abs() <= 3 * rows[:-1].std(0) + 1e-6).all())


def separate_modes(surface: Surface, modes: Iterable[Mode], most: int) -> list[Mode]:
    """The first ``most`` that a valley, and more than their labels, parts from all before them."""
    kept: list[Mode] = []

    def is_new(mode: Mode) -> bool:
        return all(are_apart(surface, x.loc, mode.loc) for x in kept) and not any(
            is_relabelling(surface, x, mode) for x in kept
        )

    for mode in itertools.islice(filter(is_new, modes), most):
        kept.append(mode)
    return kept


def is_visited(surface: Surface, mode: Mode, positions: Array) -> bool:
    """Whether some draws lie on the mode's side of any valley."""
    distances = np.square((positions - mode.loc) / spread_of(mode)).sum(1)
    nearest = positions[np.argsort(distances)[:_NEAREST_DRAWS]]
    return not all(are_apart(surface, position, mode.loc) for position in nearest)


def missed_modes(surface: Surface, modes: list[Mode], positions: Array) -> tuple[list[Mode], bool]:
    """The modes of some weight that no draw has visited, and whether others are relabellings."""
    visited: list[Mode] = []
    missed: list[Mode] = []
    for mode in modes:
        if visited and mode.elbo < visited[0].elbo - NEGLIGIBLE_GAP:
            break
        (visited if is_visited(surface, mode, positions) else missed).append(mode)
    if not missed:
        return [], False
    # The draws may be in a labelling that no search has reached.
    here = Mode(0.0, positions.mean(0), positions.std(0), np.zeros(0))
    real = [x for x in missed if not any(is_relabelling(surface, y, x) for y in [*visited, here])]
    return real, len(real) < len(missed)
