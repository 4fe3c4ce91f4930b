"""A log density as searches use it: at many points, as NumPy arrays, and with its cost counted."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from ppl.infer.density.initialization import InitFn
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.space import FlatSpace
from ppl.infer.density.target import LogDensity, Target, padded_size

Array = np.ndarray

_ENTRIES_AT_ONCE = 2_000_000


def normals(*shape: int) -> Array:
    return torch.randn(shape, dtype=torch.float64, device="cpu").numpy()


def _on_flat(function: Callable[[Params], Tensor], space: FlatSpace, flat: Tensor) -> Tensor:
    return function(space.unflatten(flat))


class Surface:
    """``function`` of tensors like those of ``start``, as a function of one flat vector.

    Gradients are by the position, and then by the entries of the parameters in ``leaves``. No
    other parameter may change while it is in use.

    Its costs are in *nominal seconds*: counts of work, priced at the speed of one typical core. A
    clock would make seeded results depend on the machine's load.
    """

    def __init__(
        self,
        function: Callable[[Params], Tensor],
        start: Params,
        compile: bool = True,
        leaves: Sequence[Tensor] = (),
    ) -> None:
        self.function, self.leaves, self._compiles = function, list(leaves), compile
        self.space = FlatSpace(start)
        self.origin = self.space.flatten(start).numpy()
        self.flat: LogDensity = partial(_on_flat, function, self.space)
        #: The number of entries in all sites, by which an eager gradient is priced.
        self.entries = self.space.size
        #: The nominal seconds that searches have used so far.
        self.spent = 0.0
        #: Is called now and then during long work, as a progress bar needs.
        self.tick: Callable[[int], None] = lambda gradients: None

    @cached_property
    def target(self) -> Target:
        return Target(self.flat, torch.from_numpy(self.origin), self._compiles, self.leaves)

    @cached_property
    def eager_seconds(self) -> float:
        """The cost of a gradient that is not compiled."""
        operators, work = self.target.effort or (200, 20 * self.entries)
        return 1.5e-5 * operators + 1e-9 * work

    @cached_property
    def native_seconds(self) -> float:
        """The cost of a gradient when the sampler asks for it."""
        if self.target.effort is None:
            return self.eager_seconds
        operators, work = self.target.effort
        return 1e-6 + 4e-9 * (operators + self.space.size) + 2e-10 * work

    def affordable(self, seconds: float, least: int, most: int) -> int:
        """How many points cost about so much."""
        return int(min(max(seconds / (1e-5 + self.native_seconds), least), most))

    def at(self, positions: Array) -> tuple[Array, Array]:
        """The log density and gradient at each row; -inf and 0 where the model is undefined."""
        size, extra = self.space.size, sum(leaf.numel() for leaf in self.leaves)
        padded, evaluator = padded_size(size), self.target.evaluators[0]
        points = np.zeros((len(positions), 2 * padded + 1 + extra))
        points[:, :size], first = positions, points.ctypes.data
        with warnings.catch_warnings(action="ignore"):
            for address in range(first, first + points.nbytes, points.strides[0]):
                evaluator.fill(address, False, extra)
        self.spent += 1e-4 + len(positions) * (1e-5 + self.native_seconds)
        self.tick(len(positions))
        undefined = ~np.isfinite(points).all(-1)
        points[undefined] = 0
        points[undefined, 2 * padded] = -math.inf
        slopes = points[:, padded : padded + size], points[:, 2 * padded + 1 :]
        return points[:, 2 * padded], np.concatenate(slopes, 1)

    def batches(self, count: int) -> list[Array]:
        """The numbers below ``count``, in parts for which that many points fit in memory."""
        return np.array_split(np.arange(count), 1 + count * self.space.size // _ENTRIES_AT_ONCE)

    def position_by(self, strategy: InitFn) -> Array | None:
        """The position at which a strategy of the autoguides would start, if there is a model."""
        if not isinstance(self.function, ModelDensity):
            return None
        self.spent += self.eager_seconds
        try:
            return self.space.flatten(self.function.draw_start(strategy)).numpy()
        except (ValueError, RuntimeError):  # A vague prior's draw may overflow.
            return None

    def get_params(self) -> Array:
        parts = (leaf.detach().cpu().double().numpy().ravel() for leaf in self.leaves)
        return np.concatenate([np.zeros(0), *parts])

    def set_params(self, values: Array) -> None:
        if self.leaves:
            pieces = torch.from_numpy(values).split([leaf.numel() for leaf in self.leaves])
            for leaf, piece in zip(self.leaves, pieces, strict=True):
                leaf.detach().copy_(piece.reshape(leaf.shape))
