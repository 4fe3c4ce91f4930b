"""Running a kernel, and reading its draws."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import check_count
from ppl.compiler import Report
from ppl.infer import ranks
from ppl.infer.density.log_density import Params
from ppl.infer.density.problem import Transforms, constrain
from ppl.infer.mcmc import checks, util
from ppl.infer.mcmc.checks import ConvergenceWarning
from ppl.infer.mcmc.hmc import HMC
from ppl.infer.mcmc.mcmc_kernel import MCMCKernel
from ppl.infer.mcmc.runs import HamiltonianRun, Hook, KernelRun, Outcome, RunPlan, stats_by_name
from ppl.infer.posterior import arviz_export
from ppl.infer.posterior.engines import from_chains
from ppl.infer.posterior.matching import FittedLabels
from ppl.infer.posterior.result import Posterior
from ppl.infer.posterior.structure import LabelledDraws, Model, Structure
from ppl.poutine.frames import naming_unconverted
from ppl.util import user_stacklevel

__all__ = ["MCMC"]


class MCMC:
    """Runs chains of a kernel such as :class:`NUTS`, in parallel where its gradient compiles.

    >>> def model(y=None):
    ...     level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ...     ppl.sample("y", dist.Normal(level, 1.0), obs=y)
    >>> mcmc = ppl.infer.MCMC(ppl.infer.NUTS(model), 2000, 200, disable_progbar=True)
    >>> mcmc.run(torch.tensor(4.0))
    >>> round(mcmc.get_samples()["level"].mean().item())
    2

    :param warmup_steps: the steps of each chain that tune it and are dropped; by default as many
        as ``num_samples``.
    :param initial_params: an unconstrained start for each site, with a first dim for the chains
        if there are several.
    :param hook_fn: is called as ``hook_fn(kernel, params, stage, i)`` after each step.
    :param mp_context: has no effect, as chains run in threads.
    :param disable_validation: has no effect, as compiled checks cost little.
    :param transforms: for each site, the map from its values to unconstrained space.
    :param save_params: the sites to keep; by default, all.
    :param distributed: spreads the chains over the ranks of ``torch.distributed``. Rank 0 gets
        the draws of all, and each other rank keeps its own.
    """

    _labels: FittedLabels = MappingProxyType({})

    def __init__(
        self,
        kernel: MCMCKernel,
        num_samples: int,
        warmup_steps: int | None = None,
        initial_params: Params | None = None,
        num_chains: int = 1,
        hook_fn: Hook | None = None,
        mp_context: str | None = None,
        disable_progbar: bool = False,
        disable_validation: bool = True,
        transforms: Transforms | None = None,
        save_params: Collection[str] | None = None,
        *,
        distributed: bool = False,
    ) -> None:
        if not isinstance(kernel, MCMCKernel):
            raise TypeError(f"MCMC needs a kernel, such as NUTS(model), but got {kernel!r}.")
        warmup_steps = num_samples if warmup_steps is None else warmup_steps
        check_count("num_samples", num_samples, 0)
        check_count("warmup_steps", warmup_steps, 0)
        check_count("num_chains", num_chains, 1)
        self.kernel, self.num_samples, self.warmup_steps = kernel, num_samples, warmup_steps
        self.num_chains, self.transforms, self.save_params = num_chains, transforms, save_params
        self._initial_params, self._given_transforms = initial_params, transforms
        self._hook, self._shows_progress = hook_fn, not disable_progbar
        self._distributed = distributed
        #: Whether the latest run's gradient was compiled, and if not why.
        self.compile_report = Report(reason="run() has not been called yet")
        self._outcomes: dict[int, Outcome] | None = None  # By chain, with constrained draws.
        self._site_diagnostics: util.Statistics | None = None
        self._args: tuple[Any, ...] = ()
        self._kwargs: dict[str, Any] = {}

    def run(self, /, *args: Any, **kwargs: Any) -> None:
        """Warms up and draws; the arguments go to the model. It warns if the draws look unsound.

        After Ctrl-C or an error, the draws so far can still be read.
        """
        rank, size = (ranks.rank(), ranks.size()) if self._distributed else (0, 1)
        plan = RunPlan(
            self.warmup_steps,
            self.num_samples,
            self.num_chains,
            self._initial_params,
            self._given_transforms,
            self._hook,
            self._shows_progress and not rank,
            args,
            kwargs,
        )
        together = ranks.together if self._distributed else nullcontext
        with poutine.block(), torch.inference_mode(False):  # Which would hide the gradient.
            with together(), naming_unconverted(getattr(self.kernel, "model", None), args, kwargs):
                run = self._start(plan)
            if self._distributed:
                _check_same_plan(plan)
                run.follow_first_rank()
            with together():
                try:
                    run.run(range(rank, self.num_chains, size))
                except BaseException:
                    if outcomes := run.outcomes():
                        self._keep(run, plan, outcomes)
                    raise
                self._keep(run, plan, run.outcomes())
        if self._distributed and (shares := ranks.gather(self._outcomes)) is not None:
            self._outcomes = dict(sorted(pair for x in shares for pair in (x or {}).items()))
        if rank == 0 and self.num_samples:
            self._warn(run if isinstance(run, HamiltonianRun) else None)
            if isinstance(run, HamiltonianRun) and self.save_params is None:
                run.check_accuracy(self.get_samples())

    def get_samples(
        self, num_samples: int | None = None, group_by_chain: bool = False
    ) -> dict[str, Tensor]:
        """The draws of each continuous latent: all of them, or ``num_samples`` with replacement.

        Grouping adds a first dim for chains, and cuts interrupted ones to the shortest.
        """
        draws = _join([outcome.draws for outcome in self._finished().values()], group_by_chain)
        chosen = util.select_samples(draws, num_samples, group_by_chain)
        return LabelledDraws(chosen, self._labels) if any(self._labels.values()) else chosen

    def get_sample_stats(self, group_by_chain: bool = False) -> dict[str, Tensor]:
        """What HMC or NUTS noted of each draw, such as ``diverging``, under ArviZ's names."""
        chains = [stats_by_name(x.stats) for x in self._finished().values() if x.stats is not None]
        return util.select_samples(_join(chains, group_by_chain), None, group_by_chain)

    def diagnostics(self) -> dict[str, Any]:
        """``n_eff``, ``r_hat`` and ``ess_tail`` by site, and the kernel's own entries by chain."""
        found: dict[str, Any] = {site: dict(x) for site, x in self._diagnose_sites().items()}
        for number, outcome in self._finished().items():
            for key, value in outcome.diagnostics.items():
                found.setdefault(key, {})[f"chain {number}"] = value
        return found

    def summary(self, prob: float = 0.9) -> None:
        """Prints a table of the sites, with the narrowest intervals of mass ``prob``."""
        samples = self.get_samples(group_by_chain=True)
        if not all(x.shape[1] for x in samples.values()):
            raise RuntimeError("A chain has no draws to summarise, as it ended in its warm-up.")
        util.print_summary(samples, prob)
        chains = [outcome.diagnostics for outcome in self._finished().values()]
        if all("divergences" in chain for chain in chains):
            print(f"Number of divergences: {sum(len(chain['divergences']) for chain in chains)}")

    def posterior(self) -> Posterior:
        """The draws with their labels, to summarise, predict from, plot and save."""
        samples = self.get_samples(group_by_chain=True)
        if (model := self._model_of(samples)) is None:
            raise ValueError(
                "mcmc.posterior() needs a kernel with a model, and the draws of all its latents. "
                "Leave out potential_fn and save_params, or use get_samples() and summary()."
            )
        stats = self.get_sample_stats(group_by_chain=True)
        return from_chains(model, samples, stats, self._args, self._kwargs)

    def to_arviz(
        self, num_samples: int | None = None, groups: Collection[str] | None = None
    ) -> Any:
        """The draws, by default all, for ArviZ; see :meth:`Posterior.to_arviz`."""
        samples = self.get_samples(group_by_chain=True)
        if self._model_of(samples) is None:
            found = {"posterior": samples, "sample_stats": self.get_sample_stats(True)}
            wanted = [name for name in arviz_export.chosen_groups(groups) if name in found]
            chosen = {name: arviz_export.thinned(found[name], num_samples) for name in wanted}
            return arviz_export.convert(chosen, Structure({}, {}))
        everything = max(self.num_chains * self.num_samples, 1)
        count = everything if num_samples is None else num_samples
        return self.posterior()._export((), {}, count, groups, None)

    def _model_of(self, samples: Mapping[str, Tensor]) -> Model | None:
        """The model, unless it would draw sites that were not saved from their priors."""
        is_whole = self.save_params is None or samples.keys() == set(self.transforms or samples)
        return getattr(self.kernel, "model", None) if is_whole else None

    def _start(self, plan: RunPlan) -> HamiltonianRun | KernelRun:
        kernel, kind = self.kernel, type(self.kernel)
        if not (isinstance(kernel, HMC) and kind.sample is HMC.sample and kind.setup is HMC.setup):
            return KernelRun(kernel, plan)
        run = HamiltonianRun(kernel, plan)
        if unknown := set(self.save_params or ()) - kernel._space.shapes.keys():
            raise ValueError(
                f"save_params has {sorted(unknown)}, but the sampled sites are "
                f"{list(kernel._space.shapes)}. Predictive gives the model's other sites."
            )
        return run

    def _keep(
        self, run: HamiltonianRun | KernelRun, plan: RunPlan, outcomes: dict[int, Outcome]
    ) -> None:
        for number, outcome in outcomes.items():
            values = constrain(outcome.draws, run.transforms)
            kept = values.keys() if self.save_params is None else self.save_params
            draws = {name: x.contiguous() for name, x in values.items() if name in kept}
            outcomes[number] = outcome._replace(draws=draws)
        self._outcomes, self._site_diagnostics = outcomes, None
        self._args, self._kwargs = plan.args, plan.kwargs
        self.transforms, self.compile_report = run.transforms, run.report
        self._labels = run.labels

    def _finished(self) -> dict[int, Outcome]:
        if self._outcomes is None:
            raise RuntimeError("There are no draws yet. Call run() first.")
        return self._outcomes

    def _diagnose_sites(self) -> util.Statistics:
        if self._site_diagnostics is None:
            self._site_diagnostics = util.diagnostics(self.get_samples(group_by_chain=True))
        return self._site_diagnostics

    def _warn(self, run: HamiltonianRun | None) -> None:
        stats = self.get_sample_stats(group_by_chain=True)
        samples = self.get_samples(group_by_chain=True)
        remedy = run.remedy() if run and stats["diverging"].any() else ""
        problems = list(checks.transition_problems(stats, remedy)) if stats else []
        problems += run.missed_modes() if run else ()
        problems += checks.mixing_problems(samples, self._diagnose_sites())
        if problems and stats:
            problems += checks.rounding_problems(samples, stats["lp"])
        if problems:
            warnings.warn("\n".join(problems), ConvergenceWarning, stacklevel=user_stacklevel())


def _join(chains: list[dict[str, Tensor]], group_by_chain: bool) -> Mapping[str, Tensor]:
    """Stacks the chains, or puts them end to end as a single one."""
    joined = {}
    for name in chains[0] if chains else ():
        parts = [chain[name] for chain in chains]
        shortest = min(map(len, parts))
        stacked = [part[:shortest] for part in parts] if group_by_chain else [torch.cat(parts)]
        joined[name] = torch.stack(stacked)
    return joined


def _check_same_plan(plan: RunPlan) -> None:
    sizes = ranks.all_gather((plan.num_chains, plan.warmup_steps, plan.num_samples))
    if len(set(sizes)) > 1:
        raise ranks.RankError(
            f"The ranks disagree on (num_chains, warmup_steps, num_samples): {sizes}. Give each "
            "the same, with num_chains counting the chains of all ranks."
        )
