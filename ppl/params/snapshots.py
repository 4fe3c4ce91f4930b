"""Takes a store's state out, and checks and installs one."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from ppl.params.contents import (
    Contents,
    StoredParam,
    check_carried,
    check_fit,
    check_shape,
    overwrite,
    owner_of,
)
from ppl.params.state import Described, State, decode_constraint, encode_constraint


def live_state(contents: Contents) -> State:
    """The state, with the store's own tensors in it."""
    entries = dict(contents.entries)
    state: State = {
        "params": {name: entry.leaf for name, entry in entries.items()},
        "constraints": {n: Described(encode_constraint(e.constraint)) for n, e in entries.items()},
    }
    if buffers := contents.loaded_buffers | contents.live_buffers():
        state["buffers"] = buffers
    return state


def parse_state(contents: Contents, state: Mapping[str, Any]) -> dict[str, StoredParam]:
    """The entries of ``state``. Raises ``ValueError`` unless they fit those of ``contents``."""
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
            constraint = decode_constraint(encode_constraint(state["constraints"][name]))
            if not (isinstance(value, Tensor) and isinstance(constraint, Constraint)):
                raise ValueError("it needs a tensor and a constraint")
            if not (value.is_floating_point() or value.is_complex()):
                raise ValueError(f"it has dtype {value.dtype}, which cannot be optimised")
        except ValueError as error:
            raise ValueError(f"Cannot load parameter {name!r}: {error}.") from None
        incoming[name] = StoredParam(value, constraint)
        if (live := contents.entries.get(name)) is not None:
            check_fit(f"Parameter {name!r}", live, incoming[name])
    for name, buffer in contents.live_buffers().items():
        check_shape(f"Buffer {name!r}", buffer, state.get("buffers", {}).get(name, buffer))
    return incoming


def _is_pyros(state: Mapping[str, Any]) -> bool:
    """Pyro hands out its live leaves and constraints, where we give copies and descriptions."""
    is_described = any(isinstance(x, dict) for x in state["constraints"].values())
    return not is_described and all(x.requires_grad for x in state["params"].values())


def install_state(contents: Contents, state: Mapping[str, Any]) -> None:
    """Loads all of ``state`` or none of it."""
    incoming = parse_state(contents, state)
    owners = set(map(owner_of, incoming)) - {""} if _is_pyros(state) else set()
    for name in sorted(contents.entries.keys() - incoming.keys()):
        check_carried(name, owners)
    contents.pyro_owners.difference_update(map(owner_of, incoming))
    for name, (value, constraint, _) in incoming.items():
        if (live := contents.entries.get(name)) is not None:
            overwrite(live.leaf, value)
            if live.owner is not None and live.owner() is None:  # It is for the next module.
                contents.put(name, live._replace(owner=None))
        else:
            contents.put(name, StoredParam(value.detach().clone().requires_grad_(), constraint))
    contents.pyro_owners.update(owners)
    live_buffers = contents.live_buffers()
    for name, value in state.get("buffers", {}).items():
        if name in live_buffers:
            overwrite(live_buffers[name], value)
        else:
            contents.loaded_buffers[name] = value.detach().clone()


def install_loaded(
    contents: Contents, state: Mapping[str, Any], device: torch.device | str | None = None
) -> None:
    """Installs the state from a file, and moves the parameters that are new to ``device``.

    Without one, they wait on the default device for a declaration to say where they belong.
    """
    known = set(contents.entries)
    install_state(contents, state)
    new = [name for name in state["params"] if name not in known]
    for name in new:
        contents.put(name, contents.entries[name].to(device or torch.get_default_device()))
    contents.unplaced.update(new if device is None else ())
