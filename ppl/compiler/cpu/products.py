"""Matrix products in blocks that fill the registers, read in place from the cache.

Each tile computes a panel of the result's columns. A block at an edge overlaps the one before it,
and writes the same numbers again.
"""

from collections.abc import Iterable

import torch
from torch import dtype as DType

from ppl.compiler.ir.graph import Algorithm, Delegation, Node, Value
from ppl.compiler.ir.layout import Layout
from ppl.compiler.ir.tape import Operation, Ref
from ppl.compiler.llvm.builder import BOOL, Reg, Var
from ppl.compiler.llvm.engine import has_slow_blas, vector_bytes

BLOCK_ROWS = 6
DOT_ROWS, DOT_COLUMNS = 3, 4
_CACHED_MATRIX = 2**19  # Elements.
_LONG_DOT = 64  # Terms.


def panel_width(dtype: DType, by_dots: bool) -> int:
    return DOT_COLUMNS if by_dots else 2 * vector_bytes() // dtype.itemsize


def choose_products(nodes: Iterable[Node]) -> None:
    """Turns each ``matmul`` into one of this module's algorithms, or into a call of torch's."""
    for node in nodes:
        if node.op == "matmul":
            node.become(_blocked(*node.args) or _by_torch(node))


def _blocked(a: Value, b: Value) -> Node | None:
    """Products that fit in the cache run natively where that beats torch's BLAS."""
    if a.ndim > 2 or not a.dtype.is_floating_point or not has_slow_blas():
        return None
    sizes = rows, inner, columns = (*a.shape, b.shape[1])
    by_dots = b.strides[0] == 1 and a.strides[1] == 1 and inner >= _LONG_DOT
    width = panel_width(a.dtype, by_dots)
    if rows < BLOCK_ROWS or columns < width or max(a.size, b.size) > _CACHED_MATRIX:
        return None
    panels = -(-columns // width)
    if by_dots:
        b, algorithm = b.pick([1, 0]), Algorithm("product_by_dots", (a.dtype, sizes), panels)
    else:
        a, strides = (a.pick([1, 0]), (1, rows)) if a.strides[0] == 1 else (a, (inner, 1))
        algorithm = Algorithm("product", (a.dtype, sizes, strides), panels)
    return Node("serial", a.dtype, (rows, columns), [a.dense(), b.dense()], algorithm, ())


def _by_torch(node: Node) -> Node:
    args = [arg.in_memory() for arg in node.args]
    *operands, result = (
        Ref(0, x.dtype, Layout(x.shape, x.strides, 0)) for x in (*args, node.view())
    )
    op = torch.ops.aten.mm if len(node.shape) == 2 else torch.ops.aten.bmm
    operation = Operation(op.default, operands, {}, result, [])
    call = Node("call", torch.uint8, (), args, Delegation(operation, [node.view()]))
    return Node("result", node.dtype, node.shape, [call.view()])


def product(
    out: Reg, a: Reg, b: Reg, dtype: DType, sizes: tuple[int, ...], strides: tuple[int, ...]
) -> None:
    """For a ``b`` that is dense by rows: adds up multiples of its rows."""
    function, (rows, inner, columns), width = out.function, sizes, panel_width(dtype, False)
    column = (function.parameters[1] * width).min(columns - width)
    with function.count(0, rows, step=BLOCK_ROWS) as start:
        row = start.min(rows - BLOCK_ROWS)
        totals = [Var(function.constant(0, dtype, width)) for _ in range(BLOCK_ROWS)]
        left, right = Var(a + row * (strides[0] * dtype.itemsize)), Var(b + column * dtype.itemsize)
        with function.count(0, inner, left, right, *totals):
            vector = function.load(right.value, 0, dtype, width)
            for i, total in enumerate(totals):
                factor = function.load(left.value, i * strides[0], dtype)
                total.value = vector.fma(factor, total.value)
            left.value += strides[1] * dtype.itemsize
            right.value += columns * dtype.itemsize
        for i, total in enumerate(totals):
            function.store(total.value, out, (row + i) * columns + column)


def product_by_dots(out: Reg, a: Reg, b: Reg, dtype: DType, sizes: tuple[int, ...]) -> None:
    """For an ``a`` that is dense by rows and a ``b`` that is dense by columns."""
    function, (rows, inner, columns) = out.function, sizes
    width = vector_bytes() // dtype.itemsize
    column, rest = (function.parameters[1] * DOT_COLUMNS).min(columns - DOT_COLUMNS), inner % width

    def add_terms(left: Reg, right: Reg, mask: Reg | None) -> None:
        lefts = [function.load(left, i * inner, dtype, width, mask) for i in range(DOT_ROWS)]
        for j in range(DOT_COLUMNS):
            vector = function.load(right, j * inner, dtype, width, mask)
            for i, factor in enumerate(lefts):
                totals[i, j].value = vector.fma(factor, totals[i, j].value)

    with function.count(0, rows, step=DOT_ROWS) as start:
        row, zero = start.min(rows - DOT_ROWS), function.constant(0, dtype, width)
        totals = {(i, j): Var(zero) for i in range(DOT_ROWS) for j in range(DOT_COLUMNS)}
        left, right = (Var(x + at * (inner * dtype.itemsize)) for x, at in ((a, row), (b, column)))
        with function.count(0, inner // width, left, right, *totals.values()):
            add_terms(left.value, right.value, None)
            left.value += vector_bytes()
            right.value += vector_bytes()
        if rest:
            present = function.vector([lane < rest for lane in range(width)], BOOL)
            add_terms(left.value, right.value, present)
        for (i, j), total in totals.items():
            function.store(total.value.fold("add"), out, (row + i) * columns + column + j)
