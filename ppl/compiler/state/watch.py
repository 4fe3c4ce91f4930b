"""Notices changes to a fixed set of Python objects quickly, and can take them back."""

import gc
import types
import zlib
from collections import deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from operator import attrgetter, call
from typing import Any

import numpy as np
from torch import Tensor

from ppl.compiler.state.references import References
from ppl.compiler.torch_internals import ACCUMULATION_HOOKS, GRADIENT_HOOKS, watch_layouts

LEAF_FACTS = attrgetter("grad", GRADIENT_HOOKS, ACCUMULATION_HOOKS)
_CLASS_AND_DICT = attrgetter("__class__", "__dict__")
ABSENT = object()
MUTABLE = (dict, list, set, deque)


def fingerprint(buffer: Any) -> object:
    """The layout and a checksum of an array, or of anything else that exposes its memory."""
    array = np.asarray(buffer if isinstance(buffer, np.ndarray) else memoryview(buffer))
    is_direct = array.dtype.kind not in "OmM" and array.flags.c_contiguous
    return array.dtype, array.shape, zlib.crc32(array if is_direct else array.tobytes())  # type: ignore[arg-type]


def _items(container: Any) -> list[int]:
    return list(
        map(id, chain(container, container.values() if isinstance(container, dict) else ()))
    )


class Watch:
    """Fill its lists, then ``seal`` it."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.holders: list[Any] = []  # By the identities of all that they refer to.
        self.sized: list[dict[str, Any]] = []  # By length.
        self.keyed: list[dict[Any, Any]] = []  # By the identities of their keys.
        self.instances: list[object] = []  # By class and attribute dict.
        self.peeks: list[Callable[[], object]] = []  # By the identity of the result.
        self.probes: list[tuple[Callable[[], object], object]] = []  # By the value of the result.
        self.arrays: list[np.ndarray] = []
        self.classes: dict[int, type] = {}  # By the id of their namespace.
        self.shared: set[int] = set()  # The ids of holders that other threads may be adding to.
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []

    def add_entry(self, space: dict[str, Any], name: str) -> None:
        """Watches one entry of a namespace, which need not exist."""
        self._spaces.append(space)
        self._names.append(name)

    def add_probe(self, probe: Callable[[], object]) -> object:
        """Watches the value that ``probe`` gives, and returns the present one."""
        self.probes.append((probe, probe()))
        return self.probes[-1][1]

    def seal(self, roots: Sequence[object]) -> None:
        self.leaves = [tensor for tensor in self.tensors if tensor.requires_grad and tensor.is_leaf]
        self._has_layouts = watch_layouts(self.tensors)
        self._addresses = [*map(Tensor.data_ptr, self.tensors)]
        self._values = list(map(dict.get, self._spaces, self._names))
        entries = zip(self._spaces, self._names, strict=True)
        self._references = References(
            self.holders, self.keyed, self.sized, entries, self._others(roots)
        )

    def holds(self, roots: Sequence[object]) -> bool:
        """Whether ``roots`` are the sealed ones, and nothing has changed but tensors' contents."""
        return (
            not self._references.differ(self._others(roots))
            and [*map(Tensor.data_ptr, self.tensors)] == self._addresses
            and self._has_layouts(*self.tensors)
            and (not self.probes or all(probe() == value for probe, value in self.probes))
        )

    def rebound(self) -> list[tuple[dict[str, Any], str]]:
        """The entries of instances and modules that have been given another plain tensor."""
        entries = zip(self._spaces, self._names, self._values, strict=True)
        return [
            (space, name)
            for space, name, old in entries
            if type(old) is Tensor is type(space.get(name))
            and space[name] is not old
            and id(space) not in self.classes
        ]

    def _others(self, roots: Sequence[object]) -> tuple[object, ...]:
        facts = chain(*map(LEAF_FACTS, self.leaves), *map(_CLASS_AND_DICT, self.instances))
        return *roots, *map(call, self.peeks), *facts

    def save(self) -> Callable[[], None]:
        """Returns a function that puts back what the watched objects hold now."""
        saved = [(holder, _save(holder)) for holder in self.holders]
        memories = [(tensor, tensor.data) for tensor in self.tensors]
        arrays = [(array, array.copy()) for array in self.arrays if array.flags.writeable]
        entries = list(map(dict.get, self._spaces, self._names, repeat(ABSENT)))

        def restore() -> None:
            for holder, contents in saved:
                if id(holder) in self.shared:
                    holder.update(contents)
                else:
                    _restore(holder, contents)
            for tensor, memory in memories:
                if tensor.data_ptr() != memory.data_ptr():
                    tensor.data = memory
            for array, copy in arrays:
                array[...] = copy
            for space, name, value in zip(self._spaces, self._names, entries, strict=True):
                if value is ABSENT or space.get(name, ABSENT) is value:
                    continue
                if id(space) in self.classes:  # Python caches the attributes of classes.
                    setattr(self.classes[id(space)], name, value)
                else:
                    space[name] = value

        return restore


def _save(holder: Any) -> Any:
    """The items of a container, or the slots of another object."""
    if isinstance(holder, MUTABLE):
        return dict(holder) if isinstance(holder, dict) else list(holder)
    slots = getattr(type(holder), "__slots__", ())
    if isinstance(holder, types.CellType) and gc.get_referents(holder):
        slots = ["cell_contents"]
    return {s: getattr(holder, s) for s in slots if not s.startswith("__") and hasattr(holder, s)}


def _restore(holder: Any, contents: Any) -> None:
    if not isinstance(holder, MUTABLE):
        for slot, value in contents.items():
            if getattr(holder, slot, ABSENT) is not value:
                setattr(holder, slot, value)
    elif _items(holder) != _items(contents):
        holder.clear()
        if isinstance(holder, dict):
            for key, value in contents.items():
                holder[key] = value
        else:
            (holder.update if isinstance(holder, set) else holder.extend)(contents)
