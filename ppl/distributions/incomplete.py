"""Incomplete gamma and beta functions, and their like, as logs of both tails.

In the right coordinate each density is log-concave, so the tail that lies away from the mode is the
integral of a smooth, falling function. All arguments are float64.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import log_ndtr

from ppl.distributions.numerics import log1mexp, log_rising
from ppl.ops.quadrature import beta_integral, falling_integral, gamma_integral

#: The logs of the chances of at most a value, and of more than it.
TailPair = tuple[Tensor, Tensor]


def both_tails(log_tail: Tensor, is_lower: Tensor) -> TailPair:
    """The pair of tails, given the lower one where ``is_lower`` and the upper one elsewhere."""
    log_tail = log_tail.clamp(max=0)
    other = log1mexp(log_tail)
    return torch.where(is_lower, log_tail, other), torch.where(is_lower, other, log_tail)


def symmetric_tails(log_outer: Tensor, z: Tensor) -> TailPair:
    """The tails at ``z`` of a symmetric variable, given the log chance of a greater size."""
    return both_tails(log_outer - math.log(2), z < 0)


def size_of(z: Tensor) -> Tensor:
    """``abs(z)``, with a slope of 1 at 0."""
    return torch.where(z < 0, -z, z)


def log_between(start: TailPair, end: TailPair) -> Tensor:
    """The log mass between two points, from whichever of their tails do not cancel."""
    is_lower = end[0] < start[1]
    large, small = torch.where(is_lower, end[0], start[1]), torch.where(is_lower, start[0], end[1])
    is_whole = small == -math.inf
    gap = torch.where(is_whole, -1.0, small - large).clamp(max=0)
    return large + torch.where(is_whole, 0.0, log1mexp(gap))


def log_gamma_tails(a: Tensor, log_x: Tensor) -> TailPair:
    """The tails of Gamma(a, 1) at ``x``: the regularised incomplete gamma functions."""
    x = log_x.clamp(max=700).exp()
    is_lower = x < a + 1
    # Downwards, integration by parts raises a by 1, which spares the rule a very slow fall.
    sign = 1 - 2 * is_lower.to(x.dtype)
    integral = gamma_integral(torch.where(is_lower, a + 1, a), x, sign)
    log_ratio = torch.where(is_lower, (x * integral).log1p(), (a * integral).log())
    return both_tails(a * log_x - x - (a + 1).lgamma() + log_ratio, is_lower)


def log_beta_tails(a: Tensor, b: Tensor, log_x: Tensor, log_y: Tensor) -> TailPair:
    """The tails of Beta(a, b) at ``x = 1 - y``: the regularised incomplete beta function."""
    is_lower = log_x + (b + 1).log() < log_y + (a + 1).log()

    def ordered(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        return torch.where(is_lower, first, second), torch.where(is_lower, second, first)

    log_beta = precise_log_beta(a, b)
    (a, b), (log_x, log_y) = ordered(a, b), ordered(log_x, log_y)
    x = log_x.exp()
    by_parts = ((a + b) * x * beta_integral(a + 1, b, x, log_y.exp())).log1p()
    return both_tails(a * log_x + b * log_y - a.log() - log_beta + by_parts, is_lower)


def precise_log_beta(a: Tensor, b: Tensor) -> Tensor:
    """The log of the beta function, also where one argument dwarfs the other."""
    small, large = torch.where(a < b, a, b), torch.where(a < b, b, a)
    return small.lgamma() - log_rising(large, small)


def log_half_student_tails(df: Tensor, z: Tensor) -> TailPair:
    """The tails of the size of a standard t variable, at a positive ``z``."""
    log_odds = 2 * z.log() - df.log()
    return log_beta_tails(df.new_full((), 0.5), df / 2, logsigmoid(log_odds), logsigmoid(-log_odds))


def log_thin_skew_tail(z: Tensor, skew: Tensor) -> Tensor:
    """The log mass below ``-z`` of a standard skew normal, for ``z`` and ``skew`` of at least 0."""
    z = z.clamp(max=1e100)
    start, curvature = log_ndtr(-skew * z), 1 + skew.square()
    integral = falling_integral(
        lambda s: (log_ndtr(-skew * (z + s)) - start).clamp(max=0) - s * (z + s / 2),
        z * curvature + skew / 2,
        curvature,
    )
    return integral.log() + start - z.square() / 2 + math.log(2 / math.pi) / 2
