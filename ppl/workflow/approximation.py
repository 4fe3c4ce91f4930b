"""A guide that is being fitted to a problem: how it starts, trains and is drawn from."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer import SVI
from ppl.infer.autoguide import AutoGuide
from ppl.infer.posterior.structure import (
    Model,
    Structure,
    for_each_draw,
    trace_at,
    value_sites,
    with_discrete_posterior,
)
from ppl.infer.tracing.draws import Values
from ppl.optim import PyroOptim
from ppl.params.param_store import normalize_param_name
from ppl.workflow import search
from ppl.workflow.density import Density
from ppl.workflow.guide import WhitenedNormal, no_guide
from ppl.workflow.problem import Problem
from ppl.workflow.training import Schedule, Trainer, default_optimizer

_MAX_SEARCHED_PARAMS = 500
_MAX_ENTRIES_IN_DENSITY = 5_000_000


class Choices(NamedTuple):
    """What the user passed; None leaves the choice to ``ppl.fit``."""

    guide: Any = None
    optim: PyroOptim | None = None
    loss: Any = None


class Approximation:
    """Every method needs the fit's workspace to be active."""

    def __init__(
        self,
        model: Model,
        args: tuple,
        kwargs: dict[str, Any],
        choices: Choices,
        fitted: Structure | None = None,
    ) -> None:
        given = None if isinstance(choices.guide, type) else choices.guide
        self.problem = problem = Problem(model, args, kwargs, given)
        if fitted is not None:
            fitted.check_same_latents(problem.structure, "resume")
        self.choices, self._searches = choices, False
        self.guide: Model = no_guide
        if choices.guide is not None:
            self.guide = choices.guide(problem.model) if given is None else given
        elif problem.structure.size("latent"):
            self.guide = WhitenedNormal(problem.model, problem.start)
            self.guide.path_derivative = choices.loss is None
        if isinstance(self.guide, AutoGuide):
            self.guide(*args, **kwargs)
        elif self.guide is no_guide and not (problem.params or problem.summed):
            raise ValueError(
                "There is nothing to fit: the model has no latent site and no parameter. Declare "
                "an unknown with ppl.sample(name, prior) or ppl.param(name, start)."
            )
        loss = problem.elbo() if choices.loss is None else choices.loss
        optim = default_optimizer() if choices.optim is None else choices.optim
        svi = SVI(problem.model, self.guide, optim, loss)
        # A minibatch's noise makes the optimizer slow to forget where it has been.
        schedule = Schedule()
        schedule.window *= min(math.ceil(math.sqrt(problem.batches) / 4), 16)
        if choices.optim is not None:
            schedule.calm_needed = 2
        self.trainer = Trainer(svi, problem, schedule, tunes=choices.optim is None)

    @cached_property
    def _searched_params(self) -> list[Tensor]:
        leaves = list(self.problem.params)
        is_small = sum(leaf.numel() for leaf in leaves) <= _MAX_SEARCHED_PARAMS
        return leaves if is_small and self.choices == Choices() else []

    @cached_property
    def density(self) -> Density | None:
        """None if the model has no one density over all its data that can be afforded."""
        return self._new_density(self._searched_params if self._searches else [])

    def train(self, steps: int | None, progress_bar: bool) -> None:
        """Runs SVI. The density is made anew if parameters or Python state may have changed."""
        self._searches = False
        if self.problem.params or self.trainer.losses:
            vars(self).pop("density", None)
        self.trainer.run(steps, progress_bar)

    def _new_density(self, leaves: list[Tensor]) -> Density | None:
        problem = self.problem
        is_too_large = problem.batches > 1 and problem.structure.size() > _MAX_ENTRIES_IN_DENSITY
        guides_discrete = len(problem.structure.names("discrete")) > len(problem.summed)
        if is_too_large or guides_discrete or not problem.covers_rows:
            return None
        try:
            density = Density(problem, leaves)
        except (ValueError, RuntimeError, NotImplementedError):
            if self.choices.guide is None:
                raise
            return None  # The user's guide may serve a model that no autoguide can.
        return None if density.is_random else density

    @cached_property
    def modes(self) -> list[search.Mode]:
        """Where searches from several starts have ended, the best first."""
        return [] if self.density is None else search.find_modes(self.density)

    def can_search(self) -> bool:
        """Whether a search can choose the start. A network's weights would soon outdate it."""
        sizes = sum(leaf.numel() for leaf in self.problem.params)
        has_unknowns = sizes or self.guide is not no_guide
        is_ours = self.choices.guide is None and sizes <= _MAX_SEARCHED_PARAMS
        self._searches = bool(is_ours and has_unknowns)
        return self._searches and self.density is not None

    def search(self, starts: int | None) -> None:
        """Starts the guide and the model's parameters at the best of several searches."""
        assert self.density is not None
        self.modes = search.find_modes(self.density, starts)
        if not self.modes:
            return
        best = self.modes[0]
        self.density.set_params(best.params)
        if isinstance(self.guide, WhitenedNormal):
            if self.guide.family == "full rank":
                best = search.add_correlations(self.density, best)
            self.guide.start_at(torch.from_numpy(best.loc), torch.from_numpy(best.scale))
        schedule = self.trainer.schedule
        if self.problem.batches == 1:
            schedule.window = self.density.affordable(0.04, 200, 1500)
        if self.choices.optim is None and len(self._searched_params) == len(self.problem.params):
            # All that is left is near its optimum, where whitened gradients are about 1. One huge
            # one, from the neck of a funnel, would throw Adam far and then stall it.
            settled = frozenset(map(normalize_param_name, self.problem.params.values()))
            limit = None if self.choices.loss else 30 * math.sqrt(self.problem.batches)
            # No search finds the correlations of a low-rank guide, which are slow to learn.
            is_low_rank = getattr(self.guide, "family", None) == "low rank"
            rate, schedule.calm_needed = (0.06, 5) if is_low_rank else (0.015, 2)
            self.trainer.svi.optim = default_optimizer(settled, limit, rate)

    def start_afresh(self) -> None:
        """For other data, whose posterior may lie too many of the old sds away for SVI to reach."""
        self.trainer.start_afresh()
        if self.can_search():
            if isinstance(self.guide, WhitenedNormal):
                self.guide.rewhiten()
            self.search(None)

    def guide_values(self) -> Values:
        """One draw of the model's sites that the guide has."""
        problem = self.problem
        guide = poutine.trace(problem.on_all_rows(self.guide))
        sites = value_sites(guide.get_trace(*problem.args, **problem.kwargs))
        return {name: x["value"] for name, x in sites.items() if name in problem.structure.sites}

    def complete(self, values: Values, names: Sequence[str]) -> Values:
        """The named sites of one draw, which the model supplies where ``values`` lacks them."""
        problem = self.problem
        names = [name for name in names if name not in problem.partial]
        if any(name not in values for name in names):
            model = problem.on_all_rows(problem.model)
            if problem.summed:
                model = with_discrete_posterior(model, values, problem.nesting)
            sites = value_sites(trace_at(model, values, problem.args, problem.kwargs))
            values = {name: site["value"] for name, site in sites.items()}
        return {name: values[name] for name in names}

    def sample(self, count: int, names: Sequence[str]) -> Values:
        size = self.work(names)
        return for_each_draw(lambda _: self.complete(self.guide_values(), names), {}, count, size)

    def work(self, names: Sequence[str]) -> int:
        """The number of entries that one draw of the named sites touches."""
        structure = self.problem.structure
        is_direct = self.choices.guide is None and set(names) <= set(structure.names("latent"))
        return structure.size("latent") if is_direct else structure.size()
