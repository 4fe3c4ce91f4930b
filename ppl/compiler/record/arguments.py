"""Splits a call's arguments into what compiled code reads and what it has built in."""

from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.compiler.record.floats import VaryingFloat
from ppl.compiler.state.regions import Region, byte_range
from ppl.compiler.state.snapshot import SCALARS, Snapshot

_FLOATS = (float, np.float64)


class Arguments:
    """The leaves of positional and keyword arguments, through tuples, lists and dicts.

    - ``tensors`` are data: compiled code reads them afresh at each call.
    - ``floats`` are built in, unless their position is in ``varying``. Each of those joins
      ``tensors``, to stand in for the float among tensors of the dtype given there.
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
            if kind in _FLOATS:
                self.floats.append(item)
                if len(self.floats) - 1 in self.varying:
                    self.scalars.append(self.varying[len(self.floats) - 1])
                    item, kind = (
                        torch.scalar_tensor(item, dtype=torch.float64, device="cpu"),
                        Tensor,
                    )
            if kind is Tensor and _is_data(item):
                self.tensors.append(item)
                self.layouts.append((len(self.scalars), item.dtype, item.shape, item.stride()))
            elif kind in (tuple, list, dict):
                self.scalars.append((kind.__name__, len(item)))
                self._add(item)
                if kind is dict:
                    self._add(item.values())
            elif kind in SCALARS or kind in _FLOATS or (kind is slice and _is_constant(item)):
                self.scalars.append(repr(item))
            else:
                self.scalars.append(len(self.objects))
                self.objects.append(item)

    def with_varying(self, number: float) -> "Arguments":
        """The same arguments, with ``number`` for each varying float."""
        floats = iter(range(len(self.floats)))

        def replace(item: Any) -> Any:
            return number if type(item) in _FLOATS and next(floats) in self.varying else item

        return Arguments(_rebuild(self.args, replace), _rebuild(self.kwargs, replace), self.varying)

    def aliases(self, snapshot: Snapshot) -> tuple[object, ...]:
        """Which of ``tensors`` are the same object as another, or as one of the snapshot's.

        That matters only to code that asks.
        """
        if not snapshot.compares_identity:
            return ()
        ids = [*map(id, self.tensors)]
        return *map(ids.index, ids), *map(snapshot.positions.get, ids)

    def isolated(self, snapshot: Snapshot) -> tuple[Any, Any, list[Region]]:
        """The arguments with each tensor over a storage of its own, though in the same memory.

        A recording can then tell a batch from the data set that it is a slice of.
        """
        regions: list[Region] = []
        tensors, floats = enumerate(self.tensors), iter(range(len(self.floats)))
        stand_ins = {id(t): t for t in snapshot.tensors if snapshot.compares_identity}

        def isolate(item: Any) -> Any:
            working = self.varying.get(next(floats)) if type(item) in _FLOATS else None
            if working is None and not (type(item) is Tensor and _is_data(item)):
                return item
            position, tensor = next(tensors)
            if id(tensor) not in stand_ins or not snapshot.compares_identity:
                start, stop = byte_range(tensor)
                storage = tensor.untyped_storage()[start:stop]
                source = "argument" if working is None else "float", position
                regions.append(Region(source, storage, 0, stop - start))
                view = tensor.new_empty(0).set_(storage, 0, tensor.shape, tensor.stride())
                stand_ins[id(tensor)] = view if working is None else VaryingFloat.of(view, working)
            return stand_ins[id(tensor)]

        return _rebuild(self.args, isolate), _rebuild(self.kwargs, isolate), regions


def _is_constant(item: slice) -> bool:
    return SCALARS.issuperset(map(type, (item.start, item.stop, item.step)))


def _is_data(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return tensor.is_cpu and not is_special and tensor.layout is torch.strided


def _rebuild(item: Any, replace: Callable[[Any], Any]) -> Any:
    if type(item) is dict:
        return dict(zip(*_rebuild([[*item], [*item.values()]], replace), strict=True))
    if type(item) in (tuple, list):
        return type(item)(_rebuild(value, replace) for value in item)
    return replace(item)
