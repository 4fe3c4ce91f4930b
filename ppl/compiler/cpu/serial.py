"""Algorithms in which each element needs the ones before it.

Each takes the addresses of its result and of its dense operands, and then its sizes.
"""

from collections.abc import Callable

import torch

from ppl.compiler.cpu.products import product, product_by_dots
from ppl.compiler.llvm.builder import Reg, Var
from ppl.compiler.llvm.engine import vector_bytes
from ppl.compiler.llvm.samplers import GOLDEN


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


def _less_products(start: Reg, terms: Reg, factors: Callable[[Reg], tuple[Reg, Reg]]) -> Reg:
    """``start`` minus the product of ``factors(k)`` for each k below ``terms``."""
    function, total = start.function, Var(start)
    with function.when(terms > 0, total), function.count(0, terms, total) as k:
        left, right = factors(k)
        total.value = total.value - left * right
    return total.value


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
    function = out.function
    with function.count(0, batch) as member, function.count(0, size) as i:
        row = (member * size + i) * size
        # The sides are innermost, so that the processor can overlap their sums.
        with function.count(0, count) as side:
            x = (member * count + side) * size
            rest = _less_products(
                function.load(sides, x + i, dtype),
                i,
                lambda k: (function.load(lower, row + k, dtype), function.load(out, x + k, dtype)),
            )
            function.store(rest / function.load(lower, row + i, dtype), out, x + i)


def _strip(out: Reg, dtype: torch.dtype, start: Reg, stop: int) -> tuple[int, Reg]:
    """The width of a strip of columns that fills some registers, and which of them exist."""
    width = strip_width(dtype, stop)
    return width, out.function.vector(range(width)) < stop - start


def strip_width(dtype: torch.dtype, columns: int) -> int:
    return min(4 * vector_bytes() // dtype.itemsize, 1 << (columns - 1).bit_length())


def _less_multiples(
    start: Reg, first: Reg | int, stop: Reg, term: Callable[[Reg], tuple[Reg, Reg]]
) -> Reg:
    """The vector ``start``, less a vector times a scalar for each k from ``first`` to ``stop``."""
    function, total = start.function, Var(start)
    with function.when(stop > first, total), function.count(first, stop, total) as k:
        vector, factor = term(k)
        total.value = vector.fma(-factor, total.value)
    return total.value


def upper_cholesky(out: Reg, matrix: Reg, dtype: torch.dtype, batch: int, size: int) -> None:
    """The upper factor, a strip of a row at a time. Only its upper triangle is written."""
    function = out.function
    with function.count(0, batch) as member, function.count(0, size) as i:
        origin, pivot = member * size * size, Var(function.constant(0, dtype))
        with function.count(i, size, pivot, step=strip_width(dtype, size)) as j:
            width, present = _strip(out, dtype, j, size)

            def term(k: Reg) -> tuple[Reg, Reg]:
                row = origin + k * size
                return function.load(out, row + j, dtype, width, present), function.load(
                    out, row + i, dtype
                )

            start = function.load(matrix, origin + i * size + j, dtype, width, present)
            rest = _less_multiples(start, 0, i, term)
            pivot.value = j.eq(i).where(rest.lane(0).sqrt(), pivot.value)
            function.store(rest / pivot.value, out, origin + i * size + j, present)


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
    function = out.function
    with (
        function.count(0, batch) as member,
        function.count(0, count, step=strip_width(dtype, count)) as j,
    ):
        width, present = _strip(out, dtype, j, count)
        with function.count(0, size) as i:
            row, column = (member * size + i) * size, member * size * count + j

            def term(k: Reg) -> tuple[Reg, Reg]:
                return function.load(out, column + k * count, dtype, width, present), function.load(
                    lower, row + k, dtype
                )

            start = function.load(sides, column + i * count, dtype, width, present)
            rest = _less_multiples(start, j if is_lower else 0, i, term)
            function.store(
                rest / function.load(lower, row + i, dtype), out, column + i * count, present
            )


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
        shuffle,
        cholesky,
        upper_cholesky,
        substitute,
        substitute_columns,
        lu,
        swapped,
    )
}
