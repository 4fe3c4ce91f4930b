"""A guide that is being fitted to a problem: how it starts, trains and is drawn from."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer import SVI
from ppl.infer.autoguide import AutoGuide
from ppl.infer.density import search
from ppl.infer.density.hierarchy import find_pulls
from ppl.infer.density.surface import Array
from ppl.infer.density.target import LogDensity
from ppl.infer.density.transport import fit_transport
from ppl.infer.posterior.structure import (
    Model,
    Structure,
    trace_at,
    value_sites,
    with_discrete_posterior,
)
from ppl.infer.tracing.draws import Values, map_draws
from ppl.optim import PyroOptim
from ppl.params.param_store import normalize_param_name
from ppl.workflow.density import Coordinates, Density
from ppl.workflow.guide import WhitenedNormal, no_guide
from ppl.workflow.mixture import Mixture, modes_to_fit
from ppl.workflow.problem import Problem
from ppl.workflow.training import Schedule, Trainer, default_optimizer

_MAX_SEARCHED_PARAMS = 500
_MAX_ENTRIES_IN_DENSITY = 5_000_000
_MAX_MODES_CARRIED = 12


class Choices(NamedTuple):
    """What the user passed; None leaves the choice to ``ppl.fit``."""

    guide: Any = None
    optim: PyroOptim | None = None
    loss: Any = None


def _flat_loss(
    density: LogDensity, model: Model, guide: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Minus the ELBO, for a guide that is not in the model's own coordinates."""
    flat, log_density = guide.draw_one()
    with poutine.block(hide_types=["sample"]):
        return (log_density - density(flat)).to(flat.dtype)


class Approximation:
    """Every method needs the fit's workspace to be active."""

    def __init__(
        self,
        model: Model,
        args: tuple,
        kwargs: dict[str, Any],
        choices: Choices,
        fitted: Structure | None = None,
        coordinates: Coordinates | None = None,
    ) -> None:
        given = None if isinstance(choices.guide, type) else choices.guide
        self.problem = problem = Problem(model, args, kwargs, given)
        if fitted is not None:
            fitted.check_same_latents(problem.structure, "resume")
        self.choices, self._searches = choices, False
        self.coordinates = coordinates or Coordinates({})
        #: The guide's state at each of several modes, if it has been fitted to more than one.
        self.mixture: Mixture | None = None
        self._rivals: list[search.Mode] = []  # Those that have yet to be fitted.
        #: Is told of the gradients that searches and checks take.
        self.on_work: Callable[[int], None] = lambda gradients: None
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
        self._prepare_training()

    def _prepare_training(self) -> None:
        """Makes the loss and the optimizer, and suits the guide to the coordinates."""
        problem, choices = self.problem, self.choices
        loss = problem.elbo() if choices.loss is None else choices.loss
        if not self.coordinates.is_plain:
            assert self.density is not None and isinstance(self.guide, WhitenedNormal)
            if self.coordinates.transport is not None:
                self.guide.become_sparse()
                self.guide.draw_one()  # This registers the new parameter.
            loss = partial(_flat_loss, self.density.flat)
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

    def train(self, steps: int | None, progress_bar: bool, limit: int | None = None) -> None:
        """Runs SVI. The density is made anew if parameters or Python state may have changed."""
        self._searches = False
        if self.problem.params or self.trainer.losses:
            vars(self).pop("density", None)
        if self._rivals:
            self._train_rivals(steps, progress_bar)
        self.trainer.run(steps, progress_bar, limit)
        if self.mixture and isinstance(self.guide, WhitenedNormal) and self.density:
            self.guide.rewhiten()
            self.mixture.states[0] = self.guide.snapshot()
            self.mixture = self.mixture.weighed(self.guide, self.density)

    def _train_rivals(self, steps: int | None, progress_bar: bool) -> None:
        """Takes the one guide to each of the lesser modes in turn, so that one program serves."""
        guide, trainer, rivals, self._rivals = self.guide, self.trainer, self._rivals, []
        assert isinstance(guide, WhitenedNormal)
        states, converged = [guide.snapshot()], True
        for mode in rivals:
            with guide.holding(states[0]), trainer.aside() as schedule:
                guide.start_at(torch.from_numpy(mode.loc), torch.from_numpy(mode.scale))
                trainer.run(steps, progress_bar, 12_000)
                guide.rewhiten()
                states.append(guide.snapshot())
                converged &= schedule.converged
        self.mixture = Mixture(states, [1.0] + [0.0] * len(rivals), False, converged)

    def _new_density(self, leaves: list[Tensor]) -> Density | None:
        problem = self.problem
        is_too_large = problem.batches > 1 and problem.structure.size() > _MAX_ENTRIES_IN_DENSITY
        guides_discrete = len(problem.structure.names("discrete")) > len(problem.summed)
        if is_too_large or guides_discrete or not problem.covers_rows:
            return None
        try:
            density = Density.of(problem, leaves)
        except (ValueError, RuntimeError, NotImplementedError):
            if self.choices.guide is None:
                raise
            return None  # The user's guide may serve a model that no autoguide can.
        if density is None:
            return None
        density.tick = lambda gradients: self.on_work(gradients)
        return density.changed_to(self.coordinates)

    @cached_property
    def modes(self) -> list[search.Mode]:
        """Where searches from several starts have ended, the best first, before any transport."""
        return [] if self.density is None else self._find_modes(self.density.base, None)

    def _find_modes(self, density: Density, starts: int | None) -> list[search.Mode]:
        among_data = self.problem.start_among_data if density.model.is_mixture else None
        return search.find_modes(density, starts, among_data)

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
        self.modes = self._find_modes(self.density, starts)
        if not self.modes:
            return
        self.density.set_params(self.modes[0].params)
        if isinstance(self.guide, WhitenedNormal):
            self._place_guide()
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

    def _place_guide(self) -> None:
        """Chooses the coordinates, and the modes to fit. Both need an ELBO on all the data."""
        is_free = self.choices.loss is None and self.problem.batches == 1
        if is_free:
            self._choose_coordinates()
        if not self.coordinates.is_plain:
            self._prepare_training()
        density, guide, best = self.density, self.guide, self.modes[0]
        assert density is not None and isinstance(guide, WhitenedNormal)
        if guide.family == "sparse":
            best = best._replace(loc=density.origin, scale=density.origin + 1)
        elif guide.family == "full rank":
            can_mix = is_free and not self.problem.params
            best, *self._rivals = modes_to_fit(density, self.modes if can_mix else [best])
        guide.start_at(torch.from_numpy(best.loc), torch.from_numpy(best.scale))

    def _choose_coordinates(self) -> None:
        density = plain = self.density
        assert density is not None and plain is not None
        if pulls := find_pulls(plain, self.modes[0]):
            density, space = plain.changed_to(Coordinates(pulls)), plain.space
            points = (
                space.unflatten(torch.from_numpy(x.loc)) for x in self.modes[:_MAX_MODES_CARRIED]
            )
            starts = [space.flatten(density.model.standardise(x)).numpy() for x in points]
            density.origin = starts[0]
            if modes := search.descend(density, lambda found: starts):
                self.modes, self.coordinates = modes, Coordinates(pulls)
                density.set_params(modes[0].params)
            else:
                density = plain
        if density.space.size > search.MAX_FULL_RANK:
            transport = fit_transport(density, self.modes[0])
            self.coordinates = self.coordinates._replace(transport=transport)
            density = density.changed_to(Coordinates({}, transport))
        self.density = density

    def start_afresh(self) -> None:
        """For other data, whose posterior may lie too many of the old sds away for SVI to reach."""
        self.mixture = None
        self.trainer.start_afresh()
        if self.can_search():
            if isinstance(self.guide, WhitenedNormal):
                self.guide.rewhiten()
            losses, steps = self.trainer.losses, self.trainer.svi.step_count
            self.search(None)
            self.trainer.losses, self.trainer.svi.step_count = losses, steps

    def clouds(self, count: int) -> list[Array]:
        """So many draws from each mode of the default guide, in the density's coordinates."""
        guide, mixture = self.guide, self.mixture
        assert isinstance(guide, WhitenedNormal)
        if mixture is None:
            return [guide.draw_flat(count)[0].cpu().double().numpy()]
        return [mixture.draws_of(guide, number, count)[0] for number in range(len(mixture.states))]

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
        if self.coordinates.is_plain and self.mixture is None:
            return map_draws(lambda _: self.complete(self.guide_values(), names), {}, count)
        assert isinstance(self.guide, WhitenedNormal)
        mixture = self.mixture
        return self.sites_at(
            mixture.draw(self.guide, count) if mixture else self.clouds(count)[0], names
        )

    def sites_at(self, positions: Array, names: Sequence[str]) -> Values:
        """The named sites at each row, which is in the density's coordinates."""
        assert self.density is not None
        latents, complete = self.density.sites_at(positions), partial(self.complete, names=names)
        if latents.keys() >= set(names):
            return {name: latents[name] for name in names}
        return map_draws(complete, latents, len(positions))
