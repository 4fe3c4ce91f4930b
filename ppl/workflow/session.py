"""The state behind a fit: its record and workspace and, once it has data, its approximation."""

import copy
import math
import warnings
from typing import Any

import torch

from ppl import poutine
from ppl.common.messages import count, listing
from ppl.infer.autoguide import AutoGuide
from ppl.infer.posterior.arguments import fingerprints, settings
from ppl.infer.posterior.source import Source
from ppl.infer.posterior.structure import Model
from ppl.infer.posterior.workspace import Workspace
from ppl.infer.tracing.draws import Values
from ppl.util import preserve_rng_state, user_stacklevel
from ppl.workflow import diagnosis, sampling
from ppl.workflow.approximation import Approximation, Choices
from ppl.workflow.density import Coordinates
from ppl.workflow.guide import WhitenedNormal, no_guide
from ppl.workflow.mixture import Mixture
from ppl.workflow.storage import NUTS_BUDGET, Record
from ppl.workflow.waiting import waiting

# Where NUTS may follow, SVI need not struggle for long.
_MOST_STEPS = {"auto": 30_000, "nuts": 4000}


class Session(Source):
    record: Record

    def __init__(
        self,
        model: Model,
        choices: Choices,
        workspace: Workspace,
        method: str = "svi",
        budget: float = NUTS_BUDGET,
    ) -> None:
        super().__init__(model, workspace)
        self.choices, self.method, self.budget = choices, method, budget
        #: Whether work that takes long shows its progress.
        self.shows_progress = False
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
        self.shows_progress = bar
        with self.workspace.active():
            self._live = live = Approximation(self.model, args, kwargs, self.choices)
            self.data = args, kwargs
            self.note_module("guide", live.guide)
            searches = live.can_search()
            self._settle_method()
            if searches:
                with waiting(live, "Searching", bar):
                    live.search(starts)
            self._train(steps, bar)
        return searches

    def _settle_method(self) -> None:
        live = self.live
        if self.method == "auto" and live.problem.batches > 1:
            self.method = "svi"
        if self.method == "nuts" and not diagnosis.can_sample(live):
            raise ValueError(
                "NUTS cannot sample this model: it needs continuous latents, and one density on "
                'all the data that draws no numbers of its own. Leave out method="nuts".'
            )

    def resume(self, args: tuple, kwargs: dict[str, Any], steps: int | None, bar: bool) -> None:
        seed, is_other_data = self.workspace.next_seed(), self._is_other_data(args, kwargs)
        self.shows_progress, was_sampled = bar, self.record.num_chains > 0
        length = 2 * self.record.nuts_length if was_sampled and not is_other_data else 1
        if is_other_data or not self.holds(args, kwargs):  # They may have changed in place.
            with self.workspace.active(seed):
                live = self._reopen(args, kwargs, is_other_data)
                if is_other_data:
                    with waiting(live, "Searching", bar):
                        live.start_afresh()
                    self.workspace.keep()
                self._live, self.data = live, (args, kwargs)
        with self.workspace.active(seed):  # The steps meet the same numbers, loaded or not.
            self._train(steps, bar)
        self.conclude(length, may_sample=steps is None or was_sampled, must=length > 1)

    def verdict(self) -> diagnosis.Verdict:
        """Checks the variational fit, and records the diagnosis."""
        with (
            self.workspace.active(self.record.seed + 1),
            torch.no_grad(),
            waiting(self.live, "Checking", self.shows_progress),
        ):
            found = diagnosis.diagnose(self.live)
        self.record.diagnosis = found.diagnosis
        return found

    def conclude(self, length: int = 1, may_sample: bool = True, must: bool = False) -> None:
        """Goes on to NUTS if the method calls for it, and warns if the fit is of no use at all."""
        record, must = self.record, must or self.method == "nuts"
        if self.method != "svi" and may_sample:
            found = None if must else self.verdict()
            if found is None or found.calls_for_nuts:
                self._sample(found, length)
            elif found.diagnosis.trustworthy:
                record.sequel = "it passed its checks"
        with self.workspace.active(record.seed + 3), torch.no_grad():
            if (density := vars(self.live).get("density")) and density.model.is_numerical:
                density.model.check_accuracy(self.sample(10, record.structure.names("latent")))
        if record.num_chains or not isinstance(self.live.guide, WhitenedNormal):
            return
        with self.workspace.active(record.seed + 3), torch.no_grad():
            broken = diagnosis.breakdown(self.live)
        if broken is not None:
            record.diagnosis = record.diagnosis or broken
            message = f"ppl.fit has broken down: {broken.reason} {broken.advice}"
            warnings.warn(message, RuntimeWarning, stacklevel=user_stacklevel())

    def _sample(self, found: diagnosis.Verdict | None, length: int) -> None:
        """``found`` is the failed verdict, without which NUTS runs whatever it costs."""
        record, kept = self.record, self.affordable_draws()
        with self.workspace.active(record.seed + 2), torch.no_grad():
            live = self.live
            if diagnosis.breakdown(live):
                return
            try:
                if found and (seconds := sampling.estimate(live, found.step_size)) > self.budget:
                    raise sampling.OverBudget(seconds)
                run = sampling.sample(
                    live, self.budget, not found, kept, length, self.shows_progress
                )
            except sampling.OverBudget as cost:
                assert found is not None
                record.diagnosis = diagnosis.over_budget(found.diagnosis, cost.seconds, self.budget)
                record.sequel = "it failed its checks, and NUTS would exceed the budget"
                return
            with waiting(live, "Checking", self.shows_progress):
                verdict = diagnosis.diagnose_chains(live, run, found and found.diagnosis)
        if not all(x.isfinite().all() for x in run.samples.values()):
            record.sequel = "NUTS was tried, but its draws overflowed"
            return
        self.adopt_chains(run.samples, run.stats)
        record.diagnosis, record.nuts_length, record.chains_mixed = (
            verdict,
            length,
            not run.problems,
        )
        why = "as was asked" if found is None else f"because {found.diagnosis.reason.rstrip('.')}"
        record.sequel = f"then NUTS, {why}"

    def _reopen(self, args: tuple, kwargs: dict[str, Any], is_other: bool = False) -> Approximation:
        """An approximation on these data, in the recorded state. An error changes nothing."""
        record = self.record
        if missing := [name for name in record.given if getattr(self.choices, name) is None]:
            raise ValueError(
                f"This fit was made with its own {' and '.join(missing)}, which a file cannot "
                f"hold. To resume it, pass {'=, '.join(missing)}= to ppl.load."
            )
        # Other data get their own coordinates, and nothing of a guide that was in the old ones.
        coordinates = Coordinates.from_data(record.training.get("coordinates", {}))
        keeps = not is_other or coordinates.is_plain
        live = Approximation(
            self.model, args, kwargs, self.choices, record.structure, coordinates if keeps else None
        )
        self.note_module("guide", live.guide)
        self.workspace.restore()
        if isinstance(live.guide, WhitenedNormal) and keeps:
            live.guide.set_frame(*record.training["frame"])
        if mixture := record.training.get("mixture"):
            live.mixture = Mixture(list(mixture[0]), *mixture[1:])
        live.trainer.svi.optim.set_state(record.training["optim"])
        live.trainer.svi.step_count = len(record.losses)
        live.trainer.losses, live.trainer.schedule = [record.losses], copy.copy(record.schedule)
        return live

    def _train(self, steps: int | None, bar: bool) -> None:
        live = self.live
        try:
            live.train(steps, bar, _MOST_STEPS.get(self.method))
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
            training["coordinates"] = live.coordinates.as_data()
            if live.coordinates.pulls:
                guide += f", with {listing(map(repr, live.coordinates.pulls), 3)} recentred"
            if live.mixture is not None:
                training["mixture"] = (list(live.mixture.states), *live.mixture[1:])
                guide += f", on each of {count(len(live.mixture.states), 'mode')}"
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
            method=self.method,
            nuts_budget=self.budget,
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
