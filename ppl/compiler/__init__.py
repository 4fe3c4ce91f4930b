"""Records tensor code and runs it as native code."""

from ppl.compiler.torch_internals import dispatch_modes


def is_recording() -> bool:
    return bool(dispatch_modes())
