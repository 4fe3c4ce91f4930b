"""Hiding sites from outer handlers."""

from collections.abc import Callable, Collection

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message


def _names(names: Collection[str] | None) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else () if names is None else names)


class BlockMessenger(Messenger):
    """Hides sites from the handlers outside it: all of them, unless told otherwise.

    :param hide_fn: says of each site whether to hide it. It overrides the lists.
    :param expose_fn: says of each site whether to show it. It overrides the lists.
    :param hide: names to hide; ``hide_types`` likewise. Other sites are shown.
    :param expose: names to show; ``expose_types`` likewise. Other sites are hidden.

    The types are ``"sample"``, ``"observe"`` and ``"param"``.
    """

    def __init__(
        self,
        hide_fn: Callable[[Message], bool | None] | None = None,
        expose_fn: Callable[[Message], bool | None] | None = None,
        hide_all: bool = True,
        expose_all: bool = False,
        hide: Collection[str] | None = None,
        expose: Collection[str] | None = None,
        hide_types: Collection[str] | None = None,
        expose_types: Collection[str] | None = None,
    ) -> None:
        if hide_fn is not None and expose_fn is not None:
            raise ValueError("block takes hide_fn or expose_fn, but got both.")
        self.hide_fn, self.expose_fn = hide_fn, expose_fn
        self.hide, self.hide_types = _names(hide), _names(hide_types)
        self.expose, self.expose_types = _names(expose), _names(expose_types)
        if both := (self.hide & self.expose) | (self.hide_types & self.expose_types):
            raise ValueError(f"block cannot both hide and expose {sorted(both)}.")
        if expose_types is not None:
            self.hide_others = True
        elif hide_types is not None:
            self.hide_others = False
        else:
            self.hide_others = expose is not None or (hide is None and hide_all and not expose_all)

    def _hides(self, msg: Message) -> bool:
        if self.hide_fn is not None:
            return bool(self.hide_fn(msg))
        if self.expose_fn is not None:
            return not self.expose_fn(msg)
        name = msg["name"]
        kind = "observe" if msg["type"] == "sample" and msg["is_observed"] else msg["type"]
        if name in self.hide or kind in self.hide_types:
            return True
        return self.hide_others and name not in self.expose and kind not in self.expose_types

    def _process_message(self, msg: Message) -> None:
        msg["stop"] = self._hides(msg)
