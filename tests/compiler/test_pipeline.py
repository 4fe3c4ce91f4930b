"""Fusion by its count of kernels, the verifier on broken graphs, and the printer."""

import pytest
import torch

from ppl.compiler import explain
from ppl.compiler.ir import verifier
from ppl.compiler.ir.fusion import Kernel
from ppl.compiler.ir.graph import STATE, Fold, Node, Value


def large_loops(fn, *args):
    return [line for line in explain(fn, *args).schedule if "1000" in line.partition(":")[0]]


def density_and_gradient(x, loc):
    loc = loc.detach().requires_grad_()
    density = torch.distributions.Normal(loc, 2.0).log_prob(x).sum()
    return density.detach(), *torch.autograd.grad(density, loc)


@pytest.mark.parametrize(
    ("fn", "count"),
    [
        (lambda x, a: (x * a).exp().tanh() + x, 1),
        (lambda x, a: (x.sum(), x.square().sum(), (x - a).max()), 1),
        (density_and_gradient, 1),
        (lambda x, a: x - x.mean(), 2),  # The mean must be complete first.
        (lambda x, a: x.softmax(0), 3),
        (lambda x, a: (x.exp(), a + 1)[1], 0),  # Nothing reads the large result.
        (lambda x, a: a.expand(1000).exp().sum(), 0),
    ],
)
def test_passes_over_the_data(fn, count):
    assert len(large_loops(fn, torch.randn(1000), torch.tensor(0.5))) == count


def test_equal_work_is_done_once():
    graph = explain(lambda x: x.exp() + x.exp(), torch.randn(9)).graph
    assert sum("exp(" in line for line in graph) == 1


def test_product_and_its_gradient_share_tiles():
    def gradient(x, beta):
        return (x @ beta).sigmoid() @ x

    loops = large_loops(gradient, torch.randn(1000, 64), torch.randn(64))
    assert loops and all("tiles" in line for line in loops)


def test_each_stage_is_printed():
    text = str(explain(lambda x: x.cumsum(0) * 2, torch.ones(5)))
    for part in ("tape:", "aten.cumsum.default(t0, 0)", "graph:", "by add over (0,)", "loop [5]"):
        assert part in text


SOURCE = Node("input", torch.float32, (4,), varies=STATE)
DOUBLED = Node("add", torch.float32, (4,), [SOURCE.view()] * 2)
TOTAL = Node("reduce", torch.float32, (), [DOUBLED.view()], Fold("add", (0,)), (4,))


@pytest.mark.parametrize(
    ("node", "complaint"),
    [
        (Node("exp", torch.float32, (4,), [Value(SOURCE, (4,), (1,), 1)]), "out of bounds"),
        (Node("exp", torch.float32, (4,), [Value(SOURCE, (4,), (-1,), 2)]), "out of bounds"),
        (Node("exp", torch.float32, (2,), [SOURCE.view()]), "two shapes"),
        (Node("add", torch.float64, (4,), [SOURCE.view()] * 2), "mixes dtypes"),
        (TOTAL, "too early"),
    ],
)
def test_verifier_refuses_a_broken_graph(node, complaint):
    with pytest.raises(AssertionError, match=complaint):
        verifier.check_graph([node])


def test_verifier_refuses_a_broken_schedule():
    centred = Node("sub", torch.float32, (4,), [DOUBLED.view(), TOTAL.view().expand((4,))])
    nodes = [DOUBLED, TOTAL, centred]
    first, second = Kernel((4,), nodes[:2]), Kernel((4,), [centred])
    verifier.check_kernels([first, second], nodes)
    for kernels, complaint in [
        ([second, first], "too early"),
        ([first], "lost"),
        ([Kernel((4,), nodes)], "not stored yet"),
    ]:
        with pytest.raises(AssertionError, match=complaint):
            verifier.check_kernels(kernels, nodes)
