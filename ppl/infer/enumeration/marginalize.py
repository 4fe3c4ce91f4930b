"""Sums a model's enumerated sites out of its density."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ppl.distributions.util import scale_and_mask
from ppl.infer.enumeration.enum_graph import EnumGraph, SiteInBranch
from ppl.infer.estimators.terms import is_prior_draw, sum_entries
from ppl.infer.tracing.checks import check_site_shape
from ppl.infer.tracing.runner import Model, Run, Runner
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import is_subsampled, sample_sites
from ppl.ops.contract import contract
from ppl.ops.factors import Factor, PlateDim, connected, listing
from ppl.poutine.trace_struct import Trace

Scored = list[tuple[SiteInBranch, Tensor]]


class Group(NamedTuple):
    """Sites that share summed variables. Their density is ``scale * log(sum(prod(factors)))``."""

    nodes: list[SiteInBranch]
    factors: list[Factor]  # One for each node, and then the gates.
    scale: Tensor | float


class SplitModel(NamedTuple):
    groups: list[Group]
    others: list[
        SiteInBranch
    ]  # The sites that depend on no summed variable, and draws from the prior.


def split_model(graph: EnumGraph, probes: Mapping[int, Tensor] | None = None) -> SplitModel:
    """Scores the sites that involve summed variables, and sorts them into independent groups.

    ``probes`` are added to the log probabilities of enumerated sites, by variable number.
    """
    scored, others = [], set()
    for node in graph.model:
        if node.variable is not None:
            log_prob = graph.own_log_prob(node, in_model=True)
            probe = None if probes is None else probes[node.variable.order]
            scored.append((node, log_prob if probe is None else log_prob + probe))
        elif graph.summed.isdisjoint(node.parents) or is_prior_draw(node.site, node.run):
            others.add(id(node))
        else:
            scored.append((node, log_density(node.site)))
    groups, apart = group_sites(graph, scored)
    others.update(id(node) for node, _ in apart)
    return SplitModel(groups, [node for node in graph.model if id(node) in others])


def group_sites(graph: EnumGraph, sites: Scored) -> tuple[list[Group], Scored]:
    """Sorts sites with their unscaled log terms into groups. The rest have no summed variable."""
    scored, factors, apart = [], [], []
    for node, term in sites:
        factor = graph.pack(node, term) if node.variable is None else graph.conditional(node, term)
        if graph.summed.isdisjoint(factor.variables):
            apart.append((node, term))
        else:
            scored.append((node, term))
            factors.append(factor)
    factors += [factor for gate, factor in graph.gates.items() if gate in graph.summed]

    position = {id(factor): index for index, factor in enumerate(factors)}
    groups = []
    for members in connected(factors, graph.summed):
        sites = [scored[i] for i in (position[id(factor)] for factor in members) if i < len(scored)]
        anchor = min((node for node, _ in sites if node.variable), key=lambda x: len(x.plates))
        if isinstance(scale := anchor.site["scale"], Tensor):
            scale = _scale_by_plate(graph, anchor, scale)
        for index, (node, log_prob) in enumerate(sites):
            _check_minibatch(graph, node, members[index])
            if (ratio := _relative_scale(node, anchor)) is not None:
                members[index] = graph.pack(
                    node, scale_and_mask(log_prob, ratio, node.site["mask"])
                )
        groups.append(Group([node for node, _ in sites], members, scale))
    return groups, apart


def _scale_by_plate(graph: EnumGraph, node: SiteInBranch, scale: Tensor) -> Tensor:
    factor = graph.name_dims(node, scale)
    if factor.variables:
        raise ValueError(
            f"The scale of enumerated site {node.site['name']!r} depends on enumerated site "
            f"{listing(factor.variables)}, so it cannot be applied to their sum. Enumerate them "
            "in the guide instead."
        )
    return factor.table


def _check_minibatch(graph: EnumGraph, node: SiteInBranch, factor: Factor) -> None:
    for frame in node.site["cond_indep_stack"]:
        if not (frame.vectorized and is_subsampled(frame)):
            continue
        plate = PlateDim(frame.name, frame.dim)
        if outer := [v for v in factor.variables if v in graph.summed and plate not in v.plates]:
            raise ValueError(
                f"Site {node.site['name']!r} in subsampled plate {frame.name!r} depends on "
                f"{listing(outer)}, which is summed out outside that plate. A minibatch would "
                "bias the sum: use all the data, or enumerate in the guide instead."
            )


def _relative_scale(node: SiteInBranch, anchor: SiteInBranch) -> Tensor | float | None:
    """The part of a site's scale that tempers it inside the sum, if any."""
    scale, common = node.site["scale"], anchor.site["scale"]
    if scale is common:
        return None
    ratio = scale / common
    if not isinstance(ratio, Tensor) and abs(ratio - 1) < 1e-12:
        return None
    minibatches = [
        {frame.name for frame in x.site["cond_indep_stack"] if is_subsampled(frame)}
        for x in (node, anchor)
    ]
    if node.variable is None and minibatches[0] == minibatches[1]:
        return ratio
    if isinstance(ratio, Tensor) and ((ratio - 1).abs() < 1e-6).all():
        return None
    raise ValueError(
        f"Sites {anchor.site['name']!r} and {node.site['name']!r} are summed out together, so they "
        "need the same subsampling and a common poutine.scale. Put both under the same plates "
        "and scales, or enumerate in the guide instead."
    )


def sum_out(graph: EnumGraph, factors: list[Factor], scale: Tensor | float) -> Iterator[Factor]:
    """Yields the scaled log density of a group, as factors over the guide's variables."""
    for factor in contract(factors, graph.summed):
        yield factor._replace(table=scale_and_mask(factor.table, scale))


def _terms(graph: EnumGraph) -> list[Tensor]:
    groups, others = split_model(graph)
    tables = [f.table for group in groups for f in sum_out(graph, group.factors, group.scale)]
    return tables + [scaled(log_density(node.site), node.site) for node in others]


def graph_log_joint(graph: EnumGraph) -> Tensor:
    """Returns the log density of a model that ran without an enumerated guide."""
    return sum_entries(_terms(graph))


def trace_log_joint(trace: Trace, max_plate_nesting: int) -> Tensor:
    """Returns the log joint of a model trace, with its enumerated sites summed out.

    The trace must be recorded outside ``poutine.enum(model, -1 - max_plate_nesting)``.
    """
    run = Run({}, sample_sites(trace), frozenset(), frozenset())
    for site in run.model.values():
        check_site_shape(site, max_plate_nesting)
    return graph_log_joint(EnumGraph([run], max_plate_nesting))


def log_joint(model: Model, max_plate_nesting: int, /, *args: Any, **kwargs: Any) -> Tensor:
    """Runs ``model`` and returns its log joint, with parallel and sequential sites summed out.

    Give the other latent sites their values first, with ``poutine.condition`` for instance.
    """
    return sum_entries(log_joint_terms(model, max_plate_nesting, args, kwargs))


def log_joint_terms(
    model: Model, nesting: int, args: tuple[Any, ...], kwargs: dict[str, Any], audit: bool = False
) -> list[Tensor]:
    """The tensors whose entries add up to :func:`log_joint`; ``audit`` checks the enumeration."""
    branches = Runner(model, None, args, kwargs, nesting).branches(audit=audit)
    return _terms(EnumGraph((run._replace(unguided=frozenset()) for run in branches), nesting))
