"""Parts of samplers that a recorded step shows as one operator, and not as the code below."""

import numpy as np
import torch
from torch import Tensor

from ppl.ops.quadrature import beta_slope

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


def _beta_slope(draw: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """How a beta draw moves with ``a``, over 1 less the draw. The three have one shape."""
    x, total = draw.to(a.dtype), a + b
    slope = torch._dirichlet_grad(x, a, total)
    is_extreme = (total > 100) | (total < 0.1)  # There torch's approximations can be far off.
    if is_extreme.any():
        slope[is_extreme] = beta_slope(x[is_extreme], a[is_extreme], b[is_extreme])
    return slope.clamp(max=torch.finfo(draw.dtype).max).to(draw.dtype)


_LIBRARY.define("beta_slope(Tensor draw, Tensor a, Tensor b) -> Tensor")
_LIBRARY.impl("beta_slope", _beta_slope, "CompositeExplicitAutograd")
BETA_SLOPE = torch.ops.ppl.beta_slope.default
