"""Containers in which the path to a value is the name of its site.

>>> state = ppl.contrib.autoname.named.Object("state")
>>> str(state.weather.rain)
'state.weather.rain'
>>> rain = state.weather.rain.sample_(dist.Bernoulli(0.3))
>>> state.weather.rain is rain
True

Each place can be given a value only once.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

import ppl

__all__ = ["Dict", "List", "Object"]


def _placeholder(name: str, store: Callable[[Any], None]) -> "Object":
    new = Object(name)
    vars(new)["_store"] = store
    return new


def _adopt(name: str, present: object, value: object) -> None:
    """Checks that the place ``name`` is free, and names a container that is put there."""
    if not isinstance(present, Object) or any(key[0] != "_" for key in vars(present)):
        raise RuntimeError(f"Cannot overwrite {name}: each place takes a value only once.")
    if isinstance(value, _Collection):
        if value._name is not None:
            raise RuntimeError(f"Cannot store {value._name} as {name}: it already has a name.")
        value._name = name


class Object:
    """A place whose attributes are further places, until a value is put there."""

    _name: str
    _store: Callable[[Any], None] | None = None

    def __init__(self, name: str) -> None:
        vars(self)["_name"] = name

    def __str__(self) -> str:
        return self._name

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        vars(self)[key] = new = _placeholder(f"{self}.{key}", partial(setattr, self, key))
        return new

    def __setattr__(self, key: str, value: Any) -> None:
        _adopt(f"{self}.{key}", vars(self).get(key, Object(key)), value)
        vars(self)[key] = value

    def _fill(self, value: Tensor) -> Tensor:
        if self._store is not None:
            self._store(value)
        return value

    def sample_(self, fn: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Calls ``ppl.sample`` with this place's name, and puts the value here."""
        return self._fill(ppl.sample(self._name, fn, *args, **kwargs))

    def param_(self, *args: Any, **kwargs: Any) -> Tensor:
        """Calls ``ppl.param`` with this place's name, and puts the value here."""
        return self._fill(ppl.param(self._name, *args, **kwargs))


class _Collection:
    def __init__(self, name: str | None = None) -> None:
        self._name = name

    def __str__(self) -> str:
        return str(self._name)

    def _path(self, key: object) -> str:
        if self._name is None:
            raise RuntimeError(
                f"This named.{type(self).__name__} has no name. Give it one, or store it in a "
                "named.Object before use."
            )
        return f"{self._name}[{key!r}]"


class List(_Collection, list):
    """A list of places. It needs a ``name``, unless it is stored in another container."""

    def add(self) -> Object:
        """Appends a new place, and returns it."""
        self.append(_placeholder(self._path(len(self)), partial(self.__setitem__, len(self))))
        return self[-1]

    def __setitem__(self, position: Any, value: Any) -> None:
        _adopt(self._path(range(len(self))[position]), self[position], value)
        super().__setitem__(position, value)


class Dict(_Collection, dict):
    """A dict that makes a place for each new key. It gets its name as a :class:`List` does."""

    def __missing__(self, key: object) -> Any:
        return self.setdefault(key, _placeholder(self._path(key), partial(self.__setitem__, key)))

    def __setitem__(self, key: object, value: Any) -> None:
        _adopt(self._path(key), self[key], value)
        super().__setitem__(key, value)
