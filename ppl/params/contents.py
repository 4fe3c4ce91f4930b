"""The tables inside a parameter store, and when a value may take the place of another."""

import re
import weakref
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions.constraints import Constraint

from ppl.params.state import decode_constraint, encode_constraint, same_constraint

START_AFRESH = "Use another name, or call ppl.clear_param_store() between unrelated fits."


class StoredParam(NamedTuple):
    leaf: Tensor
    constraint: Constraint
    owner: weakref.ref[nn.Module] | None = None  # The module that holds the same leaf.

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> "StoredParam":
        """The entry on ``device``, with a new leaf if it has to move or to change its dtype."""
        leaf = self.leaf.detach().to(device, dtype)
        if (leaf.device, leaf.dtype) == (self.leaf.device, self.leaf.dtype):
            return self
        constraint = decode_constraint(encode_constraint(self.constraint, device))
        return StoredParam(leaf.requires_grad_(), constraint)


@dataclass
class Contents:
    entries: dict[str, StoredParam] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)  # By the id of the leaf.
    buffers: dict[str, tuple[weakref.ref[nn.Module], str]] = field(default_factory=dict)
    loaded_buffers: dict[str, Tensor] = field(default_factory=dict)  # Their module has not run.
    unplaced: set[str] = field(default_factory=set)  # Read from a file, and not declared since.
    pyro_owners: set[str] = field(default_factory=set)  # The modules whose values Pyro fitted.

    def shared_tables(self) -> list[object]:
        """Tells the compiler not to take back what is added here: another thread may do that."""
        return list(vars(self).values())

    def put(self, name: str, entry: StoredParam) -> None:
        if name not in self.entries:
            check_carried(name, self.pyro_owners)
        elif self.entries[name].leaf is not entry.leaf:
            self.forget_leaf(name)
        self.entries[name] = entry
        self.unplaced.discard(name)
        self.names.setdefault(id(entry.leaf), name)

    def forget_leaf(self, name: str) -> None:
        leaf = self.entries[name].leaf
        self.names.pop(id(leaf), None)
        for alias, entry in list(self.entries.items()):  # Tied weights have several names.
            if entry.leaf is leaf and alias != name:
                self.names.setdefault(id(leaf), alias)

    def live_buffers(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, (owner, key) in list(self.buffers.items())
            if (module := owner()) is not None and (buffer := module._buffers.get(key)) is not None
        }


def owner_of(name: str) -> str:
    """The outermost module in a parameter's name, or an empty string."""
    owner, *rest = re.split(r"\.|\$\$\$", name)
    return owner if rest else ""


def check_carried(missing: str, pyro_owners: set[str]) -> None:
    """Raises if a module that Pyro has fitted would start one of its parameters afresh."""
    if pyro_owners and (owner := owner_of(missing)) in pyro_owners:
        raise ValueError(
            f"The fit from Pyro has values for {owner!r}, but none for its parameter {missing!r}. "
            "Either the model has changed, or this is a flow, which ppl builds from other "
            "parameters. Call ppl.clear_param_store() and fit it again."
        )


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copies in place, so that everything that holds ``target`` sees the new value."""
    with torch.no_grad():
        target.copy_(source)


def check_shape(what: str, live: Tensor, stored: Tensor) -> None:
    """Raises unless ``stored`` can be copied into ``live`` without broadcasting."""
    if live.shape != stored.shape:
        raise ValueError(
            f"{what} has shape {tuple(live.shape)}, but its stored or loaded value has shape "
            f"{tuple(stored.shape)}. {START_AFRESH}"
        )


def check_fit(what: str, live: StoredParam, stored: StoredParam) -> None:
    """Raises unless the stored leaf means the same in the place of the live one."""
    check_shape(what, live.leaf, stored.leaf)
    if not same_constraint(live.constraint, stored.constraint):
        raise ValueError(
            f"{what} has constraint {live.constraint}, but its stored or loaded value has "
            f"{stored.constraint}. {START_AFRESH}"
        )
