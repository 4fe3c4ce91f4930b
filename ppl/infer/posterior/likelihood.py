"""The log likelihood of each observation, with the discrete latents of its row summed out."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.enumeration.enum_graph import EnumGraph
from ppl.infer.enumeration.marginalize import split_model
from ppl.infer.posterior.structure import Model, Structure, enumerating, kind_of
from ppl.infer.tracing.draws import Values
from ppl.infer.tracing.runner import Runner
from ppl.infer.tracing.scoring import log_density
from ppl.ops.contract import contract
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample


def row_wise(site: Message) -> bool:
    """Whether a latent is in a plate, and has values that can be listed."""
    return bool(site["cond_indep_stack"]) and getattr(site["fn"], "has_enumerate_support", False)


def _is_evidence(site: Message) -> bool:
    is_scored = site["type"] == "sample" and site["is_observed"] and not site_is_subsample(site)
    return is_scored and kind_of(site) != "deterministic"


def pointwise(
    model: Model,
    args: tuple,
    kwargs: dict[str, Any],
    summed: Collection[str],
    nesting: int,
    members: dict[str, list[str]] | None = None,
) -> Values:
    """The masked, unscaled scores of one run, in which only the ``summed`` latents lack values.

    Sites that share one of those have one score between them, for each entry of its plates.

    :param members: collects the sites behind each such score. Asking for it also checks, slowly,
        that the model broadcasts over the summed sites.
    """
    if not summed:
        sites = poutine.trace(model).get_trace(*args, **kwargs).nodes
        return {name: log_density(site) for name, site in sites.items() if _is_evidence(site)}
    runner = Runner(enumerating(model, summed), None, args, kwargs, nesting)
    graph = EnumGraph(runner.branches(audit=members is not None), nesting)
    groups, others = split_model(graph)
    scores = {x.site["name"]: log_density(x.site) for x in others if _is_evidence(x.site)}
    for nodes, factors, _ in groups:
        evidence = {at: x.site["name"] for at, x in enumerate(nodes) if _is_evidence(x.site)}
        if not (names := list(dict.fromkeys(evidence.values()))):
            continue
        (joint,) = contract(factors, graph.summed)
        score = joint.table
        if any(x.variable is None and at not in evidence for at, x in enumerate(nodes)):
            # Continuous latents depend on the summed ones too, and are conditioned on.
            rest = [factor for at, factor in enumerate(factors) if at not in evidence]
            for part in contract(rest, graph.summed):
                score = score - part.table.sum_to_size(joint.table.shape)
        depth = max((-plate.dim for plate in joint.plates), default=0)
        key = "+".join(names if len(names) < 4 else [names[0], "...", names[-1]])
        scores[key] = score.reshape(score.shape[max(score.dim() - depth, 0) :])
        if members is not None:
            members[key] = names
    return scores


def joined(scores: dict[str, Tensor], structure: Structure) -> dict[str, Tensor]:
    """All scores as one variable. Those in the same plates are added, so a row counts once."""
    if len(scores) < 2:
        return scores
    blocks: dict[object, Tensor] = {}
    for name, score in scores.items():
        site = structure.sites[name]
        rows = site.plates[: score.dim() - 1]
        key = (rows, score.shape) if any(rows) else name
        blocks[key] = blocks[key] + score if key in blocks else score
    observed = [name for name in scores if structure.sites[name].kind == "observed"]
    name = observed[0] if len(observed) == 1 else "joint"
    if len(blocks) == 1:
        return {name: blocks.popitem()[1]}
    return {name: torch.cat([block.reshape(len(block), -1) for block in blocks.values()], 1)}
