"""The parameter store: named, constrained values over unconstrained leaves."""

import gc
import os
import re
import threading
import warnings
import weakref
from collections.abc import Iterator, KeysView, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import constraints, transform_to
from torch.distributions.constraints import Constraint

from ppl import settings
from ppl.params import checkpoint, lazy
from ppl.params.state import (
    State,
    decode_constraint,
    encode_constraint,
    pack_state,
    same_constraint,
    unpack_state,
)
from ppl.params.values import InitialValue, constrain, unconstrain
from ppl.util import user_stacklevel

__all__ = [
    "ParamStoreDict",
    "get_param_store",
    "module_from_param_with_module_name",
    "normalize_param_name",
    "param_with_module_name",
    "user_param_name",
]

_DIVIDER = "$$$"
_START_AFRESH = "Use another name, or call ppl.clear_param_store() between unrelated fits."
_CREATION_LOCK = threading.Lock()
_LAZY_CHECKS_KEPT = 8
_DECLARED: ContextVar[set[str] | None] = ContextVar("declared_params", default=None)


class _Entry(NamedTuple):
    leaf: Tensor
    constraint: Constraint
    owner: weakref.ref[nn.Module] | None = None  # The module that holds the same leaf.


@dataclass
class _Contents:
    entries: dict[str, _Entry] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)  # By the id of the leaf.
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]] = field(default_factory=dict)
    loaded_buffers: dict[str, Tensor] = field(default_factory=dict)  # Their module has not run.
    lazy_checks: dict[str, tuple[int, ...]] = field(default_factory=dict)  # Recent fingerprints.

    def put(self, name: str, entry: _Entry) -> None:
        if name in self.entries and self.entries[name].leaf is not entry.leaf:
            self.forget_leaf(name)
        self.entries[name] = entry
        self.names.setdefault(id(entry.leaf), name)

    def forget_leaf(self, name: str) -> None:
        leaf = self.entries[name].leaf
        self.names.pop(id(leaf), None)
        for alias, entry in self.entries.items():  # Tied weights have several names.
            if entry.leaf is leaf and alias != name:
                self.names.setdefault(id(leaf), alias)


class ParamStoreDict:
    """A mapping from names to constrained values, each a function of one unconstrained leaf.

    Get the current one from :func:`get_param_store`.
    """

    def __init__(self) -> None:
        self._own = _Contents()
        self._stands_in_for: tuple[ParamStoreDict, ...] = ()

    @property
    def _contents(self) -> _Contents:
        current = _CURRENT.get()  # A store fetched before a scope began shows that scope.
        return current._own if self in current._stands_in_for else self._own

    def __len__(self) -> int:
        return len(self._contents.entries)

    def __contains__(self, name: object) -> bool:
        return name in self._contents.entries

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._contents.entries))

    def __getitem__(self, name: str) -> Tensor:
        entry = self._entry(name)
        return constrain(entry.leaf, entry.constraint)

    def __setitem__(self, name: str, new_constrained_value: Tensor) -> None:
        entry = self._contents.entries.get(name)
        constraint = constraints.real if entry is None else entry.constraint
        leaf = unconstrain(name, new_constrained_value, constraint)
        if entry is not None and entry.owner is not None and entry.leaf.shape == leaf.shape:
            _overwrite(entry.leaf, leaf)
        else:
            self._contents.put(name, _Entry(leaf.requires_grad_(), constraint))

    def __delitem__(self, name: str) -> None:
        self._entry(name)
        self._contents.forget_leaf(name)
        del self._contents.entries[name]
        self._contents.lazy_checks.pop(name, None)

    def _entry(self, name: str) -> _Entry:
        try:
            return self._contents.entries[name]
        except KeyError:
            raise KeyError(
                f"There is no parameter {name!r}. Give ppl.param an initial value, or first run "
                "the model or guide that declares it."
            ) from None

    def clear(self) -> None:
        """Forgets every parameter. Modules keep their own values."""
        for table in vars(self._contents).values():
            table.clear()

    def keys(self) -> KeysView[str]:
        """The names, in order of creation."""
        return self._contents.entries.keys()

    get_all_param_names = keys

    def values(self) -> Iterator[Tensor]:
        """The constrained values."""
        return (self[name] for name in self)

    def items(self) -> Iterator[tuple[str, Tensor]]:
        """Pairs of a name and its constrained value."""
        return ((name, self[name]) for name in self)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Pairs of a name and its unconstrained leaf. A tied leaf appears once."""
        contents = self._contents
        return [
            (name, entry.leaf)
            for name, entry in list(contents.entries.items())
            if contents.names.get(id(entry.leaf)) == name
        ]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        """The persistent buffers of the live modules that have run."""
        found = (
            (name, module._buffers.get(key))
            for name, (owner, key) in list(self._contents.buffers.items())
            if (module := owner()) is not None
        )
        return [(name, buffer) for name, buffer in found if buffer is not None]

    def param_name(self, p: Tensor) -> str | None:
        """The name of an unconstrained leaf, or None if it is not in the store."""
        return self._contents.names.get(id(p))

    def match(self, name: str) -> dict[str, Tensor]:
        """The constrained values whose names match the regular expression ``name``."""
        return {key: self[key] for key in self if re.match(name, key)}

    def replace_param(self, param_name: str, new_param: Tensor, old_param: Tensor) -> None:
        """Like ``store[param_name] = new_param``, if ``old_param`` is the present value."""
        if self._entry(param_name).leaf is not getattr(old_param, "unconstrained", object)():
            raise ValueError(f"old_param is not the present value of parameter {param_name!r}.")
        self[param_name] = new_param

    def get_param(
        self,
        name: str,
        init_tensor: InitialValue | None = None,
        constraint: Constraint = constraints.real,
        event_dim: int | None = None,
    ) -> Tensor:
        """What ``ppl.param`` does when no handler intervenes. Only plates read ``event_dim``."""
        if (declared := _DECLARED.get()) is not None:
            declared.add(name)
        if init_tensor is None:
            return self[name]
        return self.setdefault(name, init_tensor, constraint)

    def setdefault(
        self,
        name: str,
        init_constrained_value: InitialValue,
        constraint: Constraint = constraints.real,
    ) -> Tensor:
        """Returns the parameter ``name``, first creating it from a copy of the initial value.

        An unconstrained ``torch.nn.Parameter`` is not copied: its module trains with it.
        """
        initial = init_constrained_value
        entry = self._contents.entries.get(name)
        if entry is None:
            self._create(name, initial, constraint)
            self._is_new_lazy(name, initial)
            return self[name]
        value = constrain(entry.leaf, entry.constraint)
        if initial is value:  # A module's own parameter; a lazy module's has no shape yet.
            return value
        shape = getattr(initial, "shape", () if isinstance(initial, int | float) else None)
        if callable(initial) and settings.validation_enabled() and self._is_new_lazy(name, initial):
            shape = lazy.declared_shape(initial)
        if shape is not None and not _fits(shape, value, entry):
            problem = (
                f"Parameter {name!r} is declared with shape {tuple(shape)}, but the store holds "
                f"one of shape {tuple(value.shape)}. {_START_AFRESH}"
            )
            if not callable(initial):
                raise ValueError(problem)
            warnings.warn(problem, stacklevel=user_stacklevel())  # It may be meant to run once.
        if (
            constraint is not constraints.real  # The default declares nothing.
            and settings.validation_enabled()
            and not same_constraint(constraint, entry.constraint)
        ):
            warnings.warn(
                f"Parameter {name!r} is declared with constraint {constraint}, but keeps "
                f"{entry.constraint}, with which it was created. {_START_AFRESH} For a bound that "
                "moves, transform an unconstrained parameter yourself.",
                stacklevel=user_stacklevel(),
            )
        return value

    def _is_new_lazy(self, name: str, initial: InitialValue) -> bool:
        """Whether ``initial`` is safe to call, and unlike the recent declarations of ``name``."""
        checks, key = self._contents.lazy_checks, lazy.fingerprint(initial)
        if key is None or key in checks.get(name, ()):
            return False
        checks[name] = (key, *checks.get(name, ()))[:_LAZY_CHECKS_KEPT]
        return True

    def _create(self, name: str, initial: InitialValue, constraint: Constraint) -> None:
        if not isinstance(name, str):
            raise TypeError(f"A parameter's name is a string, but got {name!r}.")
        value = initial() if callable(initial) else initial
        with torch.inference_mode(False):
            leaf = unconstrain(name, value, constraint).requires_grad_()
        if isinstance(value, nn.Parameter) and constraint is constraints.real:
            leaf = value
        with _CREATION_LOCK:
            if name not in self:
                self._contents.put(name, _Entry(leaf, _frozen(constraint)))

    def adopt(
        self,
        name: str,
        leaf: Tensor,
        owner: nn.Module,
        constraint: Constraint = constraints.real,
        *,
        share: bool = True,
    ) -> Tensor:
        """Registers a module's own unconstrained ``leaf``, and returns the one it should use.

        A value that the store already has, from a checkpoint say, is copied into ``leaf``. If
        another module holds the name, this warns. With ``share`` it returns that module's leaf,
        and a module that is gone simply bequeaths its value; without, the name passes to ``leaf``.
        """
        if (declared := _DECLARED.get()) is not None:
            declared.add(name)
        contents = self._contents
        entry = contents.entries.get(name)
        if entry is not None and entry.leaf is leaf:
            if entry.owner is not None and entry.owner() is not None:
                return leaf
        elif entry is not None:
            if entry.owner is not None and entry.owner() is owner:  # It has a new parameter.
                contents.put(name, entry._replace(leaf=leaf, constraint=constraint))
                return leaf
            taken = _has_live_owner(entry) if share else entry.owner is not None
            if share or not taken:
                _check_fit(f"Parameter {name!r} of {type(owner).__name__}", leaf, constraint, entry)
            if taken:
                outcome = (
                    "both now share the first one's values" if share else "it replaces the first"
                )
                warnings.warn(
                    f"Parameter {name!r} belongs to another module or guide, and a second "
                    f"{type(owner).__name__} declares it: {outcome}. Give the modules different "
                    "names or one parent, or call ppl.clear_param_store() between unrelated fits.",
                    stacklevel=user_stacklevel(),
                )
                if share:
                    return entry.leaf
            else:
                _overwrite(leaf, entry.leaf)
        contents.put(name, _Entry(leaf, constraint, weakref.ref(owner)))
        return leaf

    def preview(self, name: str, leaf: Tensor, constraint: Constraint) -> None:
        """Shows ``leaf`` the value that :meth:`adopt` will give it, without taking the name."""
        entry = self._contents.entries.get(name)
        if (
            entry is not None
            and (entry.owner is None or entry.owner() is None)
            and entry.leaf is not leaf
            and entry.leaf.shape == leaf.shape
            and same_constraint(constraint, entry.constraint)
            and not torch.equal(
                entry.leaf.to(leaf), leaf
            )  # A write would spoil a pending backward.
        ):
            _overwrite(leaf, entry.leaf)

    def adopt_buffer(self, name: str, owner: nn.Module, key: str) -> None:
        """Includes a module's buffer in the state, and gives it any value loaded earlier."""
        contents, buffer = self._contents, owner._buffers[key]
        known = contents.buffers.get(name)
        if known is not None and known[0]() is not None:
            return
        if buffer is None or key in owner._non_persistent_buffers_set:
            return
        if name in contents.loaded_buffers:
            _check_shape(f"Buffer {name!r}", buffer, contents.loaded_buffers[name])
            _overwrite(buffer, contents.loaded_buffers.pop(name))
        contents.buffers[name] = weakref.ref(owner), key

    def is_unclaimed(self, name: str) -> bool:
        """Whether ``name`` has a value, such as a loaded one, that no module has taken yet."""
        entry = self._contents.entries.get(name)
        return entry is not None and entry.owner is None

    def get_state(self) -> State:
        """A snapshot of plain data, which ``torch.save`` and a default ``torch.load`` accept."""
        state = self._live_state()
        for part in state.keys() - {"constraints"}:
            state[part] = {name: value.detach().clone() for name, value in state[part].items()}
        return state

    def _live_state(self) -> State:
        entries = dict(self._contents.entries)
        state: State = {
            "params": {name: entry.leaf for name, entry in entries.items()},
            "constraints": {name: encode_constraint(e.constraint) for name, e in entries.items()},
        }
        if buffers := self._contents.loaded_buffers | dict(self.named_buffers()):
            state["buffers"] = buffers
        return state

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raises the ``ValueError`` that :meth:`set_state` would, and changes nothing."""
        self._parse(state)

    def _parse(self, state: Mapping[str, Any]) -> dict[str, _Entry]:
        if not (
            isinstance(state, Mapping)
            and state.keys() - {"buffers"} == {"params", "constraints"}
            and all(isinstance(part, Mapping) for part in state.values())
            and state["params"].keys() == state["constraints"].keys()
            and all(isinstance(x, Tensor) for x in state.get("buffers", {}).values())
        ):
            raise ValueError(
                "This is not a parameter store's state: expected what get_state() returns, a dict "
                "with 'params' and 'constraints' for the same names."
            )
        incoming = {}
        for name, value in state["params"].items():
            try:
                constraint = decode_constraint(state["constraints"][name])
                if not (isinstance(value, Tensor) and isinstance(constraint, Constraint)):
                    raise ValueError("it needs a tensor and a constraint")
                if not (value.is_floating_point() or value.is_complex()):
                    raise ValueError(f"it has dtype {value.dtype}, which cannot be optimised")
            except ValueError as error:
                raise ValueError(f"Cannot load parameter {name!r}: {error}.") from None
            incoming[name] = _Entry(value, constraint)
            if (live := self._contents.entries.get(name)) is not None:
                _check_fit(f"Parameter {name!r}", live.leaf, live.constraint, incoming[name])
        for name, buffer in self.named_buffers():
            _check_shape(f"Buffer {name!r}", buffer, state.get("buffers", {}).get(name, buffer))
        return incoming

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Loads all of a state, or none of it if a shape or constraint differs from a live one.

        Live parameters are overwritten in place, so their modules, guides and optimizers see the
        new values. Parameters that the state does not mention stay as they are.
        """
        contents = self._contents
        for name, (value, constraint, _) in self._parse(state).items():
            if (live := contents.entries.get(name)) is not None:
                _overwrite(live.leaf, value)
                if live.owner is not None and live.owner() is None:  # It is for the next module.
                    contents.put(name, live._replace(owner=None))
            else:
                contents.put(name, _Entry(value.detach().clone().requires_grad_(), constraint))
        live_buffers = dict(self.named_buffers())
        for name, value in state.get("buffers", {}).items():
            if name in live_buffers:
                _overwrite(live_buffers[name], value)
            else:
                contents.loaded_buffers[name] = value.detach().clone()

    def save(self, filename: str | os.PathLike[str]) -> None:
        """Writes the state to a checkpoint file, atomically."""
        tensors, record = pack_state(self._live_state())
        checkpoint.write_checkpoint(filename, tensors, {"store": record})

    def load(
        self, filename: str | os.PathLike[str], map_location: torch.device | str | None = None
    ) -> None:
        """Reads a checkpoint file into :meth:`set_state`.

        Live parameters stay on their device; new ones go to ``map_location`` or the default device.
        """
        tensors, metadata = checkpoint.read_checkpoint(filename)
        if "store" not in metadata:
            raise ValueError(f"Cannot load {os.fspath(filename)!r}: it holds no parameter store.")
        device = torch.get_default_device() if map_location is None else map_location
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        self.set_state(unpack_state(tensors, metadata["store"]))

    @contextmanager
    def scope(self, state: State | None = None) -> Iterator[State]:
        """Swaps in a private store for this thread, empty or resumed from ``state``.

        The yielded state is filled on exit. Pass it again to go on with the same parameters.
        """
        private = ParamStoreDict()
        private._stands_in_for = (self, *self._stands_in_for, _CURRENT.get(), _DEFAULT)
        if state is None:
            state = {"params": {}, "constraints": {}}
        for name, entry in private._parse(state).items():
            # An earlier scope left its leaves here, and optimizers and modules still hold them.
            if entry.leaf.requires_grad or isinstance(entry.leaf, nn.Parameter):
                private._own.put(name, entry)
            else:
                private._own.put(name, entry._replace(leaf=entry.leaf.clone().requires_grad_()))
        private._own.loaded_buffers.update(state.get("buffers", {}))
        token = _CURRENT.set(private)
        try:
            yield state
        finally:
            _CURRENT.reset(token)
            state.update(private._live_state())


_DEFAULT = ParamStoreDict()
_CURRENT: ContextVar[ParamStoreDict] = ContextVar("param_store", default=_DEFAULT)


def get_param_store() -> ParamStoreDict:
    """Returns the store of this thread's innermost scope, or else the one the process shares."""
    return _CURRENT.get()


@contextmanager
def watch_declarations() -> Iterator[set[str]]:
    """Yields the names that get declared inside, even where ``poutine.block`` hides them."""
    declared: set[str] = set()
    token = _DECLARED.set(declared)
    try:
        yield declared
    finally:
        _DECLARED.reset(token)


def _fits(shape: tuple[int, ...], value: Tensor, entry: _Entry) -> bool:
    """Whether a start of ``shape`` gives ``value``. A scalar may meet bounds that are vectors."""
    return shape == value.shape or (
        len(shape) >= entry.constraint.event_dim
        and transform_to(entry.constraint).inverse_shape(shape) == entry.leaf.shape
    )


def _overwrite(target: Tensor, source: Tensor) -> None:
    with torch.no_grad():
        target.copy_(source)


def _frozen(constraint: Constraint) -> Constraint:
    """Copies bounds that are tensors, so that they keep no autograd graph and cannot change."""
    if any(isinstance(bound, Tensor) for bound in vars(constraint).values()):
        return decode_constraint(encode_constraint(constraint))
    return constraint


def _has_live_owner(entry: _Entry) -> bool:
    if entry.owner is None or entry.owner() is None:
        return False
    gc.collect()  # A discarded module may linger in a reference cycle.
    return entry.owner() is not None


def _check_shape(what: str, live: Tensor, stored: Tensor) -> None:
    if live.shape != stored.shape:
        raise ValueError(
            f"{what} has shape {tuple(live.shape)}, but its stored or loaded value has shape "
            f"{tuple(stored.shape)}. {_START_AFRESH}"
        )


def _check_fit(what: str, leaf: Tensor, constraint: Constraint, stored: _Entry) -> None:
    _check_shape(what, leaf, stored.leaf)
    if not same_constraint(constraint, stored.constraint):
        raise ValueError(
            f"{what} has constraint {constraint}, but its stored or loaded value has "
            f"{stored.constraint}. {_START_AFRESH}"
        )


def param_with_module_name(pyro_name: str, param_name: str) -> str:
    """The name under which ``ppl.module(pyro_name, ...)`` stores a parameter."""
    return f"{pyro_name}{_DIVIDER}{param_name}"


def module_from_param_with_module_name(param_name: str) -> str:
    """The module's part of a name made by :func:`param_with_module_name`."""
    return param_name.partition(_DIVIDER)[0]


def user_param_name(param_name: str) -> str:
    """A stored name without the part that ``ppl.module`` added."""
    return param_name.split(_DIVIDER, 1)[-1]


def normalize_param_name(name: str) -> str:
    """A stored name with dots alone, as ``torch.nn`` would write it."""
    return name.replace(_DIVIDER, ".")
