"""Vectorised exponentials and logarithms, right at infinities, NaN and subnormal numbers."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ppl.compiler.llvm.builder import F32, F64, I64, ROUTINES, Reg, Var, routine

# ln 2 in two parts, the first short enough to multiply by an exponent exactly.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.4286068203094173e-06
# The same for pi.
_PI_HIGH = round(math.pi * 2**29) / 2**29
_PI_LOW = math.pi - _PI_HIGH + math.sin(math.pi)


class _Format(NamedTuple):
    integer: torch.dtype
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int


_FORMATS = {F32: _Format(torch.int32, 23, 127, 7, 4), F64: _Format(I64, 52, 1023, 13, 10)}


def polynomial(x: Reg, coefficients: Sequence[float]) -> Reg:
    """Horner's rule, with the constant term first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def per_lane(function: Callable[..., Reg], *args: Reg) -> Reg:
    """Applies a function of scalars, whose result has the first one's dtype, lane by lane."""
    if args[0].width == 1:
        return function(*args)
    result = Var(args[0])
    with args[0].function.count(0, args[0].width, result) as lane:
        result.value = result.value.with_lane(lane, function(*(arg.lane(lane) for arg in args)))
    return result.value


def from_c_library(name: str, *args: Reg) -> Reg:
    """A function of math.h."""
    symbol = name + "f" * (args[0].dtype == F32)
    return per_lane(lambda *xs: xs[0].function.call(symbol, xs, xs[0].dtype, 1), *args)


def patched(fast: Reg, unusual: Reg, slow: Callable[[], Reg]) -> Reg:
    """``fast``, with ``slow()`` in the ``unusual`` lanes. It runs only if there are any."""
    result = Var(fast)
    with fast.function.when(unusual.any(), result):
        result.value = unusual.where(slow(), fast)
    return result.value


def _register_c_function(name: str) -> None:
    ROUTINES[name] = lambda *args: from_c_library(name, *args)


for _name in [
    *("tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh"),
    *("atanh", "nextafter", "exp2", "log2", "log10", "pow"),
]:
    _register_c_function(_name)


@routine
def hypot(a: Reg, b: Reg) -> Reg:
    """In double precision, because Windows has no ``hypotf``."""
    return from_c_library("hypot", a.cast(F64), b.cast(F64)).cast(a.dtype)


def _split_exponential(x: Reg) -> tuple[Reg, Reg, Reg]:
    """q, a and b with exp(x) = (1 + q) a b. Two powers of two reach subnormals and infinity."""
    layout = _FORMATS[x.dtype]
    limit = (layout.bias + layout.fraction_bits + 2) * math.log(2)
    x = (x > limit).where(limit, x)
    x = (x < -limit).where(-limit, x)
    # Adding this leaves the nearest integer in the low bits, offset to be positive.
    magic = 2.0**layout.fraction_bits + 2 * layout.bias
    shifted = x.fma(1 / math.log(2), magic)
    n = shifted - magic
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    terms = [1 / math.factorial(k) for k in range(2, layout.exp_terms + 1)]
    q = (r * r).fma(polynomial(r, terms), r)
    both = shifted.bitcast(layout.integer)
    half = both >> 1
    a, b = ((part << layout.fraction_bits).bitcast(x.dtype) for part in (half, both - half))
    return q, a, b


@routine
def exp(x: Reg) -> Reg:
    q, a, b = _split_exponential(x)
    return q.fma(a, a) * b


@routine
def expm1(x: Reg) -> Reg:
    q, a, b = _split_exponential(x)
    scale = a * b
    return (x > 40).where(q.fma(a, a) * b, q.fma(scale, scale - 1)).map("copysign", x)


def _log_of_normal(x: Reg, extra_exponent: Reg | None = None) -> Reg:
    """log(2^e m) = e log 2 + 2 atanh((m - 1) / (m + 1)), for m within a factor sqrt 2 of 1."""
    layout = _FORMATS[x.dtype]
    one, low = (x.like(edge).bitcast(layout.integer) for edge in (1.0, math.sqrt(0.5)))
    bits = x.bitcast(layout.integer) + (one - low)
    exponent = (bits >> layout.fraction_bits).cast(torch.int32).cast(x.dtype) - layout.bias
    if extra_exponent is not None:
        exponent = exponent + extra_exponent
    f = ((bits & (2**layout.fraction_bits - 1)) + low).bitcast(x.dtype) - 1
    s = f / (f + 2)
    square = s * s
    series = polynomial(square, [2 / (2 * k + 3) for k in range(layout.log_terms)])
    small = s.fma(square.fma(series, -f), exponent * _LN2_LOW)
    return exponent.fma(_LN2_HIGH, small + f)


def _with_log_limits(x: Reg, answer: Reg) -> Reg:
    answer = (x < math.inf).where(answer, x)
    return (x <= 0).where(x.eq(0).where(-math.inf, x.like(math.nan)), answer)


@routine
def log(x: Reg) -> Reg:
    subnormal = x < torch.finfo(x.dtype).tiny
    scaled = subnormal.where(x * 2.0**64, x)
    return _with_log_limits(x, _log_of_normal(scaled, subnormal.where(-64, x.like(0))))


@routine
def log1p(x: Reg) -> Reg:
    rounded = x + 1
    lost = x - (rounded - 1)
    return _with_log_limits(rounded, _log_of_normal(rounded) + lost / rounded)


@routine
def log1p_of_fraction(x: Reg) -> Reg:
    """For x from 0 to 1, where the series of 2 atanh(x / (x + 2)) needs no reduction."""
    ratio = x / x.fma(0.5, 1)
    square, terms = ratio * ratio, range(1, 8 if x.dtype == F32 else 16)
    return (ratio * square).fma(polynomial(square, [4.0**-k / (2 * k + 1) for k in terms]), ratio)


@routine
def logaddexp(a: Reg, b: Reg) -> Reg:
    gap = a.eq(b).where(0, abs(a - b))  # Two equal infinities would subtract to NaN.
    return a.max(b) + log1p_of_fraction((-gap).exp())


@routine
def tanh(x: Reg) -> Reg:
    grown = (2 * abs(x).min(20)).map("expm1")
    return (grown / (grown + 2)).map("copysign", x)


def _sine(name: str, x: Reg, quarter_turns: int) -> Reg:
    """In float32, by a series in double around the nearest zero. The C library does the rest."""
    if x.dtype != F32:
        return from_c_library(name, x)
    wide, phase = x.cast(F64), quarter_turns / 2
    half_turns = wide.fma(1 / math.pi, phase).map("rint")
    angle = (half_turns - phase).fma(-_PI_LOW, (half_turns - phase).fma(-_PI_HIGH, wide))
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    sine = angle * polynomial(angle * angle, series)
    is_odd = (half_turns * 0.5).map("floor").ne(half_turns * 0.5)
    answer = x.eq(0).where(x if name == "sin" else 1, is_odd.where(-sine, sine).cast(F32))
    return patched(answer, ~(abs(x) < 1e6), lambda: from_c_library(name, x))


@routine
def sin(x: Reg) -> Reg:
    return _sine("sin", x, 0)


@routine
def cos(x: Reg) -> Reg:
    return _sine("cos", x, 1)
