"""Marginal quantiles of latent sites: exact where a formula exists, else from draws."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.infer.autoguide.base import AutoGuide
from ppl.infer.autoguide.call import Values

NUM_DRAWS = 2000


def site_quantiles(
    guide: AutoGuide,
    quantiles: Sequence[float] | Tensor,
    normals: Mapping[str, tuple[Tensor, Tensor]],
    draw_free: Callable[[int], Values],
    args: tuple,
    kwargs: dict[str, Any],
) -> Values:
    """The quantiles of each site of ``guide``, stacked along a new first dim.

    ``normals`` has the location and scale of the sites whose unconstrained marginals are normal,
    and ``draw_free(n)`` gives n unconstrained draws of every site.
    """
    levels = torch.as_tensor(quantiles, dtype=torch.float64, device="cpu")
    if levels.dim() != 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"quantiles must be a list of numbers in [0, 1], but got {quantiles}.")
    result: Values = {}
    free: Values = {}
    joint: list[Values] = []
    for latent in guide._latents:
        name, transform = latent.name, latent.transform or torch.distributions.identity_transform
        if latent.moving:
            joint = joint or [_draw_whole(guide._root, args, kwargs) for _ in range(NUM_DRAWS)]
            result[name] = _empirical(torch.stack([draw[name] for draw in joint]), levels)
        elif name in normals and transform.domain.event_dim == 0:
            loc, scale = normals[name]
            z = torch.special.ndtri(levels).to(loc).reshape(-1, *[1] * loc.dim())
            # A decreasing map, as onto an upper bound, swaps the tails.
            rising = transform(torch.ones_like(loc)) > transform(torch.zeros_like(loc))
            result[name] = transform(loc + scale * torch.where(rising, z, -z))
        else:
            free = free or draw_free(NUM_DRAWS)
            result[name] = _empirical(transform(free[name]), levels)
    return result


def _draw_whole(root: AutoGuide, args: tuple, kwargs: dict[str, Any]) -> Values:
    with root._summarising(args, kwargs):
        return root(*args, **kwargs)


def _empirical(draws: Tensor, levels: Tensor) -> Tensor:
    # torch.quantile refuses large inputs.
    ranks = (levels * (len(draws) - 1)).round().long().to(draws.device)
    return draws.sort(dim=0).values[ranks]
