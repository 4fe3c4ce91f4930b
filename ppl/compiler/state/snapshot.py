"""Everything that a function can reach through Python, and whether it has changed.

Compiled code has this state built in. A snapshot follows containers, attributes, closures and
globals. In modules and in objects of plain user classes it follows only the names that user code
mentions, so that a training loop's own counters do not look like changes to the model.
"""

import array
import contextlib
import ctypes
import enum
import gc
import hashlib
import io
import logging
import operator
import os
import queue
import random
import re
import site
import sys
import types
import weakref
from collections import OrderedDict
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
from ppl.compiler.state.bytecode import mentions
from ppl.compiler.state.regions import byte_range, find_regions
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
_LIBRARIES = sys.stdlib_module_names | {
    *("ppl", "torch", "numpy", "scipy", "pandas", "sklearn", "matplotlib", "zuko"),
    *("opt_einsum", "tqdm", "pytest", "_pytest", "hypothesis"),
}
_PACKAGE_FOLDERS = (
    *site.getsitepackages(),
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    os.path.dirname(os.path.dirname(torch.__file__)) + os.sep,
)
# With one of these, code can reach names that it does not mention.
_REFLECTION = {"getattr", "vars", "__dict__", "asdict", "astuple", "eval", "globals", "__getattr__"}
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
_BARE_MODULES = {"Module", "PyroModule", "object"}
_MODULE_STATE = frozenset(vars(torch.nn.Module()))
_TYPE = "__class__"  # The name under which an instance leads to its class.


class Opaque:
    """Marks a class whose instances a snapshot does not look into."""

    __slots__ = ()

    def recorded_parts(self) -> Iterable[object]:
        """The parts that compiled code does depend on. They must never be rebound."""
        return ()


_IGNORED = (Opaque, logging.Logger, io.IOBase, types.CodeType, types.FrameType)
_IGNORED_NAMES = {"BlockValuesRefs"}  # Where pandas lists the views of a column.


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
        self.generators: list[Any] = []
        self.obstacle: str | None = None  # Why no call in this state can be compiled.
        self.compares_identity = False
        self.watch = Watch()
        self.tensors = self.watch.tensors
        self._tensor_names: list[str] = []
        self._facts: list[tuple[str, object]] = []
        self._visited: dict[int, tuple[int, object]] = {}
        self._pending: list[tuple[str, Any]] = [("an argument", root) for root in reversed(roots)]
        self._names: set[str] = set()
        self._filtered: list[tuple[Any, set[str]]] = []
        self._done: set[object] = set()
        self._running = {frame.f_code for frame in _frames()}
        self._codes: list[types.CodeType] = []
        self._stream: str | None = None
        self._attributes: set[int] = set()
        self._counters: set[str] = set()
        self._walk()
        self._place_tensors()
        self.key = hashlib.blake2b(repr([fact for _, fact in self._facts]).encode()).digest()
        self.positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.watch.seal(roots)
        self.leaves = self.watch.leaves
        #: A quick check that a snapshot of given roots would equal this one, addresses included.
        self.holds = self.watch.holds
        del self._visited, self._running

    def change(self) -> str | None:
        """The name of something that has changed since the snapshot was taken."""
        return None if self.holds(self.roots) else self.first_difference(Snapshot(self.roots))

    def place_of(self, name: str) -> str:
        """A phrase that points to the user's function that mentions ``name``, if there is one."""
        codes = sorted(
            self._codes,
            key=lambda code: (
                name not in mentions(code).names | {*code.co_freevars, *code.co_varnames}
            ),
        )
        return "".join(
            f" (in the function at {c.co_filename}:{c.co_firstlineno})" for c in codes[:1]
        )

    def first_difference(self, other: "Snapshot") -> str | None:
        """The name of something that the two snapshots disagree on, addresses included."""
        for (name, fact), (_, other_fact) in zip(self._facts, other._facts, strict=False):
            if fact != other_fact:
                return name
        if self.key != other.key:
            return "an attribute"
        for position, name in enumerate(self._tensor_names):
            is_same = self.tensors[position] is other.tensors[position]
            if not is_same or self._addresses[position] != other._addresses[position]:
                return name
        return None

    def _walk(self) -> None:
        self._peek("torch's validation", validates_distributions)
        for table in registries():
            self.watch.sized.append(table)
            added = [f for f in table.values() if not _is_installed(f)]
            self._follow("a registered function", added)
        while self._pending:
            while self._pending:
                name, item = self._pending.pop()
                self._facts.append((name, self._visit(name, item)))
            if len(self._facts) > _MAX_OBJECTS:
                raise CompileError(f"it can reach more than {_MAX_OBJECTS:,} Python objects")
            everything = not self._names.isdisjoint(_REFLECTION)
            for space, taken in self._filtered:
                wanted = space.keys() & self._names
                if everything and "__name__" in space:  # Only a module's settings, not its code.
                    wanted |= {
                        n for n, v in space.items() if type(v) in SCALARS or type(v) is Tensor
                    }
                elif everything:
                    wanted = set(space)
                self._follow_entries(space, wanted - taken)
                taken |= wanted
            if not self._names.isdisjoint(("environ", "getenv")):
                self._follow_once("os.environ", [os.environ])
        if self._stream and not self._names.isdisjoint(_STREAM_READS):
            self._note_iterator(self._stream)
        for name in self._names & self._counters:
            self.obstacle = (
                f"it reads {name}, which changes while compiled code runs; anneal with kl_weight, "
                "or pass the number as an argument"
            )
        for name in self._names & _FRESH_GENERATORS:
            self.obstacle = f"its code draws random numbers outside torch, from {name}"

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

    def _is_library(self, module: object) -> bool:
        """Code of ppl's own also leads to the state that its statements read."""
        package = module.partition(".")[0] if isinstance(module, str) else None
        if package == "ppl" and not str(module).startswith("ppl.compiler") and self._is_new("ppl"):
            for getter in _AMBIENT:
                self._peek("the parameter store, the handlers or a setting", getter)
        return package in _LIBRARIES

    def _follow(self, name: str, children: Iterable[object]) -> None:
        self._pending += [(name, child) for child in children]

    def _follow_entries(self, space: dict[str, Any], names: Iterable[str]) -> None:
        for name in sorted(names):
            self.watch.add_entry(space, name)
            if name in space:
                self._pending += [(name, space[name]), (name, name)]

    def _identify(self, item: object) -> int:
        self.anchors.append(item)
        return id(item)

    def _visit(self, name: str, item: Any) -> object:
        """Gives the facts about ``item`` itself, and queues what it refers to."""
        kind = type(item)
        if kind in SCALARS:
            return repr(item)
        if isinstance(item, _PRINTABLE):
            self._follow(_TYPE, [kind])
            return repr(item)
        # A constructor mentions every attribute, so only code that names the class can run it.
        if isinstance(item, type) and name != _TYPE and self._is_new((item, "__init__")):
            for space in self._namespaces(item):
                self._follow_entries(space, space.keys() & {"__init__"})
        if id(item) in self._visited:
            return self._visited[id(item)][0]
        self._visited[id(item)] = len(self._visited), item
        if isinstance(item, Tensor):
            return self._visit_tensor(name, item)
        if isinstance(item, (*MUTABLE, tuple, frozenset)):
            return self._visit_container(name, item)
        if isinstance(item, types.FunctionType):
            return self._visit_function(item)
        if isinstance(item, type):
            return self._visit_class(item)
        if isinstance(item, types.ModuleType):
            if not self._is_library(item.__name__):
                self._filter(vars(item))
            return self._identify(item)
        if isinstance(item, _BUFFERS):
            return self._visit_buffer(name, item)
        if isinstance(item, _GENERATORS):
            self.generators.append(item)
            return "generator"
        if isinstance(item, contextlib.ContextDecorator) and hasattr(item, "kwds"):
            self._follow(name, [vars(item)[part] for part in ("func", "args", "kwds")])
            return "decorator"  # Each call makes a new generator from these.
        if isinstance(item, Opaque):
            self._follow(name, item.recorded_parts())
            attributes = getattr(item, "__dict__", {}).items()
            self._counters.update(n for n, v in attributes if type(v) is int and n[0] != "_")
        if isinstance(item, io.IOBase):
            self._stream = name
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
            return self._identify(tensor)
        self.tensors.append(tensor)
        self._tensor_names.append(name)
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
        kind = type(container)
        if isinstance(container, MUTABLE):
            self.watch.holders.append(container)
            # Referents leave out string keys. Those of a library's attributes do not change.
            if isinstance(container, dict) and container and id(container) not in self._attributes:
                self.watch.keyed.append(container)
        if kind.__module__ not in ("builtins", "collections"):
            self._follow(_TYPE, [kind])
            self._follow(name, [getattr(container, "__dict__", None)])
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
        self._pending += zip(code.co_freevars, function.__closure__ or (), strict=True)
        if not self._is_library(space.get("__name__")):
            used = mentions(code)
            self._codes.append(code)
            self._names |= used.names
            self.compares_identity |= used.compares_identity
            self._follow_entries(space, used.globals)
            if not used.globals.isdisjoint(("globals", "eval")):
                self._filter(space)
            for name, module in list(sys.modules.items()) if used.imports else ():
                if name.rpartition(".")[2] in used.names:
                    self._follow(name, [module])
            defaults = [function.__defaults__, function.__kwdefaults__, vars(function)]
            self._follow(code.co_name, defaults)
            self.watch.holders.append(function)
        return self._identify(code)

    def _namespaces(self, kind: type) -> Iterator[dict[str, Any]]:
        """Those of the bases that are the user's own."""
        for base in kind.__mro__:
            if not self._is_library(base.__module__):
                (space,) = gc.get_referents(vars(base))
                self.watch.classes[id(space)] = base
                yield space

    def _visit_class(self, kind: type) -> object:
        if issubclass(kind, torch.nn.Module):
            self._follow_once("a global module hook", module_hooks())
        inherited = [base for base in kind.__mro__ if self._is_library(base.__module__)]
        for space in self._namespaces(kind):
            # Other methods, such as those of a training loop, count only if code mentions them.
            names = {
                name
                for name, member in space.items()
                if name != "__init__"
                and (callable(member) or not name.startswith(("__", "_abc_")))
                and getattr(member, "__code__", None) not in self._running
                and (
                    not isinstance(member, types.FunctionType)
                    or name.startswith(("__", "_pyro_"))
                    or name in _PROTOCOLS
                    or any(hasattr(base, name) for base in inherited)
                )
            }
            self._follow_entries(space, names)
            self._filter(space, names | {name for name in space if name.startswith("__")})
        return self._identify(kind)

    def _visit_object(self, name: str, item: Any) -> object:
        kind = type(item)
        attributes = getattr(item, "__dict__", None)
        self._follow(_TYPE, [kind])
        libraries = {base.__name__ for base in kind.__mro__ if self._is_library(base.__module__)}
        is_users = libraries <= _BARE_MODULES and not self._is_library(kind.__module__)
        if is_users and type(attributes) is dict and not hasattr(kind, "__slots__"):
            names = self._library_attributes(kind, attributes) if len(libraries) > 1 else []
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
        # An object that shows nothing of itself is known by its identity.
        if (
            attributes is not None
            or kind in (types.CellType, types.MethodType)
            or hasattr(kind, "__slots__")
        ):
            return kind.__name__
        return self._identify(item)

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

    def _place_tensors(self) -> None:
        regions = find_regions(self.tensors)
        for name, tensor, region in zip(self._tensor_names, self.tensors, regions, strict=True):
            self._facts.append((name, (region.source, byte_range(tensor)[0] - region.start)))
        self.sources = [region.source for region in regions]  # One for each tensor.
        self.regions = list(dict(zip(self.sources, regions, strict=True)).values())


def _is_installed(function: object) -> bool:
    """Whether a function comes with a package, rather than from the user's own files."""
    module = sys.modules.get(getattr(function, "__module__", ""))
    return str(getattr(module, "__file__", "")).startswith(_PACKAGE_FOLDERS)


def _frames() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
