"""Several hidden Markov models side by side."""

from typing import Any

from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution


def _as_batch(value: Tensor) -> Tensor:
    return value.mT.unsqueeze(-1)


class IndependentHMM(TorchDistribution):
    """Treats a batch of models of one series each as one model of a series of vectors.

    ``base_dist`` has batch shape ``(..., n)`` and event shape ``(steps, 1)``. The result has event
    shape ``(steps, n)``.
    """

    def __init__(self, base_dist: Any) -> None:
        batch_shape, event_shape = base_dist.batch_shape, base_dist.event_shape
        if not batch_shape or event_shape[1:] != (1,):
            raise ValueError(
                "IndependentHMM needs a batch of models with event shape (steps, 1), but got batch "
                f"shape {tuple(batch_shape)} and event shape {tuple(event_shape)}."
            )
        self.base_dist, self.has_rsample = base_dist, base_dist.has_rsample
        super().__init__(batch_shape[:-1], (event_shape[0], batch_shape[-1]))

    @constraints.dependent_property(event_dim=2)
    def support(self) -> constraints.Constraint:
        return self.base_dist.support

    @property
    def duration(self) -> int | None:
        """The number of steps, or None if any number can be scored."""
        return self.base_dist.duration

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "IndependentHMM":
        return IndependentHMM(self.base_dist.expand((*batch_shape, self._event_shape[1])))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.sample(sample_shape).squeeze(-1).mT

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.rsample(sample_shape).squeeze(-1).mT

    def log_prob(self, value: Tensor) -> Tensor:
        if value.dim() < 2 or value.shape[-1] != self._event_shape[1]:
            raise ValueError(
                f"IndependentHMM has event shape {tuple(self._event_shape)} (time first), but got "
                f"a value of shape {tuple(value.shape)}."
            )
        return self.base_dist.log_prob(_as_batch(value)).sum(-1)

    def prefix_condition(self, data: Tensor) -> "IndependentHMM":
        """Returns the distribution of the rest of the series, given its first steps ``data``."""
        return IndependentHMM(self.base_dist.prefix_condition(_as_batch(data)))
