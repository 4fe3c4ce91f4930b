"""Limits on one parameter's gradient."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Clipping(NamedTuple):
    clip_norm: float | None = None
    clip_value: float | None = None

    @classmethod
    def from_options(cls, options: Mapping[str, float | None]) -> Self:
        for name, limit in options.items():
            if name not in cls._fields:
                raise ValueError(f"clip_args has the key {name!r}. Its keys are {cls._fields}.")
            if limit is not None and not limit >= 0:
                raise ValueError(f"{name} must be 0 or more, but got {limit!r}.")
        return cls(**options)

    def __call__(self, grad: Tensor) -> Tensor:
        """Scales ``grad`` to a norm within ``clip_norm``, then clamps it to ``clip_value``."""
        if self.clip_norm is None and self.clip_value is None:
            return grad
        if grad.is_sparse:
            grad = grad.clone().coalesce()
            grad.values().copy_(self(grad.values()))
            return grad
        if self.clip_norm is not None:
            # The offset is that of torch.nn.utils.clip_grad_norm_.
            grad = grad * (self.clip_norm / (torch.linalg.vector_norm(grad) + 1e-6)).clamp(max=1)
        if self.clip_value is not None:
            grad = grad.clamp(-self.clip_value, self.clip_value)
        return grad
