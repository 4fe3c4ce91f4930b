"""Helpers for hand-written training loops."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ppl.distributions.validation import (
    enable_validation,
    is_validation_enabled,
    validation_enabled,
)

__all__ = ["enable_validation", "is_validation_enabled", "validation_enabled", "zero_grads"]


def zero_grads(tensors: Iterable[Tensor]) -> None:
    """Sets the gradient of each tensor that has one to zero."""
    for tensor in tensors:
        if tensor.grad is not None:
            tensor.grad = torch.zeros_like(tensor.grad)
