"""The interface between ``MCMC`` and a transition kernel."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

__all__ = ["MCMCKernel"]


class MCMCKernel(ABC):
    """A Markov transition on dicts of tensors. ``MCMC`` runs a subclass one chain at a time."""

    #: Where the next chain starts. ``setup`` sets it, unless ``MCMC`` was given a start.
    initial_params: Any = None

    def setup(self, warmup_steps: int, *args: Any, **kwargs: Any) -> None:  # noqa: B027
        """Prepares for one chain, given the model's arguments."""

    @abstractmethod
    def sample(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        """Takes one transition from ``params``."""

    def end_warmup(self) -> None:  # noqa: B027
        """Is called between the last step of warm-up and the first draw."""

    def logging(self) -> dict[str, str] | None:
        """What to show beside the progress bar."""
        return None

    def diagnostics(self) -> dict[str, Any]:
        """What to add to ``MCMC.diagnostics()`` for the chain that has just ended."""
        return {}

    def cleanup(self) -> None:  # noqa: B027
        """Is called after each chain."""

    def __call__(self, params: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.sample(params)
