"""Handlers that may be entered again while they are active."""

from typing import Any

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import HANDLER_STACK


class ReentrantMessenger(Messenger):
    """Stays on the stack once, however deeply it is nested in itself."""

    _ref_count = 0

    def __enter__(self) -> Any:
        if self not in HANDLER_STACK.get():
            self._ref_count = 0
            super().__enter__()
        self._ref_count += 1
        return self

    def __exit__(self, *exception: Any) -> None:
        self._ref_count -= 1
        if self._ref_count == 0:
            super().__exit__(*exception)
