"""The compiler's one error, and the line of user code that it blames."""

import sys

from ppl.util import user_stacklevel


class CompileError(RuntimeError):
    """Code cannot be compiled with the same meaning that it has eagerly."""


class Disturbed(CompileError):
    """State that threads share changed during a trial, perhaps through no fault of the code."""


def user_line() -> str:
    """The file and line of the innermost running code that is not a library's."""
    frame = sys._getframe(user_stacklevel() - 1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def changing_read(line: str) -> CompileError:
    """The refusal of code that turns a parameter or a draw into a Python number."""
    return CompileError(
        f"Python reads a number that changes from step to step (at {line}); keep it a tensor, "
        "without .item(), float(), .tolist(), .numpy() or torch.tensor([...])"
    )
