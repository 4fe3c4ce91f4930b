"""Linear algebra that is small, or thin enough for memory to be the limit."""

import math
from typing import Any

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, constant, require
from ppl.compiler.ir.primitives import matmul, reduce, serial
from ppl.compiler.rules.creation import above_diagonal, tril
from ppl.compiler.rules.indexing import diagonal_copy, flip
from ppl.compiler.rules.table import aten, lowers, result

# Above this many multiplications a blocked product beats one that fuses with its neighbours.
_LARGE_PRODUCT, _SMALLEST_BLOCK = 2**17, 2**11
_LARGE_SOLVE = 2**16


@lowers(aten.mm, aten.bmm)
def product(a: Value, b: Value) -> Value:
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    is_block = min(rows, inner, columns) >= 4 and rows * inner * columns >= _SMALLEST_BLOCK
    if is_block or (min(rows, inner, columns) > 1 and rows * inner * columns > _LARGE_PRODUCT):
        return matmul(a, b)
    return reduce("add", a.unsqueeze(-1) * b.unsqueeze(-3), [a.ndim - 1])


@lowers(aten.mv, aten.dot, aten.vdot)
def matvec(a: Value, b: Value) -> Value:
    return reduce("add", a * b, [a.ndim - 1])


@lowers(aten.addmm, aten.baddbmm, aten.addmv)
def add_product(bias: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Any:
    scaled = (matvec(a, b) if b.ndim == 1 else product(a, b)) * alpha
    return scaled + bias * beta if beta else scaled


def _transposed(x: Value) -> Value:
    return x.pick([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


@lowers(aten.linalg_cholesky_ex)
def cholesky(x: Value, upper: bool = False, check_errors: bool = False) -> Any:
    size = x.shape[-1]
    if not 0 < x.size * size <= 2 * _LARGE_SOLVE:
        return NotImplemented
    matrix, batch = _transposed(x) if upper else x, math.prod(x.shape[:-2])
    factor = tril(serial("cholesky", x.size, [matrix], x.dtype, batch, size).reshape(x.shape))
    require(diagonal_copy(factor, 0, -2, -1) > 0)  # What a failure leaves is torch's to say.
    return _transposed(factor) if upper else factor, constant(0, torch.int32)


@lowers(aten._linalg_check_errors)
def check_errors(info: Value, *names: Any, **options: Any) -> None:
    require(info.eq(0))


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    sides = b.expand(result().layout.shape)
    if sides.size * a.shape[-1] > _LARGE_SOLVE:
        return NotImplemented
    # Every case is a lower system with a side in each row, after transposing and reversing.
    a, sides, upper = (a, _transposed(sides), upper) if left else (_transposed(a), sides, not upper)
    if upper:
        a, sides = flip(a, [-2, -1]), flip(sides, [-1])
    if unitriangular:
        a = above_diagonal(a.shape).eq(0).where(1, a)
    *batch, count, size = sides.shape
    operands = [a.expand((*batch, size, size)), sides]
    x = serial("substitute", sides.size, operands, a.dtype, math.prod(batch), size, count)
    x = flip(x.reshape(sides.shape), [-1] * upper)
    return _transposed(x) if left else x
