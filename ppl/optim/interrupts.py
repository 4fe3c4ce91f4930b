"""Keeps Ctrl-C from cutting a change of state in half."""

import signal
import threading
from collections.abc import Callable
from types import FrameType


class DeferInterrupt:
    """A context that holds back Ctrl-C until it exits. Put only short work inside."""

    def __enter__(self) -> None:
        self._handler: Callable[[int, FrameType | None], object] | None = None
        self._interrupted = False
        # Python runs signal handlers in the main thread only, and only there may they be set.
        if threading.current_thread() is threading.main_thread():
            handler = signal.getsignal(signal.SIGINT)
            if callable(handler):
                self._handler = handler
                signal.signal(signal.SIGINT, self._hold)

    def _hold(self, number: int, frame: FrameType | None) -> None:
        self._interrupted = True

    def __exit__(self, *exception: object) -> None:
        if self._handler is not None:
            signal.signal(signal.SIGINT, self._handler)
            if self._interrupted:
                self._handler(signal.SIGINT, None)
