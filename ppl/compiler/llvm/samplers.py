"""Random numbers, and the derivatives of draws with respect to their parameters."""

import math
from collections.abc import Callable

import torch

from ppl.compiler.llvm.builder import F32, F64, Reg, Var, routine
from ppl.compiler.llvm.elementary import patched, per_lane, polynomial

GOLDEN = 0x9E3779B97F4A7C15
# A rejection sampler needs this many tries only if its parameters are NaN.
_MAX_TRIES = 200
_MAX_TERMS = 20_000


@routine
def random_bits(key: Reg, counter: Reg) -> Reg:
    """Word ``counter`` of the SplitMix64 stream that starts at ``key``."""
    z = key + (counter + 1) * GOLDEN
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@routine
def uniform(bits: Reg, dtype: torch.dtype = F64) -> Reg:
    """The middle of one of 2^23 or 2^52 equal cells of (0, 1)."""
    if dtype == F32:
        return (((bits >> 41).cast(torch.int32) | 0x3F800000).bitcast(F32)) - (1 - 2.0**-24)
    return ((bits >> 12) | 0x3FF0000000000000).bitcast(F64) - (1 - 2.0**-53)


@routine
def normal(bits: Reg, dtype: torch.dtype = F64) -> Reg:
    """Box and Muller's transform. Half a turn of the sine has the law of a whole one."""
    if dtype == F32:
        # The radius takes 31 bits, so that the tails reach 6.6 deviations.
        tail = (bits.cast(torch.int32) >> 1).cast(F32).fma(2.0**-31, 2.0**-32)
    else:
        tail = uniform(bits.map("random_bits", 0))
    angle = (uniform(bits, dtype) - 0.5) * math.pi
    taylor = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6 if dtype == F32 else 11)]
    return (-2 * tail.log()).sqrt() * angle * polynomial(angle * angle, taylor)


@routine
def gamma(concentration: Reg, seed: Reg) -> Reg:
    """Marsaglia and Tsang (2000), with a boost for concentrations below 1."""
    function, is_small = seed.function, concentration < 1
    d = is_small.where(concentration + 1, concentration) - 1 / 3
    c = 1 / (9 * d).sqrt()
    draw, pending, tries = Var(d), Var(d < math.inf), Var(function.constant(0))
    with function.repeat(draw, pending, tries) as again:
        tries.value = tries.value + 2
        z = function.run("normal", [seed.map("random_bits", tries.value)])
        root = c.fma(z, 1)
        cube = root * root * root
        bound = 0.5 * z * z + d * (1 - cube + cube.log())
        accepted = uniform(seed.map("random_bits", tries.value + 1)).log() < bound
        draw.value = (pending.value & accepted).where(d * cube, draw.value)
        pending.value = pending.value & ~accepted
        again.value = pending.value.any() & (tries.value < _MAX_TRIES)
    sample = draw.value
    return patched(sample, is_small, lambda: sample * (uniform(seed).log() / concentration).exp())


def _digamma(x: Reg) -> Reg:
    return x.function.run("polygamma", [x], 0)


@routine
def gamma_grad(a: Reg, x: Reg) -> Reg:
    """dx/da at a fixed quantile, from the power series of the incomplete gamma function."""
    function = a.function
    # Here the series is long, or cancels, and the leading terms of Temme's expansion hold.
    is_far = (a > 2000) | (x > a + 6 * a.sqrt() + 20)
    excess = (x - a) / a
    asymptote = excess.eq(0).where(1, (1 + excess) * excess.log1p() / excess) + 1 / (6 * a)
    term, weight = Var(is_far.where(0, a.like(1))), Var(x.log() - _digamma(a + 1))
    total, k = Var(term.value * weight.value), Var(function.constant(0, F64))
    with function.repeat(term, weight, total, k) as again:
        k.value = k.value + 1
        inverse = 1 / (a + k.value)
        term.value, weight.value = term.value * x * inverse, weight.value - inverse
        total.value = term.value.fma(weight.value, total.value)
        again.value = (term.value > 1e-11).any() & (k.value < _MAX_TERMS)
    return is_far.where(asymptote, x.eq(0).where(0, -x / a * total.value))


@routine
def beta_grad(x: Reg, a: Reg, b: Reg) -> Reg:
    """dx/da at a fixed quantile of Beta(a, b), over 1 - x.

    This differentiates the continued fraction of the incomplete beta function, on the side of
    the mean where it converges quickly.
    """
    function, total = x.function, a + b
    swap = x > (a + 1) / (total + 2)
    y, p, q = swap.where(1 - x, x), swap.where(b, a), swap.where(a, b)
    dq = swap.cast(F64)
    dp = 1 - dq
    # Two successive numerators and denominators, and their derivatives, scaled so the last
    # denominator is 1.
    state = [Var(x.like(start)) for start in (0, 0, 1, 0, 1, 0, 0)]
    m = Var(function.constant(0, F64))
    with function.repeat(m, *state) as again:
        top0, dtop0, top1, dtop1, low0, dlow0, dlow1 = (variable.value for variable in state)
        previous, n = dtop1 - top1 * dlow1, m.value
        u, v, w = (1 / (p + (2 * n + k)) for k in range(3))
        odd = -(p + n) * (total + n) * y * u * v
        d_odd = odd * (1 / (total + n) + dp * (1 / (p + n) - u - v))
        share = (n + 1) * y * v * w
        even = share * (q - n - 1)
        d_even = share * dq - even * dp * (v + w)
        for c, dc in ((odd, d_odd), (even, d_even)):
            scale = 1 / (1 + c * low0)
            top, dtop = top1 + c * top0, dtop1 + c * dtop0 + dc * top0
            dlow = dlow1 + c * dlow0 + dc * low0
            top0, dtop0, low0, dlow0 = top1 * scale, dtop1 * scale, scale, dlow1 * scale
            top1, dtop1, dlow1 = top * scale, dtop * scale, dlow * scale
        for variable, value in zip(
            state, (top0, dtop0, top1, dtop1, low0, dlow0, dlow1), strict=True
        ):
            variable.value = value
        m.value = n + 1
        slope = dtop1 - top1 * dlow1
        moving = abs(slope - previous) > 1e-9 * abs(slope)
        again.value = moving.any() & (m.value < _MAX_TERMS)
    log_front = x.log() - _digamma(a + dp) + _digamma(total)
    return x.eq(0).where(0, (2 * dq - 1) * x / p * (top1 * log_front + slope))


def _uniforms(seed: Reg, tries: Var) -> tuple[Reg, Reg]:
    tries.value = tries.value + 2
    first, second = (uniform(seed.map("random_bits", tries.value + k)) for k in range(2))
    return first, second


def _invert_counts(seed: Reg, first: Reg, ratio: tuple[Reg, Reg]) -> Reg:
    """Walks up a law with P(0) = first and P(k) / P(k - 1) = ratio[0] / k - ratio[1]."""
    k, mass, left = Var(first.like(-1)), Var(first), Var(uniform(seed))
    with seed.function.repeat(k, mass, left) as again:
        k.value, left.value = k.value + 1, left.value - mass.value
        mass.value = mass.value * (ratio[0] / (k.value + 1) - ratio[1])
        again.value = (left.value > 0) & (mass.value > 0)
    return k.value


def _transformed_rejection(
    seed: Reg, a: Reg, b: Reg, centre: Reg, log_scale: Reg, log_mass: Callable[[Reg], Reg]
) -> Reg:
    """Hörmann's (1993) sampler for counts, with a hat function given by ``a`` and ``b``."""
    function = seed.function
    tries = Var(function.constant(0))
    with function.repeat(tries) as again:
        u, v = _uniforms(seed, tries)
        edge = 0.5 - abs(u - 0.5)
        k = ((2 * a / edge + b) * (u - 0.5) + centre).map("floor")
        height = (v / (a / (edge * edge) + b)).log() + log_scale
        again.value = ~((k >= 0) & (height <= log_mass(k))) & (tries.value < _MAX_TRIES)
    return k


def _log_factorial(k: Reg) -> Reg:
    return (k + 1).map("lgamma")


def _poisson_scalar(rate: Reg, seed: Reg) -> Reg:
    def by_rejection() -> Reg:
        b, log_rate = 0.931 + 2.53 * rate.sqrt(), rate.log()
        log_scale = (1.1239 + 1.1328 / (b - 3.4)).log()
        return _transformed_rejection(
            seed,
            -0.059 + 0.02483 * b,
            b,
            rate + 0.43,
            log_scale,
            lambda k: k * log_rate - rate - _log_factorial(k),
        )

    small = (rate < 10).where(rate, 0)
    return patched(
        _invert_counts(seed, (-small).exp(), (small, small.like(0))), rate >= 10, by_rejection
    )


@routine
def poisson(rate: Reg, seed: Reg) -> Reg:
    return per_lane(_poisson_scalar, rate, seed)


def _binomial_scalar(count: Reg, chance: Reg, seed: Reg) -> Reg:
    p = chance.min(1 - chance).max(0)
    odds, is_large = p / (1 - p), count * p >= 10

    def by_rejection() -> Reg:
        spread, mode, log_odds = (
            (count * p * (1 - p)).sqrt(),
            ((count + 1) * p).map("floor"),
            odds.log(),
        )
        b = 1.15 + 2.53 * spread

        def log_weight(k: Reg) -> Reg:
            inside = k * log_odds - _log_factorial(k) - _log_factorial((count - k).max(0))
            return (k <= count).where(inside, -math.inf)

        log_scale = ((2.83 + 5.1 / b) * spread).log() + log_weight(mode)
        a = -0.0873 + 0.0248 * b + 0.01 * p
        return _transformed_rejection(seed, a, b, count * p + 0.5, log_scale, log_weight)

    few = is_large.where(0, count)
    small = _invert_counts(seed, (few * (-p).log1p()).exp(), ((few + 1) * odds, odds)).min(count)
    rarer = patched(small, is_large, by_rejection)
    return chance.isnan().where(chance, (chance > 0.5).where(count - rarer, rarer))


@routine
def binomial(count: Reg, chance: Reg, seed: Reg) -> Reg:
    return per_lane(_binomial_scalar, count, chance, seed)
