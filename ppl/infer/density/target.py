"""The gradient of a log density for the sampler: compiled where it can be, else eager."""

import ctypes
import math
import threading
import traceback
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from ppl import poutine
from ppl.compiler import CompileError, Report, jit
from ppl.compiler.run.callback import Callback, Recording
from ppl.infer.density.space import LANES

LogDensity = Callable[[Tensor], Tensor]

_DISTRIBUTIONS = ("ppl.distributions", "torch.distributions")


def padded_size(size: int) -> int:
    return max(-(-size // LANES), 1) * LANES


def is_out_of_bounds(error: BaseException | None) -> bool:
    """Whether an error only says that a distribution or a factorisation got invalid numbers."""
    if not isinstance(error, ValueError | RuntimeError):
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    module = frames[-1].f_globals.get("__name__", "") if frames else ""
    return (
        isinstance(error, torch.linalg.LinAlgError)
        or (isinstance(error, ValueError) and module.startswith(_DISTRIBUTIONS))
        # Scoring raises such an error again under the site's name.
        or (module.startswith("ppl.") and is_out_of_bounds(error.__context__))
    )


class Gradient:
    """Maps a flat float64 position to the padded gradient, followed by the log density."""

    def __init__(self, log_density: LogDensity) -> None:
        self._log_density = log_density

    def __call__(self, position: Tensor) -> Tensor:
        with torch.enable_grad(), poutine.block():
            position = position.detach().requires_grad_()
            value = self._log_density(position)
            gradient = torch.zeros_like(position)
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value, position, materialize_grads=True)
        padding = position.new_zeros(padded_size(len(position)) - len(position))
        return torch.cat([gradient, padding, value.detach().to(position).reshape(1)])


class Evaluator:
    """Gives gradients to one chain at a time.

    The sampler calls ``address`` itself if that is not 0, and asks ``fill`` for the rest.
    """

    def __init__(
        self, gradient: Callable[[Tensor], Tensor], size: int, entry: Callback | None = None
    ) -> None:
        self._gradient, self._size, self.entry = gradient, size, entry
        self.address, self.handle = (entry.address, entry.handle) if entry else (0, 0)

    def fill(self, point: int, is_rejected: bool) -> None:
        """Completes the point at an address, which native code may have tried already."""
        padded = padded_size(self._size)
        if self.entry is not None and not is_rejected and self.entry(point, point + 8 * padded):
            return
        memory = (ctypes.c_double * (2 * padded + 1)).from_address(point)
        numbers = torch.frombuffer(memory, dtype=torch.float64)
        position, result = numbers[: self._size], numbers[padded:]
        result[-1] = -math.inf
        if position.isfinite().all():
            # A failed guard may be a branch as well as a bound, and only the model can tell.
            try:
                result.copy_(self._gradient(position.clone()))
            except (ValueError, RuntimeError) as error:
                if not is_out_of_bounds(error):
                    raise


class Target:
    """A log density whose data stay as they are, and the evaluators that threads need for it."""

    def __init__(self, log_density: LogDensity, start: Tensor, compile: bool) -> None:
        self._gradient, self._size = Gradient(log_density), len(start)
        self._lock = threading.Lock()  # A model need not be safe for threads.
        self._recording: Recording | None = None
        self.report = Report(reason="jit_compile=False was given")
        self.evaluators = [Evaluator(self._eager, self._size)]
        if compile:
            began = perf_counter()
            try:
                self._recording = Recording(self._gradient, start)
                entry = Callback(self._recording)
            except CompileError as error:
                self._recording, self.report = None, Report(reason=str(error))
            else:
                self.evaluators = [Evaluator(self._eager, self._size, entry)]
                self.report = Report(True, None, entry.torch_operators, 1)
            self.report = replace(self.report, compile_seconds=perf_counter() - began)

    def spread(self, threads: int) -> None:
        """Makes an evaluator for each of that many threads, if the gradient is compiled."""
        while self._recording is not None and len(self.evaluators) < threads:
            self.evaluators.append(Evaluator(self._eager, self._size, Callback(self._recording)))
            for evaluator in self.evaluators:
                if evaluator.entry is not None:
                    evaluator.entry.stay_on_one_thread()

    def _eager(self, position: Tensor) -> Tensor:
        with self._lock:
            return self._gradient(position)


def live_evaluator(log_density: LogDensity, size: int, compile: bool) -> Evaluator:
    """An evaluator that notices when the density's data change, at a Python call a gradient."""
    gradient = Gradient(log_density)
    return Evaluator(jit(gradient) if compile else gradient, size)
