"""Samplers, as functions of counter-based random bits."""

import math
from typing import Any

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, elementwise, iota, require
from ppl.compiler.ir.layout import Shape
from ppl.compiler.ir.primitives import reduce, scan, serial
from ppl.compiler.rules.table import CONTEXT, as_value, aten, lowers, pointwise, result
from ppl.ops.sampling import BETA_SLOPE, SAMPLE_INDICES

# Comparing every draw with every category is quadratic; torch searches.
_LARGE_TABLE = 2**20


def _bits(shape: Shape | None = None) -> Value:
    return CONTEXT.get().random_bits(result().layout.shape if shape is None else shape)


def _uniform(dtype: torch.dtype = torch.float64, shape: Shape | None = None) -> Value:
    """Uniform on the open interval (0, 1)."""
    return elementwise("uniform", _bits(shape), dtype=dtype)


@lowers(aten.rand, aten.rand_like)
def rand(*args: Any, **options: Any) -> Value:
    return _uniform(result().dtype)


@lowers(aten.uniform)
def uniform(x: Value, low: float = 0, high: float = 1, generator: None = None) -> Value:
    draw = rand() * (high - low) + low
    return draw.eq(high).where(low, draw)  # Rounding must not reach the excluded end.


@lowers(aten.randn, aten.randn_like)
def randn(*args: Any, **options: Any) -> Value:
    return elementwise("normal", _bits(), dtype=result().dtype)


def _scaled_normal(mean: Value | Number, std: Value | Number) -> Value:
    noise = randn()
    if isinstance(std, Value):
        require(std >= 0)
    noise = noise * as_value(std, noise.dtype)
    return noise + as_value(mean, noise.dtype) if isinstance(mean, Value) or mean else noise


@lowers(aten.normal)
def normal(mean: Value | Number, std: Value | Number = 1, *size: Any, **options: Any) -> Value:
    return _scaled_normal(mean, std)


@lowers(aten.normal_)
def fill_normal(x: Value, mean: float = 0, std: float = 1, generator: None = None) -> Value:
    return _scaled_normal(mean, std)


@lowers(aten.log_normal)
def log_normal(x: Value, mean: float = 1, std: float = 2, generator: None = None) -> Value:
    return _scaled_normal(mean, std).exp()


@lowers(aten.exponential)
def exponential(x: Value, rate: float = 1, generator: None = None) -> Value:
    return _uniform().log() * (-1 / rate)


@lowers(aten.cauchy)
def cauchy(x: Value, median: float = 0, scale: float = 1, generator: None = None) -> Value:
    return median + scale * (math.pi * (_uniform() - 0.5)).map("tan")


@lowers(aten.geometric)
def geometric(x: Value, p: float, generator: None = None) -> Value:
    return (_uniform().log() / math.log1p(-p)).map("ceil")


@lowers(aten.bernoulli)
def bernoulli(x: Value, p: Value | float | None = None, generator: None = None) -> Value:
    chance = as_value(x if p is None else p, torch.float64)
    require((chance >= 0) & (chance <= 1))
    return _uniform() < chance


@lowers(aten.bernoulli_)
def fill_bernoulli(x: Value, p: Value | float = 0.5, generator: None = None) -> Value:
    return bernoulli(x, p)


@lowers(aten.randint, aten.randint_like.default, aten.randint_like.low_dtype)
def randint(*args: Any, **options: Any) -> Any:
    low, high = (0, *(arg for arg in args if isinstance(arg, int)))[-2:]
    if high - low > 2**40:  # The remainder of 63 bits would be measurably uneven.
        return NotImplemented
    return (_bits() >> 1).map("fmod", high - low) + low


@lowers(aten.multinomial)
def multinomial(weights: Value, draws: int, replacement: bool = False, **options: Any) -> Any:
    if draws > 1 and (not replacement or weights.size * draws > _LARGE_TABLE):
        return NotImplemented
    running = scan("add", weights.cast(torch.float64), -1)
    total = running.slice(-1, weights.shape[-1] - 1, 1)
    require(weights >= 0)
    require((total > 0) & (total < math.inf))
    passed = running.unsqueeze(-2) < (_uniform() * total).unsqueeze(-1)
    return reduce("add", passed.cast(torch.int64), [weights.ndim])


def _gamma(concentration: Value) -> Value:
    wide = concentration.cast(torch.float64)
    return elementwise("gamma", wide, _bits(), dtype=torch.float64)


@lowers(aten._standard_gamma)
def standard_gamma(concentration: Value, generator: None = None) -> Value:
    return _gamma(concentration).max(torch.finfo(concentration.dtype).tiny)


@lowers(aten._sample_dirichlet)
def dirichlet(concentration: Value, generator: None = None) -> Value:
    parts = _gamma(concentration).max(torch.finfo(torch.float64).tiny)
    shares = parts / reduce("add", parts, [parts.ndim - 1], keepdim=True)
    limits = torch.finfo(concentration.dtype)
    return shares.max(limits.tiny).min(1 - limits.eps / 2)


@pointwise(aten._standard_gamma_grad)
def gamma_grad(concentration: Value, draw: Value) -> Value:
    return concentration.cast(torch.float64).map("gamma_grad", draw.cast(torch.float64))


@pointwise(aten._dirichlet_grad)
def dirichlet_grad(draw: Value, concentration: Value, total: Value) -> Value:
    x, a, both = (value.cast(torch.float64) for value in (draw, concentration, total))
    return x.map("beta_grad", a, both - a)


@lowers(BETA_SLOPE)
def beta_slope(draw: Value, a: Value, b: Value) -> Value:
    return draw.cast(torch.float64).map("beta_grad", a, b).cast(draw.dtype)


@lowers(aten.poisson)
def poisson(rate: Value, generator: None = None) -> Value:
    require(rate >= 0)
    return elementwise("poisson", rate.cast(torch.float64), _bits(), dtype=torch.float64)


@lowers(aten.binomial)
def binomial(count: Value, p: Value, generator: None = None) -> Value:
    wide = (value.cast(torch.float64) for value in (count, p))
    return elementwise("binomial", *wide, _bits(), dtype=torch.float64)


@lowers(SAMPLE_INDICES)
def sample_indices(size: int, count: int) -> Value:
    # Step i of a Fisher-Yates shuffle swaps position i with one of those not yet fixed.
    fixed = iota((count,))
    partners = fixed + (_uniform() * (size - fixed).cast(torch.float64)).cast(torch.int64)
    partners = partners.min(size - 1)
    # The rest of the node is a hash table of the positions swapped so far.
    slots = 1 << (4 * count).bit_length()
    return serial("shuffle", count + 2 * slots, [partners], count, slots).slice(0, 0, count)


@lowers(aten.randperm)
def randperm(size: int, **options: Any) -> Value:
    return sample_indices(size, size)
