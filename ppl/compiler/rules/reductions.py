"""Reductions and scans."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppl.compiler.ir.graph import Value, iota
from ppl.compiler.ir.primitives import reduce, scan
from ppl.compiler.rules.indexing import diagonal_copy
from ppl.compiler.rules.table import aten, axes_of, lowers, pointwise, promote, result

Dims = int | Sequence[int] | None


@pointwise(aten.sum)
def total(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduce("or" if x.dtype == torch.bool else "add", x, axes_of(x, dim), keepdim)


@pointwise(aten.nansum)
def nansum(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return total(x.isnan().where(0, x), dim, keepdim)


@pointwise(aten.prod)
def prod(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return reduce("mul", x, axes_of(x, dim), keepdim)


def _count(x: Value, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dim))


@pointwise(aten.mean)
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: Any = None) -> Value:
    return total(x, dim, keepdim) / _count(x, dim)


@pointwise(aten.var_mean.correction)
def var_mean(
    x: Value, dim: Dims = None, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    x = x.cast(torch.float64)
    deviation = x - mean(x, dim, keepdim=True)
    freedom = max(_count(x, dim) - (1 if correction is None else correction), 0)
    return total(deviation * deviation, dim, keepdim) / freedom, mean(x, dim, keepdim)


@lowers(aten.var.correction)
def var(*args: Any, **kwargs: Any) -> Value:
    return var_mean(*args, **kwargs)[0]


@lowers(aten.std.correction)
def std(*args: Any, **kwargs: Any) -> Value:
    return var(*args, **kwargs).sqrt()


@pointwise(aten.linalg_vector_norm, aten.norm)
def norm(
    x: Value, order: float = 2, dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Value:
    if order == 0:
        return total(x.ne(0).cast(x.dtype), dim, keepdim)
    if math.isinf(order):
        return reduce("max" if order > 0 else "min", abs(x), axes_of(x, dim), keepdim)
    if order == 1:
        return total(abs(x), dim, keepdim)
    if order == 2:
        return total(x * x, dim, keepdim).sqrt()
    return total(abs(x).map("pow", order), dim, keepdim).map("pow", 1 / order)


@pointwise(aten.logsumexp)
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    axes = axes_of(x, dim)
    peak = reduce("max", x, axes, keepdim=True)
    peak = abs(peak).eq(math.inf).where(0, peak)  # An infinite peak would subtract to NaN.
    answer = reduce("add", (x - peak).exp(), axes, keepdim=True).log() + peak
    return answer if keepdim else answer.pick([a for a in range(x.ndim) if a not in axes])


@lowers(aten.count_nonzero)
def count_nonzero(x: Value, dim: Dims = None) -> Value:
    return total(x.ne(0).cast(torch.int64), dim)


@lowers(aten.trace)
def trace(x: Value) -> Value:
    return total(diagonal_copy(x).cast(result().dtype))


def _logical(op: str) -> Callable[..., Value]:
    def rule(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return reduce(op, x.cast(torch.bool), [] if dim == [] else axes_of(x, dim), keepdim)

    return rule


lowers(aten.all, aten._is_all_true)(_logical("and"))
lowers(aten.any, aten._is_any_true)(_logical("or"))


@lowers(aten.equal)
def equal(a: Value, b: Value) -> Any:
    if a.shape != b.shape:
        return NotImplemented
    a, b = promote(a, b)
    return reduce("and", a.eq(b), range(a.ndim))


def _register_extremum(op: str) -> None:
    def value(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
        return reduce(op, x, axes_of(x, dim), keepdim)

    def position(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
        found = x.eq(value(x, dim, keepdim=True)) | x.isnan()
        places = iota(x.shape, dim if x.ndim else None)
        return reduce("min", found.where(places, x.size), axes_of(x, dim), keepdim)

    lowers(getattr(aten, f"a{op}"), getattr(aten, op).default)(value)
    lowers(getattr(aten, f"arg{op}"))(position)
    lowers(getattr(aten, op).dim)(lambda *args: (value(*args), position(*args)))


_register_extremum("max")
_register_extremum("min")


@lowers(aten.aminmax)
def aminmax(x: Value, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    return [reduce(op, x, axes_of(x, dim), keepdim) for op in ("min", "max")]


def _running(op: str) -> Callable[..., Value]:
    def rule(x: Value, dim: int, dtype: Any = None) -> Any:
        if x.dtype == torch.bool:
            return NotImplemented
        return scan(op, x.cast(torch.float64) if x.dtype.is_floating_point else x, dim)

    return rule


pointwise(aten.cumsum)(_running("add"))
pointwise(aten.cumprod)(_running("mul"))
pointwise(aten.logcumsumexp, aten._logcumsumexp)(_running("logaddexp"))
