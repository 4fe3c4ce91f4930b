"""Log-space contraction against einsum, and the cost of the order that it chooses."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ppl.ops import ordering
from ppl.ops.contract import contract
from ppl.ops.factors import Factor, Variable, add, logsumexp

VARIABLES = [Variable(index, f"z{index}", 2 + index % 2, frozenset()) for index in range(7)]
SUBSETS = st.sets(st.sampled_from(VARIABLES), max_size=3).map(sorted)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(SUBSETS, min_size=1, max_size=9), SUBSETS)
def test_equals_einsum(scopes, kept):
    factors = [
        Factor(torch.randn([v.size for v in scope]).double(), tuple(scope), frozenset())
        for scope in scopes
    ]
    result = add(contract(factors, set(VARIABLES).difference(kept)))
    operands = [x for f in factors for x in (f.table.exp(), [v.order for v in f.variables])]
    output = [v.order for v in kept if any(v in scope for scope in scopes)]
    assert_close(result.table, torch.einsum(*operands, output).log())


def test_logsumexp_at_infinities():
    table = torch.tensor([[-math.inf, -math.inf], [-math.inf, 2.0], [1e30, 1e30]]).requires_grad_()
    result = logsumexp(table, [1])
    assert result.tolist() == [-math.inf, 2.0, pytest.approx(1e30)]
    assert torch.autograd.grad(result.sum(), table)[0].tolist() == [[0, 0], [0, 1], [0.5, 0.5]]
    assert logsumexp(torch.tensor([math.inf, 0.0]), [0]) == math.inf
    assert logsumexp(torch.tensor([math.nan, 0.0]), [0]).isnan()


def test_logsumexp_second_derivatives():
    table = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: logsumexp(x, [0]), table)


def chain(n):
    return [{t, t + 1} for t in range(n)]


def chain_with_hub(n):
    return chain(n) + [{t, n + 1} for t in range(n)]


def ladder(n):
    return [{t, t + 2} for t in range(2 * n)] + [{2 * t, 2 * t + 1} for t in range(n)]


def hubs_in_a_chain(n):
    return chain(5) + [{leaf % 6, leaf} for leaf in range(6, n)] * 2


@pytest.mark.parametrize(
    ("graph", "width"), [(chain, 2), (chain_with_hub, 3), (ladder, 4), (hubs_in_a_chain, 2)]
)
def test_order_is_narrow_and_its_search_linear(graph, width, monkeypatch):
    cost, weighed = ordering._Planner._cost, []
    monkeypatch.setattr(ordering._Planner, "_cost", lambda *x: weighed.append(1) or cost(*x))
    counts = []
    for length in (100, 800):
        scopes = tuple(map(frozenset, graph(length)))
        summed = frozenset().union(*scopes)
        steps = ordering.plan.__wrapped__(scopes, (5,) * len(summed), summed)
        assert max(len(step.joint) for step in steps) <= width
        assert frozenset().union(*(step.dropped for step in steps)) == summed
        counts.append(len(weighed))
        weighed.clear()
    assert counts[1] <= 9 * counts[0]
