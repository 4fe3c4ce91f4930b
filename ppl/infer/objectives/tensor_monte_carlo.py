"""Tensor Monte Carlo (Aitchison 2019): importance weights of all combinations of sites' draws."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from ppl.infer.elbo import ELBO
from ppl.infer.enumeration.enum_graph import EnumGraph, SiteInBranch
from ppl.infer.enumeration.marginalize import group_sites, sum_out
from ppl.infer.estimators.terms import (
    Costs,
    Term,
    gradient_only,
    is_prior_draw,
    sum_entries,
    sum_to_plates,
    warn_if_invalid,
)
from ppl.infer.objectives.by_particle import refuse_elbo_options
from ppl.infer.tracing.plate_coupling import independent_plates
from ppl.infer.tracing.runner import Runner
from ppl.infer.tracing.scoring import log_density, scaled, score_parts
from ppl.infer.tracing.sites import split_mask
from ppl.poutine.enum_messenger import DRAWS, EnumMessenger
from ppl.poutine.runtime import Message
from ppl.util import user_stacklevel

__all__ = ["TraceTMC_ELBO"]

_ANCESTORS = "_tmc_ancestors"  # In a site's ``infer``: by parent's dim, the value each draw used.


class _DrawFromAncestors(EnumMessenger):
    """Makes each draw of a site from one value of each parent, so that chains stay small."""

    def _all_values(self, msg: Message, dim: int) -> Tensor:
        values, infer = super()._all_values(msg, dim), msg["infer"]
        if not infer.get("num_samples") or infer.get(DRAWS) is not None:
            return values
        event_dim, count = len(msg["fn"].event_shape), infer["num_samples"]
        shape, infer[_ANCESTORS] = values.shape[: values.dim() - event_dim], {}
        for other in range(-len(shape), self.first_available_dim + 1):
            if other != dim and shape[other] > 1:
                if infer.get("tmc") == "mixture":
                    index = torch.randint(shape[other], (count,), device=values.device)
                else:
                    index = torch.arange(count, device=values.device) % shape[other]
                infer[_ANCESTORS][other] = index
        return _at_ancestors(values, infer[_ANCESTORS], dim, event_dim)


def _at_ancestors(
    tensor: Tensor, ancestors: dict[int, Tensor], along: int, event_dim: int = 0
) -> Tensor:
    """For each position on the dim ``along``, keeps its ancestor on each parent's dim."""
    for dim, index in ancestors.items():
        shape = list(tensor.shape)
        shape[dim - event_dim] = 1
        index = index.reshape(-1, *[1] * (event_dim - along - 1)).expand(shape)
        tensor = tensor.gather(dim - event_dim, index)
    return tensor


class TraceTMC_ELBO(ELBO):
    """The log of the mean importance weight over all combinations of the sites' values.

    A site with ``infer={"enumerate": "parallel", "num_samples": k}`` has ``k`` draws, from the
    guide or, if only the model has it, from its prior. A site that is marked without
    ``num_samples`` takes all its values. The bound rises to the log evidence as ``k`` grows.
    Nothing outside a plate may depend on a marked site inside it.
    """

    _enumerates = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_elbo_options(self)

    def _estimate(self, program: Runner) -> Tensor:
        assert program.nesting is not None
        graph = EnumGraph(program.branches(enumerator=_DrawFromAncestors), program.nesting)
        weights = [(node, _guide_weight(graph, node)) for node in graph.guide]
        weights += [(node, _model_weight(graph, node)) for node in graph.model]
        graph.summed |= {node.variable for node in graph.guide if node.variable} | set(graph.gates)
        groups, others = group_sites(graph, weights)
        results = [x for group in groups for x in sum_out(graph, group.factors, group.scale)]
        costs = [(factor.table, factor.plates) for factor in results]
        costs += [(scaled(weight, node.site), node.plates) for node, weight in others]
        total = sum_entries(table for table, _ in costs)
        warn_if_invalid(total, (Term(node.site, weight, 1) for node, weight in weights))
        single = [node for node in graph.guide if node.variable is None]
        single += [node for node in graph.model if is_prior_draw(node.site, node.run)]
        single = [x for x in single if not getattr(x.site["fn"], "has_rsample", False)]
        if single and torch.is_grad_enabled():
            blame = Costs(costs)
            for node in single:
                if isinstance(score := score_parts(node.site).score_function, Tensor):
                    plates = independent_plates(node.site)
                    surrogate = sum_to_plates(score, plates) * blame.seen_from(plates)
                    total = total + gradient_only(surrogate.sum())
        return total


def _guide_weight(graph: EnumGraph, node: SiteInBranch) -> Tensor:
    site = node.site
    if node.variable is None:
        return -log_density(site)
    if site["infer"].get("num_samples"):
        log_prob = log_density(site)
        if log_prob.requires_grad and not site["fn"].has_rsample:
            warnings.warn(
                f"TraceTMC_ELBO does not train the guide's distribution at site {site['name']!r}, "
                "whose draws are not reparameterised. Enumerate the site without num_samples, or "
                "use ReweightedWakeSleep.",
                stacklevel=user_stacklevel(),
            )
        return -_proposal(node, log_prob)
    # Each value counts once. Under a mask the model is silent, and the values must add up to one.
    log_prob = graph.own_log_prob(node, in_model=False)
    return torch.where(torch.as_tensor(split_mask(site)[1], device=log_prob.device), 0.0, log_prob)


def _model_weight(graph: EnumGraph, node: SiteInBranch) -> Tensor:
    site = node.site
    if node.variable is not None and not site["infer"].get("num_samples"):
        return graph.own_log_prob(node, in_model=True)
    log_prob = log_density(site)
    if node.variable is not None:
        return log_prob - _proposal(node, log_prob)
    return torch.zeros_like(log_prob) if is_prior_draw(site, node.run) else log_prob


def _proposal(node: SiteInBranch, log_prob: Tensor) -> Tensor:
    """The log of the summed densities that a site's draws were made with, at each draw.

    That is the balance heuristic of Veach and Guibas (1995). A draw's own density alone would be
    unbiased too, but gives huge weights to its pairings with other ancestors.
    """
    assert node.variable is not None
    log_prob = log_prob if node.site["fn"].has_rsample else log_prob.detach()
    if not (ancestors := node.site["infer"][_ANCESTORS]):
        return log_prob + math.log(node.variable.size)
    first, *rest = ancestors
    log_prob = log_prob.index_select(first, ancestors[first])
    return _at_ancestors(log_prob, {d: ancestors[d] for d in rest}, first).logsumexp(first, True)
