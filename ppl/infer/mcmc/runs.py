"""Running chains: ppl's own kernels side by side, and any other kernel one chain at a time."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import listing
from ppl.common.progress import Bar
from ppl.compiler import Report
from ppl.infer import ranks
from ppl.infer.density.hierarchy import funnels
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.modes import differing_site, missed_modes
from ppl.infer.density.problem import Transforms
from ppl.infer.density.search import find_modes
from ppl.infer.density.start import split_by_chain
from ppl.infer.density.surface import Surface
from ppl.infer.density.target import Target
from ppl.infer.mcmc.chain import Chain, draw_key
from ppl.infer.mcmc.hmc import HMC, chain_diagnostics
from ppl.infer.mcmc.mcmc_kernel import MCMCKernel
from ppl.infer.mcmc.native.state import Stat
from ppl.infer.mcmc.threads import SideBySide
from ppl.poutine.labels import Labels
from ppl.util import preserve_rng_state, user_stacklevel

Hook = Callable[[MCMCKernel, dict[str, Tensor], str, int], object]

_DRAWS_FOR_A_SEARCH = 200  # A shorter run is a trial, and has its own warning.
_STAT_DTYPES = {
    **dict.fromkeys((Stat.n_steps, Stat.tree_depth), torch.int64),
    **dict.fromkeys((Stat.diverging, Stat.reached_max_treedepth, Stat.accepted), torch.bool),
}


class RunPlan(NamedTuple):
    """The arguments of ``MCMC`` and of its ``run``."""

    warmup_steps: int
    num_samples: int
    num_chains: int
    initial_params: Params | None
    transforms: Transforms | None
    hook: Hook | None
    shows_progress: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def steps(self) -> int:
        return self.warmup_steps + self.num_samples

    def bar(self, chains: int) -> Bar:
        """One progress bar for so many chains."""
        return Bar(chains * self.steps, self.shows_progress, "Warmup")

    def show(self, bar: Bar, done: int, slowest: int, details: dict[str, str] | None) -> None:
        notes = ", ".join(f"{key}={value}" for key, value in (details or {}).items())
        bar.show(done, "Warmup" if slowest < self.warmup_steps else "Sample", notes)

    def call_hook(
        self, kernel: MCMCKernel, params: dict[str, Tensor], chain: int, step: int
    ) -> None:
        if self.hook is not None:
            is_warm = step >= self.warmup_steps
            stage = ("Sample" if is_warm else "Warmup") + f" [{chain}]" * (self.num_chains > 1)
            self.hook(kernel, params, stage, step - is_warm * self.warmup_steps)


class Outcome(NamedTuple):
    """What one chain has produced after its warm-up."""

    draws: dict[str, Tensor]  # Unconstrained.
    stats: np.ndarray | None  # A row of Stat for each draw.
    diagnostics: dict[str, Any]


def stats_by_name(stats: np.ndarray) -> dict[str, Tensor]:
    """The columns of a table with a row of ``Stat`` for each draw."""
    return {x.name: torch.tensor(stats[:, x]).to(_STAT_DTYPES.get(x, torch.float64)) for x in Stat}


class HamiltonianRun:
    """Advances all chains in short rounds, so that a stop leaves each with its share of draws."""

    def __init__(self, kernel: HMC, plan: RunPlan) -> None:
        self._kernel, self._plan = kernel, plan
        self._problem = kernel._pose(
            plan.args, plan.kwargs, plan.num_chains, plan.initial_params, plan.transforms
        )
        self.transforms: Transforms = self._problem.transforms
        self.report, density = Report(), self._problem.log_density
        self.labels = density.labels if isinstance(density, ModelDensity) else {}
        self._starts = [(draw_key(), start) for start in self._problem.starts]
        self._chains: dict[int, Chain] = {}

    def check_accuracy(self, draws: Params) -> None:
        if isinstance(density := self._problem.log_density, ModelDensity):
            density.check_accuracy(draws)

    @cached_property
    def _surface(self) -> Surface:
        surface = Surface(self._problem.log_density, self._starts[0][1])
        surface.target = self._target
        return surface

    def remedy(self) -> str:
        """Advice on divergences, if the model has a funnel that other coordinates would remove."""
        with preserve_rng_state(), poutine.block():
            found = funnels(self._surface)
        for site, scales in found.items():
            return (
                f"The spread of {site!r} depends on {listing(map(repr, sorted(scales)), 3)}, which "
                "makes a funnel: pass recentre=True to the kernel."
            )
        return ""

    def missed_modes(self) -> Iterator[str]:
        """Searches from other starts, where that is cheap, for a mode that no chain has visited."""
        positions = np.concatenate([chain.draws for chain in self._chains.values()])
        is_whole = len(self._chains) == self._plan.num_chains and self._plan.hook is None
        if not (self.report.compiled and is_whole and len(positions) >= _DRAWS_FOR_A_SEARCH):
            return
        surface = self._surface
        with preserve_rng_state(), poutine.block(), torch.no_grad():
            missed, _ = missed_modes(surface, find_modes(surface), positions)
        for mode in missed[:1]:
            yield (
                "A search found a mode of some weight that no chain has visited, at other values "
                f"of {differing_site(surface, mode, positions.mean(0))!r}. ppl.fit weighs separate "
                "modes."
            )

    def follow_first_rank(self) -> None:
        """Takes rank 0's starts and streams, so that no chain depends on which rank runs it."""
        self._starts = ranks.broadcast(self._starts)
        with ranks.together(), torch.no_grad():
            own = float(self._problem.log_density(self._starts[0][1]))
        first, *others = ranks.all_gather(own)
        for rank, other in enumerate(others, 1):
            # Unlike processors may round differently.
            if not math.isclose(other, first, rel_tol=1e-5, abs_tol=1e-4):
                raise ranks.RankError(
                    f"At the same point, the log density is {first:.7g} on rank 0 but {other:.7g} "
                    f"on rank {rank}, so their chains would sample different posteriors. Give each "
                    "rank the whole data and the same model: MCMC does not work on shards."
                )

    def run(self, numbers: Sequence[int]) -> None:
        kernel, plan, space = self._kernel, self._plan, self._kernel._space
        if not numbers:
            return
        chains = {
            number: kernel._new_chain(*self._starts[number], plan.warmup_steps, plan.num_samples)
            for number in numbers
        }
        log_density = self._problem.log_density
        self._target = Target(
            lambda flat: log_density(space.unflatten(flat)),
            space.flatten(self._starts[0][1]),
            kernel._jit_compile is not False,
        )
        self._chains, self.report, kernel._chain = chains, self._target.report, chains[numbers[0]]
        if kernel._warns_if_eager and not self.report.compiled:
            message = f"MCMC runs the model eagerly, which is slow, because {self.report.reason}."
            warnings.warn(message, stacklevel=user_stacklevel())
        with plan.bar(len(chains)) as bar:

            def show() -> None:
                done = [chain.done for chain in chains.values()]
                details = self._details() if plan.shows_progress else None
                plan.show(bar, sum(done), min(done), details)

            for _ in range(0 if plan.hook is None else plan.steps):
                self._step_with_hook(numbers)
                show()
            SideBySide(list(chains.values()), self._target).advance(plan.steps, show)

    def outcomes(self) -> dict[int, Outcome]:
        return {
            number: Outcome(
                self._kernel._space.unflatten(torch.from_numpy(chain.draws)),
                chain.kept_stats,
                chain_diagnostics(chain.kept_stats),
            )
            for number, chain in self._chains.items()
        }

    def _details(self) -> dict[str, str]:
        count = sum(chain.kept_stats[:, Stat.diverging].sum() for chain in self._chains.values())
        return self._kernel.logging() | {"divergences": f"{count:.0f}"}

    def _step_with_hook(self, active: Sequence[int]) -> None:
        kernel = self._kernel
        for number in active:
            kernel._chain = chain = self._chains[number]
            chain.advance(self._target.evaluators[0], math.inf, chain.done + 1)
            params = kernel._space.unflatten(torch.tensor(chain.position, device="cpu"))
            self._plan.call_hook(kernel, params, number, chain.done - 1)


class KernelRun:
    """Drives a kernel through the methods of :class:`MCMCKernel`."""

    def __init__(self, kernel: MCMCKernel, plan: RunPlan) -> None:
        self._kernel, self._plan = kernel, plan
        self.report = Report(reason="the kernel has a sample method of its own")
        self.labels: dict[str, Labels | None] = {}
        self._draws: dict[int, list[dict[str, Tensor]]] = {}
        self._diagnostics: dict[int, dict[str, Any]] = {}
        self._seeds = [draw_key() for _ in range(plan.num_chains)]

    @property
    def transforms(self) -> Transforms:
        return self._plan.transforms or getattr(self._kernel, "transforms", None) or {}

    def follow_first_rank(self) -> None:
        self._seeds = ranks.broadcast(self._seeds)

    def run(self, numbers: Sequence[int]) -> None:
        kernel, plan = self._kernel, self._plan
        own_start = kernel.initial_params
        given = own_start if plan.initial_params is None else plan.initial_params
        starts = given and split_by_chain(given, plan.num_chains)
        with plan.bar(len(numbers)) as bar, torch.random.fork_rng():
            for number in numbers:
                torch.manual_seed(self._seeds[number])
                try:
                    kernel.initial_params = starts[number] if starts else None
                    self._run_chain(number, bar)
                finally:
                    kernel.initial_params = own_start
                    kernel.cleanup()

    def _run_chain(self, number: int, bar: Bar) -> None:
        kernel, plan, earlier = self._kernel, self._plan, len(self._draws)
        kernel.setup(plan.warmup_steps, *plan.args, **plan.kwargs)
        params = kernel.initial_params
        if params is None:
            raise ValueError(
                f"{type(kernel).__name__}.setup() left initial_params unset. Set it there, or pass "
                "MCMC(initial_params=...)."
            )
        draws = self._draws[number] = []
        for step in range(plan.steps):
            if step == plan.warmup_steps:
                kernel.end_warmup()
            params = kernel.sample(params)
            if step >= plan.warmup_steps:
                draws.append({name: value.detach().clone() for name, value in params.items()})
            plan.call_hook(kernel, params, number, step)
            plan.show(bar, earlier * plan.steps + step + 1, step + 1, kernel.logging())
        self._diagnostics[number] = kernel.diagnostics()

    def outcomes(self) -> dict[int, Outcome]:
        return {
            number: Outcome(
                {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]},
                None,
                self._diagnostics.get(number, {}),
            )
            for number, draws in self._draws.items()
            if draws
        }
