"""Baselines: guesses of a site's cost, subtracted to calm its score-function gradient."""

from typing import Any

import torch
from torch import Tensor

from ppl.distributions.util import broadcast_shape
from ppl.infer.tracing.sites import PARTICLE_PLATE, is_subsampled
from ppl.params import get_param_store
from ppl.poutine.runtime import Message

_OPTIONS = (
    "use_decaying_avg_baseline",
    "baseline_beta",
    "nn_baseline",
    "nn_baseline_input",
    "baseline_value",
)


def subtract_baseline(site: Message, cost: Tensor, shape: torch.Size) -> Tensor:
    """Returns ``cost`` less the baselines in ``infer["baseline"]``, for a site of batch ``shape``.

    The result has the gradient of the trainable baselines only.
    """
    name, options = site["name"], site["infer"].get("baseline", {})
    if unknown := [key for key in options if key not in _OPTIONS]:
        raise ValueError(f"Site {name!r} has unknown baseline options {unknown}; use {_OPTIONS}.")
    learned = options.get("baseline_value")
    if (network := options.get("nn_baseline")) is not None:
        if learned is not None or options.get("nn_baseline_input") is None:
            raise ValueError(
                f"With nn_baseline, site {name!r} needs nn_baseline_input and no baseline_value."
            )
        learned = network(options["nn_baseline_input"].detach())
    advantage = cost
    if options.get("use_decaying_avg_baseline"):
        advantage = cost - _decaying_average(site, cost, options.get("baseline_beta", 0.9))
    if learned is None:
        return advantage
    learned = torch.as_tensor(learned, device=cost.device)
    if not _fits(learned.shape, shape):
        raise ValueError(
            f"The baseline of site {name!r} has shape {tuple(learned.shape)}, but the site has "
            f"batch shape {tuple(shape)}. Give one number for each entry, or one in all."
        )
    return advantage - learned


def _fits(shape: torch.Size, target: torch.Size) -> bool:
    try:
        return broadcast_shape(shape, target).numel() == target.numel()
    except ValueError:
        return False


def _decaying_average(site: Message, cost: Tensor, beta: float) -> Tensor:
    """Returns the average of earlier costs, and then folds this one in."""
    if not 0 <= beta <= 1:
        raise ValueError(f"baseline_beta at site {site['name']!r} must be in [0, 1], not {beta}.")
    for frame in site["cond_indep_stack"]:
        # Along these plates, an entry stands for something else at each step.
        interchangeable = frame.name == PARTICLE_PLATE or is_subsampled(frame)
        if frame.vectorized and interchangeable and -frame.dim <= cost.dim():
            cost = cost.mean(frame.dim, keepdim=True)
    # It is kept in the store so that checkpoints have it. No optimizer sees it.
    key = f"__baseline_avg_downstream_cost_{site['name']}"
    store = get_param_store()
    stored: Any = store[key] if key in store else store.setdefault(key, torch.zeros_like(cost))
    average = stored.unconstrained()
    with torch.no_grad():
        if average.shape == cost.shape:
            before = average.clone()
        else:  # The plate changed its size, as for a short last batch.
            before, cost = average.mean(), cost.mean()
        average.copy_(torch.where(cost.isfinite(), beta * average + (1 - beta) * cost, average))
    return before
