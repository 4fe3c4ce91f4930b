"""The mass in a tail of a log-concave density, by one fixed rule.

Unlike a series or a continued fraction, the rule has no loop whose length depends on the numbers.
So it compiles, runs under ``vmap`` and has derivatives of every order. All arguments are float64.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

_NODES = 24
_DEPTH = 28.0  # The integral ends where the log of the integrand has fallen by this much.
_CROWDING = 1.5  # How strongly the nodes gather at the start, where the integrand is largest.
_BLOCK = 2**20  # The most terms that are held at once.


@cache
def _crowded_rule() -> tuple[list[float], list[float]]:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    nodes, weights = (nodes + 1) / 2, weights / 2
    grown, total = np.expm1(_CROWDING * nodes), math.expm1(_CROWDING)
    return (grown / total).tolist(), (weights * _CROWDING * (grown + 1) / total).tolist()


def falling_integral(
    log_height: Callable[[Tensor], Tensor],
    slope: Tensor,
    curvature: Tensor,
    factor: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """The integral of ``exp(log_height(s))``, times any ``factor(s)``, over all positive ``s``.

    ``log_height`` is concave and starts from 0. ``slope`` and ``curvature`` are roughly the sizes
    of its first two derivatives there, and have the shape of the result.
    """
    with torch.no_grad():
        slope = slope.clamp(min=0)
        root = (slope.clamp(max=1e150).square() + 2 * _DEPTH * curvature).sqrt()
        reach = 2 * _DEPTH / (slope + root.maximum(slope))
        if factor is not None:  # It may start on a plateau before a cliff, which needs bisection.
            for step in range(8):
                is_short = -log_height(reach) < _DEPTH
                reach = reach * ((2 * is_short.to(reach.dtype) - 1) * 4 / 2**step).exp()
        for _ in range(2):  # Each step takes the fall for a power of the distance.
            fall = -log_height(reach)
            power = (-log_height(reach * math.exp(-0.1)) / fall).log() / -0.1
            reach = reach * ((_DEPTH / fall).log() / power.clamp(min=1)).nan_to_num(0, 0, 0).exp()
    rule = reach.new_tensor(_crowded_rule()).reshape(2, -1, *[1] * reach.dim())
    size = torch.func.debug_unwrap(reach).numel()  # Under vmap, that of all the draws.
    total: Tensor | float = 0.0
    for nodes, weights in rule.split(max(1, _BLOCK // max(size, 1)), 1):
        terms = log_height(reach * nodes).exp() * weights
        total = total + (terms if factor is None else terms * factor(reach * nodes)).sum(0)
    return reach * total


def gamma_integral(a: Tensor, x: Tensor, sign: Tensor) -> Tensor:
    """The mass of Gamma(a, 1) beyond ``x`` towards ``sign``, over the density of ``log x``."""
    return falling_integral(lambda s: a * sign * s - x * (sign * s).expm1(), sign * (x - a), x)


def beta_integral(
    a: Tensor, b: Tensor, x: Tensor, y: Tensor, factor: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """The mass of Beta(a, b) below ``x = 1 - y``, over the density of ``logit(x)``."""
    # The same function is written around the smaller of x and y, lest large terms cancel.
    is_low = x < 0.5
    sign = 1 - 2 * is_low.to(x.dtype)
    near, rate, total = torch.where(is_low, x, y), torch.where(is_low, -a, b), a + b
    return falling_integral(
        lambda s: rate * s - total * (near * (sign * s).expm1()).log1p(),
        a * y - b * x,
        total * x * y,
        factor,
    )


def beta_slope(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """``dx/da`` at a fixed quantile of Beta(a, b), over ``1 - x``."""
    # Towards a shape below 1 the density falls slowly, so the other side is taken for longer.
    y = 1 - x
    is_low = x * b * torch.where(b < 1, 0.1, 1) < y * a * torch.where(a < 1, 0.1, 1)
    sign, offset = 1 - 2 * is_low.to(x.dtype), x.log() - a.digamma() + (a + b).digamma()

    def score(s: Tensor) -> Tensor:  # Of the shape a, where the logit of x has moved by s.
        return offset - torch.logaddexp(x.log(), y.log() - sign * s)

    first, second, near, far = (p.where(is_low, q) for p, q in ((a, b), (b, a), (x, y), (y, x)))
    return sign * x * beta_integral(first, second, near, far, score)
