"""What a recording leaves: the operators that ran, with tensors replaced by references."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.compiler.ir.layout import Layout
from ppl.compiler.torch_internals import OpOverload, traits


class Ref(NamedTuple):
    """A tensor, as a view of one of the tape's storages."""

    storage: int
    dtype: torch.dtype
    layout: Layout


class Reachable(NamedTuple):
    """A returned tensor that existed before the call, by its position in a snapshot."""

    position: int


@dataclass(slots=True)
class Operation:
    """One operator, or with no ``op`` a read by Python of its one argument."""

    op: OpOverload | None
    args: Any
    kwargs: dict[str, Any]
    result: Any
    written: list[Ref]
    line: str = field(default="", compare=False)

    @property
    def has_dynamic_shape(self) -> bool:
        """Whether the result's shape depends on values."""
        return self.op is not None and traits(self.op).has_dynamic_shape


@dataclass(slots=True)
class Storage:
    """The memory behind some tensors.

    ``source`` names memory that existed before the recording. ``data`` holds the bytes of a
    constant that Python built during it. With neither, a recorded operator made it.
    """

    dtype: torch.dtype
    size: int
    device: torch.device
    source: Hashable = None
    data: bytes | None = None
    written: bool = field(default=False, compare=False)
    trainable: bool = field(default=False, compare=False)


@dataclass
class Tape:
    """A recording of one call. ``outputs`` are the leaves of what the call returned."""

    entries: list[Operation] = field(default_factory=list)
    storages: list[Storage] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)


def substitute(tree: Any, kind: type | tuple[type, ...], replace: Callable[[Any], Any]) -> Any:
    """Applies ``replace`` to each ``kind`` among an operator's arguments or results."""
    if isinstance(tree, kind):
        return replace(tree)
    if type(tree) is dict:
        return {name: substitute(item, kind, replace) for name, item in tree.items()}
    if type(tree) in (list, tuple):
        return [substitute(item, kind, replace) for item in tree]
    return tree


def collect(tree: Any, kind: type) -> list[Any]:
    """Each ``kind`` among an operator's arguments or results, in order."""
    found: list[Any] = []
    for item in tree if type(tree) in (list, tuple) else [tree]:
        if isinstance(item, kind):
            found.append(item)
        elif type(item) in (list, tuple, dict) and item:
            found += collect([*item.values()] if type(item) is dict else item, kind)
    return found


def to_bytes(tensor: Tensor) -> bytes:
    """The elements in row-major order, in a form that compares bit for bit."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes, dtype: torch.dtype) -> Tensor:
    """A flat tensor with a copy of ``data``."""
    if not data:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=dtype)
