"""Matrix products in blocks that fill the registers, read in place from the cache.

Each tile computes a panel of the result's columns. A block at an edge overlaps the one before it,
and writes the same numbers again.
"""

from torch import dtype as DType

from ppl.compiler.llvm.builder import BOOL, Reg, Var
from ppl.compiler.llvm.engine import vector_bytes

BLOCK_ROWS = 6
DOT_ROWS, DOT_COLUMNS = 3, 4


def panel_width(dtype: DType, by_dots: bool) -> int:
    return DOT_COLUMNS if by_dots else 2 * vector_bytes() // dtype.itemsize


def panels(name: str, dtype: DType, sizes: tuple[int, ...], *layout: object) -> int:
    """How many tiles the algorithm ``name`` of this module has."""
    return -(-sizes[2] // panel_width(dtype, name == "product_by_dots"))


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
