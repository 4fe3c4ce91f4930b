"""Distributions and transforms that are built anew for each context."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions.torch_transform import clear_cache
from ppl.distributions.transformed import TransformedDistribution


class ConditionalDistribution(ABC):
    """A family of distributions, indexed by a context."""

    @abstractmethod
    def condition(self, context: Tensor) -> td.Distribution:
        """Returns the distribution for ``context``."""


class ConditionalTransform(ABC):
    """A family of transforms, indexed by a context."""

    @abstractmethod
    def condition(self, context: Tensor) -> td.Transform:
        """Returns the transform for ``context``."""


def _conditioned(
    transforms: Iterable[ConditionalTransform | td.Transform], context: Tensor
) -> list[td.Transform]:
    return [
        each if isinstance(each, td.Transform) else each.condition(context) for each in transforms
    ]


class ConditionalTransformModule(ConditionalTransform, torch.nn.Module):
    """A conditional transform with learnable parameters."""

    @property
    def inv(self) -> "ConditionalTransformModule":
        """The family of the inverse transforms, which shares these parameters."""
        return _ConditionalInverse(self)


class _ConditionalInverse(ConditionalTransformModule):
    def __init__(self, original: ConditionalTransformModule) -> None:
        super().__init__()
        self.original = original

    @property
    def inv(self) -> ConditionalTransformModule:
        return self.original

    def condition(self, context: Tensor) -> td.Transform:
        return self.original.condition(context).inv


class ConditionalComposeTransformModule(ConditionalTransformModule, torch.nn.ModuleList):
    """A chain of conditional and plain transforms that holds their parameters."""

    def __init__(
        self, transforms: Iterable[ConditionalTransform | td.Transform], cache_size: int = 0
    ) -> None:
        super().__init__()
        self.transforms = list(transforms)
        self._cache_size = cache_size
        self.extend(each for each in self.transforms if isinstance(each, torch.nn.Module))

    def condition(self, context: Tensor) -> td.Transform:
        return td.ComposeTransform(_conditioned(self.transforms, context), self._cache_size)


class ConditionalTransformedDistribution(ConditionalDistribution):
    """A transformed distribution whose base, transforms or both depend on a context."""

    def __init__(
        self,
        base_dist: ConditionalDistribution | td.Distribution,
        transforms: Iterable[ConditionalTransform | td.Transform],
    ) -> None:
        self.base_dist = base_dist
        self.transforms = list(transforms)

    def condition(self, context: Tensor) -> TransformedDistribution:
        base = self.base_dist
        if not isinstance(base, td.Distribution):
            base = base.condition(context)
        return TransformedDistribution(base, _conditioned(self.transforms, context))

    def clear_cache(self) -> None:
        """Forgets the values cached by the transforms that all contexts share."""
        for transform in self.transforms:
            if isinstance(transform, td.Transform):
                clear_cache(transform)
