"""Puts an operand in the order in which its loop reads it.

A vector whose lanes lie far apart loads one lane at a time. Turning square blocks in registers is
several times as fast, and data need to be turned only once.
"""

import math
from collections.abc import Collection, Iterable
from contextlib import ExitStack

import torch

from ppl.compiler.ir.fusion import SOLO
from ppl.compiler.ir.graph import VIRTUAL, Algorithm, Node, Value, spread
from ppl.compiler.ir.layout import Shape, dense_strides
from ppl.compiler.llvm.builder import Reg
from ppl.compiler.llvm.engine import vector_bytes

# Elements. Fewer do not repay a kernel, and more would cost real memory.
_FEWEST, _MOST = 2**10, 2**20
_WORTH_THREADS = 2**16
_SMALLEST_BLOCK = 4


def order_operands(nodes: Iterable[Node], results: Collection[Node], hoist: bool) -> bool:
    """Rewrites the nodes that read across rows, and says whether there were any."""
    copies: dict[object, Node] = {}
    for node in nodes:
        if math.prod(node.domain) < _FEWEST or (node.op in SOLO and node.op != "scatter"):
            continue
        args = list(node.args)
        for position in range(node.op == "gather", 2 if node.op == "scatter" else len(args)):
            arg = args[position]
            axes = [axis for axis, stride in enumerate(arg.strides) if stride]
            source = arg.pick(axes)
            is_strided = abs(arg.strides[-1]) > 1 and arg.node.op not in VIRTUAL
            if not (is_strided and _FEWEST <= source.size <= _MOST):
                continue
            key = arg.node, source.shape, source.strides, arg.offset
            copy = copies.get(key) or _in_blocks(source)
            if copy is None and hoist and node.varies and not arg.node.varies:
                copy = Node("copy", arg.dtype, source.shape, [source])
            if copy is None:
                continue
            is_same = (node.op, node.shape, node.varies) == ("copy", copy.shape, copy.varies)
            if is_same and key not in copies and node not in results:
                node.become(copy)
                copies[key] = node
            else:
                args[position] = spread(copies.setdefault(key, copy), arg.shape, axes)
                node.args = tuple(args)
    return bool(copies)


def _in_blocks(source: Value) -> Node | None:
    """A node that copies ``source`` block by block, if one of its outer axes is dense."""
    distances = [abs(stride) for stride in source.strides]
    if 1 not in distances or source.dtype.itemsize < 4:
        return None
    rows = source.shape[distances.index(1)]
    side = min(vector_bytes() // source.dtype.itemsize, rows, source.shape[-1])
    if side < _SMALLEST_BLOCK:
        return None
    side = 1 << side.bit_length() - 1
    parts = rows // side if source.size >= _WORTH_THREADS and rows >= 4 * side else 1
    sizes = source.dtype, source.shape, source.strides, side, parts
    return Node(
        "serial", source.dtype, source.shape, [source], Algorithm("transpose", sizes, parts), ()
    )


def transpose(
    out: Reg, source: Reg, dtype: torch.dtype, shape: Shape, strides: Shape, side: int, parts: int
) -> None:
    """Copies a view to row-major order. A block at an edge overlaps the one before it."""
    function, dense, steps = out.function, [*map(abs, strides)].index(1), dense_strides(shape)
    tile, last = function.parameters[1], len(shape) - 1
    read = write = function.constant(0)
    with ExitStack() as loops:
        for axis in (*(axis for axis in range(last) if axis != dense), dense, last):
            step = side if axis in (dense, last) else 1
            start, stop = function.constant(0), function.constant(shape[axis])
            if axis == dense and parts > 1:
                start, stop = tile * side, tile.eq(parts - 1).where(stop, (tile + 1) * side)
            index = loops.enter_context(function.count(start, stop, step=step))
            index = index.min(shape[axis] - step)
            read, write = read + index * strides[axis], write + index * steps[axis]
        read += (side - 1) * min(strides[dense], 0)
        rows = [function.load(source, read + i * strides[last], dtype, side) for i in range(side)]
        half = side // 2
        lanes = [lane + offset for lane in range(side) for offset in (0, side)]
        for _ in range(half.bit_length()):  # So many perfect shuffles swap rows with columns.
            rows = [
                upper.shuffle(order, lower)
                for upper, lower in zip(rows[:half], rows[half:], strict=True)
                for order in (lanes[:side], lanes[side:])
            ]
        for i, row in enumerate(rows[:: strides[dense]]):
            function.store(row, out, write + i * steps[dense])
