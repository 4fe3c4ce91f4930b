"""The parameter store: named, constrained values over unconstrained leaves."""

import os
import re
import threading
from collections.abc import Iterator, KeysView, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ppl.ambient import PROCESS, SCOPED_STORE, current_store
from ppl.params import checkpoint
from ppl.params.contents import Contents, StoredParam, overwrite
from ppl.params.declarations import DECLARED, check_declaration, first_start
from ppl.params.from_pyro import read_pyro_state
from ppl.params.names import (
    module_from_param_with_module_name,
    normalize_param_name,
    param_with_module_name,
    user_param_name,
)
from ppl.params.ownership import ModuleRegistry
from ppl.params.snapshots import install_loaded, install_state, live_state, parse_state
from ppl.params.state import State, decode_constraint, encode_constraint, pack_state, unpack_state
from ppl.params.values import InitialValue, constrain, unconstrain

__all__ = [
    "ParamStoreDict",
    "get_param_store",
    "module_from_param_with_module_name",
    "normalize_param_name",
    "param_with_module_name",
    "user_param_name",
]

_CREATION_LOCK = threading.Lock()


class ParamStoreDict(ModuleRegistry):
    """A mapping from names to constrained values, each a function of one unconstrained leaf.

    Get the current one from :func:`get_param_store`.
    """

    def __init__(self) -> None:
        self._own = Contents()
        self._stands_in_for: tuple[ParamStoreDict, ...] = ()

    @property
    def _contents(self) -> Contents:
        current = get_param_store()  # A store fetched before a scope began shows that scope.
        return current._own if self in current._stands_in_for else self._own

    def __reduce__(self) -> tuple[Any, ...]:
        return ParamStoreDict, (), self.get_state()  # A copy belongs to no module.

    def __setstate__(self, state: State) -> None:
        self.set_state(state)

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
            overwrite(entry.leaf, leaf)
        else:
            self._contents.put(name, StoredParam(leaf.requires_grad_(), constraint))

    def __delitem__(self, name: str) -> None:
        self._entry(name)
        self._contents.forget_leaf(name)
        del self._contents.entries[name]

    def _entry(self, name: str) -> StoredParam:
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
        if (declared := DECLARED.get()) is not None:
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
        initial, contents = init_constrained_value, self._contents
        entry = contents.entries.get(name)
        if isinstance(constraint, dict):  # It comes from get_state().
            constraint = decode_constraint(constraint)
        if entry is None:
            self._create(name, initial, constraint)
            return self[name]
        if name in contents.unplaced:
            start = first_start(name, initial, entry)
            if isinstance(start, Tensor):
                entry = entry.to(start.device, start.dtype if start.is_floating_point() else None)
            contents.put(name, entry)
        value = constrain(entry.leaf, entry.constraint)
        if initial is not value:  # A module's own parameter; a lazy module's has no shape yet.
            check_declaration(name, initial, constraint, entry, value)
        return value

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
                self._contents.put(name, StoredParam(leaf, _frozen(constraint)))

    def get_state(self) -> State:
        """A snapshot of plain data, which ``torch.save`` and a default ``torch.load`` accept."""
        state = live_state(self._contents)
        for part in state.keys() - {"constraints"}:
            state[part] = {name: value.detach().clone() for name, value in state[part].items()}
        return state

    def check_state(self, state: Mapping[str, Any]) -> None:
        """Raises the ``ValueError`` that :meth:`set_state` would, and changes nothing."""
        parse_state(self._contents, state)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Loads all of a state, or none of it if a shape or constraint differs from a live one.

        Live parameters are overwritten in place, so their modules, guides and optimizers see the
        new values. Parameters that the state does not mention stay as they are.
        """
        install_state(self._contents, state)

    def save(self, filename: str | os.PathLike[str]) -> None:
        """Writes the state to a checkpoint file, atomically."""
        tensors, record = pack_state(live_state(self._contents))
        checkpoint.write_checkpoint(filename, tensors, {"store": record})

    def load(
        self, filename: str | os.PathLike[str], map_location: torch.device | str | None = None
    ) -> None:
        """Reads a checkpoint file, or one that Pyro's store saved, into :meth:`set_state`.

        Live parameters stay on their device; new ones go to ``map_location`` or, without it, to
        the device and dtype of the initial value that next declares them.
        """
        if (state := read_pyro_state(filename)) is not None:
            return self.set_loaded_state(state, map_location)
        tensors, metadata = checkpoint.read_checkpoint(filename)
        if "store" not in metadata:
            raise ValueError(f"Cannot load {os.fspath(filename)!r}: it holds no parameter store.")
        self.set_loaded_state(unpack_state(tensors, metadata["store"]), map_location)

    def set_loaded_state(
        self, state: Mapping[str, Any], map_location: torch.device | str | None = None
    ) -> None:
        """Like :meth:`set_state` for a state from a file, which is placed as by :meth:`load`."""
        install_loaded(self._contents, state, map_location)

    @contextmanager
    def scope(self, state: State | None = None) -> Iterator[State]:
        """Swaps in a private store for this thread, empty or resumed from ``state``.

        The yielded state is filled on exit. Pass it again to go on with the same parameters.
        """
        private = ParamStoreDict()
        private._stands_in_for = (self, *self._stands_in_for, get_param_store(), PROCESS.store)
        if state is None:
            state = {"params": {}, "constraints": {}}
        for name, entry in parse_state(private._own, state).items():
            # An earlier scope left its leaves here, and optimizers and modules still hold them.
            if entry.leaf.requires_grad or isinstance(entry.leaf, nn.Parameter):
                private._own.put(name, entry)
            else:
                private._own.put(name, entry._replace(leaf=entry.leaf.clone().requires_grad_()))
        private._own.loaded_buffers.update(state.get("buffers", {}))
        token = SCOPED_STORE.set(private)
        try:
            yield state
        finally:
            SCOPED_STORE.reset(token)
            state.update(live_state(private._own))


PROCESS.store = ParamStoreDict()


def get_param_store() -> ParamStoreDict:
    """Returns the store of this thread's innermost scope, or else the one the process shares."""
    return current_store()


def _frozen(constraint: Constraint) -> Constraint:
    """Copies bounds that are tensors, so that they keep no autograd graph and cannot change."""
    if any(isinstance(bound, Tensor) for bound in vars(constraint).values()):
        return decode_constraint(encode_constraint(constraint))
    return constraint
