"""Explains a step that went wrong: non-finite numbers, or tensors that nothing trains."""

import cmath
from bisect import bisect_left
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ppl import settings
from ppl.common.messages import listing
from ppl.distributions.masking import masked_log_prob
from ppl.ops.dependence import graph_leaves
from ppl.poutine.runtime import Message


def is_finite(tensor: Tensor) -> bool:
    """Whether every entry is finite."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    # A sum is one cheap pass, and only an overflow makes the exact test necessary.
    total = tensor if tensor.dim() == 0 else tensor.sum()
    return cmath.isfinite(total.item()) or bool(tensor.isfinite().all())


def blame_density(sites: Sequence[Message]) -> str:
    """Names the sites whose log density is not finite, or returns an empty string."""
    with torch.no_grad():
        totals = [(name, total.item()) for name, total in _densities(sites)]
    faults = [f"{name!r} ({total})" for name, total in totals if not cmath.isfinite(total)]
    if not faults:
        return ""
    return (
        f"The log density is not finite at site {listing(faults)}. Check the data and the "
        "distribution's arguments there, or lower the learning rate."
    )


def blame_gradient(sites: Sequence[Message], params: Sequence[Tensor]) -> str:
    """Names the first site with a non-finite gradient. The sites' graph must be intact."""
    densities = [pair for pair in _densities(sites) if pair[1].requires_grad]

    def fails_up_to(last: int) -> bool:
        totals = [total for _, total in densities[: last + 1]]
        grads = torch.autograd.grad(totals, params, retain_graph=True, allow_unused=True)
        return not all(grad is None or is_finite(grad) for grad in grads)

    first = bisect_left(range(len(densities)), True, key=fails_up_to)
    if first == len(densities):
        return ""
    return (
        f"It first arises on the way to site {densities[first][0]!r}. Look there for sqrt, log, "
        "pow or a norm at 0, or for torch.where with a non-finite branch."
    )


def _densities(sites: Sequence[Message]) -> list[tuple[str, Tensor]]:
    densities = []
    with settings.suspend_validation():
        for site in sites:
            try:
                log_prob = masked_log_prob(
                    site["fn"], site["value"], site["mask"], *site["args"], **site["kwargs"]
                )
            except (AttributeError, RuntimeError, TypeError, ValueError):
                continue  # A custom loss need not score every site, so some cannot be scored.
            if site["infer"].get("enumerate"):  # An impossible value among several is no fault.
                log_prob = log_prob.masked_fill(log_prob.isneginf(), 0)
            densities.append((site["name"], (log_prob * site["scale"]).sum()))
    return densities


def outside_leaves(loss: Tensor, sites: Sequence[Message], own: Iterable[Tensor]) -> list[Tensor]:
    """The leaves that get gradients from a step, other than ``own``."""
    roots = [loss] if loss.requires_grad else [total for _, total in _densities(sites)]
    known = set(own)
    return [leaf for leaf in graph_leaves(*roots) if leaf not in known]
