"""Helpers for hand-written training loops."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ppl.distributions.validation import (
    enable_validation,
    is_validation_enabled,
    validation_enabled,
)

__all__ = [
    "enable_validation",
    "is_validation_enabled",
    "torch_backward",
    "torch_item",
    "validation_enabled",
    "zero_grads",
]


def zero_grads(tensors: Iterable[Tensor]) -> None:
    """Sets the gradient of each tensor that has one to zero."""
    for tensor in tensors:
        if tensor.grad is not None:
            tensor.grad = torch.zeros_like(tensor.grad)


def torch_item(x: Tensor | float) -> float:
    """The number in a tensor of one entry, or ``x`` itself if it is a number."""
    return x.item() if isinstance(x, Tensor) else x


def torch_backward(x: Tensor | float, retain_graph: bool | None = None) -> None:
    """Calls ``x.backward``, unless ``x`` is a number or depends on no parameter."""
    if isinstance(x, Tensor) and x.requires_grad:
        x.backward(retain_graph=retain_graph)
