"""Named tensors as one flat float64 vector."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import torch
from torch import Tensor

LANES = 8  # Native code reads flat vectors this many entries at a time, so they are padded.


class FlatSpace:
    """Lays out tensors like those of ``example`` one after another, on the CPU."""

    def __init__(self, example: Mapping[str, Tensor]) -> None:
        self.shapes = {name: value.shape for name, value in example.items()}
        self._kinds = [(value.device, value.dtype) for value in example.values()]
        self._sizes = [math.prod(shape) for shape in self.shapes.values()]
        self.size, self.dtype = sum(self._sizes), self._kinds[0][1]

    def flatten(self, values: Mapping[str, Tensor]) -> Tensor:
        parts = [values[name].detach().to("cpu", torch.float64) for name in self.shapes]
        return torch.cat([part.reshape(-1) for part in parts])

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Splits the last dim of ``flat``, and gives each part its own shape, dtype and device."""
        parts = flat.split(self._sizes, -1)
        return {
            name: part.to(*kind).reshape(flat.shape[:-1] + shape)
            for (name, shape), kind, part in zip(
                self.shapes.items(), self._kinds, parts, strict=True
            )
        }

    def indices(self, names: Iterable[str]) -> np.ndarray:
        """Where the entries of the named tensors lie."""
        parts = np.split(np.arange(self.size), np.cumsum(self._sizes)[:-1])
        by_name = dict(zip(self.shapes, parts, strict=True))
        return np.concatenate([by_name[name] for name in names])
