"""The least that ``ppl.sample`` needs from a distribution."""

from abc import ABC, abstractmethod
from typing import Any, Self

from torch import Tensor

from ppl.distributions.score_parts import ScoreParts, split_log_prob


class Distribution(ABC):
    """A callable that draws values and can score them.

    Subclass :class:`TorchDistribution` instead to get shapes, plates and masks.
    """

    has_rsample = False
    has_enumerate_support = False

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.sample(*args, **kwargs)

    @abstractmethod
    def sample(self, *args: Any, **kwargs: Any) -> Tensor:
        """Draws a value."""

    @abstractmethod
    def log_prob(self, *args: Any, **kwargs: Any) -> Tensor:
        """Returns the log density of each value in a batch."""

    def score_parts(self, value: Tensor, *args: Any, **kwargs: Any) -> ScoreParts:
        """Returns the terms that ``value`` adds to the gradient of an ELBO."""
        return split_log_prob(self.log_prob(value, *args, **kwargs), self.has_rsample)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Returns every value of a finite support, stacked along a new first dim."""
        raise NotImplementedError(f"{type(self).__name__} cannot enumerate its support.")

    def has_rsample_(self, value: bool) -> Self:
        """Switches reparameterised gradients on or off for this instance."""
        if not isinstance(value, bool):
            raise ValueError(f"has_rsample_ takes True or False, but got {value!r}.")
        self.has_rsample = value
        return self
