"""Every private name of torch that the compiler depends on."""

import ctypes
from functools import cache
from pathlib import Path

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._pytree import tree_flatten, tree_unflatten

__all__ = [
    "DispatchMode",
    "OpOverload",
    "OpOverloadPacket",
    "tree_flatten",
    "tree_unflatten",
]


class DispatchMode(TorchDispatchMode):
    """A dispatch mode whose first use does not spend two seconds importing ``torch._dynamo``."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def dispatch_modes() -> list[TorchDispatchMode]:
    """The dispatch modes active in this thread."""
    return _get_current_dispatch_mode_stack() if torch._C._len_torch_dispatch_stack() else []


def schema(op: OpOverload) -> torch.FunctionSchema:
    """The declared arguments and results of an operator."""
    return op._schema


def bump_versions(tensors: list[torch.Tensor]) -> None:
    """Tells autograd that native code has written to these tensors."""
    torch._C._increment_version(tensors)


@cache
def parallel_for_address() -> int | None:
    """The C entry to torch's thread pool, or None if this build has none.

    A pool of our own would compete with torch's workers, which spin after each operator.
    """
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        try:
            return ctypes.cast(ctypes.CDLL(str(path)).torch_parallel_for, ctypes.c_void_p).value
        except (OSError, AttributeError):
            continue
    return None
