"""Transforms from a series to its frequencies, which keep volume."""

import copy

import torch
from torch import Tensor
from torch.distributions import Transform

from ppl.distributions import constraints
from ppl.ops.tensor_utils import dct, haar_transform, idct, inverse_haar_transform


class _AlongDim(Transform):
    bijective = True

    def __init__(self, dim: int, option: float, cache_size: int) -> None:
        if dim >= 0:
            raise ValueError(
                f"{type(self).__name__} counts dim from the right, so it is negative; got {dim}."
            )
        super().__init__(cache_size)
        self.dim, self._key = dim, (type(self), dim, option)
        self.domain = self.codomain = constraints.independent(constraints.real, -dim)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _AlongDim) and other._key == self._key

    def __hash__(self) -> int:
        return hash(self._key)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: self.dim])

    def with_cache(self, cache_size: int = 1) -> Transform:
        new = copy.copy(self)
        Transform.__init__(new, cache_size)
        return new


class HaarTransform(_AlongDim):
    """The orthonormal Haar wavelet transform along ``dim``, which ``flip`` reverses first."""

    def __init__(self, dim: int = -1, flip: bool = False, cache_size: int = 0) -> None:
        super().__init__(dim, flip, cache_size)
        self.flip = flip

    def _call(self, x: Tensor) -> Tensor:
        x = x.movedim(self.dim, -1)
        return haar_transform(x.flip(-1) if self.flip else x).movedim(-1, self.dim)

    def _inverse(self, y: Tensor) -> Tensor:
        x = inverse_haar_transform(y.movedim(self.dim, -1))
        return (x.flip(-1) if self.flip else x).movedim(-1, self.dim)


class DiscreteCosineTransform(_AlongDim):
    """The cosine transform along ``dim``, with each frequency weighted by its power ``smooth``.

    So 0 keeps white noise white, and 1 whitens a random walk.
    """

    def __init__(self, dim: int = -1, smooth: float = 0.0, cache_size: int = 0) -> None:
        super().__init__(dim, smooth, cache_size)
        self.smooth = smooth

    def _weights(self, like: Tensor) -> Tensor:
        logs = (
            torch.arange(like.shape[self.dim], dtype=like.dtype, device=like.device) + 0.5
        ).log()
        return (self.smooth * (logs - logs.mean())).exp().view(-1, *[1] * (-1 - self.dim))

    def _call(self, x: Tensor) -> Tensor:
        return dct(x, self.dim) * self._weights(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return idct(y / self._weights(y), self.dim)
