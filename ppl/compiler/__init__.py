"""Records tensor code and runs it as native code with the same results."""

from ppl.compiler.errors import CompileError
from ppl.compiler.function import Report
from ppl.compiler.jit import jit
from ppl.compiler.record import is_recording

__all__ = ["CompileError", "Report", "is_recording", "jit"]
