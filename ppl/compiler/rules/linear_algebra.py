"""Linear algebra that is small, or thin enough for memory to be the limit."""

import math
from functools import cache
from typing import Any

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, constant, iota, require
from ppl.compiler.ir.layout import dense_strides
from ppl.compiler.ir.primitives import gather, matmul, reduce, serial
from ppl.compiler.rules.creation import above_diagonal, tril
from ppl.compiler.rules.indexing import diagonal_copy, flip
from ppl.compiler.rules.table import CONTEXT, aten, lowers, result

# Above this many multiplications a blocked product beats one that fuses with its neighbours.
_LARGE_PRODUCT, _SMALLEST_BLOCK = 2**17, 2**11
# Beyond so many multiplications a factorisation leaves the cache, and torch's is faster.
_LARGE_SOLVE, _LARGE_ELIMINATION = 2**27, 2**18
_WORTH_VECTORS = 8  # Columns.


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
    if not 0 < x.size * size <= _LARGE_SOLVE:
        return NotImplemented
    matrix, batch = _transposed(x) if upper else x, math.prod(x.shape[:-2])
    if size < _WORTH_VECTORS:
        factor = serial("cholesky", x.size, [matrix], x.dtype, batch, size).reshape(x.shape)
    else:
        factor = serial("upper_cholesky", x.size, [_transposed(matrix)], x.dtype, batch, size)
        factor = _transposed(factor.reshape(x.shape))
    factor = tril(factor)
    require(diagonal_copy(factor, 0, -2, -1) > 0)  # What a failure leaves is torch's to say.
    return _transposed(factor) if upper else factor, constant(0, torch.int32)


@lowers(aten._linalg_check_errors)
def check_errors(info: Value, *names: Any, **options: Any) -> None:
    require(info.eq(0))


def _solve(
    a: Value, sides: Value, upper: bool, unit: bool = False, is_lower: bool = False
) -> Value:
    """Every case is a lower system, after reversing rows and columns."""
    if upper:
        return flip(_solve(flip(a, [-2, -1]), flip(sides, [-2]), False, unit), [-2])
    if unit:
        a = above_diagonal(a.shape).eq(0).where(1, a)
    *batch, size, count = sides.shape
    a, sizes = a.expand((*batch, size, size)), (a.dtype, math.prod(batch), size, count)
    if count >= _WORTH_VECTORS:
        return serial("substitute_columns", sides.size, [a, sides], *sizes, is_lower).reshape(
            sides.shape
        )
    x = serial("substitute", sides.size, [a, _transposed(sides)], *sizes)
    return _transposed(x.reshape((*batch, count, size)))


def _is_large(a: Value, limit: int) -> bool:
    return not 0 < max(a.size, math.prod(result().layout.shape)) * a.shape[-1] <= limit


def _identity(like: Value) -> Value:
    return above_diagonal(like.shape).eq(0).cast(like.dtype).expand(like.shape)


@lowers(aten.linalg_solve_triangular)
def solve_triangular(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    sides = b.expand(result().layout.shape)
    if _is_large(a, _LARGE_SOLVE):
        return NotImplemented
    if left:
        return _solve(a, sides, upper, unitriangular)
    return _transposed(_solve(_transposed(a), _transposed(sides), not upper, unitriangular))


@lowers(aten.cholesky_solve)
def cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Any:
    lower = _transposed(factor) if upper else factor
    if _is_large(factor, _LARGE_SOLVE):
        return NotImplemented
    return _solve(_transposed(lower), _solve(lower, b.expand(result().layout.shape), False), True)


@lowers(aten.cholesky_inverse)
def cholesky_inverse(factor: Value, upper: bool = False) -> Any:
    if _is_large(factor, _LARGE_SOLVE):
        return NotImplemented
    require(diagonal_copy(factor, 0, -2, -1).ne(0))
    root = _solve(_transposed(factor) if upper else factor, _identity(factor), False, is_lower=True)
    root = root.reshape((math.prod(root.shape[:-2]), *root.shape[-2:]))
    pair = _transposed(root), root
    is_worth_blocks = factor.shape[-1] >= 2 * _WORTH_VECTORS
    inverse = matmul(*pair, is_triangular=True) if is_worth_blocks else product(*pair)
    return _transposed(inverse.reshape(factor.shape))  # It is symmetric, and torch's is by columns.


def _factorise(a: Value) -> tuple[Value, Value]:
    """The packed LU factors, and the pivots, counted from 1. A singular matrix is left to torch."""
    size = a.shape[-1]
    both = serial("lu", a.size // size * (size + 1), [a], a.dtype, a.size // size**2, size)
    both = both.reshape((*a.shape[:-1], size + 1))
    packed, partners = both.slice(a.ndim - 1, 0, size), both.slice(a.ndim - 1, size, 1)
    require(abs(diagonal_copy(packed, 0, -2, -1)) > 0)
    return packed, partners.pick(range(a.ndim - 1)).cast(torch.int32) + 1


def _solve_by_lu(packed: Value, pivots: Value, sides: Value, adjoint: bool = False) -> Value:
    size = packed.shape[-1]
    partners = (pivots.cast(torch.int64) - 1).max(0).min(size - 1)
    order = serial("swapped", pivots.size, [partners], pivots.size // size, size).reshape(
        pivots.shape
    )

    def rows_in(order: Value, x: Value) -> Value:
        x = x.dense()
        first = x.slice(x.ndim - 2, 0, 1).expand(x.shape)
        return gather(first, (order * x.strides[-2]).unsqueeze(-1).expand(x.shape))

    if not adjoint:
        return _solve(packed, _solve(packed, rows_in(order, sides), False, True), True)
    x = _solve(_transposed(packed), _solve(_transposed(packed), sides, False), True, True)
    matches = order.unsqueeze(-2).eq(iota(packed.shape, -2))
    return rows_in(reduce("add", matches.where(iota(packed.shape, -1), 0), [packed.ndim - 1]), x)


@cache
def _factors_the_transpose(op: Any, is_contiguous: bool, *sides: int) -> bool:
    """Some releases of torch save a copy that way, and their derivatives then count on it."""
    a = torch.tensor([[4.0, 1.0], [2.0, 3.0]], device="cpu")
    packed = op(a if is_contiguous else a.mT.contiguous().mT, *(a for _ in sides))
    return bool(next(x for x in reversed(packed) if x.dim() == 2)[0, 1] == 2)


def _factors_as_torch(a: Value, *sides: int) -> tuple[Value, Value, bool]:
    entry = CONTEXT.get().entry
    shape, strides, _ = entry.args[0].layout
    is_contiguous = all(
        n == 1 or x == y for n, x, y in zip(shape, strides, dense_strides(shape), strict=True)
    )
    is_transposed = _factors_the_transpose(entry.op.overloadpacket.default, is_contiguous, *sides)
    return *_factorise(_transposed(a) if is_transposed else a), is_transposed


@lowers(aten.linalg_inv_ex)
def inverse(a: Value, check_errors: bool = False) -> Any:
    if _is_large(a, _LARGE_ELIMINATION):
        return NotImplemented
    return _solve_by_lu(*_factorise(a), _identity(a)), constant(0, torch.int32)


@lowers(aten.linalg_lu_solve)
def lu_solve(
    packed: Value, pivots: Value, b: Value, left: bool = True, adjoint: bool = False
) -> Any:
    sides = b.expand(result().layout.shape)
    if _is_large(packed, _LARGE_ELIMINATION):
        return NotImplemented
    if left:
        return _solve_by_lu(packed, pivots, sides, adjoint)
    return _transposed(_solve_by_lu(packed, pivots, _transposed(sides), not adjoint))


@lowers(aten._linalg_solve_ex)
def solve(a: Value, b: Value, left: bool = True, check_errors: bool = False) -> Any:
    if _is_large(a, _LARGE_ELIMINATION) or not left:
        return NotImplemented
    packed, pivots, is_transposed = _factors_as_torch(a, 1)
    shape, is_vector = result().layout.shape, b.ndim == 1 or b.shape == a.shape[:-1]
    sides = b.expand(shape).unsqueeze(-1) if is_vector else b.expand(shape)
    x = _solve_by_lu(packed, pivots, sides, is_transposed).pick(range(len(shape)))
    return x, packed, pivots, constant(0, torch.int32)


@lowers(aten._linalg_slogdet)
def slogdet(a: Value) -> Any:
    if _is_large(a, _LARGE_ELIMINATION):
        return NotImplemented
    packed, pivots, _ = _factors_as_torch(a)
    diagonal, last = diagonal_copy(packed, 0, -2, -1), [a.ndim - 2]
    is_flipped = (diagonal < 0).ne(pivots.cast(torch.int64).ne(iota(pivots.shape, -1, 1)))
    sign = reduce("mul", 1 - 2 * is_flipped.cast(a.dtype), last)
    return sign, reduce("add", abs(diagonal).map("log"), last), packed, pivots


@lowers(aten._linalg_det)
def det(a: Value) -> Any:
    found = slogdet(a)
    return found if found is NotImplemented else (found[0] * found[1].map("exp"), *found[2:])
