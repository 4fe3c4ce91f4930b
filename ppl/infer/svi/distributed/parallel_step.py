"""A data-parallel step of SVI: each rank's gradient, one all-reduce, and one update on all."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.compiler.run.function import Args, Kwargs
from ppl.infer.svi.compiled_step import NotFinite
from ppl.infer.svi.distributed import parameter_sync
from ppl.infer.svi.distributed.coordinator import Team
from ppl.infer.svi.distributed.flat_gradient import SumOverflow, Totals
from ppl.infer.svi.distributed.parallel_parts import Gradient, Unplanned, Update
from ppl.infer.svi.stepper import Evaluation, Gradients, Stepper

_STEPS_BETWEEN_CHECKSUMS = 100
_MAX_AGREEMENTS = 8  # In one step.
_SEED_SPACING = 0x9E3779B9  # Odd, so that no two ranks share one of torch's 2**32 streams.
_NEW_PARAMETERS = "new parameters"


class ParallelStep:
    """What ``SVI(..., distributed=True)`` steps with."""

    def __init__(self, svi: Stepper) -> None:
        self._svi: Stepper = weakref.proxy(svi)
        self.team = Team()
        self.gradient = Gradient(self._svi, self.team)
        self._update = Update(self._svi, self.team)
        self._keys: list[int] = []  # Drawn ahead, the next one last.
        self._steps = 0

    def step(
        self, args: Args | None, kwargs: Kwargs, compiled: bool, strict: bool, is_idle: bool
    ) -> list[float]:
        """Takes one step, and returns the parts of its average loss.

        A rank that has no batch is idle. It may pass an earlier one, from which to learn the
        parameters, or else None for ``args``. If all are idle, there is no step and no loss.
        """
        svi, team = self._svi, self.team
        key = self._keys.pop() if self._keys else _draw_keys(1)[0]
        is_checked = self._steps % _STEPS_BETWEEN_CHECKSUMS == 1
        for _ in range(_MAX_AGREEMENTS):
            if is_idle and team.flat is not None:
                args = None
            detail, found = self._contribute(args, kwargs, key, compiled, strict)
            checksum = team.flat.checksum() if is_checked and team.flat else 0
            with DeferInterrupt():
                totals, details = team.step(detail, checksum)
                if _NEW_PARAMETERS not in details:
                    if totals is None or not totals.loss:
                        return []
                    faults = [f"On rank {r}: {x}" for r, x in enumerate(details) if x is not None]
                    fault = faults[0] if faults else self._apply(totals, compiled, args, kwargs)
                    svi._count(1)
                    self._steps += 1
                    if totals.drifted:
                        parameter_sync.reconcile(team)
                    break
            # The gradients were taken at each rank's own initial values, so the step starts again.
            self._repeat(False)
            parameter_sync.settle(svi, team, found, args or (), kwargs)
        else:
            raise ValueError(
                "The model or guide makes new parameters at every call, so the ranks can never "
                "agree on them. Build modules once, outside of both."
            )
        if fault:
            svi._warn_of_skip(fault)
        return totals.loss

    @contextmanager
    def repeating(self, count: int) -> Iterator[None]:
        """Speeds up ``count`` steps that have the same arguments."""
        if not self._svi.optim.recordable:  # The user's own code may run between the gradients.
            yield
            return
        state = torch.get_rng_state()
        try:
            self._keys = _draw_keys(count)[::-1]
            self._repeat(True)
            yield
        finally:
            with DeferInterrupt():
                self._repeat(False)
                torch.set_rng_state(state)
                _draw_keys(count - len(self._keys))
                self._keys = []

    def _repeat(self, is_repeating: bool) -> None:
        self.gradient.repeat(is_repeating)
        self._update.repeat(is_repeating)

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
                parameter_sync.reconcile(self.team)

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
        seed = (key + self.team.rank * _SEED_SPACING) % 2**32
        state = None if self._keys else generator.get_state()  # Or ``repeating`` restores it.
        try:
            # Seeding every device is slow.
            (generator.manual_seed if flat and flat.is_on_cpu else torch.manual_seed)(seed)
            if flat is None:
                with svi._fit().preserved():
                    self.gradient.eager(args, kwargs)
            elif compiled:
                self.gradient(args, kwargs, strict)
            else:
                self.gradient.eager(args, kwargs)
            return None, None
        except Unplanned as stop:
            return _NEW_PARAMETERS, stop.evaluation
        except NotFinite as stop:
            assert flat is not None
            flat.post(stop.evaluation)
            if compiled and self.gradient.report.compilations == 0:
                self.gradient.refuse(str(stop))
            return svi._explain_skip(stop.evaluation, args, kwargs), None
        finally:
            if state is not None:
                generator.set_state(state)

    def _apply(self, totals: Totals, compiled: bool, args: Args | None, kwargs: Kwargs) -> str:
        """Updates the parameters, or says why not."""
        try:
            # Native and eager updates round differently, so this must not depend on the rank.
            if compiled and self._svi.optim.recordable and self.team.agreed.is_on_cpu:
                self._update.apply(totals.used)
            else:
                self.team.agreed.require_finite()
                again = partial(self._again, args, kwargs, compiled)
                self._svi._update(*self.team.agreed.averages(totals.used), again)
        except SumOverflow:
            return "The sum over ranks overflows."
        return ""

    def _again(self, args: Args | None, kwargs: Kwargs, compiled: bool) -> Gradients:
        """Another average within one step, for an optimizer like LBFGS."""
        detail, _ = self._contribute(args, kwargs, _draw_keys(1)[0], compiled, False)
        totals, details = self.team.step(detail, 0)
        if _NEW_PARAMETERS in details:
            raise ValueError("A new parameter appeared in mid-step. Declare it at every call.")
        assert totals is not None
        return self.as_losses([totals.loss])[0], *self.team.agreed.averages(totals.used)


def _draw_keys(count: int) -> list[int]:
    return torch.empty(count, dtype=torch.int64, device="cpu").random_().tolist()
