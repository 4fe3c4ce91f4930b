"""The state behind a fit: its record and workspace and, once it has data, its approximation."""

import copy
import inspect
import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from ppl import poutine
from ppl.infer.autoguide import AutoGuide
from ppl.infer.posterior.arguments import fingerprints, settings
from ppl.infer.posterior.structure import Model, Structure, WholePlates, trace_at
from ppl.poutine.messenger import unwrap
from ppl.util import user_stacklevel
from ppl.workflow.approximation import Approximation, Choices, check_same_latents
from ppl.workflow.guide import WhitenedNormal, no_guide
from ppl.workflow.storage import Record
from ppl.workflow.workspace import Workspace

_DRAWS_KEPT, _DRAWS_OF_LARGE_SITES = 4000, 500
_ENTRIES_KEPT = 20_000_000


class Session:
    record: Record

    def __init__(self, model: Model, choices: Choices, workspace: Workspace) -> None:
        self.model, self.choices, self.workspace = model, choices, workspace
        self._live: Approximation | None = None
        self._note_module("model", model)

    @property
    def live(self) -> Approximation:
        assert self._live is not None
        return self._live

    def has_data(self) -> bool:
        return self._live is not None

    def arguments(self, args: tuple, kwargs: dict[str, Any], method: str) -> tuple[tuple, dict]:
        """The given arguments, or else the training data."""
        if args or kwargs:
            return args, kwargs
        if self._live is not None:
            return self._live.problem.args, self._live.problem.kwargs
        try:
            inspect.signature(getattr(self.model, "forward", unwrap(self.model))).bind()
        except TypeError:
            raise TypeError(
                f"A loaded fit holds no data. Pass the model's arguments to fit.{method}(...)."
            ) from None
        return args, kwargs

    def check_same_data(self, args: tuple, kwargs: dict[str, Any], action: str) -> None:
        """For uses that lay the fit's draws over these arguments by position."""
        if not self._holds(args, kwargs):
            first = {name: values[0] for name, values in self.draws().items()}
            with self.workspace.active(self.record.seed), torch.no_grad():
                trace = trace_at(WholePlates()(self.model), first, args, kwargs)
            check_same_latents(self.record.structure, Structure.of(trace), action)
        if not set(fingerprints(args, kwargs)) <= set(self.record.fingerprints):
            warnings.warn(
                "These arguments differ from the training data, but their plates are taken to hold "
                "the same rows in the same order. For other rows, use fit.predict().",
                stacklevel=user_stacklevel(),
            )

    def _holds(self, args: tuple, kwargs: dict[str, Any]) -> bool:
        live = self._live
        return live is not None and args is live.problem.args and kwargs is live.problem.kwargs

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
            self._note_module("guide", live.guide)
            if searches := live.can_search():
                live.search(starts)
            self._train(steps, bar)
        return searches

    def resume(self, args: tuple, kwargs: dict[str, Any], steps: int | None, bar: bool) -> None:
        seed, is_other_data = self.workspace.next_seed(), self._is_other_data(args, kwargs)
        if is_other_data or not self._holds(args, kwargs):  # They may have changed in place.
            with self.workspace.active(seed):
                live = self._reopen(args, kwargs)
                if is_other_data:
                    live.start_afresh()
                    self.workspace.keep()
                self._live = live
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
        self._note_module("guide", live.guide)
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
            live.trainer.run(steps, bar)
        finally:  # After Ctrl-C in resume(), the fit is whole and has the steps so far.
            self.workspace.keep()
            self.record = self._describe()

    def _describe(self) -> Record:
        live, problem = self.live, self.live.problem
        training: dict[str, Any] = {
            "optim": live.trainer.svi.optim.get_state(),
            "modules": self.workspace.module_values,
            "seeds": (self.workspace.seed, self.workspace.uses),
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
            live.trainer.schedule,
            torch.cat(live.trainer.losses or [torch.zeros(0)]),
            params,
            f"{guide}, {f'run eagerly as {reason}' if reason else 'compiled'}",
            fingerprints(problem.args, problem.kwargs),
            [name for name, given in self.choices._asdict().items() if given is not None],
            int(torch.randint(2**62, (), device="cpu")),
            training=training,
        )

    def final_loss(self) -> float:
        losses = self.record.losses[-max(len(self.record.losses) // 4, 1) :]
        return float(losses.double().nanmean().nan_to_num(math.inf))

    def draws(self) -> dict[str, Tensor]:
        """The one set of draws behind summaries, pictures and files."""
        record = self.record
        if record.draws is None:
            names = self.live.compact_sites("latent", "discrete")
            size = sum(math.prod(record.structure.sites[name].shape) for name in names)
            count = min(max(_ENTRIES_KEPT // max(size, 1), 200), _DRAWS_KEPT) // 4 * 4
            with self.workspace.active(record.seed):
                record.draws = self.live.sample(count, names)
        return record.draws

    def draws_of(self, sites: Collection[str]) -> dict[str, Tensor]:
        """The draws of these sites; one that is too large to keep is drawn for the occasion."""
        names, draws = [sites] if isinstance(sites, str) else list(sites), self.draws()
        large = [n for n in self.record.structure.names("deterministic") if n not in draws]
        if self._live is not None and (wanted := [name for name in names if name in large]):
            with self.workspace.active(self.record.seed):
                draws = draws | self._live.sample(_DRAWS_OF_LARGE_SITES, wanted)
        if unknown := [name for name in names if name not in draws]:
            raise ValueError(f"The fit has no site {unknown[0]!r}. Choose from {list(draws)}.")
        return {name: draws[name] for name in names}

    def sample(self, count: int, *kinds: str) -> dict[str, Tensor]:
        if self._live is not None:
            return self._live.sample(count, self.record.structure.names(*kinds))
        draws = self.draws()
        kept = len(next(iter(draws.values()), [None]))
        rows = torch.cat([torch.randperm(kept) for _ in range(0, count, kept)])[:count]
        return {name: values[rows] for name, values in draws.items()}

    def _note_module(self, role: str, program: Model) -> None:
        owner = getattr(unwrap(program), "__self__", unwrap(program))
        if isinstance(owner, nn.Module):
            self.workspace.modules[role] = owner


def fresh_guide(guide: Any) -> Any:
    """A copy with parameters of its own, of a guide that holds any. It shares the model."""
    if isinstance(guide, AutoGuide):
        return copy.deepcopy(guide, {id(guide.model): guide.model})
    return guide
