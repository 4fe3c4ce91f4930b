"""Linear algebra that is small, or thin enough for memory to be the limit."""

import math
from typing import Any

import torch

from ppl.compiler.cpu.products import BLOCK_ROWS, panel_width
from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, constant, require
from ppl.compiler.ir.primitives import reduce, serial
from ppl.compiler.llvm.engine import has_slow_blas
from ppl.compiler.rules.creation import above_diagonal, tril
from ppl.compiler.rules.indexing import diagonal_copy, flip
from ppl.compiler.rules.table import aten, lowers, result

# Above this many multiplications a blocked product repays the call into torch.
_LARGE_PRODUCT = 2**17
_LARGE_SOLVE = 2**16
_CACHED_MATRIX = 2**19  # Elements.
_LONG_DOT = 64  # Terms.


@lowers(aten.mm, aten.bmm)
def matmul(a: Value, b: Value) -> Any:
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    if min(rows, inner, columns) > 1 and a.size * columns > _LARGE_PRODUCT:
        return _blocked(a, b)
    return reduce("add", a.unsqueeze(-1) * b.unsqueeze(-3), [a.ndim - 1])


def _blocked(a: Value, b: Value) -> Any:
    """Products that fit in the cache run natively where that beats torch's BLAS."""
    if a.ndim > 2 or not a.dtype.is_floating_point or not has_slow_blas():
        return NotImplemented
    sizes = rows, inner, columns = (*a.shape, b.shape[1])
    by_dots = b.strides[0] == 1 and a.strides[1] == 1 and inner >= _LONG_DOT
    width = panel_width(a.dtype, by_dots)
    if rows < BLOCK_ROWS or columns < width or max(a.size, b.size) > _CACHED_MATRIX:
        return NotImplemented
    if by_dots:
        node = serial("product_by_dots", rows * columns, [a, _transposed(b)], a.dtype, sizes)
    else:
        left, strides = (_transposed(a), (1, rows)) if a.strides[0] == 1 else (a, (inner, 1))
        node = serial("product", rows * columns, [left, b], a.dtype, sizes, strides)
    return node.reshape((rows, columns))


@lowers(aten.mv, aten.dot, aten.vdot)
def matvec(a: Value, b: Value) -> Value:
    return reduce("add", a * b, [a.ndim - 1])


@lowers(aten.addmm, aten.baddbmm, aten.addmv)
def add_product(bias: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Any:
    product = matvec(a, b) if b.ndim == 1 else matmul(a, b)
    if product is NotImplemented:
        return NotImplemented
    return product * alpha + bias * beta if beta else product * alpha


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
