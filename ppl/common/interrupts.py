"""Keeps Ctrl-C from cutting a change of state in half."""

import importlib
import signal
import threading
from collections.abc import Callable
from types import FrameType

# The public functions wrap these, and take ten times as long to look each handler up in an enum.
_signal = importlib.import_module("_signal")
_SIGINT = int(signal.SIGINT)


class DeferInterrupt:
    """A context that holds back Ctrl-C until it exits. Put only short work inside."""

    def __enter__(self) -> None:
        self._handler: Callable[[int, FrameType | None], object] | None = None
        self._interrupted = False
        handler = _signal.getsignal(_SIGINT)
        if not callable(handler) or isinstance(handler, DeferInterrupt):
            return
        # Python runs signal handlers in the main thread only, and only there may they be set.
        if threading.current_thread() is threading.main_thread():
            self._handler = handler
            _signal.signal(_SIGINT, self)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_SIGINT, self._handler)
            if self._interrupted:
                self._handler(signal.SIGINT, None)
