"""A data-parallel step of SVI: each rank's gradient, one all-reduce, and one update on all.

The gradient and the update are compiled apart, and neither communicates. So the compiler may take
any path on one rank, trials and replays included.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain, repeat
from typing import Any

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.compiler.run.function import Args, CompiledFunction, Kwargs
from ppl.compiler.run.policy import ASKED, COST, Request
from ppl.compiler.state.origins import Trust
from ppl.infer.svi.distributed import parameter_sync
from ppl.infer.svi.distributed.coordinator import Team
from ppl.infer.svi.distributed.flat_gradient import SumOverflow, Totals
from ppl.infer.svi.step import SWITCHED_OFF, File, NotFinite, Step, T, require_finite
from ppl.infer.svi.stepper import Evaluation, Gradients, Stepper

_STEPS_BETWEEN_CHECKSUMS = 100
_MAX_AGREEMENTS = 8  # In one step.
_SEED_SPACING = 0x9E3779B9  # Odd, so that no two ranks share one of torch's 2**32 streams.
_NEW_PARAMETERS = "new parameters"


class _Unplanned(Exception):
    """Leaves an evaluation that has a parameter on which the ranks have yet to agree."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__("a new parameter appeared")
        self.evaluation = evaluation


class ParallelStep(Step):
    """What ``SVI(..., distributed=True)`` steps with. Calling it posts this rank's gradient."""

    hoists = False  # A program returns to Python after each step.

    def __init__(self, stepper: Stepper) -> None:
        super().__init__(stepper, grace=7)
        self.team = Team()
        self.rank = self.team.rank
        self._update = _Update(self._stepper, self.team)
        self._steps = 0

    def take(self, args: Args, kwargs: Kwargs, request: Request | None) -> Tensor:
        with self.failing_together():
            return self.take_some(1, args, kwargs, request)[0]

    def take_some(self, limit: int, args: Args, kwargs: Kwargs, request: Request | None) -> Tensor:
        steps = [self._take(args, kwargs, request, False) for _ in range(limit)]
        return self._as_losses(steps)

    def take_each(
        self,
        calls: Iterator[tuple[Args, Kwargs]],
        earlier: tuple[Args, Kwargs] | None,
        request: Callable[[], Request | None],
    ) -> Iterator[Tensor]:
        # A rank that runs out of batches goes on to apply the others' gradients.
        idle: tuple[Args | None, Kwargs] = earlier or (None, {})
        for call in chain(calls, repeat(idle)):
            if not (loss := self._take(call[0], call[1], request(), call is idle)):
                return
            yield self._as_losses([loss])[0]

    def failing_together(self) -> AbstractContextManager[None]:
        return self.team.failing_together()

    def share(self, activity: str, detail: T) -> list[T]:
        return self.team.share(activity, detail)

    def read(self, path: File, stage: Callable[[File], T]) -> T:
        return parameter_sync.stage_from_first(self.team, path, stage)

    def finish_run(self) -> None:
        flat = self.team.flat
        with DeferInterrupt():
            if len(set(self.share("ending a run", flat and flat.checksum()))) > 1:
                parameter_sync.reconcile(self.team)

    def _written(self) -> list[object]:
        return [self.team.flat]

    def _get_ready(self, evaluation: Evaluation) -> None:
        if self._stepper.outside.want_gradients:
            self._stepper.outside.next_survey = 0  # The next step looks whether it has been mended.
            raise ValueError(
                "The loss depends on a trainable tensor that is not declared, perhaps for an "
                "optimizer outside SVI, and distributed=True would not average its gradient. "
                "Declare it with ppl.param or ppl.module, or freeze it."
            )
        if self.team.flat is None or not self.team.flat.covers(evaluation):
            raise _Unplanned(evaluation)
        require_finite(evaluation)

    def _use(self, evaluation: Evaluation) -> Tensor:
        self._get_ready(evaluation)
        self.team.agreed.post(evaluation)
        return evaluation.loss.detach()

    def finish(self, started: Evaluation, args: Args, kwargs: Kwargs) -> Tensor:
        return self._use(started)

    def _take(
        self, args: Args | None, kwargs: Kwargs, request: Request | None, is_idle: bool
    ) -> list[float]:
        """Takes one step, and returns the parts of its average loss.

        A rank that has no batch is idle. It may pass an earlier one, from which to learn the
        parameters, or else None for ``args``. If all are idle, there is no step and no loss.
        """
        stepper, team = self._stepper, self.team
        request = self._agreed(request)
        if args is not None:
            stepper.begin_step(args, kwargs)
        key = _draw_key()
        is_checked = self._steps % _STEPS_BETWEEN_CHECKSUMS == 1
        for _ in range(_MAX_AGREEMENTS):
            if is_idle and team.flat is not None:
                args = None
            detail, found = self._contribute(args, kwargs, key, request)
            checksum = team.flat.checksum() if is_checked and team.flat else 0
            with DeferInterrupt():
                totals, details = team.step(detail, checksum)
                if _NEW_PARAMETERS not in details:
                    if totals is None or not totals.loss:
                        return []
                    faults = [f"On rank {r}: {x}" for r, x in enumerate(details) if x is not None]
                    fault = faults[0] if faults else self._apply(totals, request, args, kwargs)
                    stepper.count(1)
                    self._steps += 1
                    if totals.drifted:
                        parameter_sync.reconcile(team)
                    break
            # The gradients were taken at each rank's own initial values, so the step starts again.
            parameter_sync.settle(stepper, team, found, args or (), kwargs)
        else:
            raise ValueError(
                "The model or guide makes new parameters at every call, so the ranks can never "
                "agree on them. Build modules once, outside of both."
            )
        if fault:
            stepper.warn_of_skip(fault)
        return totals.loss

    def _agreed(self, request: Request | None) -> Request | None:
        """Ranks see other shapes, and a checkpoint is rank 0's, so the count of steps decides."""
        if request is None:
            self.refuse(SWITCHED_OFF)
        elif request.trust is Trust.ASKED or self._stepper.step_count + request.foreseen >= COST:
            return request._replace(foreseen=COST, is_certain=False)
        else:
            self.refuse(f"compiling does not pay for fewer than {COST} steps")
        return None

    def set_counts(self, counts: dict[str, Any]) -> None:
        """Rank 0's counts say nothing of the others' calls."""

    def _as_losses(self, steps: list[list[float]]) -> Tensor:
        flat = self.team.agreed
        losses = torch.tensor(steps, dtype=flat.posted.dtype, device="cpu")
        return losses.view(-1, *flat.loss_shape)

    def _contribute(
        self, args: Args | None, kwargs: Kwargs, key: int, request: Request | None
    ) -> tuple[str | None, Evaluation | None]:
        """Posts this rank's share. Gives what the others must hear, and any new parameters.

        Its noise comes from a stream of its own, so the global one stays the same on all ranks:
        seeding them alike is harmless, and rank 0's checkpoint serves any number of them.
        """
        stepper, flat, generator = self._stepper, self.team.flat, torch.default_generator
        if args is None:
            if flat is not None:
                flat.posted.zero_()
            return None, None
        seed = (key + self.team.rank * _SEED_SPACING) % 2**32
        state = generator.get_state()
        try:
            # Seeding every device is slow.
            (generator.manual_seed if flat and flat.is_on_cpu else torch.manual_seed)(seed)
            if flat is None:
                with stepper.fit().preserved():
                    self.eager(args, kwargs)
            elif request:
                self(args, kwargs, request)
            else:
                self.eager(args, kwargs)
            return None, None
        except _Unplanned as stop:
            return _NEW_PARAMETERS, stop.evaluation
        except NotFinite as stop:
            assert flat is not None
            flat.post(stop.evaluation)
            if request and self.report.compilations == 0:
                self.refuse(str(stop))
            return stepper.explain_skip(stop.evaluation, args, kwargs), None
        finally:
            generator.set_state(state)

    def _apply(
        self, totals: Totals, request: Request | None, args: Args | None, kwargs: Kwargs
    ) -> str:
        """Updates the parameters, or says why not."""
        try:
            # Native and eager updates round differently, so this must not depend on the rank.
            if request and self._stepper.optim.recordable and self.team.agreed.is_on_cpu:
                self._update((totals.used,), {}, ASKED)
            else:
                self.team.agreed.require_finite()
                again = partial(self._again, args, kwargs, request)
                self._stepper.update(*self.team.agreed.averages(totals.used), again)
        except SumOverflow:
            return "The sum over ranks overflows."
        return ""

    def _again(self, args: Args | None, kwargs: Kwargs, request: Request | None) -> Gradients:
        """Another average within one step, for an optimizer like LBFGS."""
        detail, _ = self._contribute(
            args, kwargs, _draw_key(), request and request._replace(strict=False)
        )
        totals, details = self.team.step(detail, 0)
        if _NEW_PARAMETERS in details:
            raise ValueError("A new parameter appeared in mid-step. Declare it at every call.")
        assert totals is not None
        return self._as_losses([totals.loss])[0], *self.team.agreed.averages(totals.used)


class _Update(CompiledFunction):
    """Applies the averaged gradient to the parameters that its argument flags as used."""

    def __init__(self, stepper: Stepper, team: Team) -> None:
        super().__init__()
        self._stepper, self._team = stepper, team

    def context(self) -> list[object]:
        return [self._stepper.optim, self._team.flat]

    def function(self, /, *used: Any, **_: Any) -> Tensor:
        flat = self._team.agreed
        flat.require_finite()
        self._stepper.optim.update(*flat.averages(*used))
        return flat.posted.new_zeros(())  # One tensor is the cheapest result to hand back.

    def start(self, args: Args, kwargs: Kwargs) -> None:
        self._team.agreed.require_finite()
        self._stepper.optim.prepare(self._team.agreed.averages(*args)[0])

    def finish(self, started: None, args: Args, kwargs: Kwargs) -> Tensor:
        return self.function(*args)

    def can_restart(self, has_set_up: bool, has_written: bool) -> bool:
        return True


def _draw_key() -> int:
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
