"""The distribution of a weighted set of draws."""

import torch
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.categorical import Categorical
from ppl.distributions.numerics import safe_logsumexp
from ppl.distributions.shapes import pad_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution


class Empirical(TorchDistribution):
    """One of ``samples``, chosen in proportion to ``exp(log_weights)``.

    ``log_weights`` has shape ``batch_shape + (n,)``, and ``samples`` that shape plus the event's.
    """

    has_enumerate_support = True

    def __init__(
        self, samples: Tensor, log_weights: Tensor, validate_args: bool | None = None
    ) -> None:
        if log_weights.dim() == 0 or samples.shape[: log_weights.dim()] != log_weights.shape:
            raise ValueError(
                "The shape of samples must begin with that of log_weights, but they are "
                f"{tuple(samples.shape)} and {tuple(log_weights.shape)}."
            )
        self._samples, self._log_weights = samples, log_weights
        self._choice = Categorical(logits=log_weights, validate_args=validate_args)
        self._draw_dim = log_weights.dim() - samples.dim() - 1
        super().__init__(log_weights.shape[:-1], samples.shape[log_weights.dim() :], validate_args)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return (
            constraints.independent(constraints.real, self.event_dim)
            if self.event_dim
            else constraints.real
        )

    @property
    def samples(self) -> Tensor:
        """The draws, as they were given."""
        return self._samples

    @property
    def log_weights(self) -> Tensor:
        """The log weights as given, not normalised."""
        return self._log_weights

    @property
    def sample_size(self) -> int:
        """The number of draws held, over the whole batch."""
        return self._log_weights.numel()

    def _average(self, values: Tensor) -> Tensor:
        return (pad_rightmost(self._choice.probs, self.event_dim) * values).sum(self._draw_dim)

    @property
    def mean(self) -> Tensor:
        return self._average(self._samples)

    @property
    def variance(self) -> Tensor:
        return self._average((self._samples - self.mean.unsqueeze(self._draw_dim)) ** 2)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        index = pad_rightmost(self._choice.sample(sample_shape), self.event_dim + 1)
        samples = self._samples.detach().expand((*sample_shape, *self._samples.shape))
        index = index.expand((*sample_shape, *self._batch_shape, 1, *self._event_shape))
        return samples.gather(self._draw_dim, index).squeeze(self._draw_dim)

    def _matches(self, value: Tensor) -> Tensor:
        equal = self._samples == value.unsqueeze(self._draw_dim)
        return equal.flatten(-self.event_dim).all(-1) if self.event_dim else equal

    def log_prob(self, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return safe_logsumexp(
            torch.where(self._matches(value), self._choice.logits, -torch.inf), -1
        )

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Lists each value once, since ``log_prob`` gives it the weight of all its repeats."""
        values = self._samples.movedim(self._draw_dim, 0)
        first_match = self._matches(values).byte().argmax(-1)
        is_first = first_match == pad_rightmost(
            torch.arange(len(values), device=values.device), len(self._batch_shape)
        )
        if is_first.all():
            return values
        if self._batch_shape:
            raise NotImplementedError(
                "A batched Empirical with repeated draws cannot be enumerated."
            )
        return values[is_first]
