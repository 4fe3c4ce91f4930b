"""Reads the gradients that a hand-written loop leaves on its parameters."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.params import get_param_store
from ppl.util import user_stacklevel


def grad_or_zeros(param: Tensor) -> Tensor:
    """The gradient of ``param``, where having none counts as zero."""
    return torch.zeros_like(param) if param.grad is None else param.grad


def all_finite(params: Sequence[Tensor], grads: Sequence[Tensor]) -> bool:
    """Whether every gradient is finite. If not, this warns of the first."""
    for param, grad in zip(params, grads, strict=True):
        if not (grad.coalesce().values() if grad.is_sparse else grad).isfinite().all():
            name = get_param_store().param_name(param)
            warnings.warn(
                "The optimizer skipped an update: the gradient is not finite for "
                + (f"parameter {name!r}." if name else f"a tensor of shape {tuple(param.shape)}."),
                RuntimeWarning,
                stacklevel=user_stacklevel(),
            )
            return False
    return True


def regradient(params: Sequence[Tensor], closure: Callable[[], Any]) -> list[Tensor]:
    """The gradients that ``closure``, as taken by torch's ``step``, computes."""
    for param in params:
        param.grad = None
    with torch.enable_grad():
        closure()
    return [grad_or_zeros(param) for param in params]
