"""Checks what the passes promise each other, so that a faulty one fails before its code runs."""

import math
from collections.abc import Sequence

import torch

from ppl.compiler.ir.arithmetic import COMPARISONS
from ppl.compiler.ir.fusion import FILLED, SOLO, Kernel, needs_computing, reads_in_registers
from ppl.compiler.ir.graph import VIRTUAL, Fold, Node, Piece, Placement, Value

# The checks cost a tenth of the time to compile, so only ppl's tests switch them on.
enabled = False

_ANY_OPERANDS = frozenset({"call", "result", "serial", "matmul", "concat"})
_SAME_DTYPE = frozenset({"add", "sub", "mul", "div", "copy", "reduce", "scan"})


def check_graph(nodes: Sequence[Node]) -> None:
    """Each node follows its operands, fits them in shape and dtype, and stays within them."""
    if not enabled:
        return
    done: set[Node] = set()
    for node in nodes:
        for arg in node.args:
            assert arg.node in done or not needs_computing(arg.node), f"{node.op} comes too early"
            assert not arg.node.varies & ~node.varies, f"{node.op} hides that an operand varies"
            assert arg.node.op in VIRTUAL or _is_within(arg), f"{node.op} reads out of bounds"
        if node.op not in _ANY_OPERANDS:
            _check_operands(node)
        done.add(node)


def _is_within(view: Value) -> bool:
    reaches = [(size - 1) * step for size, step in zip(view.shape, view.strides, strict=True)]
    first = view.offset + sum(reach for reach in reaches if reach < 0)
    last = view.offset + sum(reach for reach in reaches if reach > 0)
    return not view.size or (first >= 0 and last < math.prod(view.node.shape))


def _check_operands(node: Node) -> None:
    walked = node.args[:2] if node.op == "scatter" else node.args
    assert all(arg.shape == node.domain for arg in walked), f"{node.op} has operands of two shapes"
    if node.op == "reduce":
        kept = (size for axis, size in enumerate(node.domain) if axis not in node.of(Fold).axes)
        assert node.shape == tuple(kept), "a reduce has the wrong shape"
    elif node.op == "scatter":
        where = node.of(Placement)
        target = Value(node, node.domain, where.strides, where.offset)
        assert _is_within(target), "a scatter writes out of bounds"
    elif node.op == "place":
        whole, strides, offset = node.of(Piece)
        assert _is_within(Value(whole, node.domain, strides, offset)), "a place is out of bounds"
    if node.op in _SAME_DTYPE:
        assert all(arg.dtype == node.dtype for arg in node.args), f"{node.op} mixes dtypes"
    elif node.op in COMPARISONS or node.op == "guard":
        assert node.dtype == torch.bool, f"{node.op} is not boolean"


def check_kernels(kernels: Sequence[Kernel], nodes: Sequence[Node]) -> None:
    """Each node is in one kernel, which has its domain and comes after what it reads."""
    if not enabled:
        return
    placed = [node for kernel in kernels for node in kernel.nodes]
    wanted = {node for node in nodes if node.op not in FILLED}
    assert len(placed) == len(wanted) and set(placed) == wanted, "a node is lost or doubled"
    done: set[Node] = set()
    for kernel in kernels:
        inside = set(kernel.nodes)
        assert len(inside) == 1 or all(node.op not in SOLO for node in inside), "a solo is fused"
        for node in kernel.nodes:
            assert node.domain == kernel.domain, f"{node.op} is in a loop of another shape"
            assert reads_in_registers(node, inside), f"{node.op} reads what is not stored yet"
            makers = (
                y.node for x in node.args for y in (x.node.args if x.node.op in FILLED else [x])
            )
            assert all(x in done or x not in wanted for x in makers), f"{node.op} comes too early"
            done.add(node)
