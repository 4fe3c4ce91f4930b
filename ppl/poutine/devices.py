"""Lets priors that are written with plain numbers follow the data to their device."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ppl.distributions.structure import map_tensors

#: The device of the running program's arguments, if that is not the CPU.
DATA_DEVICE: ContextVar[torch.device | None] = ContextVar("data_device", default=None)
_ON_THE_CPU = nullcontext()


def beside(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> AbstractContextManager[None]:
    """For a run of a program with these arguments."""
    for item in (*args, *kwargs.values()):
        for value in item.values() if type(item) is dict else (item,):
            if isinstance(value, Tensor) and not value.is_cpu:
                return _on(value.device)
    return _ON_THE_CPU


@contextmanager
def _on(device: torch.device) -> Iterator[None]:
    token = DATA_DEVICE.set(device)
    try:
        yield
    finally:
        DATA_DEVICE.reset(token)


def moved_to(fn: Any, device: torch.device) -> Any:
    """A distribution on ``device``, if those of its parameters on the CPU are constant numbers."""
    if not isinstance(fn, torch.distributions.Distribution):
        return fn
    others: list[Tensor] = []

    def move(x: Tensor) -> Tensor:
        is_single = all(n == 1 or not stride for n, stride in zip(x.shape, x.stride(), strict=True))
        if x.is_cpu and is_single and not x.requires_grad:
            return x[(slice(1),) * x.dim()].to(device, non_blocking=True).expand(x.shape)
        others.append(x)
        return x

    moved = map_tensors(fn, move)
    return fn if any(x.is_cpu for x in others) else moved
