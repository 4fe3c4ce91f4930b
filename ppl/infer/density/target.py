"""The gradient of a log density for the sampler: compiled where it can be, else eager."""

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from time import perf_counter

import torch
from torch import Tensor

from ppl import poutine
from ppl.compiler import CompileError, Report, jit
from ppl.compiler.run.callback import Callback, Recording
from ppl.distributions.validation import is_out_of_bounds
from ppl.infer.density.space import LANES

LogDensity = Callable[[Tensor], Tensor]


def padded_size(size: int) -> int:
    return max(-(-size // LANES), 1) * LANES


class Gradient:
    """Maps a flat float64 position to the padded gradient, followed by the log density.

    After those comes the gradient by ``leaves``, the model's point parameters.
    """

    def __init__(self, log_density: LogDensity, leaves: Sequence[Tensor] = ()) -> None:
        self._log_density, self._leaves = log_density, list(leaves)

    def __call__(self, position: Tensor) -> Tensor:
        with torch.enable_grad(), poutine.block():
            position = position.detach().requires_grad_()
            value, inputs = self._log_density(position), [position, *self._leaves]
            gradient, *others = (
                torch.autograd.grad(value, inputs, materialize_grads=True)
                if value.requires_grad
                else map(torch.zeros_like, inputs)
            )
        padding = position.new_zeros(padded_size(len(position)) - len(position))
        rest = (x.detach().cpu().double().reshape(-1) for x in (value, *others))
        return torch.cat([gradient, padding, *rest])


class Evaluator:
    """Gives gradients to one chain at a time.

    The sampler calls ``address`` itself if that is not 0, and asks ``fill`` for the rest.
    """

    def __init__(
        self, gradient: Callable[[Tensor], Tensor], size: int, callback: Callback | None = None
    ) -> None:
        self._gradient, self._size, self.callback = gradient, size, callback
        self.address, self.handle = (callback.address, callback.handle) if callback else (0, 0)

    def fill(self, point: int, is_rejected: bool, extra: int = 0) -> None:
        """Completes the point at an address, which native code may have tried already.

        The point has room for ``extra`` numbers after its log density.
        """
        padded = padded_size(self._size)
        if (
            self.callback is not None
            and not is_rejected
            and self.callback(point, point + 8 * padded)
        ):
            return
        memory = (ctypes.c_double * (2 * padded + 1 + extra)).from_address(point)
        numbers = torch.frombuffer(memory, dtype=torch.float64)
        position, result = numbers[: self._size], numbers[padded:]
        result[padded] = -math.inf
        if position.isfinite().all():
            # A failed guard may be a branch as well as a bound, and only the model can tell.
            try:
                result.copy_(self._gradient(position.clone()))
            except (ValueError, RuntimeError) as error:
                if not is_out_of_bounds(error):
                    raise


class Target:
    """A log density whose data stay as they are, and the evaluators that threads need for it."""

    def __init__(
        self, log_density: LogDensity, start: Tensor, compile: bool, leaves: Sequence[Tensor] = ()
    ) -> None:
        self._gradient, self._size = Gradient(log_density, leaves), len(start)
        self._lock = threading.Lock()  # A model need not be safe for threads.
        self._recording: Recording | None = None
        self.report = Report(reason="jit_compile=False was given")
        self.evaluators = [Evaluator(self._eager, self._size)]
        if compile:
            began = perf_counter()
            try:
                self._recording = Recording(self._gradient, start)
                callback = Callback(self._recording, hoist=not leaves)
            except CompileError as error:
                self._recording, self.report = None, Report(reason=str(error))
            else:
                self.evaluators = [Evaluator(self._eager, self._size, callback)]
                self.report = Report(True, None, callback.torch_operators, 1)
            self.report = replace(self.report, compile_seconds=perf_counter() - began)

    @property
    def effort(self) -> tuple[int, int] | None:
        """How many tensors and numbers a compiled gradient touches; None if it is eager."""
        if self._recording is None:
            return None
        storages = self._recording.recorder.tape.storages
        return len(storages), sum(storage.size for storage in storages)

    def spread(self, threads: int) -> None:
        """Makes an evaluator for each of that many threads, if the gradient is compiled."""
        while self._recording is not None and len(self.evaluators) < threads:
            self.evaluators.append(Evaluator(self._eager, self._size, Callback(self._recording)))
            for evaluator in self.evaluators:
                if evaluator.callback is not None:
                    evaluator.callback.stay_on_one_thread()

    def _eager(self, position: Tensor) -> Tensor:
        with self._lock:
            return self._gradient(position)


def live_evaluator(log_density: LogDensity, size: int, compile: bool) -> Evaluator:
    """An evaluator that notices when the density's data change, at a Python call a gradient."""
    gradient = Gradient(log_density)
    return Evaluator(jit(gradient) if compile else gradient, size)
