"""A flat prior."""

from typing import Any, Self

from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.masking import masked_log_prob
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution


class ImproperUniform(TorchDistribution):
    """Log density 0 on ``support``. It cannot be sampled, so a guide or a kernel gives values."""

    def __init__(
        self, support: constraints.Constraint, batch_shape: Shape, event_shape: Shape
    ) -> None:
        missing = len(event_shape) - support.event_dim
        if missing < 0:
            raise ValueError(
                f"The support {support} of ImproperUniform has {support.event_dim} event dims, "
                f"but event_shape is {tuple(event_shape)}."
            )
        self._support = constraints.independent(support, missing) if missing else support
        super().__init__(batch_shape, event_shape)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return self._support

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._rebuilt(batch_shape, _instance, _support=self._support)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        raise NotImplementedError(
            "ImproperUniform cannot be sampled. Give the site a value through a guide or obs=, "
            "or use a proper distribution with .mask(False)."
        )

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return masked_log_prob(self, value, mask=False)
