"""Tries the compiler once on a function with a known answer, before any other is trusted to it.

The compiler leans on private parts of torch and on the workings of Python, and a later release of
either may change those without any error.
"""

import platform
import threading
import warnings
from functools import cache
from types import SimpleNamespace

import llvmlite
import torch
from torch import Tensor

from ppl.compiler import torch_internals
from ppl.compiler.errors import CompileError
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import record
from ppl.compiler.record.recorder import Recorder
from ppl.compiler.run.native_variant import NativeVariant
from ppl.compiler.state.snapshot import Snapshot
from ppl.util import user_stacklevel

_LOCK = threading.RLock()
_warned: set[str] = set()


def require_working_compiler() -> None:
    """Raises ``CompileError`` if this installation cannot compile, and warns the first time."""
    with _LOCK:
        if (fault := _fault()) is None:
            return
        is_first = fault not in _warned
        _warned.add(fault)
    reason = (
        f"ppl's compiler does not work with torch {torch.__version__}, llvmlite "
        f"{llvmlite.__version__} and Python {platform.python_version()} ({fault})"
    )
    if is_first:
        warnings.warn(
            f"{reason}. Everything runs eagerly, which is right but slower. Upgrade ppl, or "
            "install an earlier torch.",
            RuntimeWarning,
            stacklevel=user_stacklevel(),
        )
    raise CompileError(reason)


@cache
def _fault() -> str | None:
    if torch_internals.MISSING:
        return f"it needs {', '.join(torch_internals.MISSING)}"
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            failed = [name for name, has_passed in _try_out().items() if not has_passed]
    except (RecursionError, MemoryError):  # These say nothing of the installation.
        raise
    except Exception as error:
        return f"its self-check raised {type(error).__name__}: {error}"
    return f"its self-check of {failed[0]} failed" if failed else None


def _vector(*numbers: float) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float32, device="cpu")


def _try_out() -> dict[str, bool]:
    state = SimpleNamespace(weight=_vector(1, 2, 3).requires_grad_(), options={"rate": 0.5})

    def step(x: Tensor, flag: Tensor) -> Tensor:
        product = state.weight * x
        product.register_hook(lambda grad: grad * flag.tolist()[0])
        loss = product.square().sum()
        (grad,) = torch.autograd.grad(loss, state.weight)
        state.weight.detach().sub_(grad, alpha=state.options["rate"])
        return loss.detach()

    snapshot, arguments = Snapshot([step]), Arguments((_vector(1, 1, 1), _vector(1)), {}, {})
    recorders: list[Recorder] = []
    record(step, arguments, snapshot, recorders)
    recorders[0].undo()
    variant = NativeVariant(recorders[0], snapshot, (), hoist=False)

    def call(*tensors: Tensor) -> tuple[bool, Tensor]:
        variant.connect(tensors, snapshot)
        return variant.call(snapshot)

    x, weight = _vector(2, 0, 1), state.weight
    checks = {"values": call(x, _vector(1))[1].item() == 13}
    checks["guards"] = not call(x, _vector(2))[0]
    checks["updates"] = weight.tolist() == [-3, 2, 0]
    checks["unchanged state"] = snapshot.holds([step])
    weight.requires_grad_(False)
    checks["changed tensors"] = not snapshot.holds([step])
    weight.requires_grad_(True)
    state.options["rate"] = 0.25
    checks["changed Python state"] = not snapshot.holds([step])
    return checks
