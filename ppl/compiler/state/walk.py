"""Visits everything that a function can reach through Python.

The walk follows containers, attributes, closures and globals. In modules and in objects of plain
user classes it follows only the names that user code mentions, so that a training loop's own
counters do not look like changes to the model.

An *exact* walk goes by the lines that one call really ran, and notes a doubt about anything that
it meets whose changes a snapshot might miss.
"""

import array
import contextlib
import ctypes
import datetime
import decimal
import enum
import gc
import io
import logging
import operator
import os
import queue
import random
import re
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl import settings
from ppl.ambient import HANDLER_STACK, current_store
from ppl.compiler.errors import CompileError
from ppl.compiler.state.bytecode import Mentions, mentions, mentions_on
from ppl.compiler.state.kept import KeptTensors
from ppl.compiler.state.observer import Observation
from ppl.compiler.state.origins import (
    Doubt,
    Origin,
    Trust,
    doubt_about,
    is_native,
    origin_of_class,
    origin_of_native,
    origin_of_space,
)
from ppl.compiler.state.watch import LEAF_FACTS, MUTABLE, Watch, fingerprint
from ppl.compiler.torch_internals import (
    ACCUMULATION_HOOKS,
    is_plain,
    module_hooks,
    registries,
    validates_distributions,
)

_AMBIENT = (
    current_store,
    HANDLER_STACK.get,
    settings.validation_enabled,
    settings.module_local_params,
)
_MAX_OBJECTS = 500_000
_LARGEST_ARRAY = 2**24  # Bytes. Every call checks an array's contents.
# Their code does not change, and their globals hold no model's state.
# With one of these, code can reach names that it does not mention.
_REFLECTION = {
    "__dict__",
    "__getattr__",
    "__getattribute__",
    "asdict",
    "astuple",
    "eval",
    "globals",
}
_REFLECTORS = frozenset(map(id, (getattr, vars, dir, operator.attrgetter, operator.methodcaller)))
# Other special attributes lead to code, frames and documentation, which the walk leaves out.
_PLAIN_SPECIALS = frozenset(
    {"__class__", "__name__", "__dict__", "__call__", "__enter__", "__exit__", "__getattr__"}
    | {"__post_init__", "__version__"}
    | {
        name
        for kind in (float, dict, Tensor)
        for name in dir(kind)
        if callable(getattr(kind, name))
    }
) - {"__reduce__", "__reduce_ex__", "__subclasshook__"}
_IMMUTABLE = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, re.Pattern)
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, torch.Size})
_PRINTABLE = (torch.dtype, torch.device, np.dtype, np.generic, enum.Enum, str, int, float)
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_BUFFERS = (np.ndarray, bytearray, memoryview, array.array, ctypes.Array, ctypes._SimpleCData)
_STREAM_READS = {"read", "readline", "readlines", "readinto", "next", "load"}
# Code that makes one of these draws numbers that no state predicts.
_FRESH_GENERATORS = {"default_rng", "SystemRandom", "urandom"}
# Libraries call these on objects that need not derive from any class of theirs.
_PROTOCOLS = frozenset(
    {*dir(torch.distributions.Distribution), *dir(torch.distributions.Transform)}
    | {
        "score_parts",
        "condition",
        "apply",
        "check",
        "loss",
        "differentiable_loss",
        "loss_and_grads",
    }
)
_TRANSPARENT = (object, partial, types.CellType, types.MethodType, types.SimpleNamespace)
_BARE_MODULES = {"Module", "PyroModule", "object"}
_MODULE_STATE = frozenset(vars(torch.nn.Module()))
_TYPE = "__class__"  # The name under which an instance leads to its class.


class Opaque:
    """Marks a class whose instances a snapshot does not look into."""

    __slots__ = ()
    #: Whether users' code might read what is hidden here.
    is_public = False

    def recorded_parts(self) -> Iterable[object]:
        """The parts that compiled code does depend on. They must never be rebound."""
        return ()


_IGNORED = (Opaque, logging.Logger, io.IOBase, types.CodeType, types.FrameType)
_IGNORED_NAMES = {"BlockValuesRefs"}  # Where pandas lists the views of a column.


class Walk:
    """The ``facts`` about all that ``roots`` lead to, and a ``watch`` on where they were found."""

    def __init__(
        self, roots: Sequence[object], seen: Observation, kept: KeptTensors, exact: bool = False
    ) -> None:
        self.facts: list[tuple[str, object]] = []
        self.anchors: list[object] = []  # The objects that facts speak of by identity.
        self.generators: list[Any] = []
        self.obstacle: str | None = None  # Why no call in this state can be compiled.
        self.doubts = list(seen.doubts)
        self.compares_identity = self.has_odd_tensors = False
        self.watch = Watch()
        self.tensor_names: list[str] = []
        self.codes: list[types.CodeType] = []
        self._seen, self._kept, self._exact = seen, kept, exact
        self._visited: dict[int, tuple[int, object]] = {}
        self._pending: list[tuple[str, Any]] = [("an argument", root) for root in reversed(roots)]
        self._names: set[str] = set()
        self._filtered: list[tuple[Any, set[str]]] = []
        self._done: set[object] = set()
        self._running = {frame.f_code for frame in _frames()}
        self._stream: str | None = None
        self._attributes: set[int] = set()
        self._counters: set[str] = set()
        self._reflects = False
        self._reached: set[int] = set()  # The ids of the code of the functions met.
        self._library_spaces: list[tuple[dict[str, Any], set[str]]] = []
        self._library_names: set[str] = set()  # What code may ask of a library's module or class.
        self._walk()

    def _walk(self) -> None:
        self._peek("torch's validation", validates_distributions)
        for table in registries():
            self.watch.sized.append(table)
            added = (f for f in table.values() if not _is_core(f))
            self._follow("a registered function", added)
        self._drain()
        for key, (code, space, lines) in self._seen.executed.items():
            used = mentions_on(code, lines) if self._exact else mentions(code)
            self._read_code(code, space, used)
            self._names.add(code.co_name)
            if key in self._seen.exposed:  # As pandas finds the variables that a query names.
                self._follow_globals(space, used.words & space.keys())
        self._drain()
        if self._stream and not self._names.isdisjoint(_STREAM_READS):
            self._note_iterator(self._stream)
        for name in self._names & self._counters:
            self.obstacle = (
                f"it reads {name}, which changes while compiled code runs; anneal with kl_weight, "
                "or pass the number as an argument"
            )
        for name in self._names & _FRESH_GENERATORS:
            self.obstacle = f"its code draws random numbers outside torch, from {name}"
        if self._exact:
            self._doubt_the_code()

    def _drain(self) -> None:
        """Visits what is pending, until no name that code mentions leads anywhere new."""
        while True:
            while self._pending:
                name, item = self._pending.pop()
                self.facts.append((name, self._visit(name, item)))
                if len(self.facts) > _MAX_OBJECTS:
                    raise CompileError(f"it can reach more than {_MAX_OBJECTS:,} Python objects")
            everything = self._reflects or not self._names.isdisjoint(_REFLECTION)
            for space, taken in self._filtered:
                wanted = space.keys() & self._names
                if everything and "__name__" in space:  # Only a module's settings, not its code.
                    wanted |= {
                        n for n, v in space.items() if type(v) in SCALARS or type(v) is Tensor
                    }
                    self._doubt(f"it may look up any name in the module {space['__name__']}")
                elif everything:
                    wanted = set(space)
                self._follow_entries(space, wanted - taken)
                taken |= wanted
            for space, taken in self._library_spaces:
                wanted = (space.keys() & self._library_names) - taken
                self._follow_library_entries(space, wanted)
                taken |= wanted
            if not self._names.isdisjoint(("environ", "getenv")):
                self._follow_once("os.environ", [os.environ])
            if not self._pending:
                return

    def _doubt_the_code(self) -> None:
        """The walk must have led to each function that ran, or to the one that defines it."""
        codes = [executed.code for executed in self._seen.executed.values()]
        nested = {id(inner) for code in codes for inner in code.co_consts}
        for code in codes:
            if id(code) not in self._reached and id(code) not in nested:
                place = f"{code.co_filename}:{code.co_firstlineno}"
                self._doubt(f"ppl cannot see how it comes to call {code.co_qualname} (at {place})")
        for name in sorted(self._library_names - _PLAIN_SPECIALS):
            if name.startswith("__") and name.endswith("__"):
                self._doubt(f"it looks into Python's own workings, through {name}")

    def _doubt(self, reason: str) -> None:
        self.doubts.append(Doubt(Trust.VERIFIED, reason))

    def _vet(self, origin: Origin, what: str) -> None:
        if doubt := doubt_about(origin, what):
            self.doubts.append(doubt)

    def _note_iterator(self, name: str) -> None:
        self.obstacle = (
            f"it can reach the iterator {name!r}, which compiled code cannot advance; "
            "pass each batch as an argument"
        )

    def _is_new(self, task: object) -> bool:
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def _follow_once(self, name: str, children: Iterable[object]) -> None:
        if self._is_new(name):
            self._follow(name, children)

    def _peek(self, name: str, getter: Callable[[], object]) -> None:
        self.watch.peeks.append(getter)
        self._follow(name, [getter()])

    def _filter(self, space: dict[str, Any], taken: Iterable[str] = ()) -> None:
        """Follows just those entries of a namespace that user code mentions."""
        if self._is_new(id(space)):
            self._filtered.append((space, set(taken)))
            (self.watch.sized if "__name__" in space else self.watch.keyed).append(space)

    def _is_library(self, origin: Origin, module: object) -> bool:
        """Code of ppl's own also leads to the state that its statements read."""
        if origin.is_followed:
            return False
        parts = str(module).split(".")
        if parts[0] == "ppl" and parts[1:2] != ["compiler"] and self._is_new("ppl"):
            for getter in _AMBIENT:
                self._peek("the parameter store, the handlers or a setting", getter)
        return True

    def _is_library_class(self, kind: type) -> bool:
        return self._is_library(origin_of_class(kind), kind.__module__)

    def _follow(self, name: str, children: Iterable[object]) -> None:
        self._pending += [(name, child) for child in children]

    def _follow_entries(self, space: dict[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            if (id(space), name) in self._kept.places and type(space.get(name)) is Tensor:
                self.watch.add_probe(lambda name=name: type(space.get(name)))  # type: ignore[misc]
            elif self._is_new((id(space), name)):
                self.watch.add_entry(space, name)
                if name in space:
                    self._pending += [(name, space[name]), (name, name)]

    def _follow_globals(self, space: dict[str, Any], names: Iterable[str]) -> None:
        self._follow_entries(space, names)
        builtins = space.get("__builtins__", {})
        builtins = builtins if isinstance(builtins, dict) else vars(builtins)
        self._follow_entries(builtins, (builtins.keys() & names) - space.keys())

    def _watch_library(self, space: dict[str, Any]) -> None:
        """Watches the entries that code may ask for, since a user can assign to those too."""
        if self._is_new(id(space)):
            self._library_spaces.append((space, set()))

    def _follow_library_entries(self, space: dict[str, Any], names: set[str]) -> None:
        """Leaves out a library's tables and streams, which change all the time."""
        for name in sorted(names):
            if not isinstance(space[name], (*MUTABLE, io.IOBase)):
                self._follow_entries(space, [name])
            elif isinstance(space[name], io.IOBase):
                self._vet(Origin.EFFECTS, f"the stream {name!r}")
            else:
                self._vet(Origin.UNVETTED, f"a library's {name!r}")

    def _identify(self, item: object) -> int:
        self.anchors.append(item)
        return id(item)

    def _visit(self, name: str, item: Any) -> object:
        """Gives the facts about ``item`` itself, and queues what it refers to."""
        kind: type = type(item)
        if kind in SCALARS:
            return repr(item)
        if isinstance(item, _PRINTABLE):
            self._follow(_TYPE, [kind])
            if is_native(kind):
                return repr(item)
            if self._is_new(id(item)):  # A subclass may have attributes, and any repr.
                self._follow(name, [getattr(item, "__dict__", None)])
            return self._identify(item)
        # A constructor mentions every attribute, so only code that names the class can run it.
        if isinstance(item, type) and name != _TYPE and self._is_new((item, "__init__")):
            if is_native(item):
                self._vet(origin_of_native(item), f"{item.__module__}.{item.__qualname__}")
            for space in self._namespaces(item):
                self._follow_entries(space, space.keys() & {"__init__"})
        if id(item) in self._visited:
            return self._visited[id(item)][0]
        self._visited[id(item)] = len(self._visited), item
        self._reflects |= id(item) in _REFLECTORS
        if isinstance(item, Tensor):
            return self._visit_tensor(name, item)
        if isinstance(item, (*MUTABLE, tuple, frozenset)):
            return self._visit_container(name, item)
        if isinstance(item, types.FunctionType):
            return self._visit_function(item)
        if isinstance(item, type):
            return self._visit_class(item)
        if isinstance(item, types.ModuleType):
            is_library = self._is_library(origin_of_space(vars(item)), item.__name__)
            (self._watch_library if is_library else self._filter)(vars(item))
            self._follow(_TYPE, [kind])
            return self._identify(item)
        if isinstance(item, types.BuiltinFunctionType):
            self._vet(origin_of_native(item), item.__qualname__)
            if not isinstance(item.__self__, types.ModuleType):
                self._follow(name, [item.__self__])
            return self._identify(item)
        if isinstance(item, _BUFFERS):
            return self._visit_buffer(name, item)
        if isinstance(item, _GENERATORS):
            self.generators.append(item)
            self._vet(Origin.UNVETTED, f"the generator {name!r}")
            return "generator"
        if isinstance(item, contextlib.ContextDecorator) and hasattr(item, "kwds"):
            self._follow(name, [vars(item)[part] for part in ("func", "args", "kwds")])
            return "decorator"  # Each call makes a new generator from these.
        if isinstance(item, Opaque):
            self._follow(name, item.recorded_parts())
            attributes = getattr(item, "__dict__", {}).items()
            self._counters.update(n for n, v in attributes if type(v) is int and n[0] != "_")
            if item.is_public:
                self._vet(Origin.UNVETTED, f"the {kind.__name__} {name!r}")
        elif isinstance(item, io.IOBase):
            self._stream = name
            self._vet(Origin.EFFECTS, f"the stream {name!r}")
        elif isinstance(item, _IGNORED):
            self._vet(Origin.UNVETTED, f"the {kind.__name__} {name!r}")
        if isinstance(item, _IGNORED) or kind.__name__ in _IGNORED_NAMES:
            return kind.__name__
        if isinstance(item, Iterator | queue.SimpleQueue):
            self._note_iterator(name)
            return "iterator"
        if isinstance(item, weakref.ref | ContextVar):
            self._peek(name, item if isinstance(item, weakref.ref) else partial(item.get, None))
            return kind.__name__
        return self._visit_object(name, item)

    def _visit_tensor(self, name: str, tensor: Tensor) -> object:
        if not is_plain(tensor):
            self.has_odd_tensors = True
            return self._identify(tensor)
        self.watch.tensors.append(tensor)
        self.tensor_names.append(name)
        if type(tensor) not in (Tensor, torch.nn.Parameter):
            self._follow(_TYPE, [type(tensor)])
        if tensor.requires_grad and tensor.is_leaf:
            self._follow(f"{name}.grad", LEAF_FACTS(tensor))
        if getattr(tensor, ACCUMULATION_HOOKS):
            self.obstacle = f"{name!r} has a hook that waits for its accumulated gradient"
        if vars(tensor):
            self._filter(vars(tensor))
        history = tensor.grad_fn and self._identify(tensor.grad_fn)
        return str(tensor.dtype), tensor.requires_grad, tensor.shape, tensor.stride(), history

    def _visit_buffer(self, name: str, buffer: Any) -> object:
        if isinstance(buffer, np.memmap) and buffer.mode == "r":
            self._vet(Origin.UNVETTED, f"the mapped file {name!r}")
            return self._identify(buffer)
        if getattr(buffer, "nbytes", 0) > _LARGEST_ARRAY:
            self.obstacle = (
                f"it can reach {buffer.nbytes >> 20} MB of NumPy data in {name!r}, which each "
                "call would have to check; convert it to a tensor once, outside the model"
            )
            return self._identify(buffer)
        if isinstance(buffer, np.ndarray):
            self.watch.arrays.append(buffer)
            self._follow(name, [getattr(buffer, "__dict__", None)])  # A masked array's mask.
            if buffer.dtype == object:
                self._follow(name, [item for item in buffer.flat if type(item) not in SCALARS])
                self.anchors.append(buffer.copy())  # The checksum is of their addresses.
        return repr(self.watch.add_probe(partial(fingerprint, buffer)))

    def _visit_container(self, name: str, container: Any) -> object:
        kind: type = type(container)
        if isinstance(container, MUTABLE):
            self.watch.holders.append(container)
            # Referents leave out string keys. Those of a library's attributes do not change.
            if isinstance(container, dict) and container and id(container) not in self._attributes:
                self.watch.keyed.append(container)
        if not is_native(kind):
            self._follow(_TYPE, [kind])
            self._follow(name, [getattr(container, "__dict__", None)])
            slots = [x for base in kind.__mro__ for x in vars(base).get("__slots__", ())]
            self._follow(name, [getattr(container, slot, None) for slot in slots])
        if isinstance(container, defaultdict):
            self._follow(name, [container.default_factory])
        if isinstance(container, dict):
            for key, value in container.items() if kind is OrderedDict else dict.items(container):
                self._pending += [(key if isinstance(key, str) else name, value), (name, key)]
        elif SCALARS.issuperset(map(type, container)):
            return kind.__name__, repr(list(container))
        else:
            self._follow(name, container)
        return kind.__name__, len(container)

    def _visit_function(self, function: types.FunctionType) -> object:
        code, space = function.__code__, function.__globals__
        origin, has_run = origin_of_space(space), (id(code), id(space)) in self._seen.executed
        is_library = self._is_library(origin, space.get("__name__"))
        self._reached.add(id(code))
        may_run = has_run or (origin is Origin.USER and not self._exact)
        if is_library or may_run:
            self._pending += zip(code.co_freevars, function.__closure__ or (), strict=True)
        if may_run:
            self._follow(code.co_name, [function.__defaults__, function.__kwdefaults__])
            if not self._exact:
                self._read_code(code, space, mentions(code))
        if may_run or origin is Origin.USER:
            self._follow(code.co_name, [vars(function), function.__name__])
            self.watch.holders.append(function)
        return self._identify(code)

    def _read_code(self, code: types.CodeType, space: dict[str, Any], used: Mentions) -> None:
        self.codes.append(code)
        self._names |= used.names
        self._library_names |= used.attributes
        self._reflects |= used.matches_classes
        self.compares_identity |= used.compares_identity
        self._follow_globals(space, used.globals)
        if not used.globals.isdisjoint(("globals", "eval")):
            self._filter(space)
        if used.imports and self._is_new((code, "imports")):
            for name, module in list(sys.modules.items()):
                if used.attributes.issuperset(name.split(".")) or (
                    name.rpartition(".")[2] in used.attributes
                    and origin_of_space(getattr(module, "__dict__", {})).is_followed
                ):
                    self._follow(name, [module])

    def _namespaces(self, kind: type) -> Iterator[dict[str, Any]]:
        """Those of the bases that are the user's own."""
        for base in kind.__mro__:
            if not self._is_library_class(base):
                (space,) = gc.get_referents(vars(base))
                self.watch.classes[id(space)] = base
                yield space

    def _visit_class(self, kind: type) -> object:
        if issubclass(kind, torch.nn.Module):
            self._follow_once("a global module hook", module_hooks())
        inherited = [base for base in kind.__mro__ if self._is_library_class(base)]
        if not is_native(type(kind)):
            self._follow(_TYPE, [type(kind)])
        for base in inherited:
            if not is_native(base):
                self._watch_library(*gc.get_referents(vars(base)))
        for space in self._namespaces(kind):
            # Other methods, such as those of a training loop, count only if code mentions them.
            names = {
                name
                for name, member in space.items()
                if name != "__init__"
                and (callable(member) or not name.startswith(("__", "_abc_")))
                and getattr(member, "__code__", None) not in self._running
                and (
                    not (self._exact or isinstance(member, types.FunctionType))
                    or name.startswith(("__", "_pyro_"))
                    or name in _PROTOCOLS
                    or any(hasattr(base, name) for base in inherited)
                )
            }
            names |= {name for name, member in space.items() if self._has_run(member)}
            self._follow_entries(space, names)
            self._filter(space, names | {name for name in space if name.startswith("__")})
        if len(inherited) < len(kind.__mro__):
            self._peek(_TYPE, partial(getattr, kind, "__bases__"))
        return self._identify(kind)

    def _has_run(self, member: object) -> bool:
        return isinstance(member, types.FunctionType) and (
            (id(member.__code__), id(member.__globals__)) in self._seen.executed
        )

    def _visit_object(self, name: str, item: Any) -> object:
        kind: type = type(item)
        attributes = getattr(item, "__dict__", None)
        self._follow(_TYPE, [kind])
        libraries = {base.__name__ for base in kind.__mro__ if self._is_library_class(base)}
        is_users = libraries <= _BARE_MODULES and not self._is_library_class(kind)
        if is_users and type(attributes) is dict and not hasattr(kind, "__slots__"):
            names = self._library_attributes(kind, attributes) if len(libraries) > 1 else []
            names += attributes.keys() & _PROTOCOLS
            self._follow_entries(attributes, names)
            self._filter(attributes, names)
            self.watch.instances.append(item)
            return "object"
        if hasattr(kind, "shared_tables"):
            self.watch.shared.update(map(id, item.shared_tables()))
        children = [child for child in gc.get_referents(item) if child is not kind]
        self.watch.holders.append(item)
        self._attributes.add(id(attributes))
        self._follow(name, [*children, attributes if type(attributes) is dict else None])
        if isinstance(item, operator.attrgetter | operator.methodcaller):
            self._names.update(re.findall(r"\w+", repr(item)))
        if isinstance(item, torch.jit.ScriptModule):  # Its tensors are held outside Python.
            return self.watch.add_probe(lambda: [t.data_ptr() for t in item.state_dict().values()])
        native = next(base for base in kind.__mro__ if is_native(base))
        if not isinstance(item, _IMMUTABLE):
            self._vet(origin_of_native(native), f"the {kind.__name__} {name!r}")
        # An object that may hold more than it shows is known by its identity.
        shows_all = native in _TRANSPARENT and kind is not object
        return kind.__name__ if shows_all else self._identify(item)

    def _library_attributes(self, kind: type, attributes: Iterable[str]) -> list[str]:
        """Those of a user's ``nn.Module`` that torch or ppl may read."""
        members = [member for space in self._namespaces(kind) for member in space.values()]
        own = [mentions(m.__code__).names for m in members if isinstance(m, types.FunctionType)]
        return [
            name
            for name in attributes
            if name in _MODULE_STATE
            or name in _PROTOCOLS
            or hasattr(kind, name)
            or (name[0] == "_" and not any(name in names for names in own))
        ]


def _is_core(function: object) -> bool:
    return origin_of_space(getattr(function, "__globals__", {})) is Origin.CORE or (
        isinstance(function, type) and origin_of_class(function) is Origin.CORE
    )


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
