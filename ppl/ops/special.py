"""Elementary functions with bounded gradients."""

import torch
from torch import Tensor

__all__ = ["safe_log"]


def safe_log(x: Tensor) -> Tensor:
    """``log(x)``, whose slope near 0 is held to ``1 / eps`` for the ``eps`` of its dtype."""
    eps, fixed = torch.finfo(x.dtype).eps, x.detach()
    return torch.where(x < eps, fixed.log() + (x - fixed) / eps, x.clamp(min=eps).log())
