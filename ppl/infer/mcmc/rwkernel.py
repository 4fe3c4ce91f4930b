"""Random-walk Metropolis."""

import math
from typing import Any

import torch
from torch import Tensor

from ppl.distributions.validation import is_out_of_bounds
from ppl.infer.density.initialization import init_to_uniform
from ppl.infer.density.log_density import ModelDensity
from ppl.infer.density.problem import model_problem
from ppl.infer.mcmc.mcmc_kernel import MCMCKernel
from ppl.infer.tracing.runner import Model

__all__ = ["RandomWalkKernel"]


class RandomWalkKernel(MCMCKernel):
    """Proposes normal steps in unconstrained space, with a size that warm-up tunes. It is eager."""

    def __init__(
        self, model: Model, init_step_size: float = 0.1, target_accept_prob: float = 0.234
    ) -> None:
        if not (init_step_size > 0 and 0 < target_accept_prob < 1):
            raise ValueError(
                "RandomWalkKernel needs init_step_size > 0 and 0 < target_accept_prob < 1, but got "
                f"{init_step_size} and {target_accept_prob}."
            )
        self.model, self.init_step_size = model, init_step_size
        self.target_accept_prob = target_accept_prob

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:
        density = ModelDensity(self.model, args, kwargs)
        problem = model_problem(density, init_to_uniform, self.initial_params, 1)
        self._density, (self.initial_params,), self.transforms = problem
        self._warmup_steps, self._steps, self._moves = warmup_steps, 0, 0
        self._step_size = self.init_step_size
        self._latest: tuple[object, float] = None, 0.0

    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        here = self._latest[1] if params is self._latest[0] else self._log_density(params)
        proposal = {name: x + self._step_size * torch.randn_like(x) for name, x in params.items()}
        there = self._log_density(proposal)
        chance = math.exp(min(there - here, 0)) if math.isfinite(there) else 0.0
        self._steps += 1
        if self._steps <= self._warmup_steps:
            self._step_size *= math.exp((chance - self.target_accept_prob) / self._steps**0.5)
        if torch.rand(()) < chance:
            params, here = proposal, there
            self._moves += self._steps > self._warmup_steps
        self._latest = params, here
        return params

    def logging(self) -> dict[str, str]:
        return {"step size": f"{self._step_size:.2e}"}

    def diagnostics(self) -> dict[str, Any]:
        return {"acceptance rate": self._moves / max(self._steps - self._warmup_steps, 1)}

    def _log_density(self, params: dict[str, Tensor]) -> float:
        try:
            with torch.no_grad():
                return float(self._density(params))
        except (ValueError, RuntimeError) as error:
            if not is_out_of_bounds(error):
                raise
            return -math.inf
