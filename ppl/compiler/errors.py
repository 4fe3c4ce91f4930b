"""The compiler's one error, and the line of user code that it blames."""

import contextlib
import sys
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = (
    str(Path(__file__).parents[1] / "_")[:-1],
    str(Path(torch.__file__).parent / "_")[:-1],
    str(Path(contextlib.__file__)),
)


class CompileError(RuntimeError):
    """Code cannot be compiled with the same meaning that it has eagerly."""


def user_line() -> str:
    """The file and line of the innermost running code that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        if not path.startswith(_LIBRARIES) and frame.f_globals.get("__package__") != "numpy":
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return "an unknown line"
