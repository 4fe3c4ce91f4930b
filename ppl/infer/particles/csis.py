"""Inference compilation (Le, Baydin and Wood 2017)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.common.messages import check_count
from ppl.infer.importance import Importance
from ppl.infer.objectives.wake_sleep import dream, sleep_loss
from ppl.infer.svi import SVI
from ppl.infer.tracing.runner import Model
from ppl.optim import PyroOptim
from ppl.poutine.trace_struct import Trace

__all__ = ["CSIS"]


class CSIS(Importance):
    """Importance sampling, with a guide that is first trained on draws of the model alone.

    Model and guide take their data as the keyword ``observations``, a dict by the names of the
    observed sites. In training the model's values are only placeholders. Afterwards,
    ``run(observations=...)`` weighs ``num_inference_samples`` draws for any data.

    :param training_batch_size: the number of draws of the model in one step.
    :param validation_batch_size: the number that :meth:`validation_loss` keeps using.
    """

    guide: Model

    def __init__(
        self,
        model: Model,
        guide: Model,
        optim: PyroOptim,
        num_inference_samples: int = 10,
        training_batch_size: int = 10,
        validation_batch_size: int = 20,
    ) -> None:
        check_count("training_batch_size", training_batch_size, 1)
        check_count("validation_batch_size", validation_batch_size, 1)
        super().__init__(model, guide, num_inference_samples)
        self.optim, self.validation_batch_size = optim, validation_batch_size
        self.validation_batch: list[Trace] | None = None
        self._loss = _FreshDraws(training_batch_size)
        #: Takes the steps; ``csis.svi.run(num_steps)`` takes many at once.
        self.svi = SVI(model, guide, optim, self._loss)

    @property
    def training_batch_size(self) -> int:
        """It may be assigned between steps."""
        return self._loss.count

    @training_batch_size.setter
    def training_batch_size(self, count: int) -> None:
        self._loss.count = count

    def step(self, /, *args: Any, **kwargs: Any) -> float:
        """Takes one gradient step on the mean of ``-log q(z | x)``, and returns that mean."""
        return self.svi.step(*args, **kwargs)

    def loss_and_grads(
        self, grads: bool, batch: Sequence[Trace] | None, *args: Any, **kwargs: Any
    ) -> float:
        """The loss on the model's traces in ``batch``, or on new ones.

        With ``grads``, its gradient is added to each parameter's ``grad``.
        """
        with torch.set_grad_enabled(grads):
            if batch is None:
                loss = self._loss(self.model, self.guide, *args, **kwargs)
            else:
                loss = sleep_loss(self.guide, batch, args, kwargs) / len(batch)
        if loss.requires_grad:
            loss.backward()
        return loss.item()

    def set_validation_batch(self, /, *args: Any, **kwargs: Any) -> None:
        """Draws the traces for :meth:`validation_loss` afresh."""
        count = self.validation_batch_size
        self.validation_batch = [dream(self.model, args, kwargs) for _ in range(count)]

    def validation_loss(self, /, *args: Any, **kwargs: Any) -> float:
        """The loss on one fixed batch, by which to follow training without noise."""
        if self.validation_batch is None:
            self.set_validation_batch(*args, **kwargs)
        return self.loss_and_grads(False, self.validation_batch, *args, **kwargs)


class _FreshDraws:
    def __init__(self, count: int) -> None:
        self.count = count

    def __call__(self, model: Model, guide: Model, /, *args: Any, **kwargs: Any) -> Tensor:
        dreams = (dream(model, args, kwargs) for _ in range(self.count))
        return sleep_loss(guide, dreams, args, kwargs) / self.count
