"""Reads epochs of batches from any iterable, and turns each batch into a step's arguments."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from ppl.compiler.run.function import Args, Kwargs


class Epoch(NamedTuple):
    number: int  # From 1.
    batches: Iterator[Any]
    is_whole: bool  # Whether no rank skipped a batch.
    last_skipped: list[Any]  # Empty if this rank skipped none.


def check_batches(batches: object, num_epochs: int) -> None:
    """Raises unless ``batches`` can be read ``num_epochs`` times."""
    if not (isinstance(batches, Iterable) or hasattr(batches, "__getitem__")):
        raise TypeError(f"batches must be an iterable, such as a DataLoader, but got {batches!r}.")
    if isinstance(batches, Mapping):
        raise TypeError(
            "batches is a dict, which gives only its keys. For one batch, pass [batch]."
        )
    if num_epochs > 1 and isinstance(batches, Iterator):
        raise ValueError(
            f"batches is a {type(batches).__name__}, which one epoch uses up. For {num_epochs} "
            "epochs, pass a list, a DataLoader or another object whose __iter__ starts afresh."
        )


def length_of(batches: Any) -> int | None:
    """The number of batches in an epoch, if it is known."""
    try:
        return len(batches)
    except (TypeError, NotImplementedError):  # A DataLoader has __len__, whatever its data set.
        return None


def epochs(
    batches: Iterable[Any],
    count: int,
    skip: int,
    length: int | None,
    longest: Callable[[int], int],
) -> Iterator[Epoch]:
    """``count`` epochs, less the first ``skip`` of all their batches.

    :param longest: gives the largest of all ranks' numbers.
    """
    samplers = [getattr(batches, name, None) for name in ("sampler", "batch_sampler")]
    samplers.append(getattr(samplers[1], "sampler", None))
    # A DistributedSampler repeats its order unless it is told of each new epoch.
    sampler: Any = next((s for s in samplers if hasattr(s, "set_epoch")), None)
    first = getattr(sampler, "epoch", 0)
    for epoch in range(count):
        if length and skip >= length:
            skip -= length
        else:
            remaining = iter(batches)
            last = deque(enumerate(islice(remaining, skip), 1), maxlen=1)
            skipped = longest(last[0][0] if last else 0) if skip else 0
            skip -= skipped
            yield Epoch(epoch + 1, remaining, not skipped, [batch for _, batch in last])
        if sampler is not None:
            sampler.set_epoch(first + epoch + 1)


def arguments(batch: Any, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """Spreads a tuple or list before ``args``, and a dict among ``kwargs``."""
    if isinstance(batch, Mapping):
        return args, dict(**{name: _tensor(item) for name, item in batch.items()}, **kwargs)
    items = batch if isinstance(batch, tuple | list) else (batch,)
    return (*map(_tensor, items), *args), kwargs


def _tensor(item: Any) -> Any:
    """Compiled code reads a tensor afresh at each step, but would have an array built in."""
    is_plain = isinstance(item, np.ndarray) and not isinstance(item, np.ma.MaskedArray)
    if not (is_plain and item.dtype.kind in "biufc"):
        return item
    return torch.from_numpy(np.require(item, item.dtype.newbyteorder("="), ("C", "W")))
