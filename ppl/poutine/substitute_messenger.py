"""Replacing the values of parameters."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from ppl import settings
from ppl.params import user_param_name
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.util import user_stacklevel


class ByParamNameMessenger(Messenger):
    """A handler that is given something for each of some parameters, and reports unused names."""

    _copy_per_call = True

    def __init__(self, names: Iterable[str]) -> None:
        self._names = names
        self._used: set[str] = set()

    def __enter__(self) -> Any:
        self._used = set()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        unused = [name for name in self._names if name not in self._used]
        if unused and exception[0] is None and settings.validation_enabled():
            warnings.warn(
                f"{type(self).__name__} met no parameter named {unused}.",
                stacklevel=user_stacklevel(),
            )

    def _match(self, msg: Message) -> str | None:
        """The given name for a parameter: in full, or without its ``ppl.module`` prefix."""
        for name in (msg["name"], user_param_name(msg["name"])):
            if name in self._names:
                self._used.add(name)
                return name
        return None


class SubstituteMessenger(ByParamNameMessenger):
    """Makes each parameter named in ``data`` take that value, and leaves the store alone."""

    def __init__(self, data: Mapping[str, Tensor]) -> None:
        super().__init__(data)
        self.data = data

    def _pyro_param(self, msg: Message) -> None:
        if (name := self._match(msg)) is not None:
            msg["value"] = self.data[name]
