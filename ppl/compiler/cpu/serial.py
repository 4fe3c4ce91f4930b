"""Algorithms in which each element needs the ones before it.

Each takes the addresses of its result and of its dense operands, and then its sizes.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from ppl.compiler.cpu.products import product, product_by_dots
from ppl.compiler.cpu.transposes import transpose
from ppl.compiler.ir.layout import lanes_for
from ppl.compiler.llvm.builder import Reg, Var
from ppl.compiler.llvm.engine import vector_bytes
from ppl.compiler.llvm.samplers import GOLDEN

_BLOCK_ROWS = 4
_LONG_ROW = 32  # From so many rows on, vectors along a row and blocks of rows pay.


def shuffle(out: Reg, partners: Reg, count: int, slots: int) -> None:
    """The first ``count`` steps of a Fisher-Yates shuffle of the natural numbers.

    The positions that have been swapped are kept in a hash table that follows the result.
    """
    function = out.function
    keys, values = out + 8 * count, out + 8 * (count + slots)
    with function.count(0, slots, step=8) as slot:
        function.store(function.constant(-1, width=8), keys, slot)

    def look_up(position: Reg) -> tuple[Reg, Reg]:
        probe = Var((position * GOLDEN) >> 32)
        with function.repeat(probe) as again:
            slot = probe.value & (slots - 1)
            key = function.load(keys, slot)
            probe.value, again.value = slot + 1, key.ne(position) & key.ne(-1)
        return slot, key.eq(position).where(function.load(values, slot), position)

    with function.count(0, count) as step:
        partner = function.load(partners, step)
        displaced = look_up(step)[1]
        slot, chosen = look_up(partner)
        function.store(chosen, out, step)
        function.store(partner, keys, slot)
        function.store(displaced, values, slot)


def _less_products(
    start: Reg, terms: Reg, factors: Callable[[Reg], tuple[Reg, Reg]], width: int = 1
) -> Reg:
    """``start`` minus the product of ``factors(k)`` for each k below ``terms``, by vectors."""
    function = start.function
    total = Var(function.vector(range(width)).eq(0).where(start, 0) if width > 1 else start)
    with function.when(terms > 0, total), function.count(0, terms, total, step=width) as k:
        left, right = factors(k)
        total.value = total.value - left * right
    return total.value.fold("add")


def cholesky(out: Reg, matrix: Reg, dtype: torch.dtype, batch: int, size: int) -> None:
    """The lower factor, row by row. Only its lower triangle is written."""
    function = out.function
    with function.count(0, batch) as member, function.count(0, size) as i:
        row = (member * size + i) * size
        with function.count(0, i + 1) as j:
            above = (member * size + j) * size
            rest = _less_products(
                function.load(matrix, row + j, dtype),
                j,
                lambda k: (
                    function.load(out, row + k, dtype),
                    function.load(out, above + k, dtype),
                ),
            )
            pivot = function.load(out, above + j, dtype)
            function.store(j.eq(i).where(rest.sqrt(), rest / pivot), out, row + j)


def substitute(
    out: Reg, lower: Reg, sides: Reg, dtype: torch.dtype, batch: int, size: int, count: int
) -> None:
    """Solves ``lower @ x = side`` for each of ``count`` sides, which are rows like each x."""
    function, width = out.function, strip_width(dtype, size) if size >= _LONG_ROW else 1
    with function.count(0, batch) as member, function.count(0, size) as i:
        row = (member * size + i) * size
        # The sides are innermost, so that the processor can overlap their sums.
        with function.count(0, count) as side:
            x = (member * count + side) * size

            def factors(k: Reg) -> tuple[Reg, Reg]:
                known = function.vector(range(width)) < i - k if width > 1 else None
                return (
                    function.load(lower, row + k, dtype, width, known),
                    function.load(out, x + k, dtype, width, known),
                )

            rest = _less_products(function.load(sides, x + i, dtype), i, factors, width)
            function.store(rest / function.load(lower, row + i, dtype), out, x + i)


def strip_width(dtype: torch.dtype, columns: int) -> int:
    """How many columns are worked on at once."""
    return min(2 * vector_bytes() // dtype.itemsize, lanes_for(columns))


def _blocks(out: Reg, size: int) -> Iterator[tuple[Reg, int]]:
    """Yields inside loops over blocks of rows: a block's first row, and its height."""
    singles = size % _BLOCK_ROWS if size >= _LONG_ROW else size
    for start, stop, height in ((0, singles, 1), (singles, size, _BLOCK_ROWS)):
        if start < stop:
            with out.function.count(start, stop, step=height) as i:
                yield i, height


class _Strip(NamedTuple):
    """Some columns of the rows of a matrix. The first row's part starts at ``origin``."""

    dtype: torch.dtype
    origin: Reg
    stride: int
    present: Reg

    def load(self, base: Reg, row: Reg) -> Reg:
        position = self.origin + row * self.stride
        return base.function.load(base, position, self.dtype, self.present.width, self.present)

    def eliminate(
        self,
        out: Reg,
        sides: Reg,
        first: Reg | int,
        block: tuple[Reg, int],
        factor: Callable[[Reg, Reg], Reg],
        pivot: Callable[[int, Reg], Reg],
    ) -> None:
        """Solves for a block: row i is its side, less ``factor(i, k)`` times each earlier row k.

        That is divided by ``pivot`` of its place in the block and itself. Rows before ``first``
        are known to be zero.
        """
        function, (i, height) = out.function, block
        rests = [Var(self.load(sides, i + r)) for r in range(height)]

        def subtract(k: Reg, row: Reg, start: int) -> None:
            for r in range(start, height):
                rests[r].value = row.fma(-factor(i + r, k), rests[r].value)

        with function.when(i > first, *rests), function.count(first, i, *rests) as k:
            subtract(k, self.load(out, k), 0)
        for r, rest in enumerate(rests):
            row = rest.value / pivot(r, rest.value)
            function.store(row, out, self.origin + (i + r) * self.stride, self.present)
            subtract(i + r, row, r + 1)


def upper_cholesky(out: Reg, matrix: Reg, dtype: torch.dtype, batch: int, size: int) -> None:
    """The upper factor, a strip of a few rows at a time. Its lower triangle is left arbitrary."""
    function, width = out.function, strip_width(dtype, size)
    with function.count(0, batch * size * size, step=size * size) as origin:

        def factor(i: Reg, k: Reg) -> Reg:
            return function.load(out, origin + k * size + i, dtype)

        def pivot(r: int, rest: Reg) -> Reg:  # The first strip of a block holds its diagonal.
            pivots[r].value = j.eq(block[0]).where(rest.lane(r).sqrt(), pivots[r].value)
            return pivots[r].value

        for block in _blocks(out, size):
            pivots = [Var(function.constant(0, dtype)) for _ in range(block[1])]
            with function.count(block[0], size, *pivots, step=width) as j:
                strip = _Strip(dtype, origin + j, size, function.vector(range(width)) < size - j)
                strip.eliminate(out, matrix, 0, block, factor, pivot)


def substitute_columns(
    out: Reg,
    lower: Reg,
    sides: Reg,
    dtype: torch.dtype,
    batch: int,
    size: int,
    count: int,
    is_lower: bool,
) -> None:
    """Solves ``lower @ x = sides``. If those are lower triangular too, it skips their zeros."""
    function, width = out.function, strip_width(dtype, count)
    with function.count(0, batch) as member, function.count(0, count, step=width) as j:

        def factor(i: Reg, k: Reg) -> Reg:
            return function.load(lower, (member * size + i) * size + k, dtype)

        def pivot(r: int, rest: Reg) -> Reg:
            return factor(block[0] + r, block[0] + r)

        present = function.vector(range(width)) < count - j
        strip = _Strip(dtype, member * size * count + j, count, present)
        for block in _blocks(out, size):
            strip.eliminate(out, sides, j if is_lower else 0, block, factor, pivot)


def lu(out: Reg, matrix: Reg, dtype: torch.dtype, batch: int, size: int) -> None:
    """Gaussian elimination. A last column has the row that each was swapped with, as a float."""
    function = out.function
    with function.count(0, batch) as member:

        def at(i: Reg, j: Reg | int) -> Reg:
            return (member * size + i) * (size + 1) + j

        def entry(i: Reg, j: Reg) -> Reg:
            return function.load(out, at(i, j), dtype)

        with function.count(0, size) as i, function.count(0, size) as j:
            function.store(
                function.load(matrix, (member * size + i) * size + j, dtype), out, at(i, j)
            )
        with function.count(0, size) as k:
            best = Var(k)
            with function.count(k, size, best) as i:
                best.value = (abs(entry(i, k)) > abs(entry(best.value, k))).where(i, best.value)
            function.store(best.value.cast(dtype), out, at(k, size))
            with function.count(0, size) as j:
                upper, other = entry(k, j), entry(best.value, j)
                function.store(upper, out, at(best.value, j))
                function.store(other, out, at(k, j))
            with function.when(k + 1 < size), function.count(k + 1, size) as i:
                function.store(factor := entry(i, k) / entry(k, k), out, at(i, k))
                with function.count(k + 1, size) as j:
                    function.store(entry(i, j) - factor * entry(k, j), out, at(i, j))


def swapped(out: Reg, partners: Reg, batch: int, size: int) -> None:
    """The order in which rows end up, if each in turn is swapped with its partner."""
    function = out.function
    with function.count(0, batch) as member:
        with function.count(0, size) as i:
            function.store(i, out, member * size + i)
        with function.count(member * size, (member + 1) * size) as place:
            other = member * size + function.load(partners, place)
            first, second = function.load(out, place), function.load(out, other)
            function.store(first, out, other)
            function.store(second, out, place)


ALGORITHMS: dict[str, Callable[..., None]] = {
    algorithm.__name__: algorithm
    for algorithm in (
        product,
        product_by_dots,
        transpose,
        shuffle,
        cholesky,
        upper_cholesky,
        substitute,
        substitute_columns,
        lu,
        swapped,
    )
}
