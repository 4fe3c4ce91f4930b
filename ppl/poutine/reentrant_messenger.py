"""Handlers that may be entered again while they are active."""

from typing import Any

from ppl.ambient import HANDLER_STACK
from ppl.poutine.messenger import Messenger


class _Reentry(Messenger):
    """Counts one more entry on the stack, which unlike the handler belongs to one thread."""

    def __init__(self, handler: Messenger) -> None:
        self.handler = handler


class ReentrantMessenger(Messenger):
    """Acts once on each site, however deeply it is nested in itself."""

    def __enter__(self) -> Any:
        Messenger.__enter__(_Reentry(self) if self in HANDLER_STACK.get() else self)
        return self

    def __exit__(self, *exception: Any) -> None:
        entries = (x for x in HANDLER_STACK.get() if isinstance(x, _Reentry) and x.handler is self)
        Messenger.__exit__(next(entries, self), *exception)
