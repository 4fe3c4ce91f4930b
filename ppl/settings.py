"""Process-wide switches, read with :func:`get` and changed with :func:`set` or :func:`context`.

=======================  =======  ==========================================================
Setting                  Default  Meaning
=======================  =======  ==========================================================
``validate``             True     Check arguments, supports, shapes and NaN.
``compile``              "auto"   What ``SVI(..., compile="auto")`` stands for.
``backend``              "native" What compiled steps become: machine code for the CPU, or a
                                  graph for any device, as it is ("fx") or compiled by torch
                                  ("inductor").
``module_local_params``  False    A ``PyroModule`` keeps its parameters out of the store.
=======================  =======  ==========================================================

Pyro's four ``validate_*`` settings are all other names for ``validate``.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

__all__ = ["context", "get", "register", "set"]

Validator = Callable[[Any], None]


class _Setting(NamedTuple):
    module: str
    path: list[str]
    validator: Validator | None

    def owner(self) -> object:
        owner = sys.modules[self.module]
        for attribute in self.path[:-1]:
            owner = getattr(owner, attribute)
        return owner


_SETTINGS: dict[str, _Setting] = {}
_validate = True
_module_local_params = False
_compile: bool | str = "auto"
_backend = "native"
_SUSPENDED = ContextVar("validation_suspended", default=False)


def validation_enabled() -> bool:
    """Whether distributions, handlers and inference check their inputs."""
    return _validate and not _SUSPENDED.get()


@contextmanager
def suspend_validation() -> Iterator[None]:
    """Turns ppl's checks off in this thread alone, where :func:`context` would reach them all."""
    token = _SUSPENDED.set(True)
    try:
        yield
    finally:
        _SUSPENDED.reset(token)


def module_local_params() -> bool:
    """Whether each ``PyroModule`` keeps its parameters to itself."""
    return _module_local_params


def compile_choice() -> bool | str:
    """Whether SVI compiles its steps, unless it is told."""
    return _compile


def backend() -> str:
    """What compiled steps become."""
    return _backend


def _check_backend(value: object) -> None:
    if value not in ("native", "fx", "inductor"):
        raise ValueError(f"backend must be 'native', 'fx' or 'inductor', but got {value!r}.")


def check_compile(value: object) -> None:
    if not (isinstance(value, bool) or (isinstance(value, str) and value == "auto")):
        raise ValueError(f"compile must be True, False or 'auto', but got {value!r}.")


def _find(alias: str) -> _Setting:
    if alias not in _SETTINGS:
        raise KeyError(f"There is no setting {alias!r}. Choose from {sorted(_SETTINGS)}.")
    return _SETTINGS[alias]


def get(alias: str | None = None) -> Any:
    """Returns the value of one setting, or a dict of them all."""
    if alias is None:
        return {name: get(name) for name in sorted(_SETTINGS)}
    setting = _find(alias)
    return getattr(setting.owner(), setting.path[-1])


def set(**kwargs: Any) -> None:
    """Changes the named settings: all of them, or none if one is invalid."""
    changes = [(_find(alias), value) for alias, value in kwargs.items()]
    for setting, value in changes:
        if setting.validator is not None:
            setting.validator(value)
    was_validating = _validate
    for setting, value in changes:
        setattr(setting.owner(), setting.path[-1], value)
    if _validate != was_validating:
        torch.distributions.Distribution.set_default_validate_args(_validate)


@contextmanager
def context(**kwargs: Any) -> Iterator[None]:
    """Changes settings inside a ``with`` block or a decorated function."""
    previous = {alias: get(alias) for alias in kwargs}
    set(**kwargs)
    try:
        yield
    finally:
        set(**previous)


def register(
    alias: str, modulename: str, deepname: str, validator: Validator | None = None
) -> Callable[[Validator], Validator]:
    """Makes the attribute ``deepname`` (it may have dots) of a module the setting ``alias``.

    A validator raises on a bad value. Pass it, or decorate it with this call.
    """

    def attach(check: Validator) -> Validator:
        _SETTINGS[alias] = _SETTINGS[alias]._replace(validator=check)
        check(get(alias))
        return check

    _SETTINGS[alias] = _Setting(modulename, deepname.split("."), None)
    if validator is not None:
        attach(validator)
    return attach


def _require_bool(value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"This setting is True or False, but got {value!r}.")


register("backend", __name__, "_backend", _check_backend)
register("compile", __name__, "_compile", check_compile)
register("module_local_params", __name__, "_module_local_params", _require_bool)
for _alias in (
    "validate",
    "validate_distributions_pyro",
    "validate_distributions_torch",
    "validate_infer",
    "validate_poutine",
):
    register(_alias, __name__, "_validate", _require_bool)
