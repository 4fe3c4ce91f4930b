"""Algorithms in which each element needs the ones before it.

Each takes the addresses of its result and of its dense operands, and then its sizes.
"""

from collections.abc import Callable

import torch

from ppl.compiler.cpu.products import product, product_by_dots
from ppl.compiler.llvm.builder import Reg, Var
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


ALGORITHMS: dict[str, Callable[..., None]] = {
    algorithm.__name__: algorithm
    for algorithm in (product, product_by_dots, shuffle, cholesky, substitute)
}
