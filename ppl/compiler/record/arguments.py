"""Splits a call's arguments into what compiled code reads and what it has built in."""

import hashlib
from collections.abc import Callable, Collection, Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.compiler.record.floats import VaryingFloat
from ppl.compiler.state.regions import Region, byte_range
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.state.walk import SCALARS
from ppl.compiler.torch_internals import is_in_reach

_FLOATS = (float, np.float64)
_A_DOUBLE = torch.float64, ()


class Arguments:
    """The leaves of positional and keyword arguments, through tuples, lists and dicts.

    - ``tensors`` are data: compiled code reads them afresh at each call.
    - ``floats`` are built in, unless their position is in ``varying``. Each of those joins
      ``tensors``, to stand in for the float among tensors of the dtype given there.
    - ``objects`` are the rest, trainable tensors included, and are for a snapshot to follow.
    """

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], varying: dict[int, torch.dtype]
    ) -> None:
        self.args, self.kwargs, self.varying = args, kwargs, varying
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.objects: list[object] = []
        self.layouts: list[tuple[Any, ...]] = []
        self.scalars: list[Hashable] = []
        self._float_places: list[int] = []
        self._add(args)
        if kwargs:
            self._add([kwargs])

    def _add(self, items: Collection[Any]) -> None:
        for item in items:
            kind = type(item)
            if kind in _FLOATS:
                self.floats.append(item)
                self._float_places.append(len(self.scalars))
                if len(self.floats) - 1 in self.varying:
                    self.scalars.append(self.varying[len(self.floats) - 1])
                    item, kind = (
                        torch.scalar_tensor(item, dtype=torch.float64, device="cpu"),
                        Tensor,
                    )
            if kind is Tensor and _is_data(item):
                self.tensors.append(item)
                layout = len(self.scalars), item.dtype, item.shape, item.stride()
                self.layouts.append(layout if item.is_cpu else (*layout, item.device))
            elif kind in (tuple, list, dict) or _is_named_tuple(item):
                self.scalars.append((kind.__name__, len(item)))
                if kind not in (tuple, list, dict):
                    self.objects.append(kind)
                self._add(item)
                if kind is dict:
                    self._add(item.values())
            elif kind in SCALARS or kind in _FLOATS or (kind is slice and _is_constant(item)):
                self.scalars.append(repr(item))
            else:
                self.scalars.append(len(self.objects))
                self.objects.append(item)

    def signature(self, fixed: Collection[int]) -> str:
        """A digest of shapes and scalars that is the same in any process.

        It leaves out the floats, but for those at the ``fixed`` positions.
        """
        scalars = self.scalars.copy()
        for position, place in enumerate(self._float_places):
            if position not in fixed:
                scalars[place] = float
        after_floats = {self._float_places[p] + 1 for p in self.varying if p < len(self.floats)}
        layouts = [x for x in self.layouts if x[0] not in after_floats or x[1:3] != _A_DOUBLE]
        return hashlib.blake2b(repr((layouts, scalars)).encode(), digest_size=8).hexdigest()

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


def _is_named_tuple(item: object) -> bool:
    return isinstance(item, tuple) and hasattr(item, "_fields") and not hasattr(item, "__dict__")


def _is_constant(item: slice) -> bool:
    return SCALARS.issuperset(map(type, (item.start, item.stop, item.step)))


def _is_data(tensor: Tensor) -> bool:
    is_special = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or vars(tensor)
    return is_in_reach(tensor) and not is_special and tensor.layout is torch.strided


def _rebuild(item: Any, replace: Callable[[Any], Any]) -> Any:
    if type(item) is dict:
        return dict(zip(*_rebuild([[*item], [*item.values()]], replace), strict=True))
    if type(item) in (tuple, list):
        return type(item)(_rebuild(value, replace) for value in item)
    if _is_named_tuple(item):
        return tuple.__new__(type(item), [_rebuild(value, replace) for value in item])
    return replace(item)
