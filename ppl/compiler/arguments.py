"""Splits a call's arguments into what compiled code reads and what it has built in."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.layout import Layout
from ppl.compiler.reach import SCALARS, Region


class Arguments:
    """The leaves of positional and keyword arguments, through tuples, lists and dicts.

    - ``tensors`` are data: compiled code reads them afresh at each call.
    - ``floats`` are built in, unless their position is in ``varying``. Each of those joins
      ``tensors`` as a scalar of the dtype given there.
    - ``objects`` are the rest, trainable tensors included, and are for a snapshot to follow.
    """

    __slots__ = ("args", "floats", "kwargs", "layouts", "objects", "scalars", "tensors", "varying")

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], varying: dict[int, torch.dtype]
    ) -> None:
        self.args, self.kwargs, self.varying = args, kwargs, varying
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.objects: list[object] = []
        self.layouts: list[Hashable] = []
        self.scalars: list[Hashable] = []
        self._add(args)
        if kwargs:
            self._add([kwargs])

    def _add(self, items: Collection[Any]) -> None:
        for item in items:
            kind = type(item)
            if kind is float:
                self.floats.append(item)
                dtype = self.varying.get(len(self.floats) - 1)
                if dtype is not None:
                    item, kind = torch.scalar_tensor(item, dtype=dtype, device="cpu"), Tensor
            if kind is Tensor and _is_data(item):
                self.tensors.append(item)
                self.layouts.append((len(self.scalars), item.dtype, item.shape, item.stride()))
            elif kind in SCALARS:
                self.scalars.append(repr(item))
            elif kind in (tuple, list, dict):
                self.scalars.append((kind, len(item), *(item if kind is dict else ())))
                self._add(item.values() if kind is dict else item)
            else:
                self.scalars.append(len(self.objects))
                self.objects.append(item)

    def isolated(self) -> tuple[Any, Any, list[Region]]:
        """The arguments with each tensor over a storage of its own, though in the same memory.

        A recording can then tell a batch from the data set that it is a slice of.
        """
        regions: list[Region] = []
        tensors, positions = iter(self.tensors), iter(range(len(self.floats)))

        def isolate(item: Any) -> Any:
            is_varying = type(item) is float and next(positions) in self.varying
            if not (is_varying or (type(item) is Tensor and _is_data(item))):
                return item
            tensor = next(tensors)
            size = span_bytes(tensor)
            start = int(tensor.storage_offset()) * tensor.element_size()
            storage = tensor.untyped_storage()[start : start + size]
            source = "float" if is_varying else "argument", len(regions)
            regions.append(Region(source, storage, 0, size))
            return tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())

        return _rebuild(self.args, isolate), _rebuild(self.kwargs, isolate), regions


def _is_data(tensor: Tensor) -> bool:
    return tensor.is_cpu and not tensor.requires_grad and tensor.layout is torch.strided


def span_bytes(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to its last."""
    return Layout(tensor.shape, tensor.stride(), 0).extent * tensor.element_size()


def _rebuild(item: Any, replace: Callable[[Any], Any]) -> Any:
    if type(item) is dict:
        return {name: _rebuild(value, replace) for name, value in item.items()}
    if type(item) in (tuple, list):
        return type(item)(_rebuild(value, replace) for value in item)
    return replace(item)
