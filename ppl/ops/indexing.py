"""Indexing that broadcasts, for code that must work with and without enumeration dims."""

from types import EllipsisType

import torch
from torch import Tensor

__all__ = ["Vindex", "vindex"]

Key = Tensor | int | slice | EllipsisType


def vindex(tensor: Tensor, args: Key | tuple[Key, ...]) -> Tensor:
    """Indexes the event dims of ``tensor`` with integer tensors that broadcast together.

    Each key is an integer, an integer tensor or ``:``. A leading ``...`` stands for batch dims
    of ``tensor``, which broadcast with the index tensors. The result has the joint batch shape
    on the left and the dims of the ``:`` keys on the right.
    """
    keys = args if isinstance(args, tuple) else (args,)
    if not any(isinstance(key, Tensor) and key.dim() for key in keys):
        return tensor[args]
    batched = keys[0] is Ellipsis
    keys = keys[batched:]
    for key in keys:
        if key is Ellipsis or (isinstance(key, slice) and key != slice(None)):
            raise NotImplementedError(
                f"Vindex takes '...' only in front, and no slice but ':'; found {key!r}. "
                "Slice the tensor first."
            )
        if isinstance(key, Tensor) and (key.dtype == torch.bool or key.is_floating_point()):
            raise TypeError(f"Vindex needs integer indices, not {key.dtype}. Use .long().")
    if len(keys) > tensor.dim():
        raise IndexError(f"Vindex got {len(keys)} indices for shape {tuple(tensor.shape)}.")

    batch_rank = tensor.dim() - len(keys) if batched else 0
    indices: list[Key] = [
        torch.arange(size, device=tensor.device).view(size, *[1] * (batch_rank - dim - 1))
        for dim, size in enumerate(tensor.shape[:batch_rank])
    ]
    indexed_dims = list(range(batch_rank))
    for dim, key in enumerate(keys, batch_rank):
        if not isinstance(key, slice):
            indices.append(key)
            indexed_dims.append(dim)
    # With the indexed dims side by side in front, torch puts their joint shape in front too.
    return tensor.movedim(indexed_dims, list(range(len(indices))))[tuple(indices)]


class Vindex:
    """``Vindex(x)[..., i, j, :]`` is :func:`vindex` in subscript notation."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getitem__(self, args: Key | tuple[Key, ...]) -> Tensor:
        return vindex(self._tensor, args)
