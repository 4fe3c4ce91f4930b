"""The metric: the linear map under which the posterior should look like a standard normal.

The inverse mass matrix is ``L @ L.T``, with ``L = diag(scale) @ (I + U.T @ diag(stretch - 1) @
U)`` and orthonormal directions in the rows of ``U``. No rows make it diagonal, and a full set
dense. Momenta are kept whitened, as ``L.T @ p``, so the trajectory never meets the metric.
"""

from typing import NamedTuple

import numpy as np

from ppl.compiler.llvm.builder import F64, Reg
from ppl.infer.mcmc.native.state import NativeState


class Metric(NamedTuple):
    scale: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray

    @classmethod
    def diagonal(cls, scale: np.ndarray) -> "Metric":
        return cls(scale, np.empty((0, len(scale))), np.empty(0))

    def whiten(self, positions: np.ndarray) -> np.ndarray:
        """Applies the inverse of ``L`` to each row."""
        scaled = positions / self.scale
        return scaled + (scaled @ self.directions.T * (1 / self.stretches - 1)) @ self.directions

    def inverse_mass(self, indices: np.ndarray, dense: bool) -> np.ndarray:
        """One block of the inverse mass matrix, or only its diagonal."""
        scale, rows = self.scale[indices], self.directions[:, indices]
        excess = self.stretches**2 - 1
        if not dense:
            return scale**2 * (1 + excess @ rows**2)
        return np.outer(scale, scale) * (np.eye(len(scale)) + (rows.T * excess) @ rows)


def write_stretch(state: NativeState, vector: Reg) -> None:
    """Stretches ``vector`` in place. The directions are orthogonal, so they can take turns."""
    function = state.function
    with function.when(state.rank > 0), function.count(0, state.rank) as row:
        direction, total = state.vector(state.directions, row), state.zeros()
        with state.each(total) as i:
            total.value = state.read(direction, i).fma(state.read(vector, i), total.value)
        shift = total.value.fold("add") * (function.load(state.stretches, row, F64) - 1)
        with state.each() as i:
            function.store(state.read(direction, i).fma(shift, state.read(vector, i)), vector, i)
