"""Runs code that was written for one row on many at once, by ``torch.vmap``."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl.ops.sampling import SAMPLE_INDICES


def all_at_once(run: Callable[[Any], Any], rows: Any, count: int, draws: bool = True) -> Any:
    """``run`` of each of ``count`` rows of a nest of tensors. It may draw only with ``draws``."""

    def one(position: Tensor, row: Any) -> Any:
        with _PerRow(position if draws else None, count):
            return run(row)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        positions = torch.arange(count, device="cpu")  # A CPU scalar combines with any device.
        return torch.vmap(one, randomness="different" if draws else "error")(positions, rows)


def is_batched(tensor: Tensor) -> bool:
    """Whether a tensor stands for many, under ``vmap``."""
    return torch.func.debug_unwrap(tensor) is not tensor


def index_without_reading(tensor: Tensor, index: Any) -> Tensor:
    """``tensor[index]``, in which torch would turn each scalar tensor into a Python integer."""
    parts = index if type(index) is tuple else (index,)
    tensors = [x for x in parts if isinstance(x, Tensor)]
    is_plain = all(
        x is None or x is ... or type(x) in (int, slice) or torch.is_tensor(x) for x in parts
    )
    if not (is_plain and any(x.dim() == 0 for x in tensors)) or any(
        x.dtype != torch.int64 for x in tensors
    ):
        return tensor[index]
    skipped = tensor.dim() - sum(x is not None and x is not ... for x in parts)
    by_axis: list[Tensor | None] = []
    for part in parts:
        if type(part) is not int:
            by_axis += (
                [None] * skipped if part is ... else [part if torch.is_tensor(part) else None]
            )
    tensor = tensor[tuple(slice(None) if torch.is_tensor(x) else x for x in parts)]
    for axis, part in reversed(list(enumerate(by_axis))):  # Like integers, these come first.
        if part is not None and part.dim() == 0:
            tensor = torch.ops.aten.index(tensor, [None] * axis + [by_axis.pop(axis)])
    is_done = all(x is None for x in by_axis)
    return tensor if is_done else tensor[tuple(slice(None) if x is None else x for x in by_axis)]


class _PerRow(TorchFunctionMode):
    """Lets validation run under ``vmap``, and samplers too if ``position`` numbers the rows."""

    def __init__(self, position: Tensor | None, count: int) -> None:
        super().__init__()
        self._position, self._count = position, count

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, position = getattr(func, "__name__", ""), self._position
        if name == "__bool__" and args[0].numel() == 1:
            answers = torch.func.debug_unwrap(args[0].bool())
            if answers.all():
                return True
            if not answers.any():
                return False
        if name == "__getitem__":
            return index_without_reading(*args)
        if position is None:
            return func(*args, **(kwargs or {}))
        if func is SAMPLE_INDICES:  # Vmap would take it for a constant, as it has no tensor input.
            return torch.stack([func(*args) for _ in range(self._count)])[position]
        if name == "new" and len(args) == 2 and isinstance(args[1], torch.Size):
            func, name = Tensor.new_empty, "new_empty"
        if name == "binomial" and args:  # Its result takes the shape of the counts alone.
            args = (args[0] + 0 * position, *args[1:])
        result = func(*args, **(kwargs or {}))
        if name in ("empty", "empty_like", "new_empty"):
            # Samplers fill these in place, so each draw needs its own.
            return position.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return result
