"""Marginals and expectations under a directed graph of discrete variables."""

from collections.abc import Iterable, Mapping
from functools import cached_property, reduce
from operator import or_

import torch
from torch import Tensor

from ppl.ops.factors import Factor, Variable, add, align, connected, eliminate


class BayesNet:
    """A joint law given by each variable's log probability conditional on earlier ones.

    Marginals are remembered, so all those along a chain together cost one pass over it.
    """

    def __init__(self, conditionals: Mapping[Variable, Factor]) -> None:
        self._conditionals = conditionals
        self._marginals: dict[tuple[Variable, ...], Factor] = {}
        self._component = {
            variable: index
            for index, group in enumerate(connected(list(conditionals.values()), conditionals))
            for factor in group
            for variable in factor.variables
        }

    def descends_from(self, variables: Iterable[Variable], causes: Iterable[Variable]) -> bool:
        """Whether each of ``causes`` is one of ``variables``, or an ancestor of one."""
        lineage = reduce(or_, (self._lineages[variable] for variable in variables), 0)
        return all(lineage >> cause.order & 1 for cause in causes)

    @cached_property
    def _lineages(self) -> dict[Variable, int]:
        """Each variable with its ancestors, as a bit for each one's ``order``."""
        found: dict[Variable, int] = {}
        for variable, conditional in sorted(self._conditionals.items()):
            parents = (found[other] for other in conditional.variables if other != variable)
            found[variable] = reduce(or_, parents, 1 << variable.order)
        return found

    def marginal(self, variables: Iterable[Variable]) -> Factor:
        """Returns the joint log probability of at least one variable, for each plate entry."""
        parts: dict[int, list[Variable]] = {}
        for variable in sorted(variables):
            parts.setdefault(self._component[variable], []).append(variable)
        return add([self._connected_marginal(tuple(part)) for part in parts.values()])

    def _connected_marginal(self, variables: tuple[Variable, ...]) -> Factor:
        # The latest variable is no parent of the others, so it can be traded for its own parents.
        chain, wanted = [], variables
        while wanted and wanted not in self._marginals:
            latest = wanted[-1]
            earlier = tuple(sorted({*wanted, *self._conditionals[latest].variables} - {latest}))
            chain.append((wanted, earlier))
            wanted = earlier
        for wanted, earlier in reversed(chain):
            joint = self._conditionals[wanted[-1]]
            if earlier:
                joint = add([self._marginals[earlier], joint])
            self._marginals[wanted] = eliminate(joint, set(earlier).difference(wanted))
        return self._marginals[variables]

    def weighted(self, cost: Factor, also: Iterable[Variable] = ()) -> Factor:
        """Multiplies ``cost`` by the joint probability of its own variables and of ``also``."""
        log_prob, variables, _ = self.marginal({*cost.variables, *also})
        # An impossible state adds nothing, even where its cost is infinite.
        table = torch.where(log_prob == -torch.inf, 0.0, align(cost, variables))
        return Factor(log_prob.exp() * table, variables, cost.plates)

    def expectation(self, cost: Factor) -> Tensor:
        """Returns the mean of ``cost`` over its variables, for each plate entry."""
        if not cost.variables:
            return cost.table
        return self.weighted(cost).table.sum(list(range(len(cost.variables))))
