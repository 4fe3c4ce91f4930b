"""Records tensor code and runs it as native code with the same results."""

from ppl.compiler.errors import CompileError
from ppl.compiler.record.recorder import is_recording
from ppl.compiler.run.explain import explain
from ppl.compiler.run.function import Report
from ppl.compiler.run.jit import jit

__all__ = ["CompileError", "Report", "explain", "is_recording", "jit"]
