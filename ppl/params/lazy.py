"""Finds the shape that a lazy initial value declares, where no program could notice the call."""

import contextlib
import types
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def fingerprint(initial: object) -> int | None:
    """Identifies a function by its code and by the sizes it reads.

    It is None unless the function reaches only torch, numbers and arrays, and writes to none.
    """
    if not isinstance(initial, types.FunctionType):
        return None
    code = initial.__code__
    if any(name.endswith("_") or "seed" in name for name in code.co_names):
        return None
    try:
        inputs = [cell.cell_contents for cell in initial.__closure__ or ()]
        inputs += [initial.__globals__.get(name) for name in code.co_names]
        return hash((code, _sizes((*inputs, *(initial.__defaults__ or ())))))
    except ValueError:
        return None


def _sizes(value: Any) -> Hashable:
    if isinstance(value, Tensor | np.ndarray):
        return value.shape
    if isinstance(value, int | np.integer):
        return value
    if isinstance(value, tuple):
        return tuple(map(_sizes, value))
    if value is torch or isinstance(value, float | torch.dtype | torch.device | None):
        return None
    raise ValueError("Reading this object may have an effect.")


def declared_shape(initial: Any) -> tuple[int, ...] | None:
    """Calls a function that has a :func:`fingerprint`, and leaves the random state as it was."""
    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with contextlib.suppress(Exception), torch.random.fork_rng(devices), torch.no_grad():
        return tuple(initial().shape)
    return None  # It may well work only on the first call, as with data that are now None.
