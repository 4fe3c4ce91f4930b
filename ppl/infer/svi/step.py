"""How one process takes the steps of a fit: as native code where it can, or else eagerly."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.compiler import CompileError
from ppl.compiler.run.function import Args, CompiledFunction, Kwargs
from ppl.compiler.run.policy import Request
from ppl.compiler.torch_internals import is_in_reach
from ppl.infer.svi.step_diagnosis import is_finite
from ppl.infer.svi.stepper import Evaluation, Stepper

T = TypeVar("T")
_LEAVES_GRADIENTS = (
    "a trainable tensor that the step does not update gets a gradient, for which an optimizer "
    "outside SVI may wait"
)
SWITCHED_OFF = "compile=False"
File = str | os.PathLike[str]


class _Done(NamedTuple):
    """The loss of a step that the eager path has taken and counted."""

    loss: Tensor


class NotFinite(Exception):
    """Leaves a recorded step before its update."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__("the loss or a gradient is not finite")
        self.evaluation = evaluation


def require_finite(evaluation: Evaluation) -> None:
    """Raises :class:`NotFinite`, by tests that become guards of a compiled step."""
    tensors = evaluation.loss.detach(), *evaluation.grads
    if not all(is_finite(t) if t.is_sparse else (t.abs() < math.inf).all() for t in tensors):
        raise NotFinite(evaluation)


def _foreign_device(evaluation: Evaluation, args: Args, kwargs: Kwargs) -> str | None:
    """Why a step that has tensors off the CPU must not even be tried: no trial could be undone."""
    values = [site["value"] for site in evaluation.capture.sites]
    for item in (*evaluation.capture.names, *args, *kwargs.values(), *values, evaluation.loss):
        if isinstance(item, Tensor) and not is_in_reach(item):
            return f"it has tensors on {item.device}, and native code runs only on the CPU"
    return None


class Step(CompiledFunction):
    """Takes SVI's steps. ``ParallelStep`` overrides what differs when there are other ranks.

    It compiles the loss and its gradient, and the update too if the optimizer is one of ppl's own.
    """

    hoists = reuses_result = keeps_tensors = True
    rank = 0

    def __init__(self, stepper: Stepper, grace: int = 1) -> None:
        super().__init__(grace=grace)
        self._stepper = stepper
        # Ctrl-C during native code is raised once the step is committed but not yet counted.
        # Holding it back would slow every step, so the recorded step keeps a count of its own.
        self._updates, self._counted = torch.zeros((), dtype=torch.int64, device="cpu"), 0
        self._obstacle: str | None = None

    def take(self, args: Args, kwargs: Kwargs, request: Request | None) -> Tensor:
        """Takes one step, eagerly if there is no request. The next may overwrite the loss."""
        stepper = self._stepper
        stepper.begin_step(args, kwargs)
        if request is None:
            self.refuse(SWITCHED_OFF)
        elif stepper.outside.leaves and stepper.outside.want_gradients:
            self.refuse(_LEAVES_GRADIENTS, request.strict)
            request = None
        if request is None:
            return stepper.complete(stepper.evaluate(args, kwargs), args, kwargs)
        try:
            result = self.__call__(args, kwargs, request)  # By name, Python calls it faster.
            if isinstance(result, Tensor):
                self._count(1)
                return result
        except NotFinite as stop:
            if self.report.compilations == 0:
                self.refuse(str(stop))
            return stepper.complete(stop.evaluation, args, kwargs)
        except KeyboardInterrupt:
            self._count(int(self._updates) - self._counted)
            raise
        if isinstance(result, _Done):
            return result.loss
        loss, params, grads = result
        with DeferInterrupt():
            stepper.update(params, grads, partial(stepper.again, args, kwargs))
            stepper.count(1)
        return loss

    def take_some(self, limit: int, args: Args, kwargs: Kwargs, request: Request | None) -> Tensor:
        """Takes at least one step and at most ``limit``, and returns their losses."""
        losses = self._take_natively(limit, args, kwargs, request) if request else None
        if losses is not None and len(losses) == limit:
            return losses
        last = self.take(args, kwargs, request)[None]
        return last if losses is None else torch.cat([losses, last])

    def take_each(
        self,
        calls: Iterator[tuple[Args, Kwargs]],
        earlier: tuple[Args, Kwargs] | None,
        request: Callable[[], Request | None],
    ) -> Iterator[Tensor]:
        """Takes a step for each of an epoch's ``calls``. ``earlier`` is the last one skipped."""
        return (self.take(*call, request()) for call in calls)

    def failing_together(self) -> AbstractContextManager[None]:
        """Makes an exception on this rank an exception on all."""
        return nullcontext()

    def share(self, activity: str, detail: T) -> list[T]:
        """Every rank's ``detail``."""
        return [detail]

    def read(self, path: File, stage: Callable[[File], T]) -> T:
        """Calls ``stage`` on the file that rank 0 has at ``path``."""
        return stage(path)

    def finish_run(self) -> None:
        """Waits for all ranks, and so for rank 0's checkpoint, and checks that they are equal."""

    def _take_natively(
        self, limit: int, args: Args, kwargs: Kwargs, request: Request
    ) -> Tensor | None:
        """Takes up to ``limit`` steps without returning to Python, and returns their losses.

        Fewer than ``limit``, or None, means that the next one is for :meth:`take`.
        """
        stepper = self._stepper
        stepper.begin_step(args, kwargs)
        if not (self.report.compiled and stepper.optim.recordable):
            return None
        with self.lock:
            try:
                call = self.prepare(args, kwargs)
            except CompileError:
                return None
            weights = self._kl_weights(limit)
            if call is None or weights is None:
                return None
            with DeferInterrupt():
                losses = self.run(call, request, limit, weights)
                if losses is None:
                    return None
                self._count(len(losses))
        if len(losses) and stepper.elbo is not None:
            stepper.elbo.set_step(stepper.step_count - 1)
        return losses

    def _count(self, steps: int) -> None:
        stepper = self._stepper
        stepper.step_count, self._counted = stepper.step_count + steps, self._counted + steps
        stepper.has_run = True

    def _kl_weights(self, steps: int) -> list[Tensor] | None:
        """The schedule's next weights, if there is one; None if any is not valid."""
        elbo, first = self._stepper.elbo, self._stepper.step_count
        if elbo is None or (schedule := elbo.kl_schedule) is None:
            return []
        weights = [float(schedule(step)) for step in range(first, first + steps)]
        if not all(0 <= weight < math.inf for weight in weights):
            return None
        return [torch.tensor(weights, dtype=torch.float64, device="cpu")]

    def feeds(self) -> Sequence[Tensor]:
        elbo = self._stepper.elbo
        return () if elbo is None or elbo.kl_schedule is None else [elbo.current_kl_weight]

    def context(self) -> list[object]:
        stepper = self._stepper
        return [
            stepper.model,
            stepper.guide,
            stepper.differentiable_loss,
            stepper.loss_and_grads,
            *self._written(),
        ]

    def _written(self) -> list[object]:
        """What :meth:`_use` writes to."""
        return [self._stepper.optim if self._stepper.optim.recordable else None, self._updates]

    def function(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._obstacle is not None:
            raise CompileError(self._obstacle)
        return self._use(self._stepper.gradients(args, kwargs, recorded=True))

    def _use(self, evaluation: Evaluation) -> Any:
        """The rest of a recorded step."""
        stepper = self._stepper
        if stepper.outside.want_gradients:
            raise CompileError(_LEAVES_GRADIENTS)
        loss, params, grads = evaluation.loss.detach(), evaluation.params, evaluation.grads
        if loss.dim():
            raise CompileError("the loss is a tuple")
        require_finite(evaluation)
        if not stepper.optim.recordable:
            return loss, params, grads
        with DeferInterrupt():
            stepper.optim.update(params, grads)
            self._updates.add_(1)
        return loss

    def eager(self, args: Args, kwargs: Kwargs) -> Any:
        return self.finish(self._stepper.evaluate(args, kwargs), args, kwargs)

    def start(self, args: Args, kwargs: Kwargs) -> Evaluation:
        evaluation = self._stepper.evaluate(args, kwargs, survey=True)
        self._obstacle = _foreign_device(evaluation, args, kwargs)
        self._get_ready(evaluation)
        return evaluation

    def _get_ready(self, evaluation: Evaluation) -> None:
        """Sets up what :meth:`_use` needs, or raises if this step cannot be recorded."""
        if not evaluation.is_finite():
            raise NotFinite(evaluation)
        if self._stepper.optim.recordable:
            self._stepper.optim.prepare(evaluation.params)

    def finish(self, started: Evaluation, args: Args, kwargs: Kwargs) -> Any:
        return _Done(self._stepper.complete(started, args, kwargs))

    def begins(self) -> bool:
        return not self._stepper.step_count

    def can_restart(self, has_set_up: bool, has_written: bool) -> bool:
        # ``start`` stops short of the update, but a native step would not fill an outside ``grad``.
        return not self._stepper.outside.leaves
