"""Shorthands for tensors with batch dims."""

from torch import Tensor

__all__ = ["lexpand", "rexpand", "rmv", "rvv"]


def lexpand(A: Tensor, *dimensions: int) -> Tensor:
    """Repeats ``A`` along new dims of these sizes on the left, without copying."""
    return A.expand((*dimensions, *A.shape))


def rexpand(A: Tensor, *dimensions: int) -> Tensor:
    """Repeats ``A`` along new dims of these sizes on the right, without copying."""
    return A[(..., *[None] * len(dimensions))].expand((*A.shape, *dimensions))


def rmv(A: Tensor, b: Tensor) -> Tensor:
    """Multiplies a batch of matrices by a batch of vectors."""
    return (A @ b.unsqueeze(-1)).squeeze(-1)


def rvv(a: Tensor, b: Tensor) -> Tensor:
    """The dot products of two batches of vectors."""
    return (a * b).sum(-1)
