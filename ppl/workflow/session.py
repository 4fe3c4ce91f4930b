"""The state behind a fit: its record and workspace and, once it has data, its approximation."""

import copy
import math
from typing import Any

import torch

from ppl import poutine
from ppl.infer.autoguide import AutoGuide
from ppl.infer.posterior.arguments import fingerprints, settings
from ppl.infer.posterior.source import Source
from ppl.infer.posterior.structure import Model
from ppl.infer.posterior.workspace import Workspace
from ppl.infer.tracing.draws import Values
from ppl.util import preserve_rng_state
from ppl.workflow.approximation import Approximation, Choices
from ppl.workflow.guide import WhitenedNormal, no_guide
from ppl.workflow.storage import Record


class Session(Source):
    record: Record

    def __init__(self, model: Model, choices: Choices, workspace: Workspace) -> None:
        super().__init__(model, workspace)
        self.choices = choices
        self._live: Approximation | None = None

    @property
    def live(self) -> Approximation:
        """It needs the data, and the workspace to be active."""
        if self._live is None:
            assert self.data is not None
            with preserve_rng_state():
                self._live = self._reopen(*self.data)
        return self._live

    def _is_other_data(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        record, present = self.record, settings(args, kwargs)
        is_same = fingerprints(args, kwargs) == record.fingerprints
        return not is_same or record.training.get("settings", present) != present

    def start(
        self, args: tuple, kwargs: dict[str, Any], steps: int | None, starts: int | None, bar: bool
    ) -> bool:
        """Makes the first fit. Returns whether a search has taken care of the restarts."""
        with self.workspace.active():
            self._live = live = Approximation(self.model, args, kwargs, self.choices)
            self.data = args, kwargs
            self.note_module("guide", live.guide)
            if searches := live.can_search():
                live.search(starts)
            self._train(steps, bar)
        return searches

    def resume(self, args: tuple, kwargs: dict[str, Any], steps: int | None, bar: bool) -> None:
        seed, is_other_data = self.workspace.next_seed(), self._is_other_data(args, kwargs)
        if is_other_data or not self.holds(args, kwargs):  # They may have changed in place.
            with self.workspace.active(seed):
                live = self._reopen(args, kwargs)
                if is_other_data:
                    live.start_afresh()
                    self.workspace.keep()
                self._live, self.data = live, (args, kwargs)
        with self.workspace.active(seed):  # The steps meet the same numbers, loaded or not.
            self._train(steps, bar)

    def _reopen(self, args: tuple, kwargs: dict[str, Any]) -> Approximation:
        """An approximation on these data, in the recorded state. An error changes nothing."""
        record = self.record
        if missing := [name for name in record.given if getattr(self.choices, name) is None]:
            raise ValueError(
                f"This fit was made with its own {' and '.join(missing)}, which a file cannot "
                f"hold. To resume it, pass {'=, '.join(missing)}= to ppl.load."
            )
        live = Approximation(self.model, args, kwargs, self.choices, record.structure)
        self.note_module("guide", live.guide)
        self.workspace.restore()
        if isinstance(live.guide, WhitenedNormal):
            live.guide.set_frame(*record.training["frame"])
        live.trainer.svi.optim.set_state(record.training["optim"])
        live.trainer.svi.step_count = len(record.losses)
        live.trainer.losses, live.trainer.schedule = [record.losses], copy.copy(record.schedule)
        return live

    def _train(self, steps: int | None, bar: bool) -> None:
        live = self.live
        try:
            live.train(steps, bar)
        finally:  # After Ctrl-C in resume(), the fit is whole and has the steps so far.
            self.workspace.keep()
            self.record = self._describe()

    def _describe(self) -> Record:
        live, problem = self.live, self.live.problem
        training: dict[str, Any] = {
            "optim": live.trainer.svi.optim.get_state(),
            "settings": settings(problem.args, problem.kwargs),
        }
        guide = "no guide" if live.guide is no_guide else "the given guide"
        if isinstance(live.guide, WhitenedNormal):
            training["frame"] = live.guide.center.clone(), live.guide.basis.clone()
            guide = f"a {live.guide.family} normal over {live.guide.latent_dim:,} latents"
        reason = live.trainer.not_compiled
        params = {}
        if problem.params:
            with torch.no_grad(), poutine.trace(param_only=True) as tracer:
                problem.trace(problem.on_all_rows(self.model), problem.start)
            params = {n: x["value"].detach().clone() for n, x in tracer.trace.nodes.items()}
        return Record(
            problem.structure,
            params,
            f"{guide}, {f'run eagerly as {reason}' if reason else 'compiled'}",
            fingerprints(problem.args, problem.kwargs),
            int(torch.randint(2**62, (), device="cpu")),
            schedule=live.trainer.schedule,
            losses=torch.cat(live.trainer.losses or [torch.zeros(0)]),
            given=[name for name, given in self.choices._asdict().items() if given is not None],
            training=training,
        )

    def final_loss(self) -> float:
        losses = self.record.losses[-max(len(self.record.losses) // 4, 1) :]
        return float(losses.double().nanmean().nan_to_num(math.inf))

    def _fresh(self, count: int, names: list[str]) -> Values | None:
        return None if self.data is None else self.live.sample(count, names)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the draws and the data, and builds an approximation if it needs one."""
        return super().__getstate__() | {"_live": None}


def fresh_guide(guide: Any) -> Any:
    """A copy with parameters of its own, of a guide that holds any. It shares the model."""
    if isinstance(guide, AutoGuide):
        return copy.deepcopy(guide, {id(guide.model): guide.model})
    return guide
