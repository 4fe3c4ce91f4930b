"""Seeding, and small helpers that Pyro programs import from here."""

import math
import os
import random
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.absent import explain_absent_names

__all__ = [
    "ExperimentalWarning",
    "get_rng_state",
    "ignore_experimental_warning",
    "ignore_jit_warnings",
    "optional",
    "set_rng_seed",
    "set_rng_state",
    "torch_isinf",
    "torch_isnan",
    "warn_if_inf",
    "warn_if_nan",
]

_LIBRARY_PATHS = (
    "<frozen ",
    *(os.path.dirname(path) + os.sep for path in (__file__, torch.__file__, np.__file__)),
)
_STANDARD_LIBRARY = os.path.dirname(random.__file__) + os.sep


@cache
def _is_library_file(path: str) -> bool:
    is_standard = path.startswith(_STANDARD_LIBRARY) and "site-packages" not in path
    return is_standard or path.startswith(_LIBRARY_PATHS)


def user_stacklevel() -> int:
    """How many frames up the user's own code is, counting the caller as 1, like ``warnings``."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and _is_library_file(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    return level


def set_rng_seed(rng_seed: int) -> None:
    """Seeds the global generators of torch, NumPy and Python."""
    torch.manual_seed(seed := int(rng_seed))
    random.seed(seed)
    np.random.seed(seed % 2**32)


def get_torch_rng_state() -> dict[str, Any]:
    """The state of torch's generator, and under its type those of an accelerator that is in use."""
    state: dict[str, Any] = {"torch": torch.get_rng_state()}
    if (kind := _accelerator()) is not None:
        module = torch.get_device_module(kind)
        if getattr(module, "is_initialized", lambda: True)():  # Asking would start it.
            state[kind] = [module.get_rng_state(i) for i in range(module.device_count())]
    return state


def set_torch_rng_state(state: dict[str, Any]) -> None:
    """Restores what :func:`get_torch_rng_state` returned, for the devices of this machine."""
    torch.set_rng_state(state["torch"])
    if (kind := _accelerator()) is not None and kind in state:
        module = torch.get_device_module(kind)
        for index, device_state in enumerate(state[kind][: module.device_count()]):
            module.set_rng_state(device_state, index)


def _accelerator() -> str | None:
    device = torch.accelerator.current_accelerator()
    return None if device is None else device.type


def get_rng_state() -> dict[str, Any]:
    """Returns the state of the generators that :func:`set_rng_seed` seeds."""
    return get_torch_rng_state() | {"random": random.getstate(), "numpy": np.random.get_state()}


def set_rng_state(state: dict[str, Any]) -> None:
    """Restores what :func:`get_rng_state` returned."""
    set_torch_rng_state(state)
    random.setstate(state["random"])
    if "numpy" in state:
        np.random.set_state(state["numpy"])


@contextmanager
def preserve_rng_state() -> Iterator[None]:
    """Puts the state of those generators back on exit."""
    state = get_rng_state()
    try:
        yield
    finally:
        set_rng_state(state)


def torch_isnan(x: Tensor | float) -> Tensor | bool:
    """Whether a number, or any entry of a tensor, is NaN."""
    return x.isnan().any() if isinstance(x, Tensor) else math.isnan(x)


def torch_isinf(x: Tensor | float) -> Tensor | bool:
    """Whether a number, or any entry of a tensor, is infinite."""
    return x.isinf().any() if isinstance(x, Tensor) else math.isinf(x)


def warn_if_nan(value: Tensor | float, msg: str = "") -> Tensor | float:
    """Returns ``value``, with a warning that mentions ``msg`` if it holds a NaN."""
    if torch_isnan(value):
        warnings.warn(f"Encountered NaN: {msg}", stacklevel=2)
    return value


def warn_if_inf(
    value: Tensor | float, msg: str = "", allow_posinf: bool = False, allow_neginf: bool = False
) -> Tensor | float:
    """Returns ``value``, with a warning that mentions ``msg`` if it holds a forbidden infinity."""
    for allowed, infinity in ((allow_posinf, math.inf), (allow_neginf, -math.inf)):
        if not allowed and torch.as_tensor(value == infinity).any():
            warnings.warn(f"Encountered {infinity:+}: {msg}", stacklevel=2)
    return value


@contextmanager
def ignore_jit_warnings(
    filter: list[str | tuple[str, type[Warning]]] | None = None,
) -> Iterator[None]:
    """Silences ``torch.jit``'s tracer warnings, or only the messages listed in ``filter``."""
    if not torch.jit.is_tracing():  # Our own compiler has no such warnings.
        yield
        return
    with warnings.catch_warnings():
        for entry in [""] if filter is None else filter:
            message, category = (
                (entry, torch.jit.TracerWarning) if isinstance(entry, str) else entry
            )
            warnings.filterwarnings("ignore", message, category)
        yield


def optional(
    context_manager: AbstractContextManager[Any], condition: bool
) -> AbstractContextManager[Any]:
    """Returns ``context_manager`` if ``condition`` holds, else one that does nothing."""
    return context_manager if condition else nullcontext()


class ExperimentalWarning(UserWarning):
    """For extensions to mark a feature that may change. ppl itself never issues it."""


def ignore_experimental_warning() -> AbstractContextManager[Any]:
    """Silences :class:`ExperimentalWarning` inside a ``with`` block."""
    return warnings.catch_warnings(action="ignore", category=ExperimentalWarning)


explain_absent_names(globals())
