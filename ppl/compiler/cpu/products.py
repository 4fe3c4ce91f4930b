"""Matrix products in blocks that fill the registers, read in place from the cache.

A *panel* is a few columns of the result, and a *part* is a panel of some rows of one matrix of a
batch. A block at an edge overlaps the one before it, and writes the same numbers again.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ppl.compiler.ir.graph import Algorithm, Delegation, Node
from ppl.compiler.ir.layout import Layout, Shape, lanes_for
from ppl.compiler.ir.tape import Operation, Ref
from ppl.compiler.llvm.builder import BOOL, Reg, Var
from ppl.compiler.llvm.engine import vector_bytes

_BLOCK_ROWS = 6
_CHUNK_ROWS = 12  # Rows are dealt out in multiples of this, which every block's height divides.
_ENOUGH_PARTS = 16
_FEW_COLUMNS = 8
# These limits were measured against torch's BLAS. They go by shape alone, since a choice made by
# the clock would change a seeded fit's rounding from run to run.
_CACHED_MATRIX = 2**19  # Elements.
_CACHED_ROWS = 2**16  # Elements of the left matrix that all panels read before the next ones.
_LONGEST_SUM = 2**14  # Terms.
_SHORTEST_DOT = 32
_WORTH_THREADS = 2**20  # Multiplications.


class _Product(NamedTuple):
    """The sizes of a batch of products, and the strides of its operands."""

    dtype: torch.dtype
    batch: int
    rows: int
    inner: int
    columns: int
    left: Shape
    right: Shape
    panel: int
    is_triangular: bool

    @property
    def chunks(self) -> int:
        for_threads = _ENOUGH_PARTS // (self.batch * self.panels) if self.is_parallel else 1
        wanted = max(self.rows * self.inner // _CACHED_ROWS, for_threads)
        return max(min(wanted, self.rows // (2 * _CHUNK_ROWS)), 1)

    @property
    def panels(self) -> int:
        return -(-self.columns // self.panel)

    @property
    def parts(self) -> int:
        return self.batch * self.chunks * self.panels

    @property
    def is_parallel(self) -> bool:
        return self.batch * self.rows * self.inner * self.columns >= _WORTH_THREADS


def _has_many_registers() -> bool:
    """AVX-512 has 32 vector registers, where AVX has 16."""
    return vector_bytes() == 64


def _dot_block() -> tuple[int, int]:
    """The rows and columns of the dot products that are taken together."""
    return (4, 6) if _has_many_registers() else (3, 4)


def choose_products(nodes: Iterable[Node]) -> None:
    """Turns each ``matmul`` into one of this module's algorithms, or into a call of torch's."""
    products = [node for node in nodes if node.op == "matmul"]
    uses = Counter(node.args[1].node for node in products)
    for node in products:
        node.become(_blocked(node, uses[node.args[1].node]) or _by_torch(node))


def _blocked(node: Node, uses: int) -> Node | None:
    """``uses`` says how many products could share a transposed copy of the right operand."""
    a, b = (x.in_memory() if x.ndim == 3 else x.in_memory().unsqueeze(0) for x in node.args)
    (batch, rows, inner), columns = a.shape, b.shape[2]
    is_cached = min(rows, columns) * inner <= _CACHED_MATRIX and inner <= _LONGEST_SUM
    if not (a.dtype.is_floating_point and is_cached):
        return None
    by_dots = a.strides[2] == 1 == b.strides[1] and inner >= _SHORTEST_DOT
    by_dots = by_dots and (uses * rows < inner or columns < _FEW_COLUMNS)
    if not by_dots and b.strides[2] != 1:
        b = b.dense() if b.strides[0] else b.pick([1, 2]).dense().unsqueeze(0)
    lanes = vector_bytes() // a.dtype.itemsize
    vectors = 4 if _has_many_registers() and columns > 3 * lanes else 2
    panel = min(_dot_block()[1], columns) if by_dots else vectors * lanes
    sizes = _Product(
        a.dtype, batch, rows, inner, columns, a.strides, b.strides, panel, bool(node.detail)
    )
    name, parts = (
        "product_by_dots" if by_dots else "product",
        sizes.parts if sizes.is_parallel else 1,
    )
    return Node("serial", a.dtype, node.shape, [a, b], Algorithm(name, (sizes,), parts), ())


def _by_torch(node: Node) -> Node:
    args = [arg.in_memory() for arg in node.args]
    *operands, result = (
        Ref(0, x.dtype, Layout(x.shape, x.strides, 0)) for x in (*args, node.view())
    )
    op = torch.ops.aten.mm if len(node.shape) == 2 else torch.ops.aten.bmm
    operation = Operation(op.default, operands, {}, result, [])
    call = Node("call", torch.uint8, (), args, Delegation(operation, [node.view()]))
    return Node("result", node.dtype, node.shape, [call.view()])


class _Part(NamedTuple):
    """The addresses of one batch member's matrices, a range of rows, and a panel's number."""

    out: Reg
    a: Reg
    b: Reg
    start: Reg
    stop: Reg
    panel: Reg


@contextmanager
def _each_part(out: Reg, a: Reg, b: Reg, sizes: _Product) -> Iterator[_Part]:
    """The tile's own part if threads share the work, and else a loop over all."""
    function, size, tile = out.function, sizes.dtype.itemsize, out.function.parameters[1]
    with function.count(tile, tile + (1 if sizes.is_parallel else sizes.parts)) as number:
        panel, number = number.map("fmod", sizes.panels), number / sizes.panels
        chunk, member = number.map("fmod", sizes.chunks), number / sizes.chunks
        units = sizes.rows // _CHUNK_ROWS
        start, stop = ((chunk + end) * units / sizes.chunks * _CHUNK_ROWS for end in (0, 1))
        stop = chunk.eq(sizes.chunks - 1).where(sizes.rows, stop)
        out += member * (sizes.rows * sizes.columns * size)
        a, b = a + member * (sizes.left[0] * size), b + member * (sizes.right[0] * size)
        yield _Part(out, a, b, start, stop, panel)


def product(out: Reg, a: Reg, b: Reg, sizes: _Product) -> None:
    """For a ``b`` that is dense by rows: adds up multiples of its rows."""
    function, lanes, columns = out.function, vector_bytes() // sizes.dtype.itemsize, sizes.columns
    whole, rest = divmod(columns, sizes.panel)
    with _each_part(out, a, b, sizes) as part:
        if whole:
            with function.when(part.panel < whole):
                _panel(part, sizes, part.panel * sizes.panel, sizes.panel)
        if rest:
            width = max(lanes_for(rest), lanes)
            with function.when(part.panel.eq(whole)):
                _panel(part, sizes, function.constant(max(columns - width, 0)), width)


def _panel(part: _Part, sizes: _Product, column: Reg, width: int) -> None:
    function, dtype, (_, down, across) = column.function, sizes.dtype, sizes.left
    is_thin = width * dtype.itemsize == vector_bytes() and sizes.chunks == 1
    most = 2 * _BLOCK_ROWS if is_thin else _BLOCK_ROWS
    height = math.ceil(sizes.rows / math.ceil(sizes.rows / most)) if sizes.chunks == 1 else most
    is_short = sizes.columns < width
    mask = function.vector([i < sizes.columns for i in range(width)], BOOL) if is_short else None
    with function.count(part.start, part.stop, step=height) as start:
        row = start.min(part.stop - height)
        totals = [Var(function.constant(0, dtype, width)) for _ in range(height)]
        left = Var(part.a + row * (down * dtype.itemsize))
        right = Var(part.b + column * dtype.itemsize)
        first = row.max(column) if sizes.is_triangular else function.constant(0)
        left.value += first * (across * dtype.itemsize)
        right.value += first * (sizes.right[1] * dtype.itemsize)
        with function.count(first, sizes.inner, left, right, *totals):
            vector = function.load(right.value, 0, dtype, width, mask)
            for i, total in enumerate(totals):
                total.value = vector.fma(function.load(left.value, i * down, dtype), total.value)
            left.value += across * dtype.itemsize
            right.value += sizes.right[1] * dtype.itemsize
        for i, total in enumerate(totals):
            function.store(total.value, part.out, (row + i) * sizes.columns + column, mask)


def product_by_dots(out: Reg, a: Reg, b: Reg, sizes: _Product) -> None:
    """For an ``a`` that is dense by rows and a ``b`` that is dense by columns."""
    function, dtype, height = out.function, sizes.dtype, min(_dot_block()[0], sizes.rows)
    width, down, across = vector_bytes() // dtype.itemsize, sizes.left[1], sizes.right[2]

    def add_terms(left: Reg, right: Reg, mask: Reg | None) -> None:
        lefts = [function.load(left, i * down, dtype, width, mask) for i in range(height)]
        for j in range(sizes.panel):
            vector = function.load(right, j * across, dtype, width, mask)
            for i, factor in enumerate(lefts):
                totals[i, j].value = vector.fma(factor, totals[i, j].value)

    with (
        _each_part(out, a, b, sizes) as part,
        function.count(part.start, part.stop, step=height) as start,
    ):
        column = (part.panel * sizes.panel).min(sizes.columns - sizes.panel)
        row, zero = start.min(part.stop - height), function.constant(0, dtype, width)
        totals = {(i, j): Var(zero) for i in range(height) for j in range(sizes.panel)}
        left = Var(part.a + row * (down * dtype.itemsize))
        right = Var(part.b + column * (across * dtype.itemsize))
        with function.count(0, sizes.inner // width, left, right, *totals.values()):
            add_terms(left.value, right.value, None)
            left.value += vector_bytes()
            right.value += vector_bytes()
        if rest := sizes.inner % width:
            add_terms(
                left.value, right.value, function.vector([i < rest for i in range(width)], BOOL)
            )
        for (i, j), total in totals.items():
            function.store(
                total.value.fold("add"), part.out, (row + i) * sizes.columns + column + j
            )
