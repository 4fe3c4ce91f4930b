"""The posterior of a model's enumerated sites: draws, the most probable values, and marginals."""

import functools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions import Bernoulli, Categorical, OneHotCategorical, TorchDistribution
from ppl.infer.enumeration.enum_graph import EnumGraph, SiteInBranch
from ppl.infer.enumeration.marginalize import split_model
from ppl.infer.tracing.draws import Given, Unscored
from ppl.infer.tracing.runner import Model, Runner, infer_plate_nesting, rehearsal
from ppl.infer.tracing.sites import plate_shape, unwrap
from ppl.ops.contract import Elimination, contract, trace_back
from ppl.ops.factors import Variable, listing
from ppl.poutine.enum_messenger import CHAIN
from ppl.poutine.messenger import block_messengers
from ppl.poutine.runtime import get_plates
from ppl.util import user_stacklevel

__all__ = ["infer_discrete"]


def infer_discrete(
    fn: Model | None = None,
    first_available_dim: int | None = None,
    temperature: int = 1,
    *,
    strict_enumeration_warning: bool = True,
) -> Model:
    """Makes a model take the values of its enumerated sites from their joint posterior.

    It is a wrapper or a decorator. The posterior is conditional on observed sites and on those
    that a handler such as ``replay`` fixes.

    :param first_available_dim: The rightmost dim that no plate uses, such as -2 under one plate.
        If it is not given, an extra run of the model finds it.
    :param temperature: 1 to draw from the posterior, 0 for the most probable joint values.
    :param strict_enumeration_warning: Warns if no site is marked for enumeration.
    """
    if temperature not in (0, 1):
        raise ValueError(f"temperature must be 0 (most probable) or 1 (draw), not {temperature!r}.")
    if first_available_dim is not None and first_available_dim >= 0:
        raise ValueError(f"first_available_dim must be negative, not {first_available_dim}.")
    if fn is None:
        return functools.partial(
            infer_discrete,
            first_available_dim=first_available_dim,
            temperature=temperature,
            strict_enumeration_warning=strict_enumeration_warning,
        )
    model = fn

    @functools.wraps(fn, updated=())
    def posterior(*args: Any, **kwargs: Any) -> Any:
        if first_available_dim is None:
            nesting = infer_plate_nesting(model, None, args, kwargs)
        else:
            nesting = max([-1 - first_available_dim, *(-(f.dim or 0) for f in get_plates())])
        with block_messengers(lambda x: isinstance(x, Unscored)), rehearsal() as staged:
            program = Runner(staged(model), None, args, kwargs, nesting)
            graph = EnumGraph(program.branches(share_minibatch=True, audit=True), nesting)
        if strict_enumeration_warning and not graph.summed:
            warnings.warn(
                "infer_discrete found no site to enumerate. Mark sites with config_enumerate or "
                "infer={'enumerate': 'parallel'}, or pass strict_enumeration_warning=False.",
                stacklevel=user_stacklevel(),
            )
        with program.minibatches, Given(_posterior_values(graph, temperature == 0)):
            return model(*args, **kwargs)

    return posterior


def _posterior_values(graph: EnumGraph, maximize: bool) -> dict[str, Tensor]:
    """Chooses the enumerated sites, and keeps the draws that they were conditioned on."""
    tape: list[Elimination] = []
    with torch.no_grad():
        for group in split_model(graph).groups:
            contract(group.factors, graph.summed, maximize, tape)
        chosen = trace_back(tape, maximize)
    values: dict[str, Tensor] = {}
    paths: dict[str, Tensor] = {}
    for node in graph.model:
        name = node.site["name"]
        if CHAIN in node.site["infer"]:
            paths |= {} if name in paths else node.site["infer"][CHAIN].draw(maximize)
            node = node._replace(site=node.site | {"value": paths[name]})
        if node.variable is None and name not in node.run.unguided:
            continue
        taken = None if node.gate is None else chosen[node.gate] == 1
        if taken is not None and not taken.any():
            continue
        value = _select(node, chosen, graph.nesting)
        if taken is not None and name in values:  # The entries of a plate took different branches.
            taken = taken.reshape(taken.shape + (1,) * len(node.site["fn"].event_shape))
            value = torch.where(taken, value, values[name]).reshape(value.shape)
        values[name] = value
    return values


def _select(node: SiteInBranch, chosen: dict[Variable, Tensor], nesting: int) -> Tensor:
    """Indexes the enumeration dims out of a site's value."""
    value, event_shape = node.site["value"], tuple(getattr(node.site["fn"], "event_shape", ()))
    indexed = False
    for dim, variable in node.dims.items():
        axis = dim - len(event_shape)
        if -axis <= value.dim() and (value.shape[axis] > 1 or variable is node.variable):
            index = chosen[variable]
            padding = (1,) * (value.dim() - nesting - len(event_shape))
            index = index.reshape(padding + index.shape + (1,) * len(event_shape))
            value, indexed = value.take_along_dim(index, axis), True
    return value.reshape(plate_shape(node.site) + event_shape) if indexed else value


def marginal_probs(graph: EnumGraph) -> Iterator[tuple[SiteInBranch, Tensor]]:
    """Yields each summed site with its posterior probabilities, on a last dim.

    They are the derivatives of the log evidence by the site's own log probabilities.
    """
    differentiable = torch.is_grad_enabled()
    nodes = {node.variable: node for node in graph.model if node.variable}
    if not nodes:
        return
    with torch.enable_grad():
        probes = {}
        for variable, node in nodes.items():
            dim = next(dim for dim, owner in node.dims.items() if owner is variable)
            plates = plate_shape(node.site)
            shape = (variable.size,) + (1,) * (-dim - 1 - len(plates)) + plates
            log_prob = graph.own_log_prob(node, in_model=True)
            probes[variable.order] = log_prob.new_zeros(shape, requires_grad=True)
        evidence = []
        for group in split_model(graph, probes).groups:
            for factor in contract(group.factors, graph.summed):
                if not factor.table.isfinite().all():
                    raise ValueError(
                        f"Sites {listing(x.variable for x in group.nodes if x.variable)} have no "
                        "posterior: the observations have probability 0, or a density is NaN."
                    )
                evidence.append(factor.table.sum())
        slopes = torch.autograd.grad(evidence, list(probes.values()), create_graph=differentiable)
    for (variable, node), slope in zip(nodes.items(), slopes, strict=True):
        if node.site["infer"].get("num_samples"):
            continue  # Its values are draws, not a support.
        if CHAIN in node.site["infer"]:
            yield node, node.site["infer"][CHAIN].marginal(node.site["name"])
            continue
        yield node, slope.reshape(variable.size, *plate_shape(node.site)).movedim(0, -1)


def marginal_distribution(node: SiteInBranch, probs: Tensor) -> TorchDistribution:
    """Wraps probabilities, which need not be normalised, in a distribution like the site's."""
    tiny = torch.finfo(probs.dtype).tiny
    logits = torch.where(probs > 0, probs.clamp(min=tiny).log(), -torch.inf)
    logits = torch.where((probs > 0).any(-1, keepdim=True), logits, 0.0)  # A branch never taken.
    fn = unwrap(node.site["fn"])
    if isinstance(fn, td.Bernoulli):
        return Bernoulli(logits=logits[..., 1] - logits[..., 0])
    return (OneHotCategorical if isinstance(fn, td.OneHotCategorical) else Categorical)(
        logits=logits
    )
