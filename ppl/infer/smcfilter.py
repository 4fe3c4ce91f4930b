"""A particle filter."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions import Empirical
from ppl.infer.importance import log_weight
from ppl.ops.precision import widest_float
from ppl.primitives import plate

__all__ = ["SMCFailed", "SMCFilter", "SMCState"]


class SMCFailed(ValueError):
    """No particle can explain an observation."""


class SMCState(dict[str, Tensor]):
    """What a model carries from step to step: tensors whose first dim runs over the particles."""

    def __init__(self, num_particles: int) -> None:
        super().__init__()
        self._num_particles, self._is_locked = num_particles, False
        self._log_weights = torch.full((num_particles,), -math.log(num_particles))

    def __setitem__(self, key: str, value: Tensor) -> None:
        if self._is_locked:
            raise RuntimeError(
                f"The guide sets state[{key!r}], but only the model may write state."
            )
        self._check(key, value)
        super().__setitem__(key, value)

    def _check(self, key: str, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"state[{key!r}] must be a tensor, but got a {type(value).__name__}. Keep what all "
                "particles share on the model itself."
            )
        if value.shape[:1] != (self._num_particles,):
            raise ValueError(
                f"state[{key!r}] has shape {tuple(value.shape)}, but its first dim must run over "
                f"the {self._num_particles} particles. Expand it, or check max_plate_nesting."
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._is_locked = True
        try:
            yield
        finally:
            self._is_locked = False


class SMCFilter:
    """Filters a time series with particles, which it resamples systematically.

    ``model`` and ``guide`` have the methods ``init(state, ...)`` and ``step(state, ...)``, which
    run in a plate of particles. The model keeps all that differs among particles in ``state``.

    :param ess_threshold: resampling happens when the effective share of particles is below this.
    """

    def __init__(
        self,
        model: Any,
        guide: Any,
        num_particles: int,
        max_plate_nesting: int,
        *,
        ess_threshold: float = 0.5,
    ) -> None:
        if num_particles < 1 or max_plate_nesting < 0 or not 0 < ess_threshold <= 1:
            raise ValueError(
                "SMCFilter needs num_particles >= 1, max_plate_nesting >= 0 and 0 < ess_threshold "
                f"<= 1, but got {num_particles}, {max_plate_nesting} and {ess_threshold}."
            )
        self.model, self.guide, self.num_particles = model, guide, num_particles
        self.max_plate_nesting, self.ess_threshold = max_plate_nesting, ess_threshold
        self.state = SMCState(num_particles)
        self._log_normalizer: Tensor | None = None

    def init(self, /, *args: Any, **kwargs: Any) -> None:
        """Starts afresh with the ``init`` methods, which get the arguments."""
        self.state, self._log_normalizer = SMCState(self.num_particles), torch.zeros(())
        self._advance(self.model.init, self.guide.init, args, kwargs)

    def step(self, /, *args: Any, **kwargs: Any) -> None:
        """Takes in an observation with the ``step`` methods. An error leaves the state as is."""
        self._advance(self.model.step, self.guide.step, args, kwargs)

    def get_empirical(self) -> dict[str, Empirical]:
        """The filtering distribution of each entry of the state."""
        return {key: Empirical(x, self.state._log_weights) for key, x in self.state.items()}

    def get_log_normalizer(self) -> Tensor:
        """The estimate of the log probability of all observations so far."""
        if self._log_normalizer is None:
            raise RuntimeError("The filter has not started. Call init() first.")
        return self._log_normalizer

    def _advance(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        state, earlier, before = self.state, self.get_log_normalizer(), dict(self.state)
        particles = plate("particles", self.num_particles, dim=-1 - self.max_plate_nesting)
        try:
            with poutine.block():
                with poutine.trace() as proposal, particles, state._locked():
                    guide(state, *args, **kwargs)
                with poutine.trace() as target, poutine.replay(trace=proposal.trace), particles:
                    model(state, *args, **kwargs)
            for key, value in state.items():  # dict.update goes round __setitem__.
                state._check(key, value)
            gains = log_weight(target.trace, proposal.trace, self.max_plate_nesting).detach()
            log_weights = state._log_weights.to(gains.device) + gains
            if not (total := log_weights.logsumexp(0)).isfinite():
                raise SMCFailed(
                    f"No particle has a finite, positive weight after the sites "
                    f"{target.trace.observation_nodes}. Use more particles, or a guide that looks "
                    "at the observation."
                )
        except BaseException:
            state.clear()
            state.update(before)
            raise
        state._log_weights, self._log_normalizer = log_weights - total, earlier + total
        self._resample_if_uneven()

    def _resample_if_uneven(self) -> None:
        state, count = self.state, self.num_particles
        shares = state._log_weights.to(widest_float(state._log_weights)).softmax(0)
        if 1 / shares.square().sum() >= self.ess_threshold * count:
            return
        reached = shares.cumsum(0)
        marks = (torch.arange(count).to(shares) + 1 - torch.rand(()).to(shares)) / count
        parents = torch.searchsorted(reached, marks * reached[-1])
        state.update({key: value[parents] for key, value in state.items()})
        state._log_weights = torch.full_like(state._log_weights, -math.log(count))
