"""Finds quantiles that have no closed form, from the logs of a distribution's tails."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to

from ppl.distributions import constraints
from ppl.distributions.masking import feasible_point

_MAX_STEPS = 120
_REACH = 700.0  # No coordinate goes further, as its exponential would overflow.


def ends_of(fn: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of a distribution of scalars; they may be infinite."""
    support, zero = fn.support, like.new_zeros(())
    support = support.hull() if hasattr(support, "hull") else support
    if support is constraints.boolean:
        return zero, zero + 1
    low, high = (
        getattr(support, "lower_bound", -math.inf),
        getattr(support, "upper_bound", math.inf),
    )
    return zero + low, zero + high


def search_quantile(fn: Any, log_p: Tensor, log_q: Tensor) -> Tensor:
    """The least value whose tails are these. ``fn`` is in float64, and does not validate."""
    shape = torch.broadcast_shapes(log_p.shape, fn.batch_shape)
    is_lower = (log_p < log_q).expand(shape)

    def excess(x: Tensor) -> tuple[Tensor, Tensor]:
        """A rising function that is 0 at the answer, and the log of the smaller tail."""
        below, above = fn._log_tails(x)
        return torch.where(is_lower, below - log_p, log_q - above), below.where(is_lower, above)

    with torch.no_grad():
        start = _central_point(fn, log_p.new_zeros(shape))
        if fn.support.is_discrete:
            return _search_counts(excess, start.floor(), *ends_of(fn, start))
        x = _search_reals(fn, excess, start)
    if not torch.is_grad_enabled():
        return x
    error, log_tail = excess(x)  # The implicit function theorem gives the gradient.
    run = (log_tail - fn.log_prob(x)).exp().detach().nan_to_num(0, 0, 0)
    return x - (error - error.detach()).nan_to_num(0, 0, 0) * run


def _central_point(fn: Any, zeros: Tensor) -> Tensor:
    point, (low, high) = zeros + feasible_point(fn, zeros), ends_of(fn, zeros)
    try:
        mean = fn.mean
    except NotImplementedError:
        return point
    return torch.where((low < mean) & (mean < high), mean, point)


def _everywhere(condition: Tensor) -> bool:
    return bool(torch.func.debug_unwrap(condition).all())  # Under vmap, in all the draws.


def _search_counts(excess: Any, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Strides away from ``x`` at a doubling pace until it is past the answer, and then bisects."""
    too_low, enough = torch.zeros_like(x) + low - 1, torch.zeros_like(x) + high
    for step in range(2 * _MAX_STEPS):
        is_enough = excess(x)[0] >= -1e-12
        too_low, enough = too_low.where(is_enough, x), x.where(is_enough, enough)
        middle = ((too_low + enough) / 2).ceil()
        if _everywhere((middle == enough) & enough.isfinite() | (middle == too_low) & (x > 2**52)):
            break
        x = torch.where(is_enough, middle.maximum(x - 2.0**step), middle.minimum(x + 2.0**step))
    return enough


def _search_reals(fn: Any, excess: Any, start: Tensor) -> Tensor:
    """Newton steps on the real line, within a bracket that is bisected where they stall."""
    onto: Transform | None = None if fn.support is constraints.real else biject_to(fn.support)

    def place(u: Tensor) -> tuple[Tensor, Tensor]:
        if onto is None:  # On this scale even a power tail is nearly straight.
            return start + u.sinh(), u.cosh().log()
        return (x := onto(u)), onto.log_abs_det_jacobian(u, x)

    u = torch.zeros_like(start) if onto is None else onto.inv(start)
    low, high, last = u * 0 - _REACH, u * 0 + _REACH, u * 0 + _REACH
    for step in range(_MAX_STEPS):
        x, log_stretch = place(u)
        error, log_tail = excess(x)
        low, high = u.where(error < 0, low), u.where(error >= 0, high)
        move = -error * (log_tail - fn.log_prob(x) - log_stretch).exp()
        is_done = (
            (error.abs() < 1e-11) | (place(u + move)[0] == x) | ~(high - low > 1e-15 * u.abs())
        )
        if _everywhere(is_done := is_done | error.isnan()):
            break
        is_good = (low < u + move) & (u + move < high) & (move.abs() < 0.7 * last)
        move = move.where(is_good, (low + high) / 2 - u).clamp(-(2.0**step), 2.0**step)
        u, last = u.where(is_done, u + move), move.abs().where(is_good, _REACH)
    return place(u)[0]
