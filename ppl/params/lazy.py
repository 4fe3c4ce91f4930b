"""Finds the shape that a lazy initial value declares, where no program could notice the call."""

import contextlib
import dis
import weakref
from collections import deque
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.util import preserve_rng_state

_PURE_MODULES = ("torch", "numpy", "math", "ppl.distributions", "torch.distributions")
_WRITING_OPCODES = (
    "STORE_ATTR",
    "STORE_DEREF",
    "STORE_GLOBAL",
    "STORE_SUBSCR",
    "STORE_SLICE",
    "IMPORT_NAME",
)
_NAMES_WITH_EFFECTS = {"append", "backward", "load", "next", "open", "pop", "print", "save"}
_MAX_DEPTH = 4
_FINGERPRINTS_KEPT = 8

# By the id of a leaf, until it is freed. It is kept out of the store, where a compiled step would
# take it for state of the program.
_CHECKED: dict[int, deque[object]] = {}


def new_shape(initial: Any, leaf: Tensor) -> tuple[int, ...] | None:
    """The shape of ``initial()``, if it is safe to call and unlike the recent ones for ``leaf``."""
    value = evaluate(initial) if remember(initial, leaf) else None
    return None if value is None else shape_of(value)


def evaluate(initial: Any) -> Any:
    """Returns ``initial()`` if that can have no effect, and otherwise None."""
    if _fingerprint(initial) is not None:
        # It may well work only at first, as with data that are now None.
        with contextlib.suppress(Exception), preserve_rng_state(), torch.no_grad():
            return initial()
    return None


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of a tensor, array, list or number."""
    return tuple(value.shape if isinstance(value, Tensor) else np.shape(value))


def remember(initial: Any, leaf: Tensor) -> bool:
    """Notes that ``initial`` declares ``leaf``. Returns whether it is safe to call, and new."""
    key, seen = _fingerprint(initial), _CHECKED.get(id(leaf), ())
    if key is None or key in seen:
        return False
    if not seen:
        weakref.finalize(leaf, _CHECKED.pop, id(leaf), None)
    _CHECKED.setdefault(id(leaf), deque(maxlen=_FINGERPRINTS_KEPT)).append(key)
    return True


def _fingerprint(initial: object) -> object:
    """A function's code and the sizes that it reads, or None if a call may have an effect."""
    if type(initial) is not FunctionType or (read := _names_read(initial.__code__)) is None:
        return None
    (variables, names), space = read, initial.__globals__
    try:
        inputs = [cell.cell_contents for cell in initial.__closure__ or ()]
        inputs += [space[name] for name in variables if name in space]
        inputs += initial.__defaults__ or ()
        inputs += (initial.__kwdefaults__ or {}).values()
        return initial.__code__, [_sizes(x, names, 0) for x in inputs if x is not torch]
    except ValueError:
        return None


@lru_cache(maxsize=1024)
def _names_read(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]] | None:
    """The globals and the attributes that ``code`` reads, or None if it may write to something."""
    variables, attributes, pending = [], [], [code]
    for part in pending:  # A comprehension has code of its own.
        pending += [inner for inner in part.co_consts if isinstance(inner, CodeType)]
        if any(x.endswith("_") or "seed" in x or x in _NAMES_WITH_EFFECTS for x in part.co_names):
            return None
        for step in dis.get_instructions(part):
            in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
            if in_place or step.opname in _WRITING_OPCODES:
                return None
            if step.opname == "LOAD_GLOBAL":
                variables.append(step.argval)
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes.append(step.argval)
    return tuple(variables), tuple(attributes)


def _sizes(value: Any, names: tuple[str, ...], depth: int) -> object:
    """What ``value`` can add to a shape. Raises ``ValueError`` if using it may have an effect."""
    if isinstance(value, Tensor | np.ndarray):
        return value.shape
    if isinstance(value, int | np.integer | str | range):
        return value
    if isinstance(value, float | torch.dtype | torch.device | None):
        return None
    if isinstance(value, ModuleType | BuiltinFunctionType):
        if (getattr(value, "__module__", None) or value.__name__) in _PURE_MODULES:
            return None
    elif depth < _MAX_DEPTH:
        return [_sizes(part, names, depth + 1) for part in _parts(value, names)]
    raise ValueError("Reading this object may have an effect.")


def _parts(value: Any, names: tuple[str, ...]) -> list[object]:
    """The items of a short container, or the plain attributes among ``names`` of an object."""
    if type(value) in (tuple, list, dict, torch.Size) and len(value) <= 32:
        return list(value.values() if type(value) is dict else value)
    attributes = getattr(value, "__dict__", {})
    parts = [attributes[name] for name in names if name in attributes]
    is_plain = not any(hasattr(type(value), name) for name in (*names, "__next__", "__getitem__"))
    if isinstance(value, torch.nn.Module):  # Reading one of its parameters may be a statement.
        tables = [table for table in attributes.values() if isinstance(table, dict)]
        is_plain = is_plain and all(table.keys().isdisjoint(names) for table in tables)
    elif callable(value):
        is_plain = False
    if parts and is_plain:
        return parts
    raise ValueError("Reading this object may have an effect.")
