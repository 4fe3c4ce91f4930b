"""Notes which of the user's lines a call runs, and which libraries they call."""

import logging
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ppl.compiler.state.origins import Doubt, Origin, doubt_about, origin_of_space

_EMITS_A_RECORD = logging.Logger.handle.__code__
_IMPORTS_A_MODULE = sys.modules["importlib._bootstrap"]._find_and_load.__code__
_MONITORING = getattr(sys, "monitoring", None)  # From Python 3.12.


class Executed(NamedTuple):
    """A function's code with its globals, and the lines of it that have run."""

    code: types.CodeType
    space: dict[str, Any]
    lines: set[int]


def is_debugged() -> bool:
    """Whether a debugger, or another tool that follows each line, is watching this thread."""
    return sys.gettrace() is not None or bool(
        _MONITORING and _MONITORING.get_tool(_MONITORING.DEBUGGER_ID)
    )


class Observation:
    """What ran in the blocks that :meth:`watching` has enclosed.

    :param on_line: is called before each line of the user's with its frame.
    """

    def __init__(self, on_line: Callable[[types.FrameType], None] | None = None) -> None:
        self.executed: dict[tuple[int, int], Executed] = {}
        self.doubts: dict[Doubt, None] = {}
        #: The keys of the functions that called a library which may look at their variables.
        self.exposed: set[tuple[int, int]] = set()
        self._origins: dict[int, tuple[Origin, object]] = {}
        self._on_line, self._is_importing = on_line, False

    def absorb(self, other: "Observation") -> bool:
        """Adds the functions that ``other`` saw, and says whether any was new."""
        is_new = not (
            other.executed.keys() <= self.executed.keys() and other.exposed <= self.exposed
        )
        self.executed |= other.executed
        self.exposed |= other.exposed
        return is_new

    @contextmanager
    def watching(self) -> Iterator[None]:
        earlier = sys.gettrace()
        try:
            sys.settrace(self._on_call)
            yield
        finally:
            sys.settrace(earlier)

    def _origin(self, frame: types.FrameType) -> Origin:
        space = frame.f_globals
        if id(space) not in self._origins:
            self._origins[id(space)] = origin_of_space(space), space
        return self._origins[id(space)][0]

    def _on_call(self, frame: types.FrameType, event: str, arg: object) -> Any:
        if self._is_importing or frame.f_code is _IMPORTS_A_MODULE:
            return None if self._is_importing else self._on_import(frame, event, arg)
        known = self._origins.get(id(frame.f_globals))
        origin = known[0] if known else self._origin(frame)
        if origin is Origin.CORE or origin is Origin.HELPER:
            return None
        if not origin.is_followed:
            self._note_library(frame, origin)
            return None
        executed = Executed(frame.f_code, frame.f_globals, set())
        lines = self.executed.setdefault(_key(frame), executed).lines

        def on_event(frame: types.FrameType, event: str, arg: object) -> Any:
            lines.add(frame.f_lineno)
            if self._on_line is not None and event == "line":
                self._on_line(frame)
            return on_event

        return on_event

    def _on_import(self, frame: types.FrameType, event: str, arg: object) -> Any:
        """A module's code runs only once, so it is no part of a step."""
        self._is_importing = event != "return"
        return self._on_import

    def _note_library(self, frame: types.FrameType, origin: Origin) -> None:
        """Only a call from the user's code counts: a vetted library answers for its own calls."""
        caller, between = frame.f_back, (Origin.HELPER,)
        if frame.f_code is _EMITS_A_RECORD:
            origin, between = Origin.EFFECTS, (Origin.HELPER, Origin.UNVETTED)  # type: ignore[assignment]
        while caller is not None and self._origin(caller) in between:
            caller = caller.f_back
        if caller is not None and _key(caller) in self.executed:
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            place = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            if doubt := doubt_about(origin, f"{name} (at {place})"):
                self.doubts[doubt] = None
            self.exposed.add(_key(caller))


def _key(frame: types.FrameType) -> tuple[int, int]:
    return id(frame.f_code), id(frame.f_globals)
