"""Chooses, with ``opt_einsum``, the order in which to merge tables and sum out variables."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from opt_einsum.paths import ssa_greedy_optimize

Scope = frozenset[int]


class Merge(NamedTuple):
    """Merges some tables into one, which takes the next free table number."""

    operands: tuple[int, ...]
    joint: Scope
    dropped: Scope


class _Planner:
    def __init__(self, scopes: Sequence[Scope], sizes: Sequence[int], summed: Scope) -> None:
        self.sizes, self.summed = dict(enumerate(sizes)), summed
        self.live = dict(enumerate(scopes))
        self.uses = Counter(variable for scope in scopes for variable in scope)
        self.steps: list[Merge] = []
        self._inputs = len(scopes)

    def merge(self, operands: Sequence[int]) -> int:
        scopes = [self.live.pop(operand) for operand in operands]
        for scope in scopes:
            self.uses.subtract(scope)
        joint = Scope().union(*scopes)
        dropped = frozenset(v for v in joint if v in self.summed and not self.uses[v])
        result = self._inputs + len(self.steps)
        self.steps.append(Merge(tuple(operands), joint, dropped))
        self.live[result] = joint - dropped
        self.uses.update(joint - dropped)
        return result

    def merge_trivial(self) -> None:
        """Merges tables of equal scope, and sums out variables that only one table has."""
        alike: dict[Scope, list[int]] = {}
        for number, scope in self.live.items():
            alike.setdefault(scope, []).append(number)
        for scope, numbers in alike.items():
            if len(numbers) > 1 or any(self.uses[v] == 1 for v in scope & self.summed):
                self.merge(numbers)

    def merge_greedily(self, pending: Scope) -> None:
        # The search weighs every pair of tables with a variable in common, so a variable that
        # a whole chain shares would make it quadratic. Such hubs wait for a later round.
        crowd = max(32, len(self.live) // 8)
        targets = frozenset(v for v in pending if self.uses[v] <= crowd) or pending
        output = frozenset(self.sizes) - targets
        numbers: list[int | None] = list(self.live)
        scopes = list(self.live.values())
        for pair in ssa_greedy_optimize(scopes, output, self.sizes, cost_fn=self._cost):
            left, right = (numbers[position] for position in pair)
            if left is None or right is None or not self.live[left] & self.live[right] & targets:
                numbers.append(None)  # An outer product, which is cheaper the later it comes.
            else:
                numbers.append(self.merge([left, right]))

    def _cost(
        self, size: int, left_size: int, right_size: int, result: Scope, left: Scope, right: Scope
    ) -> tuple[int, int]:
        # Unlike a matrix product, a log-space merge builds the joint table of both operands.
        return math.prod(self.sizes[variable] for variable in left | right), size


@lru_cache(maxsize=256)
def plan(scopes: tuple[Scope, ...], sizes: tuple[int, ...], summed: Scope) -> tuple[Merge, ...]:
    """Returns steps that leave one table, without the variables in ``summed``.

    Variables are positions in ``sizes``; tables are numbered by position in ``scopes``.
    """
    planner = _Planner(scopes, sizes, summed)
    planner.merge_trivial()
    while pending := frozenset(variable for variable in summed if planner.uses[variable]):
        planner.merge_greedily(pending)
        planner.merge_trivial()
    if len(planner.live) > 1:
        planner.merge(list(planner.live))
    return tuple(planner.steps)
