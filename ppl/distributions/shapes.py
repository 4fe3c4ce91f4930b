"""Shape arithmetic."""

from collections.abc import Sequence

import torch
from torch import Tensor


def broadcast_shape(*shapes: Sequence[int], strict: bool = False) -> torch.Size:
    """Returns the shape that ``shapes`` broadcast to, or raises ``ValueError``.

    With ``strict``, a missing dim may be added but a dim of size 1 may not grow.
    """
    result: list[int] = []
    for shape in shapes:
        result[:0] = shape[: max(len(shape) - len(result), 0)]
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size == result[dim]:
                continue
            if strict or (size != 1 and result[dim] != 1):
                listed = " vs ".join(str(tuple(each)) for each in shapes)
                raise ValueError(f"shape mismatch: cannot broadcast {listed}")
            if size != 1:
                result[dim] = size
    return torch.Size(result)


def _count_dims(value: Tensor, dim: float) -> int:
    return int(min(dim, value.dim()) if dim >= 0 else max(value.dim() + dim, 0))


def sum_rightmost(value: Tensor, dim: float) -> Tensor:
    """Sums the last ``dim`` dims, or if ``dim`` is negative all but the first ``-dim``.

    A number is returned as it is.
    """
    count = _count_dims(value, dim) if isinstance(value, Tensor) else 0
    return value.sum(tuple(range(-count, 0))) if count else value


def sum_leftmost(value: Tensor, dim: float) -> Tensor:
    """Sums the first ``dim`` dims, or if ``dim`` is negative all but the last ``-dim``.

    A number is returned as it is.
    """
    count = _count_dims(value, dim) if isinstance(value, Tensor) else 0
    return value.sum(tuple(range(count))) if count else value


def drop_rightmost(shape: torch.Size, count: int) -> torch.Size:
    """Returns ``shape`` without its last ``count`` dims; ``count`` may be zero."""
    return shape[: max(len(shape) - count, 0)]


def pad_rightmost(value: Tensor, count: int) -> Tensor:
    """Appends ``count`` dims of size 1, which aligns a batch-shaped tensor with values."""
    return value.reshape(value.shape + (1,) * count) if count else value
