"""Hamiltonian Monte Carlo, and what NUTS shares with it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.common.messages import check_count
from ppl.infer.density.initialization import InitFn, init_to_uniform
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.problem import (
    Posed,
    Transforms,
    model_problem,
    potential_problem,
    recentred,
    without_placeholders,
)
from ppl.infer.density.space import FlatSpace
from ppl.infer.density.target import Evaluator, live_evaluator
from ppl.infer.mcmc.chain import Chain, Tuning, draw_key
from ppl.infer.mcmc.mcmc_kernel import MCMCKernel
from ppl.infer.mcmc.native.state import Stat
from ppl.infer.tracing.runner import Model

__all__ = ["HMC"]

FullMass = bool | Sequence[Sequence[str]] | None

# A step size that has shrunk during warm-up must not make one trajectory take for ever.
_MAX_ADAPTED_STEPS = 1024


def _check_between(name: str, value: float, high: float = math.inf) -> None:
    if not 0 < value < high:
        raise ValueError(f"{name} must lie strictly between 0 and {high}, but got {value!r}.")


class HMC(MCMCKernel):
    """Hamiltonian Monte Carlo on a ``model``, or on a ``potential_fn`` of a dict of tensors.

    :param trajectory_length: by default, uniform up to 2 pi, since any one length can resonate.
    :param num_steps: sets ``trajectory_length`` to ``step_size * num_steps``.
    :param full_mass: True for a dense mass matrix, a list of tuples of site names for dense
        blocks, False for a diagonal one. None adds to that whatever strong correlations it finds.
    :param transforms: for each site, the map from its values to unconstrained space.
    :param jit_compile: None and True compile the gradient if that is possible, and True warns if
        it is not. False never compiles.
    :param jit_options: has no effect, like ``ignore_jit_warnings``.
    :param recentre: chooses the centring of each hierarchical site, entry by entry, as
        ``ppl.fit`` does. The draws are still of the model's own sites.
    """

    _recentres = False

    def __init__(
        self,
        model: Model | None = None,
        potential_fn: Callable[[Params], Tensor] | None = None,
        step_size: float = 1,
        trajectory_length: float | None = None,
        num_steps: int | None = None,
        adapt_step_size: bool = True,
        adapt_mass_matrix: bool = True,
        full_mass: FullMass = None,
        transforms: Transforms | None = None,
        max_plate_nesting: int | None = None,
        jit_compile: bool | None = None,
        jit_options: dict[str, Any] | None = None,
        ignore_jit_warnings: bool = False,
        target_accept_prob: float = 0.8,
        init_strategy: InitFn = init_to_uniform,
        *,
        min_stepsize: float = 1e-10,
        max_stepsize: float = 1e10,
        recentre: bool = False,
    ) -> None:
        if (model is None) == (potential_fn is None) or not callable(
            potential_fn if model is None else model
        ):
            raise ValueError(f"{type(self).__name__} needs one function: model or potential_fn.")
        _check_between("step_size", step_size)
        self._recentres = recentre
        _check_between("target_accept_prob", target_accept_prob, 1)
        _check_between("min_stepsize", min_stepsize, max_stepsize)
        if num_steps is not None:
            check_count("num_steps", num_steps, 1)
        if trajectory_length is None and num_steps is not None:
            trajectory_length = step_size * num_steps
        self.trajectory_length = 2 * math.pi if trajectory_length is None else trajectory_length
        _check_between("trajectory_length", self.trajectory_length)
        self.model, self.potential_fn, self.transforms = model, potential_fn, transforms
        self._given_transforms, self._nesting = transforms, max_plate_nesting
        self._full_mass, self._strategy, self._jit_compile = full_mass, init_strategy, jit_compile
        self._warns_if_eager = bool(jit_compile) and not ignore_jit_warnings
        self._tuning = Tuning(
            float(step_size),
            adapt_step_size,
            adapt_mass_matrix,
            target_accept_prob,
            min_stepsize,
            max_stepsize,
            finds_correlations=full_mass is None,
            trajectory_length=self.trajectory_length,
            max_steps=max(_MAX_ADAPTED_STEPS, int(self.trajectory_length / step_size) + 1),
            jitters=trajectory_length is None,
        )
        self._chain: Chain | None = None  # The one that the properties describe.
        self._evaluator: Evaluator | None = None
        self._drawn_start: Params | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings, but no chain, which lives in native memory."""
        return vars(self) | {"_chain": None, "_evaluator": None}

    @property
    def step_size(self) -> float:
        """The step size of the latest chain."""
        return self._tuning.step_size if self._chain is None else self._chain.step_size

    @property
    def num_steps(self) -> int:
        """The number of leapfrog steps in ``trajectory_length``."""
        return min(
            max(int(self.trajectory_length / self.step_size + 1e-6), 1), self._tuning.max_steps
        )

    @property
    def inverse_mass_matrix(self) -> dict[tuple[str, ...], Tensor]:
        """The latest chain's blocks by their sites: a matrix, or a vector for a diagonal one."""
        if self._chain is None:
            raise RuntimeError("There is no mass matrix before MCMC.run() or setup().")
        metric, space = self._chain.metric, self._space
        blocks = dict.fromkeys(self._dense_sites(space), True)
        if rest := tuple(sorted(space.shapes.keys() - {name for b in blocks for name in b})):
            blocks[rest] = self._full_mass is None and len(metric.stretches) > 0
        return {
            names: torch.from_numpy(metric.inverse_mass(space.indices(names), dense)).to(
                space.dtype
            )
            for names, dense in blocks.items()
        }

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        """Prepares for calls of :meth:`sample`, of which the first ``warmup_steps`` tune it."""
        problem = self._pose(args, kwargs, 1, None, None)
        self._tuning = replace(self._tuning, redraws_start=False)  # The caller gives each point.
        if self.initial_params is None or self.initial_params is self._drawn_start:
            self.initial_params = self._drawn_start = problem.starts[0]
        (start,), space = problem.starts, self._space
        self._chain = self._new_chain(draw_key(), start, warmup_steps, 1)
        self._evaluator = live_evaluator(
            lambda flat: problem.log_density(space.unflatten(flat)),
            space.size,
            self._jit_compile is not False,
        )

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes one transition from unconstrained ``params``, under the model as it is now."""
        chain = self._chain
        if chain is None or self._evaluator is None:
            raise RuntimeError("Call setup(warmup_steps, *model_args) before sample().")
        chain.move_to(self._space.flatten(params).numpy())
        chain.make_room()
        chain.advance(self._evaluator, math.inf, chain.done + 1)
        return self._space.unflatten(torch.tensor(chain.position, device="cpu"))

    def clear_cache(self) -> None:
        """Does nothing, as :meth:`sample` keeps no gradient from one call to the next."""

    def logging(self) -> dict[str, str]:
        chain = self._chain
        rate = 0.0 if chain is None else chain.recent_acceptance
        return {"step size": f"{self.step_size:.2e}", "acc. prob": f"{rate:.3f}"}

    def diagnostics(self) -> dict[str, Any]:
        return {} if self._chain is None else chain_diagnostics(self._chain.kept_stats)

    def _pose(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        num_chains: int,
        initial_params: Params | None,
        transforms: Transforms | None,
    ) -> Posed:
        """Finds the sites and a start for each chain. The caller's choices outrank the kernel's."""
        if initial_params is None and self.initial_params is not self._drawn_start:
            initial_params = self.initial_params
        transforms = self._given_transforms if transforms is None else transforms
        is_uniform = initial_params is None and self._strategy is init_to_uniform
        self._tuning = replace(self._tuning, redraws_start=is_uniform)
        if self._recentres and (self.model is None or without_placeholders(transforms)):
            raise ValueError("recentre=True needs a model, without transforms or a potential_fn.")
        if self.model is not None:
            transforms = without_placeholders(transforms)
            density = ModelDensity(self.model, args, kwargs, transforms, self._nesting)
            problem = model_problem(density, self._strategy, initial_params, num_chains)
            if self._recentres:
                problem = recentred(problem, self._jit_compile is not False)
        else:
            assert self.potential_fn is not None
            problem = potential_problem(self.potential_fn, initial_params, num_chains, transforms)
        self.transforms, self._space = problem.transforms, FlatSpace(problem.starts[0])
        self._chain = self._evaluator = None
        return problem

    def _new_chain(self, key: int, start: Params, warmup_steps: int, num_samples: int) -> Chain:
        space = self._space
        tuning = replace(self._tuning, blocks=[space.indices(b) for b in self._dense_sites(space)])
        return Chain(tuning, key, space.flatten(start).numpy(), warmup_steps, num_samples)

    def _dense_sites(self, space: FlatSpace) -> list[tuple[str, ...]]:
        if self._full_mass is None or isinstance(self._full_mass, bool):
            return [tuple(sorted(space.shapes))] if self._full_mass else []
        blocks = [tuple(block) for block in self._full_mass]
        names = [name for block in blocks for name in block]
        if not all(blocks) or len(set(names)) < len(names) or not space.shapes.keys() >= {*names}:
            raise ValueError(
                f"full_mass={self._full_mass!r} must be a list of tuples of site names, with each "
                f"of {list(space.shapes)} in one tuple at most."
            )
        return blocks


def chain_diagnostics(stats: np.ndarray) -> dict[str, Any]:
    """Which of a chain's draws diverged, and the share of them that moved."""
    return {
        "divergences": np.flatnonzero(stats[:, Stat.diverging]).tolist(),
        "acceptance rate": float(stats[:, Stat.accepted].mean()) if len(stats) else math.nan,
    }
