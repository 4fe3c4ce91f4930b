"""The two compiled halves of a data-parallel step, between which the all-reduce lies.

Neither communicates. So the compiler may take any path on one rank, trials and replays included.
"""

from typing import Any

from torch import Tensor

from ppl.compiler import CompileError
from ppl.compiler.run.function import Args, Call, CompiledFunction, Kwargs
from ppl.compiler.state.snapshot import Snapshot
from ppl.infer.svi.compiled_step import foreign_device, program_state, require_finite
from ppl.infer.svi.distributed.coordinator import Team
from ppl.infer.svi.stepper import Evaluation, Stepper


class Unplanned(Exception):
    """Leaves an evaluation that has a parameter on which the ranks have yet to agree."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__("a new parameter appeared")
        self.evaluation = evaluation


class _Half(CompiledFunction):
    def __init__(self, svi: Stepper, team: Team) -> None:
        super().__init__()
        self._svi, self._team = svi, team
        self.repeat(False)

    def repeat(self, is_repeating: bool) -> None:
        """Says whether the next calls all have the same arguments, and no user code between them.

        They then skip the search for changes in Python state, for as long as they run natively.
        """
        self._is_repeating = is_repeating
        self._previous: Call | None = None

    def prepare(self, args: Args, kwargs: Kwargs) -> Call:
        call = self._previous or super().prepare(args, kwargs)
        if self._is_repeating and call.variants:
            self._previous = call
        return call

    def can_restart(self, before: Snapshot, after: Snapshot) -> bool:
        return True


class Gradient(_Half):
    """Posts this rank's loss and gradient."""

    _obstacle: str | None = None

    def context(self) -> list[object]:
        return [*program_state(self._svi), self._team.flat]

    def function(self, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._obstacle is not None:
            raise CompileError(self._obstacle)
        return self._post(self._svi._gradients(args, kwargs, recorded=True))

    def eager(self, args: Args, kwargs: Kwargs) -> Tensor:
        return self._post(self._svi._evaluate(args, kwargs))

    def start(self, args: Args, kwargs: Kwargs) -> Tensor:
        evaluation = self._svi._evaluate(args, kwargs, survey=True)
        self._obstacle = foreign_device(evaluation, args, kwargs)
        return self._post(evaluation)

    def _post(self, evaluation: Evaluation) -> Tensor:
        flat, self._previous = self._team.flat, None
        if self._svi._leaves_gradients:
            self._svi._next_survey = 0  # The next step looks whether it has been mended.
            raise ValueError(
                "The loss depends on a trainable tensor that is not declared, perhaps for an "
                "optimizer outside SVI, and distributed=True would not average its gradient. "
                "Declare it with ppl.param or ppl.module, or freeze it."
            )
        if flat is None or not flat.covers(evaluation):
            raise Unplanned(evaluation)
        require_finite(evaluation)
        flat.post(evaluation)
        return evaluation.loss.detach()


class Update(_Half):
    """Applies the averaged gradient, with an optimizer of ppl's own."""

    def apply(self, used: bytes) -> None:
        """Updates the parameters that have a flag in ``used``."""
        if self._previous is not None and self._previous.args[0] != used:
            self._previous = None
        self((used,), {}, False)

    def context(self) -> list[object]:
        return [self._svi.optim, self._team.flat]

    def function(self, /, *used: Any, **_: Any) -> Tensor:
        flat, self._previous = self._team.agreed, None
        flat.require_finite()
        self._svi.optim.update(*flat.averages(*used))
        return flat.posted.new_zeros(())  # One tensor is the cheapest result to hand back.

    def start(self, args: Args, kwargs: Kwargs) -> None:
        self._team.agreed.require_finite()
        self._svi.optim.prepare(self._team.agreed.averages(*args)[0])

    def finish(self, started: None, args: Args, kwargs: Kwargs) -> Tensor:
        return self.function(*args)
