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
        self.size = sum(self._sizes)
        self.dtype = self._kinds[0][1] if example else torch.get_default_dtype()

    def flatten(self, values: Mapping[str, Tensor], lead: tuple[int, ...] = ()) -> Tensor:
        """Joins the tensors along a last dim, after any ``lead`` dims that they share."""
        parts = [
            values[name].detach().cpu().double().reshape(*lead, size)
            for name, size in zip(self.shapes, self._sizes, strict=True)
        ]
        return torch.cat([torch.zeros(*lead, 0, dtype=torch.float64, device="cpu"), *parts], -1)

    def unflatten(self, flat: Tensor) -> dict[str, Tensor]:
        """Splits the last dim of ``flat``, and gives each part its own shape, dtype and device."""
        parts = flat.split(self._sizes, -1) if self._sizes else ()
        return {
            name: part.to(kind[1]).to(kind[0]).reshape(flat.shape[:-1] + shape)
            for (name, shape), kind, part in zip(
                self.shapes.items(), self._kinds, parts, strict=True
            )
        }

    def indices(self, names: Iterable[str]) -> np.ndarray:
        """Where the entries of the named tensors lie."""
        parts = np.split(np.arange(self.size), np.cumsum(self._sizes)[:-1])
        by_name = dict(zip(self.shapes, parts, strict=True))
        return np.concatenate([by_name[name] for name in names])
