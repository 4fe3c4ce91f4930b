"""Explains a step that went wrong: non-finite numbers, or tensors that nothing trains."""

import cmath
import gc
from bisect import bisect_left
from collections.abc import Container, Iterable, Sequence

import torch
from torch import Tensor

from ppl import settings
from ppl.common.messages import listing
from ppl.distributions.masking import masked_log_prob
from ppl.optim import PyroOptim
from ppl.params import get_param_store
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
    pending = [root.grad_fn for root in roots]
    seen, leaves = set(), []
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            leaves.append(leaf)
        pending.extend(child for child, _ in node.next_functions)
    known = set(own)
    return [leaf for leaf in leaves if leaf not in known]


def survey_leaves(leaves: Sequence[Tensor], declared: Container[str]) -> tuple[bool, list[str]]:
    """Whether any of ``leaves`` is not frozen, and a description of each forgotten one.

    A leaf that was ``declared`` is not forgotten: hiding it with ``poutine.block`` freezes it.
    """
    if not leaves:
        return False, []
    by_torch: set[Tensor] = set()
    by_ppl: set[Tensor] = set()
    labels: dict[Tensor, str] = {}
    for found in gc.get_objects():
        kind = type(found)  # isinstance() would read __class__, which wakes lazy objects.
        if issubclass(kind, torch.nn.Module):
            for name, param in vars(found).get("_parameters", {}).items():
                labels[param] = f"{kind.__name__}.{name}"
        elif issubclass(kind, torch.optim.Optimizer):
            for group in vars(found).get("param_groups", ()):
                by_torch.update(group["params"])
        elif issubclass(kind, PyroOptim) and "_params" in vars(found):
            by_ppl.update(found.optim_objs)
    forgotten = []
    for leaf in leaves:
        name = get_param_store().param_name(leaf)
        if leaf in by_torch or leaf in by_ppl or name in declared:
            continue
        if name is None:
            forgotten.append(f"{labels.get(leaf, 'a tensor')} of shape {tuple(leaf.shape)}")
        else:
            forgotten.append(f"{name!r} (declared only outside the model and guide)")
    names = map(get_param_store().param_name, leaves)
    return not (by_torch.isdisjoint(leaves) and all(name in declared for name in names)), forgotten
