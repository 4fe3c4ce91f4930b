"""The ELBO with discrete sites summed out exactly."""

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from ppl.distributions import TorchDistribution
from ppl.infer.discrete import infer_discrete, marginal_distribution, marginal_probs
from ppl.infer.elbo import ELBO
from ppl.infer.enumeration.enum_graph import EnumGraph, SiteInBranch
from ppl.infer.enumeration.marginalize import Group, split_model, sum_out
from ppl.infer.estimators.path_derivative import score_correction
from ppl.infer.estimators.terms import (
    Costs,
    Term,
    Weight,
    gradient_only,
    guide_term,
    model_term,
    sum_entries,
    warn_if_invalid,
    weigh,
)
from ppl.infer.tracing.plate_coupling import independent_plates
from ppl.infer.tracing.runner import Model, Runner, rehearsal
from ppl.infer.tracing.scoring import score_parts
from ppl.ops.expectation import BayesNet
from ppl.ops.factors import Factor, sum_plates
from ppl.poutine import replay, trace
from ppl.util import user_stacklevel

__all__ = ["JitTraceEnum_ELBO", "TraceEnum_ELBO"]


class TraceEnum_ELBO(ELBO):
    """The ELBO, exact in the sites marked ``infer={"enumerate": "parallel"}`` or ``"sequential"``.

    A marked site in the guide is averaged over. A marked site that only the model has is summed
    out of the model's density. Other sites are sampled as in :class:`Trace_ELBO`. Nothing outside
    a plate may depend on an enumerated site inside it.
    """

    _enumerates = True

    def _estimate(self, program: Runner) -> Tensor:
        graph, weight = self._graph(program), self._latent_weight()
        groups, others = split_model(graph)
        net = _guide_net(graph)
        terms = [(x, guide_term(x.site, weight, _is_exhaustive(x))) for x in graph.guide]
        terms += [(x, model_term(x.site, x.run, weight)) for x in others]
        costs = [graph.pack(node, term.signed()) for node, term in terms]
        costs += [cost for group in groups for cost in self._group_costs(graph, group)]
        means = [net.expectation(cost) for cost in costs]
        total = sum_entries(means)
        warn_if_invalid(total, chain((term for _, term in terms), *map(_terms_of, groups)))
        if not torch.is_grad_enabled():
            return total

        scores: list[tuple[SiteInBranch, object]] = [
            (x, t.score) for x, t in terms if not _is_exhaustive(x)
        ]
        scores += [
            (node, score_parts(node.site).score_function)
            for node in graph.model
            if node.variable and not _is_exhaustive(node)
        ]
        if scored := [(node, score) for node, score in scores if isinstance(score, Tensor)]:
            expected = Costs((mean, cost.plates) for mean, cost in zip(means, costs, strict=True))
            for node, score in scored:
                total = total + gradient_only(_surrogate(graph, net, node, score, costs, expected))
        return total + _score_correction(graph, net, weight) if self.path_derivative else total

    def _graph(self, program: Runner) -> EnumGraph:
        assert program.nesting is not None
        graph = EnumGraph(program.branches(), program.nesting)
        enumerates = any(node.variable for node in chain(graph.guide, graph.model))
        if self.strict_enumeration_warning and not enumerates:
            warnings.warn(
                "TraceEnum_ELBO found no site to enumerate. Mark sites with config_enumerate or "
                "infer={'enumerate': 'parallel'}, or use Trace_ELBO. To silence this, pass "
                "strict_enumeration_warning=False.",
                stacklevel=user_stacklevel(),
            )
        return graph

    def _group_costs(self, graph: EnumGraph, group: Group) -> list[Factor]:
        costs = list(sum_out(graph, group.factors, group.scale))
        weight = self._latent_weight()
        if weight is None or all(x.variable or x.site["is_observed"] for x in group.nodes):
            return costs
        # The group has sampled latents z, and log p(x, z) is log p(x | z) + log p(z).
        observed = {index for index, node in enumerate(group.nodes) if node.site["is_observed"]}
        prior = [factor for index, factor in enumerate(group.factors) if index not in observed]
        return costs + [
            cost._replace(table=weigh(cost.table, weight - 1))
            for cost in sum_out(graph, prior, group.scale)
        ]

    def compute_marginals(
        self, model: Model, guide: Model, *args: Any, **kwargs: Any
    ) -> OrderedDict[str, TorchDistribution]:
        """Returns the posterior marginal of each site that the model alone enumerates.

        The other latents are drawn from the guide, and the marginals averaged over
        ``num_particles`` draws. A site that is neither Bernoulli nor one-hot gets a
        ``Categorical`` over the positions in its support.
        """
        nesting = self._plate_nesting(model, guide, args, kwargs)
        program = Runner(model, guide, args, kwargs, nesting, strict=False)
        found: dict[str, tuple[SiteInBranch, Tensor]] = {}
        for _ in range(self.num_particles):
            runs = program.branches(share_minibatch=True, enumerate_guide=False, audit=not found)
            for node, probs in marginal_probs(EnumGraph(runs, nesting)):
                name = node.site["name"]
                found[name] = node, found[name][1] + probs if name in found else probs
        return OrderedDict((name, marginal_distribution(*found[name])) for name in found)

    def sample_posterior(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Any:
        """Runs the model once at a draw from the posterior, and returns what it returns.

        The guide draws its own sites; those that the model alone enumerates are drawn jointly,
        given these and the observations.
        """
        first_dim = -1 - self._plate_nesting(model, guide, args, kwargs)
        with rehearsal() as staged:
            guide_trace = trace(staged(guide)).get_trace(*args, **kwargs)
        strict = self.strict_enumeration_warning
        posterior = infer_discrete(
            replay(model, guide_trace), first_dim, strict_enumeration_warning=strict
        )
        return posterior(*args, **kwargs)


class JitTraceEnum_ELBO(TraceEnum_ELBO):
    """:class:`TraceEnum_ELBO`, with each ``SVI.step`` compiled."""

    jit = True


def _is_exhaustive(node: SiteInBranch) -> bool:
    return node.variable is not None and not node.site["infer"].get("num_samples")


def _terms_of(group: Group) -> Iterator[Term]:
    for node, factor in zip(group.nodes, group.factors, strict=False):
        yield Term(node.site, factor.table, 1)


def _score_correction(graph: EnumGraph, net: BayesNet, weight: Weight) -> Tensor:
    nodes = {id(node.site): node for node in graph.guide if not _is_exhaustive(node)}

    def expected_total(terms: list[Term]) -> Tensor:
        return sum_entries(net.expectation(graph.pack(nodes[id(x.site)], x.value)) for x in terms)

    return score_correction([node.site for node in nodes.values()], weight, expected_total)


def _guide_net(graph: EnumGraph) -> BayesNet:
    conditionals = {gate: law for gate, law in graph.gates.items() if gate not in graph.summed}
    for node in graph.guide:
        if node.variable is not None:
            log_prob = graph.own_log_prob(node, in_model=False)
            conditionals[node.variable] = graph.conditional(node, log_prob)
    return BayesNet(conditionals)


def _surrogate(
    graph: EnumGraph,
    net: BayesNet,
    node: SiteInBranch,
    score: Tensor,
    costs: list[Factor],
    expected: Costs,
) -> Tensor:
    """Returns the score of a sampled site times the costs that it may influence."""
    score, variables, _ = graph.pack(node, score)
    plates = independent_plates(node.site)
    # A draw for each value of a summed variable: all of them enter the same logarithm.
    if inside := [dim for dim, variable in enumerate(variables) if variable in graph.summed]:
        score = score.sum(inside)
        variables = tuple(variable for variable in variables if variable not in graph.summed)
    if not variables:
        return (score * expected.seen_from(plates)).sum()

    # A draw for each value of the guide's variables: each answers for the costs under that value.
    causes = {v for v in (*variables, *node.choices) if v is not node.gate} - graph.summed
    blame = score.new_zeros(())
    with torch.no_grad():
        for cost in costs:
            if net.descends_from(cost.variables, causes):
                table, joint, _ = sum_plates(net.weighted(cost, variables), cost.plates - plates)
                rest = [dim for dim, variable in enumerate(joint) if variable not in variables]
                blame = blame + (table.sum(rest) if rest else table)
    return (score * blame).sum()
