"""Vectorised gamma-family and error functions. All compute in double."""

import math
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from ppl.compiler.llvm.builder import F32, F64, Reg, routine
from ppl.compiler.llvm.elementary import from_c_library, patched, polynomial


@cache
def _bernoulli(n: int) -> Fraction:
    if n == 0:
        return Fraction(1)
    return -sum((math.comb(n + 1, k) * _bernoulli(k) for k in range(n)), Fraction(0)) / (n + 1)


def _series_plan(x: Reg) -> tuple[int, range]:
    """How far to shift an argument up, and the terms of an asymptotic series that then suffice."""
    return (5, range(1, 5)) if x.dtype == F32 else (10, range(1, 9))


@routine
def lgamma(x: Reg) -> Reg:
    shift, terms = _series_plan(x)
    wide = x.cast(F64)
    is_small = wide < shift
    rising = is_small.where(math.prod((wide + k for k in range(1, shift)), start=wide), 1)
    z = is_small.where(wide + shift, wide)
    inverse, log_z = 1 / z, z.log()
    stirling = [float(_bernoulli(2 * k)) / (2 * k * (2 * k - 1)) for k in terms]
    tail = inverse * polynomial(inverse * inverse, stirling) + 0.5 * math.log(2 * math.pi)
    answer = ((z - 0.5) * (log_z - 1) + (tail - 0.5) - rising.log()).cast(x.dtype)
    answer = (x.eq(1) | x.eq(2)).where(0, answer)
    return patched(answer, (x <= 0) | x.eq(math.inf), lambda: from_c_library("lgamma", x))


def _power(x: Reg, exponent: int) -> Reg:
    return math.prod([x] * (exponent - 1), start=x) if exponent else x.like(1)


@routine
def polygamma(x: Reg, order: int) -> Reg:
    shift, terms = _series_plan(x)
    shift += 2 * order
    wide, sign = x.cast(F64), (-1) ** (order + 1)
    positive = (wide > 0).where(wide, 1 - wide)
    is_small = positive < shift
    if order == 0:  # The sum of reciprocals over one denominator.
        numerator, denominator = positive.like(1), positive
        for k in range(1, shift):
            numerator = numerator.fma(positive + k, denominator)
            denominator = denominator * (positive + k)
        skipped = numerator / denominator
    else:
        steps = [_power(1 / (positive + k), order + 1) for k in range(shift)]
        skipped = sum(steps[1:], steps[0]) * math.factorial(order)
    z = is_small.where(positive + shift, positive)
    inverse = 1 / z
    coefficients = [
        float(_bernoulli(2 * k) * math.factorial(2 * k + order - 1) / math.factorial(2 * k))
        for k in terms
    ]
    series = inverse.fma(polynomial(inverse * inverse, coefficients), math.factorial(order) / 2)
    leading = -z.log() if order == 0 else _power(inverse, order) * math.factorial(order - 1)
    answer = sign * (leading + series * _power(inverse, order + 1) + is_small.where(skipped, 0))

    def reflected() -> Reg:
        derivative = Polynomial([0, 1])  # Of cot(pi x), as a polynomial in itself.
        for _ in range(order):
            derivative = derivative.deriv() * Polynomial([1, 0, 1]) * -math.pi
        fraction = wide - wide.map("rint")
        cotangent = 1 / (math.pi * fraction).map("tan")
        value = -sign * answer - math.pi * polynomial(cotangent, list(derivative.coef))
        pole = wide.like(sign * math.inf) if order else wide.eq(0).where(-1 / wide, math.nan)
        return fraction.eq(0).where(pole, value)

    return patched(answer, wide <= 0, reflected).cast(x.dtype)


@cache
def _scaled_erfc_series(degree: int) -> list[float]:
    """Interpolates erfc(x) exp(x^2) (x + 3) in t = (x - 3) / (x + 3), for all x >= 0."""

    def scaled(t: float) -> float:
        x = 3 * (1 + t) / (1 - t)
        if x < 3:
            return math.erfc(x) * math.exp(x * x) * (x + 3)
        fraction = x  # Laplace's continued fraction.
        for k in range(120, 0, -1):
            fraction = x + k / 2 / fraction
        return (x + 3) / fraction / math.sqrt(math.pi)

    return list(Chebyshev.interpolate(np.vectorize(scaled), degree).convert(kind=Polynomial).coef)


def _scaled_erfc(x: Reg, degree: int) -> Reg:
    """erfc(x) exp(x^2), for finite x >= 0."""
    inverse = 1 / (x + 3)
    return polynomial((x - 3) * inverse, _scaled_erfc_series(degree)) * inverse


def _degree(x: Reg) -> int:
    return 12 if x.dtype == F32 else 24


@routine
def erfc(x: Reg) -> Reg:
    size = abs(x.cast(F64)).min(28)
    tail = _scaled_erfc(size, _degree(x)) * (-size * size).exp()
    return (x < 0).where(2 - tail, tail).cast(x.dtype)


def _erf_near_zero(x: Reg) -> Reg:
    taylor = [(-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(_degree(x) // 2 + 1)]
    return x * (2 / math.sqrt(math.pi)) * polynomial(x * x, taylor)


@routine
def erf(x: Reg) -> Reg:
    return (abs(x) < 0.5).where(_erf_near_zero(x), (1 - abs(x).map("erfc")).map("copysign", x))


def _invert_erf(size: Reg, tail: Reg, degree: int) -> Reg:
    """The x >= 0 with erf(x) = size and erfc(x) = tail, by Newton steps on log erfc."""
    is_central = size < 0.5
    log_tail = is_central.where((-size).log1p(), tail.log())
    # Winitzki's approximation, good to 0.2%.
    log_gap = is_central.where((-size * size).log1p(), log_tail + size.log1p())
    centre = 2 / (math.pi * 0.147) + log_gap / 2
    x = ((centre * centre - log_gap / 0.147).sqrt() - centre).max(0).sqrt()
    for _ in range(3):
        scaled = _scaled_erfc(x, degree)
        log_erfc = (x < 0.5).where(-_erf_near_zero(x), scaled - 1)
        log_erfc = (x < 0.5).where(log_erfc.log1p(), scaled.log() - x * x)
        x = x + (log_erfc - log_tail) * scaled * (math.sqrt(math.pi) / 2)
    return (tail > 0).where(x, tail.eq(0).where(math.inf, x.like(math.nan)))


@routine
def erfinv(y: Reg) -> Reg:
    size = abs(y.cast(F64))
    return _invert_erf(size, 1 - size, _degree(y)).cast(y.dtype).map("copysign", y)


@routine
def ndtri(p: Reg) -> Reg:
    wide = p.cast(F64)
    x = _invert_erf(abs(2 * wide - 1), 2 * wide.min(1 - wide), _degree(p)) * math.sqrt(2)
    return x.map("copysign", wide - 0.5).cast(p.dtype)
