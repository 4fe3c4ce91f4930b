"""Separate modes: which of them get a guide of their own, and how much each weighs."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl.infer.density.modes import separate_modes
from ppl.infer.density.search import Mode, add_correlations
from ppl.infer.density.surface import Array, normals
from ppl.ops.psis import effective_share
from ppl.workflow.density import Density
from ppl.workflow.guide import WhitenedNormal

MAX_MODES = 8
# Gaps in the ELBO beyond which a mode is left out, before and after it has its correlations.
_ROUGH_GAP, _GAP = 20.0, 6.0
_MAX_WEIGHT_SPREAD = 4.0  # Between the quartiles of the log importance weights.
_MAX_OVERLAP = 0.1
_MAX_WEIGHT_ERROR = 0.03


def modes_to_fit(density: Density, modes: list[Mode]) -> list[Mode]:
    """Correlated normals on the modes that matter, the best first.

    It gives only the best if there are too many, or if normals are too rough to weigh them.
    """
    near = [mode for mode in modes if mode.elbo > modes[0].elbo - _ROUGH_GAP]
    found = [add_correlations(density, x) for x in separate_modes(density, near, MAX_MODES + 1)]
    best, *rest = sorted(found, key=lambda mode: -mode.elbo)
    kept = [best, *(mode for mode in rest if mode.elbo > best.elbo - _GAP)]
    can_weigh = 1 < len(kept) <= MAX_MODES and all(_is_near_normal(density, x) for x in kept)
    return kept if can_weigh else [best]


def _is_near_normal(density: Density, mode: Mode) -> bool:
    noise = normals(100, len(mode.loc))
    log_weights = np.sort(density.at(mode.loc + noise @ mode.scale.T)[0] + (noise**2).sum(1) / 2)
    return bool(log_weights[75] < log_weights[25] + _MAX_WEIGHT_SPREAD)


class Mixture(NamedTuple):
    """States of one guide. Each has a *region*: the points at which its normal is the densest."""

    states: list[dict[str, Tensor]]
    weights: list[float]
    is_precise: bool  # Whether the weights are known well enough.
    converged: bool  # Whether all but the first did, whose training the fit records itself.

    def draws_of(self, guide: WhitenedNormal, number: int, count: int) -> tuple[Array, Tensor]:
        with guide.holding(self.states[number]):
            flat, log_density = guide.draw_flat(count)
        return flat.cpu().double().numpy(), log_density.cpu()

    def draw(self, guide: WhitenedNormal, count: int) -> Array:
        counts = self.shares(count)
        parts = [self.draws_of(guide, number, size)[0] for number, size in enumerate(counts)]
        return np.concatenate(parts)[torch.randperm(count, device="cpu").numpy()]

    def shares(self, count: int) -> list[int]:
        """How many of so many draws fall to each mode."""
        return np.diff(np.rint(np.cumsum([0, *self.weights]) * count)).astype(int).tolist()

    def regions(self, positions: Array) -> Array:
        scores = []
        for state in self.states:
            center, basis = (state[name].cpu().double().numpy() for name in ("center", "basis"))
            distances = np.square(np.linalg.solve(basis, (positions - center).T)).sum(0)
            scores.append(distances / 2 + float(state["log_det"]))
        return np.argmin(scores, 0)

    def weighed(self, guide: WhitenedNormal, density: Density) -> "Mixture | None":
        """With each region's mass by importance sampling; None if only one mode is left.

        A guide that has spread into another's region is on no separate mode, and is dropped.
        """
        count, masses, errors = density.affordable(0.15, 1000, 8000), [], []
        for number in range(len(self.states)):
            positions, log_density = self.draws_of(guide, number, count)
            regions = self.regions(positions)
            if (regions != number).mean() > _MAX_OVERLAP:
                twin = max(number, np.bincount(regions[regions != number]).argmax())
                states = [x for other, x in enumerate(self.states) if other != twin]
                return self._replace(states=states).weighed(guide, density) if states[1:] else None
            log_weights = torch.from_numpy(density.at(positions)[0]) - log_density
            log_weights[torch.from_numpy(regions != number)] = -math.inf
            masses.append(log_weights.logsumexp(0))
            errors.append(math.sqrt(1 / max(count * effective_share(log_weights), 1)))
        weights = torch.stack(masses).softmax(0).tolist()
        error = math.hypot(*(e * w * (1 - w) for e, w in zip(errors, weights, strict=True)))
        if not math.isfinite(error):
            return None
        return self._replace(weights=weights, is_precise=error < _MAX_WEIGHT_ERROR)
