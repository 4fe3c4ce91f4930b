"""The density that MCMC samples, as ``ppl.fit`` uses it: at many points, as NumPy arrays."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ppl.infer.density.initialization import InitFn
from ppl.infer.density.log_density import ModelDensity
from ppl.infer.density.space import FlatSpace
from ppl.infer.density.start import is_repeatable
from ppl.infer.density.target import Target, padded_size
from ppl.workflow.problem import Problem


class Density:
    """The log density on all the data. Its flat vector is that of every joint autoguide.

    Gradients are by the position, and then by the entries of the parameters in ``leaves``. No
    other parameter may change while it is in use.
    """

    def __init__(self, problem: Problem, leaves: Sequence[Tensor] = ()) -> None:
        self.problem, self.leaves = problem, list(leaves)
        whole = problem.on_all_rows(problem.model)
        self.model = model = ModelDensity(whole, problem.args, problem.kwargs, method="ppl.fit")
        start = model.draw_start(problem.start)
        model.find_unused(start)
        self.space = space = FlatSpace(start)
        self.origin = space.flatten(start).numpy()
        self.is_random = not is_repeatable(model, start)
        self._target = Target(
            lambda flat: model(space.unflatten(flat)),
            space.flatten(start),
            not self.is_random,
            leaves,
        )
        (self.evaluator,) = self._target.evaluators

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """How many points take about so long. It counts work, as a clock would spoil seeding."""
        work = self._target.work
        each = 3e-3 + 2e-8 * self.problem.structure.size() if work is None else 1e-5 + 2e-10 * work
        return int(min(max(seconds / each, least), most))

    def at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and gradient at each row; -inf and 0 where the model is undefined."""
        size, extra = self.space.size, sum(leaf.numel() for leaf in self.leaves)
        padded = padded_size(size)
        points = np.zeros((len(positions), 2 * padded + 1 + extra))
        points[:, :size], first = positions, points.ctypes.data
        with warnings.catch_warnings(action="ignore"):
            for address in range(first, first + points.nbytes, points.strides[0]):
                self.evaluator.fill(address, False, extra)
        undefined = ~np.isfinite(points).all(-1)
        points[undefined] = 0
        points[undefined, 2 * padded] = -math.inf
        slopes = points[:, padded : padded + size], points[:, 2 * padded + 1 :]
        return points[:, 2 * padded], np.concatenate(slopes, 1)

    def sites_at(self, positions: np.ndarray) -> dict[str, Tensor]:
        """The values of the latent sites at each row."""
        return self.model.constrain(self.space.unflatten(torch.from_numpy(positions)))

    def position_by(self, strategy: InitFn) -> np.ndarray:
        """The position at which a strategy of the autoguides would start."""
        try:
            return self.space.flatten(self.model.draw_start(strategy)).numpy()
        except (ValueError, RuntimeError):  # A vague prior's draw may overflow.
            return self.origin

    def get_params(self) -> np.ndarray:
        parts = (leaf.detach().cpu().double().numpy().ravel() for leaf in self.leaves)
        return np.concatenate([np.zeros(0), *parts])

    def set_params(self, values: np.ndarray) -> None:
        if self.leaves:
            pieces = torch.from_numpy(values).split([leaf.numel() for leaf in self.leaves])
            for leaf, piece in zip(self.leaves, pieces, strict=True):
                leaf.detach().copy_(piece.reshape(leaf.shape))
