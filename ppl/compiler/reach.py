"""Everything that a function can reach through Python, and whether it has changed.

Compiled code has this state built in. A snapshot follows containers, attributes, closures and
globals. In modules and in objects of plain user classes it follows only the names that user code
mentions, so that a training loop's own counters do not look like changes to the model.
"""

import ctypes
import enum
import gc
import hashlib
import io
import logging
import random
import sys
import types
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import chain
from operator import attrgetter, call
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ppl.compiler.errors import CompileError
from ppl.compiler.layout import Layout
from ppl.compiler.torch_internals import GRADIENT_HOOKS, is_plain, watch_layouts

_MAX_OBJECTS = 500_000
# Their code does not change, and their globals hold no model's state.
_LIBRARIES = sys.stdlib_module_names | {
    *("ppl", "torch", "numpy", "scipy", "pandas", "sklearn", "matplotlib", "zuko"),
    *("opt_einsum", "tqdm", "pytest", "_pytest", "hypothesis"),
}
# With one of these, code can reach names that it does not mention.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "eval", "globals", "__getattr__"}
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.Size})
_PRINTABLE = (torch.dtype, torch.device, np.dtype, np.generic, enum.Enum, str, int, float)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_LEAF_FACTS = attrgetter("grad", GRADIENT_HOOKS)
_ABSENT = object()


class Region(NamedTuple):
    """The bytes of an existing storage that a call may use, and the name it knows them by."""

    source: Hashable
    storage: UntypedStorage
    start: int
    stop: int

    @property
    def address(self) -> int:
        return self.storage.data_ptr() + self.start


class Opaque:
    """Marks a class whose instances a snapshot does not look into."""

    __slots__ = ()

    def recorded_parts(self) -> Iterable[object]:
        """The parts that compiled code does depend on. They must never be rebound."""
        return ()


_IDENTIFIED = (logging.Logger, io.IOBase, types.CodeType, types.FrameType)


def _is_library(module: object) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES


def _mentions(code: types.CodeType) -> set[str]:
    names = set(code.co_names)
    for item in code.co_consts:
        if isinstance(item, types.CodeType):
            names |= _mentions(item)
        elif isinstance(item, str):
            names.update(item.split("."))
    return names


def _checksum(buffer: Any) -> int:
    if isinstance(buffer, np.ndarray) and (
        buffer.dtype.kind in "OmM" or not buffer.flags.c_contiguous
    ):
        buffer = buffer.tobytes()
    return zlib.crc32(buffer)


def _identities(objects: tuple[object, ...]) -> bytes:
    """The addresses in a tuple. Comparing these is thirty times as fast as ``is`` on each pair."""
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * tuple.__itemsize__)


def _contents(holder: object) -> bytes:
    return _identities(tuple(gc.get_referents(holder)))


class Snapshot:
    """The state reachable from ``roots``.

    Two snapshots have the same ``key`` if they differ only in the contents and addresses of
    tensors, whose memory ``regions`` lists in matching order. A key speaks of objects by
    identity, so it is valid only while its ``anchors`` are kept.
    """

    def __init__(self, roots: Sequence[object]) -> None:
        self.roots = list(roots)
        self.token = object()  # Identifies this snapshot without keeping its data alive.
        self.anchors: list[object] = []
        self.tensors: list[Tensor] = []
        self.generators: list[Any] = []
        self.iterator: str | None = None
        self._facts: list[tuple[str, object]] = []
        self._visited: dict[int, tuple[int, object]] = {}
        self._pending: list[tuple[str, Any]] = [("an argument", root) for root in reversed(roots)]
        self._names: set[str] = set()
        self._filtered: list[tuple[Any, set[str]]] = []
        self._classes: dict[int, type] = {}
        self._running = {frame.f_code for frame in _frames()}
        # What ``holds`` looks at: whole objects, single entries of dicts, and anything else.
        self._watched: list[Any] = []
        self._entries: list[tuple[Any, str]] = []
        self._peeks: list[Callable[[], object]] = []
        self._probes: list[tuple[Callable[[], object], object]] = []
        self._saved: list[tuple[Any, Any]] = []
        self._walk()
        self.regions = self._find_regions()
        self.key = hashlib.blake2b(repr([fact for _, fact in self._facts]).encode()).digest()
        self.leaves = [t for t in self.tensors if t.requires_grad and t.is_leaf]
        self._layouts_hold = watch_layouts(self.tensors)
        self._spaces = [space for space, _ in self._entries]
        self._keys = [name for _, name in self._entries]
        self._sized = [space for space, _ in self._filtered]
        # Keeping the objects keeps their addresses from being used again.
        self._objects, self._observed = self._observe(roots)
        del self._visited, self._running

    def holds(self, roots: Sequence[object]) -> bool:
        """A quick check that a new snapshot would equal this one, addresses included."""
        return (
            self._observe(roots)[1] == self._observed
            and self._layouts_hold()
            and (not self._probes or all(probe() == value for probe, value in self._probes))
        )

    def first_difference(self, other: "Snapshot") -> str | None:
        """The name of something that the two snapshots disagree on, addresses included."""
        for (name, fact), (_, other_fact) in zip(self._facts, other._facts, strict=False):
            if fact != other_fact:
                return name
        if self.key != other.key:
            return "an attribute"
        for tensor, name, twin in zip(self.tensors, self._tensor_names, other.tensors, strict=True):
            if tensor.data_ptr() != twin.data_ptr():
                return name
        return None

    def restore(self) -> None:
        """Puts back the contents of containers, closures, attributes and globals."""
        for holder, contents in self._saved:
            if isinstance(holder, types.CellType):
                holder.cell_contents = contents
            elif isinstance(holder, tuple):
                setattr(holder[0], holder[1], contents)
            elif isinstance(holder, np.ndarray):
                holder[...] = contents
            elif _contents(holder) != _contents(contents):
                holder.clear()
                (holder.update if isinstance(holder, dict | set) else holder.extend)(contents)
        for (space, name), value in zip(self._entries, self._objects, strict=False):
            if space.get(name, _ABSENT) is value:
                continue
            if id(space) in self._classes:  # Python caches the attributes of classes.
                setattr(self._classes[id(space)], name, value)
            else:
                space[name] = value

    def _observe(self, roots: Sequence[object]) -> tuple[tuple[object, ...], list[object]]:
        """Runs in C from end to end, since it comes before every compiled call."""
        objects = (
            *map(dict.get, self._spaces, self._keys),
            *gc.get_referents(*self._watched),
            *map(call, self._peeks),
            *chain.from_iterable(map(_LEAF_FACTS, self.leaves)),
            *roots,
        )
        addresses = map(Tensor.data_ptr, self.tensors)
        return objects, [_identities(objects), *map(len, self._sized), *addresses]

    def _walk(self) -> None:
        self._tensor_names: list[str] = []
        while self._pending:
            while self._pending:
                name, item = self._pending.pop()
                self._facts.append((name, self._visit(name, item)))
            if len(self._facts) > _MAX_OBJECTS:
                raise CompileError(f"it can reach more than {_MAX_OBJECTS:,} Python objects")
            everything = not self._names.isdisjoint(_REFLECTION)
            for space, taken in self._filtered:
                is_module = "__name__" in space
                wanted = (
                    space.keys() if everything and not is_module else space.keys() & self._names
                )
                self._follow_entries(space, wanted - taken)
                taken |= wanted

    def _follow(self, name: str, children: Iterable[object]) -> None:
        self._pending += [(name, child) for child in children]

    def _follow_entries(self, space: dict[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            self._entries.append((space, name))
            self._pending += [(name, space[name]), (name, name)]

    def _identify(self, item: object) -> int:
        self.anchors.append(item)
        return id(item)

    def _visit(self, name: str, item: Any) -> object:
        """Gives the facts about ``item`` itself, and queues what it refers to."""
        kind = type(item)
        if kind in SCALARS or isinstance(item, _PRINTABLE):
            return repr(item)
        if id(item) in self._visited:
            return self._visited[id(item)][0]
        self._visited[id(item)] = len(self._visited), item
        if isinstance(item, Tensor):
            return self._visit_tensor(name, item)
        if isinstance(item, dict | list | tuple | set | frozenset | deque):
            return self._visit_container(name, item)
        if isinstance(item, types.FunctionType):
            return self._visit_function(item)
        if isinstance(item, type):
            return self._visit_class(item)
        if isinstance(item, types.ModuleType):
            if not _is_library(item.__name__):
                self._filtered.append((vars(item), set()))
            return self._identify(item)
        if isinstance(item, np.ndarray | bytearray):
            self._probes.append((partial(_checksum, item), _checksum(item)))
            if isinstance(item, np.ndarray) and item.flags.writeable and item.size < 1000:
                self._saved.append((item, item.copy()))
            return repr(getattr(item, "dtype", None)), np.shape(item), self._probes[-1][1]
        if isinstance(item, _GENERATORS):
            self.generators.append(item)
            return "generator"
        if isinstance(item, Opaque):
            self._follow(name, item.recorded_parts())
        if isinstance(item, (Opaque, *_IDENTIFIED)):
            return kind.__name__
        if isinstance(item, Iterator):
            self.iterator = name
            return "iterator"
        if isinstance(item, weakref.ref | ContextVar):
            peek = item if isinstance(item, weakref.ref) else partial(item.get, None)
            self._peeks.append(peek)
            self._follow(name, [peek()])
            return kind.__name__
        return self._visit_object(name, item)

    def _visit_tensor(self, name: str, tensor: Tensor) -> object:
        if not is_plain(tensor):
            return self._identify(tensor)
        self.tensors.append(tensor)
        self._tensor_names.append(name)
        if tensor.requires_grad and tensor.is_leaf:
            self._follow(f"{name}.grad", _LEAF_FACTS(tensor))
        return (
            str(tensor.dtype),
            tensor.requires_grad,
            tensor.shape,
            tensor.stride(),
            tensor.is_leaf,
        )

    def _visit_container(self, name: str, container: Any) -> object:
        kind = type(container)
        if not isinstance(container, tuple | frozenset):
            self._watched.append(container)
            self._saved.append(
                (container, (dict if isinstance(container, dict) else list)(container))
            )
        if kind.__module__ not in ("builtins", "collections"):
            self._follow(name, [kind, getattr(container, "__dict__", None)])
        if isinstance(container, dict):
            for key, value in dict.items(container):
                self._pending += [(key if isinstance(key, str) else name, value), (name, key)]
        elif SCALARS.issuperset(map(type, container)):
            return kind.__name__, repr(list(container))
        else:
            self._follow(name, container)
        return kind.__name__, len(container)

    def _visit_function(self, function: types.FunctionType) -> object:
        code = function.__code__
        self._pending += zip(code.co_freevars, function.__closure__ or (), strict=True)
        if not _is_library(function.__globals__.get("__name__")):
            names = _mentions(code)
            self._names |= names
            self._follow_entries(function.__globals__, names & function.__globals__.keys())
            defaults = [function.__defaults__, function.__kwdefaults__, vars(function)]
            self._follow(code.co_name, defaults)
            self._watched.append(function)
        return self._identify(code)

    def _visit_class(self, kind: type) -> object:
        for base in kind.__mro__:
            if _is_library(base.__module__):
                continue
            (space,) = gc.get_referents(vars(base))
            self._classes[id(space)] = base
            # A library may call any method, but not the one that is running the training loop.
            names = {
                name
                for name, member in space.items()
                if name != "__init__"
                and (callable(member) or not name.startswith(("__", "_abc_")))
                and getattr(member, "__code__", None) not in self._running
            }
            self._follow_entries(space, names)
            self._filtered.append((space, names | {n for n in space if n.startswith("__")}))
        return self._identify(kind)

    def _visit_object(self, name: str, item: Any) -> object:
        kind = type(item)
        attributes = getattr(item, "__dict__", None)
        is_plain_class = not any(_is_library(base.__module__) for base in kind.__mro__[:-1])
        if is_plain_class and type(attributes) is dict and not hasattr(kind, "__slots__"):
            self._filtered.append((attributes, set()))
            self._follow(name, [kind])
            return "object"
        children = gc.get_referents(item)
        self._watched.append(item)
        self._follow(name, [*children, attributes if type(attributes) is dict else None])
        if isinstance(item, types.CellType) and children:
            self._saved.append((item, children[0]))
        for slot in getattr(kind, "__slots__", ()):
            if not slot.startswith("__") and hasattr(item, slot):
                self._saved.append(((item, slot), getattr(item, slot)))
        # An object that shows nothing of itself is known by its identity.
        if (
            attributes is not None
            or kind in (types.CellType, types.MethodType)
            or hasattr(kind, "__slots__")
        ):
            return kind.__name__
        return self._identify(item)

    def _find_regions(self) -> list[Region]:
        """One region for each storage, just wide enough for the tensors that view it."""
        regions: dict[int, Region] = {}
        starts = []
        for tensor in self.tensors:
            storage, width = tensor.untyped_storage(), tensor.element_size()
            start = int(tensor.storage_offset()) * width
            stop = start + Layout(tensor.shape, tensor.stride(), 0).extent * width
            old = regions.get(id(storage), Region(("state", len(regions)), storage, start, stop))
            regions[id(storage)] = old._replace(
                start=min(old.start, start), stop=max(old.stop, stop)
            )
            starts.append((id(storage), start))
        for name, (key, start) in zip(self._tensor_names, starts, strict=True):
            region = regions[key]
            self._facts.append((name, (region.source, start - region.start)))
        return list(regions.values())


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
