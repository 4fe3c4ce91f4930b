"""Explains a step that went wrong: non-finite numbers, or tensors that nothing trains."""

import cmath
import gc
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from ppl import settings
from ppl.distributions.util import masked_log_prob
from ppl.params import get_param_store
from ppl.poutine.runtime import Message

_MAX_LISTED = 5


def is_finite(tensor: Tensor) -> bool:
    """Whether every entry is finite."""
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    # A sum is one cheap pass, and only an overflow makes the exact test necessary.
    total = tensor if tensor.dim() == 0 else tensor.sum()
    return cmath.isfinite(total.item()) or bool(tensor.isfinite().all())


def listing(items: Iterable[str]) -> str:
    """The first few distinct items, for a message."""
    distinct = list(dict.fromkeys(items))
    rest = f" and {len(distinct) - _MAX_LISTED} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(distinct[:_MAX_LISTED]) + rest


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
    with settings.context(validate=False):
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


def survey_leaves(leaves: Sequence[Tensor]) -> tuple[bool, list[str]]:
    """Whether a torch optimizer holds any of ``leaves``, and a description of each forgotten one.

    A leaf in the store is not forgotten: hiding it with ``poutine.block`` is how it is frozen.
    """
    if not leaves:
        return False, []
    # isinstance() would read __class__, which makes lazy and deprecated objects act.
    kinds = (torch.optim.Optimizer, torch.nn.Module)
    objects = [found for found in gc.get_objects() if issubclass(type(found), kinds)]
    held = {
        id(param)
        for found in objects
        for group in vars(found).get("param_groups", ())
        for param in group["params"]
    }
    labels = {
        id(param): f"{type(found).__name__}.{name}"
        for found in objects
        for name, param in vars(found).get("_parameters", {}).items()
    }
    store = get_param_store()
    forgotten = [
        _describe(leaf, labels)
        for leaf in leaves
        if id(leaf) not in held and store.param_name(leaf) is None
    ]
    return any(id(leaf) in held for leaf in leaves), forgotten


def _describe(leaf: Tensor, labels: Mapping[int, str]) -> str:
    return f"{labels.get(id(leaf), 'a tensor')} of shape {tuple(leaf.shape)}"
