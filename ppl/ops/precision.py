"""Double precision on devices that may lack it, as Apple's do."""

from functools import cache

import torch
from torch import Tensor


@cache
def has_float64(device: torch.device) -> bool:
    """Whether tensors of this device can hold doubles."""
    try:
        return (
            device.type == "cpu" or torch.empty(1, dtype=torch.float64, device=device) is not None
        )
    except (TypeError, RuntimeError):
        return False


def widest_float(like: Tensor) -> torch.dtype:
    """Float64, if the tensor's device has it."""
    return torch.float64 if like.is_cpu or has_float64(like.device) else torch.float32


def in_float64(tensor: Tensor) -> Tensor:
    """The tensor in float64, for which it first moves to the CPU if it has to."""
    return (tensor if widest_float(tensor) is torch.float64 else tensor.cpu()).double()
