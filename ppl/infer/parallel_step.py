"""A data-parallel step of SVI: each rank's gradient, one all-reduce, and the same update on all.

Gradient and update are compiled apart, and the all-reduce lies between them. So whatever path
the compiler takes on one rank, trials and replays included, it never communicates.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.function import CompiledFunction
from ppl.compiler.reach import Snapshot
from ppl.infer import agreement
from ppl.infer.compiled_step import NotFinite, program_state, require_finite
from ppl.infer.flat_gradient import Totals
from ppl.infer.step_diagnosis import is_finite
from ppl.infer.stepper import Args, Evaluation, Gradients, Kwargs, Stepper
from ppl.infer.team import Team
from ppl.optim.interrupts import DeferInterrupt

_STEPS_BETWEEN_CHECKSUMS = 100
_SEED_SPACING = 0x9E3779B9  # Odd, so that no two ranks share one of torch's 2**32 streams.
_NEW_PARAMETERS = "new parameters"


class _Unplanned(Exception):
    """Leaves an evaluation that has a parameter on which the ranks have yet to agree."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__("a new parameter appeared")
        self.evaluation = evaluation


class _Gradient(CompiledFunction):
    """Posts this rank's loss and gradient."""

    def __init__(self, svi: Stepper, team: Team) -> None:
        super().__init__()
        self._svi, self._team = svi, team

    def context(self) -> list[object]:
        return [*program_state(self._svi), self._team.flat]

    def function(self, /, *args: Any, **kwargs: Any) -> Tensor:
        return self._post(self._svi._gradients(args, kwargs, recorded=True))

    def eager(self, args: Args, kwargs: Kwargs) -> Tensor:
        return self._post(self._svi._evaluate(args, kwargs))

    def start(self, args: Args, kwargs: Kwargs) -> Tensor:
        return self._post(self._svi._evaluate(args, kwargs, survey=True))

    def can_restart(self, before: Snapshot, after: Snapshot) -> bool:
        return True

    def _post(self, evaluation: Evaluation) -> Tensor:
        flat = self._team.flat
        if self._svi._feeds_other_optimizer:
            raise ValueError(
                "An optimizer outside SVI trains a tensor of this loss, and distributed=True "
                "would not average its gradient. Declare it with ppl.param or ppl.module."
            )
        if flat is None or not flat.covers(evaluation):
            raise _Unplanned(evaluation)
        require_finite(evaluation)
        flat.post(evaluation)
        return evaluation.loss.detach()


class _Update(CompiledFunction):
    """Applies the averaged gradient, with an optimizer of ppl's own."""

    def __init__(self, svi: Stepper, team: Team) -> None:
        super().__init__()
        self._svi, self._team = svi, team

    def context(self) -> list[object]:
        return [self._svi.optim, self._team.flat]

    def function(self, /, *used: Any, **_: Any) -> Tensor:
        flat = self._team.agreed
        self._svi.optim.update(*flat.averages(*used))
        return flat.posted.new_zeros(())  # One tensor is the cheapest result to hand back.

    def start(self, args: Args, kwargs: Kwargs) -> None:
        flat = self._team.agreed
        self._svi.optim.prepare(flat.averages(*args)[0])

    def finish(self, started: None, args: Args, kwargs: Kwargs) -> Tensor:
        return self.function(*args)

    def can_restart(self, before: Snapshot, after: Snapshot) -> bool:
        return True


class ParallelStep:
    """What ``SVI(..., distributed=True)`` steps with."""

    def __init__(self, svi: Stepper) -> None:
        self._svi: Stepper = weakref.proxy(svi)
        self.team = Team()
        self.gradient = _Gradient(self._svi, self.team)
        self._update = _Update(self._svi, self.team)
        self._key = torch.zeros((), dtype=torch.int64, device="cpu")
        self._steps = 0

    def step(self, args: Args | None, kwargs: Kwargs, compiled: bool, strict: bool) -> list[float]:
        """Takes one step, and returns the parts of its average loss.

        A rank without a batch passes None for ``args``. If all do, there is no step and no loss.
        """
        svi, team, key = self._svi, self.team, int(self._key.random_())
        is_checked = self._steps % _STEPS_BETWEEN_CHECKSUMS == 1
        while True:
            detail, found = self._contribute(args, kwargs, key, compiled, strict)
            checksum = team.flat.checksum() if is_checked and team.flat else 0
            with DeferInterrupt():
                totals, details = team.step(detail, checksum)
                if _NEW_PARAMETERS not in details:
                    if totals is None or not totals.loss:
                        return []
                    fault = self._fault(details)
                    if not fault:
                        self._apply(totals, compiled, args, kwargs)
                    svi._count(1)
                    self._steps += 1
                    if totals.drifted:
                        agreement.reconcile(team)
                    break
            # The gradients were taken at each rank's own initial values, so the step starts again.
            agreement.settle(svi, team, found, args or (), kwargs)
        if fault:
            svi._warn_of_skip(fault)
        return totals.loss

    def as_losses(self, steps: list[list[float]]) -> Tensor:
        """A tensor of what :meth:`step` returned."""
        flat = self.team.agreed
        losses = torch.tensor(steps, dtype=flat.posted.dtype, device="cpu")
        return losses.view(-1, *flat.loss_shape)

    def finish_run(self) -> None:
        """Waits for all ranks, and so for rank 0's checkpoint, and checks that they are equal."""
        flat = self.team.flat
        with DeferInterrupt():
            if len(set(self.team.share("ending a run", flat and flat.checksum()))) > 1:
                agreement.reconcile(self.team)

    def _contribute(
        self, args: Args | None, kwargs: Kwargs, key: int, compiled: bool, strict: bool
    ) -> tuple[str | None, Evaluation | None]:
        """Posts this rank's share. Gives what the others must hear, and any new parameters.

        Its noise comes from a stream of its own, so the global one stays the same on all ranks:
        seeding them alike is harmless, and rank 0's checkpoint serves any number of them.
        """
        svi, flat, generator = self._svi, self.team.flat, torch.default_generator
        if args is None:
            if flat is not None:
                flat.posted.zero_()
            return None, None
        state, seed = generator.get_state(), (key + self.team.rank * _SEED_SPACING) % 2**32
        try:
            # Seeding every device is slow.
            (generator.manual_seed if flat and flat.is_cpu else torch.manual_seed)(seed)
            if flat is None:
                with svi._fit().preserved():
                    self.gradient.eager(args, kwargs)
            elif compiled:
                self.gradient(args, kwargs, strict)
            else:
                self.gradient.eager(args, kwargs)
            return None, None
        except _Unplanned as stop:
            return _NEW_PARAMETERS, stop.evaluation
        except NotFinite as stop:
            assert flat is not None
            flat.post(stop.evaluation)
            if compiled and self.gradient.report.compilations == 0:
                self.gradient.refuse(str(stop))
            return svi._explain_skip(stop.evaluation, args, kwargs), None
        finally:
            generator.set_state(state)

    def _fault(self, details: list[str | None]) -> str:
        """Why the summed gradient cannot be used, or an empty string."""
        for rank, detail in enumerate(details):
            if detail is not None:
                return f"On rank {rank}: {detail}"
        flat = self.team.agreed
        return "" if is_finite(flat.posted) else "The sum over ranks overflows."

    def _apply(self, totals: Totals, compiled: bool, args: Args | None, kwargs: Kwargs) -> None:
        flat = self.team.agreed
        # Native and eager updates round differently, so this choice must not depend on the rank.
        if compiled and self._svi.optim.recordable:
            self._update((totals.used,), {}, False)
        else:
            again = partial(self._again, args, kwargs, compiled)
            self._svi._update(*flat.averages(totals.used), again)

    def _again(self, args: Args | None, kwargs: Kwargs, compiled: bool) -> Gradients:
        """Another average within one step, for an optimizer like LBFGS."""
        detail, _ = self._contribute(args, kwargs, int(self._key.random_()), compiled, False)
        totals, details = self.team.step(detail, 0)
        if _NEW_PARAMETERS in details:
            raise ValueError("A new parameter appeared in mid-step. Declare it at every call.")
        assert totals is not None
        return self.as_losses([totals.loss])[0], *self.team.agreed.averages(totals.used)
