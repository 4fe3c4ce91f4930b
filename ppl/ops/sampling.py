"""Minibatch indices at a cost that does not grow with the data."""

import numpy as np
import torch
from torch import Tensor

# An operator of its own, so that a recorded step shows one draw rather than the code below.
_LIBRARY = torch.library.Library("ppl", "DEF")
_LIBRARY.define(
    "sample_indices(int size, int count) -> Tensor", tags=(torch.Tag.nondeterministic_seeded,)
)


def _draw(size: int, count: int) -> Tensor:
    seed = int(torch.randint(2**62, (), device="cpu"))
    return torch.from_numpy(np.random.default_rng(seed).choice(size, count, replace=False))


_LIBRARY.impl("sample_indices", _draw, "CompositeExplicitAutograd")
SAMPLE_INDICES = torch.ops.ppl.sample_indices.default


def sample_indices(size: int, count: int, device: torch.device | str | None = None) -> Tensor:
    """Draws ``count`` distinct indices below ``size``, in random order, in O(count) time."""
    if not 0 <= count <= size:
        raise ValueError(f"Cannot draw {count} distinct indices out of {size}.")
    indices: Tensor = SAMPLE_INDICES(size, count)
    return indices.to(device or torch.get_default_device())
