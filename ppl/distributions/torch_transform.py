"""Transforms with learnable parameters."""

from collections.abc import Iterable

import torch
from torch.distributions import ComposeTransform, Transform


def clear_cache(transform: Transform) -> None:
    """Forgets the pair of values cached by ``transform``, and by those that it wraps."""
    if transform._cache_size:
        transform._cached_x_y = None, None
    wrapped = [
        getattr(transform, "base_transform", None),
        *getattr(transform, "parts", ()),
        *getattr(transform, "transforms", ()),
    ]
    if type(transform).__name__ == "_InverseTransform":
        wrapped.append(transform.inv)
    for part in wrapped:
        if isinstance(part, Transform):
            clear_cache(part)


class TransformModule(Transform, torch.nn.Module):
    """A transform that is also a module, so that ``ppl.module`` finds its parameters."""

    __hash__ = torch.nn.Module.__hash__

    def clear_cache(self) -> None:
        """Forgets the cached pair of values."""
        clear_cache(self)


class ComposeTransformModule(ComposeTransform, torch.nn.ModuleList):
    """A chain of transforms that holds the parameters of those that are modules."""

    __hash__ = torch.nn.Module.__hash__

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__(list(parts), cache_size)
        self.extend(part for part in self.parts if isinstance(part, torch.nn.Module))

    def with_cache(self, cache_size: int = 1) -> "ComposeTransformModule":
        return (
            self
            if cache_size == self._cache_size
            else ComposeTransformModule(self.parts, cache_size)
        )

    def clear_cache(self) -> None:
        """Forgets the cached pairs of values."""
        clear_cache(self)
