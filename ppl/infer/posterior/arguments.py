"""Tells whether a model's arguments are those of its fit, without keeping them."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MAX_DEPTH = 8


def fingerprints(args: tuple, kwargs: dict[str, Any]) -> list[str]:
    """A digest of each array among the arguments, by which to know the training rows again."""
    arrays = (_as_array(x) for x in _leaves([args, kwargs]) if not np.isscalar(x))
    return [
        _digest(repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes())
        for array in arrays
        if array.size
    ]


def settings(args: tuple, kwargs: dict[str, Any]) -> str:
    """One digest of the numbers and strings, which may change the posterior but not its rows."""
    return _digest(repr([str(x) for x in _leaves([args, kwargs]) if np.isscalar(x)]).encode())


def _leaves(value: Any, parents: tuple[int, ...] = ()) -> Iterator[Any]:
    """The arrays and scalars in containers, and in the attributes of plain objects."""
    if np.isscalar(value) or (hasattr(value, "__array__") and not callable(value)):
        yield value
    elif all(map(np.isscalar, members := _members(value))):
        yield members  # They may be a column of data.
    elif not (id(value) in parents or len(parents) > _MAX_DEPTH):
        for item in members:
            yield from _leaves(item, (*parents, id(value)))


def _members(value: Any) -> list[Any]:
    if isinstance(value, list | tuple | range):
        return list(value)
    if isinstance(value, Mapping):
        return list(value.values())
    if callable(value) or isinstance(value, ModuleType):  # A network's weights are not data.
        return []
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    return [x for name, x in getattr(value, "__dict__", {}).items() if not name.startswith("__")]


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    return np.asarray(value)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
