"""Arithmetic, comparisons and special functions."""

import math
from collections.abc import Callable
from typing import Any

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, constant, elementwise, require
from ppl.compiler.ir.primitives import add_sparse
from ppl.compiler.rules.table import as_value, aten, lowers, pointwise, promote, result

Operand = Value | Number


def _primitive(op: str) -> Callable[..., Value]:
    return lambda x, *others: x.map(op, *others)


def _rounding(op: str) -> Callable[[Value], Value]:
    return lambda x: x.map(op) if x.dtype.is_floating_point else x


def _comparison(op: str, swap: bool) -> Callable[[Value, Operand], Value]:
    return lambda a, b: elementwise(op, *promote(a, b)[:: -1 if swap else 1])


def _logical(op: str) -> Callable[..., Value]:
    return lambda *operands: elementwise(op, *(x.cast(torch.bool) for x in operands))


for _name in [
    *("neg", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "lgamma", "erf", "erfc"),
    *("erfinv", "sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh"),
    *("acosh", "atanh", "hypot", "nextafter", "copysign", "exp2", "log2", "log10"),
]:
    pointwise(getattr(aten, _name))(_primitive(_name))
for _name in ("floor", "ceil", "trunc"):
    pointwise(getattr(aten, _name))(_rounding(_name))
for _name in ("and", "or", "xor", "not"):
    pointwise(getattr(aten, f"bitwise_{_name}"))(_primitive(_name))
    lowers(getattr(aten, f"logical_{_name}"))(_logical(_name))
for _name, _op in {"eq": "eq", "ne": "ne", "lt": "lt", "le": "le", "gt": "lt", "ge": "le"}.items():
    lowers(getattr(aten, _name))(_comparison(_op, swap=_name != _op))
pointwise(aten.round.default)(_rounding("rint"))
pointwise(aten.maximum, aten.clamp_min)(_primitive("max"))
pointwise(aten.minimum, aten.clamp_max)(_primitive("min"))


@pointwise(aten.add)
def add(a: Value, b: Operand, alpha: Number = 1) -> Value:
    if a.dtype == torch.bool:
        return a | (as_value(b, a.dtype) & alpha)
    b = as_value(b, a.dtype) * alpha
    for pair in ((a, b), (b, a)):
        if (total := add_sparse(*pair)) is not None:
            return total
    return a + b


@pointwise(aten.sub)
def sub(a: Value, b: Operand, alpha: Number = 1) -> Value:
    return a - as_value(b, a.dtype) * alpha


@pointwise(aten.rsub)
def rsub(a: Value, b: Operand, alpha: Number = 1) -> Value:
    return b - a * alpha


@pointwise(aten.mul)
def mul(a: Value, b: Operand) -> Value:
    return a & b if a.dtype == torch.bool else a * b


@pointwise(aten.div)
def div(a: Value, b: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode == "floor":
        return floor_divide(a, b)
    if a.dtype.is_floating_point:
        return (a / b).map("trunc") if rounding_mode else a / b
    return a / _divisor(a, b)


def _divisor(a: Value, b: Operand) -> Value:
    b = as_value(b, a.dtype)
    if not a.dtype.is_floating_point and a.size:
        require(b.ne(0))
    return b


@pointwise(aten.fmod)
def fmod(a: Value, b: Operand) -> Value:
    return a.map("fmod", _divisor(a, b))


def _crosses_zero(rest: Value, b: Operand) -> Value:
    return rest.ne(0) & (rest < 0).ne(as_value(b, rest.dtype) < 0)


@pointwise(aten.remainder)
def remainder(a: Value, b: Operand) -> Value:
    rest = fmod(a, b)
    return _crosses_zero(rest, b).where(rest + b, rest)


@pointwise(aten.floor_divide)
def floor_divide(a: Value, b: Operand) -> Value:
    rest = fmod(a, b)
    quotient = (a - rest) / b - _crosses_zero(rest, b).cast(a.dtype)
    if not a.dtype.is_floating_point:
        return quotient
    return as_value(b, a.dtype).eq(0).where(a / b, quotient.map("rint"))


@pointwise(aten.reciprocal)
def reciprocal(x: Value) -> Value:
    return 1 / x


@pointwise(aten.rsqrt)
def rsqrt(x: Value) -> Value:
    return 1 / x.sqrt()


@pointwise(aten.pow)
def power(base: Value, exponent: Operand) -> Any:
    if not isinstance(exponent, Value):
        if exponent in (0, 1, 2, 3, 4):
            return math.prod([base] * int(exponent), start=constant(1, base.dtype))
        if exponent in (-0.5, -1, -2, -3):
            return 1 / power(base, -exponent)
        if exponent == 0.5:
            return base.sqrt()
    return base.map("pow", exponent) if base.dtype.is_floating_point else NotImplemented


@pointwise(aten.addcmul)
def addcmul(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    return x + a * value * b


@pointwise(aten.addcdiv)
def addcdiv(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    return x + a * value / b


@pointwise(aten.lerp)
def lerp(start: Value, end: Value, weight: Operand) -> Value:
    weight, gap = as_value(weight, start.dtype), end - start
    near_start = abs(weight) < 0.5
    return near_start.where(start, end) + near_start.where(weight, weight - 1) * gap


@pointwise(aten.sign, aten.sgn)
def sign(x: Value) -> Value:
    return x if x.dtype == torch.bool else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


@pointwise(aten.frac)
def frac(x: Value) -> Value:
    return x - x.map("trunc")


@pointwise(aten.clamp)
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


@pointwise(aten.fmax)
def fmax(a: Value, b: Value) -> Value:
    return ((a > b) | b.isnan()).where(a, b)


@pointwise(aten.fmin)
def fmin(a: Value, b: Value) -> Value:
    return ((a < b) | b.isnan()).where(a, b)


@lowers(aten.where.self, aten.where.self_out)
def where(condition: Value, a: Operand, b: Operand) -> Value:
    dtype = result().dtype
    return condition.cast(torch.bool).where(as_value(a, dtype), as_value(b, dtype))


@lowers(aten.masked_fill)
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, value, x)


@lowers(aten.isnan)
def isnan(x: Value) -> Value:
    return x.isnan()


@lowers(aten.isinf)
def isinf(x: Value) -> Value:
    return isposinf(abs(x)) if x.dtype.is_floating_point else isposinf(x)


@lowers(aten.isposinf)
def isposinf(x: Value) -> Value:
    return x.eq(math.inf) if x.dtype.is_floating_point else constant(False, torch.bool)


@lowers(aten.isneginf)
def isneginf(x: Value) -> Value:
    return isposinf(-x) if x.dtype.is_floating_point else isposinf(x)


@lowers(aten.signbit)
def signbit(x: Value) -> Value:
    return (x.apply("copysign", 1, x) if x.dtype.is_floating_point else x) < 0


@lowers(aten.nan_to_num)
def nan_to_num(
    x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if not x.dtype.is_floating_point:
        return x
    largest = torch.finfo(x.dtype).max
    clean = x.eq(math.inf).where(largest if posinf is None else posinf, x)
    clean = x.eq(-math.inf).where(-largest if neginf is None else neginf, clean)
    return x.isnan().where(nan or 0.0, clean)


@pointwise(aten.digamma)
def digamma(x: Value) -> Value:
    return polygamma(0, x)


@lowers(aten.polygamma.default, aten.polygamma.out)
def polygamma(order: int, x: Value) -> Value:
    return elementwise("polygamma", x.cast(result().dtype), detail=order)


@pointwise(aten.mvlgamma)
def mvlgamma(x: Value, p: int) -> Value:
    start = constant(p * (p - 1) / 4 * math.log(math.pi), x.dtype)
    return sum(((x - j / 2).map("lgamma") for j in range(p)), start)


@pointwise(aten.special_ndtri)
def ndtri(p: Value) -> Value:
    return p.map("ndtri")


@pointwise(aten.special_log_ndtr)
def log_ndtr(x: Value) -> Value:
    z = x.cast(torch.float64)
    tail, u = (abs(z) * math.sqrt(0.5)).map("erfc") / 2, 1 / (z * z)
    series = (u * (-1 + u * (3 + u * (-15 + u * (105 - 945 * u))))).map("log1p")
    far = series - z * z / 2 - (z * -math.sqrt(2 * math.pi)).map("log")
    return (z < -35).where(far, (z < 0).where(tail.map("log"), (-tail).map("log1p"))).cast(x.dtype)


@pointwise(aten.logaddexp)
def logaddexp(a: Value, b: Value) -> Value:
    return a.map("logaddexp", b)


@pointwise(aten.xlogy)
def xlogy(x: Value, y: Operand) -> Value:
    y = as_value(y, x.dtype)
    return (x.eq(0) & ~y.isnan()).where(0, x * y.log())


@pointwise(aten.special_xlog1py)
def xlog1py(x: Value, y: Operand) -> Value:
    y = as_value(y, x.dtype)
    return (x.eq(0) & ~y.isnan()).where(0, x * y.log1p())


@pointwise(aten.special_entr)
def entr(x: Value) -> Value:
    return (x < 0).where(-math.inf, -xlogy(x, x))


@pointwise(aten.logit)
def logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None and eps >= 0:
        x = (x < eps).where(eps, (x > 1 - eps).where(1 - eps, x))
    return (x / (1 - x)).log()


@pointwise(aten.logit_backward)
def logit_backward(grad: Value, x: Value, eps: float | None = None) -> Value:
    low, outside = (0, math.nan) if eps is None or eps < 0 else (eps, 0)
    return ((x < low) | (x > 1 - low)).where(outside, grad / (x * (1 - x)))
