"""Scores a value under a mask, so that masked entries reach no check, sum or gradient.

Zeroing a density afterwards is not enough, because zero times NaN is NaN in the backward pass.
So masked entries are first replaced by a point inside the support.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Categorical, Independent, TransformedDistribution, transform_to

from ppl.distributions import constraints
from ppl.distributions.score_parts import Mask, ScoreParts, scale_and_mask, split_log_prob
from ppl.distributions.shapes import broadcast_shape, drop_rightmost, pad_rightmost

# A distribution here is anything with ``log_prob``: ppl's, torch's or a user's own class.
Scorer = Any


def masked_log_prob(fn: Scorer, value: Tensor, mask: Mask, *args: Any, **kwargs: Any) -> Tensor:
    """Returns ``fn.log_prob(value)``, with 0 wherever the batch-shaped ``mask`` is false.

    Masked entries of ``value`` may be NaN or lie outside the support. A mask of ``False``
    does not evaluate ``fn``. Further arguments go to ``fn.log_prob``.
    """
    if mask is None or mask is True:
        return fn.log_prob(value, *args, **kwargs)
    if mask is False:
        return _zero_log_prob(fn, value)
    value = fill_masked(fn, value, mask)
    return torch.where(mask, _gated(fn, mask).log_prob(value, *args, **kwargs), 0.0)


def masked_score_parts(
    fn: Scorer, value: Tensor, mask: Mask, *args: Any, **kwargs: Any
) -> ScoreParts:
    """Like :func:`masked_log_prob`, for ``score_parts``; ``fn`` may be a plain torch class.

    A masked draw can still steer unmasked sites, so ``score_function`` keeps the density of
    masked entries. Those outside the support cannot be draws, and give 0.
    """
    if mask is None or mask is True:
        return _score_parts(fn, value, *args, **kwargs)
    if getattr(fn, "has_rsample", False):
        if mask is False:
            return split_log_prob(_zero_log_prob(fn, value), has_rsample=True)
        scored = mask
    else:
        scored = _in_support(fn, value) | mask
    parts = _score_parts(fn, fill_masked(fn, value, scored), *args, **kwargs)
    score_function = scale_and_mask(parts.score_function, mask=scored)
    return parts._replace(score_function=score_function).scale_and_mask(mask=mask)


def fill_masked(fn: Scorer, value: Tensor, mask: Tensor) -> Tensor:
    """Replaces the entries of ``value`` where ``mask`` is false by a point that ``fn`` scores."""
    if _is_cached_draw(fn, value):
        return value
    event_dim = len(getattr(fn, "event_shape", ()))
    try:
        broadcast_shape(mask.shape, drop_rightmost(value.shape, event_dim))
    except ValueError:
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} does not fit a value of shape "
            f"{tuple(value.shape)} with {event_dim} event dims. A mask covers batch dims only; "
            "to mask within an event, call .mask() before .to_event()."
        ) from None
    if isinstance(fn, Categorical):
        # All rows share one support, so an enumerated value need not grow to the mask's shape.
        shared = [
            dim for dim in range(-mask.dim(), 0) if dim < -value.dim() or value.shape[dim] == 1
        ]
        mask = mask.any(shared, keepdim=True) if shared else mask
    with torch.no_grad():
        point = feasible_point(fn, value)
    filled = torch.where(pad_rightmost(mask, event_dim), value, point)
    core_dim = len(getattr(_unwrap(fn), "event_shape", ()))
    if core_dim and filled.shape[-core_dim:] != value.shape[-core_dim:]:
        return value  # Broadcasting would hide a wrong event shape from validation.
    return filled


def feasible_point(fn: Scorer, like: Tensor) -> Tensor | float:
    """Returns a point well inside the support of ``fn`` that broadcasts against its values."""
    fn = _unwrap(fn)
    if hasattr(fn, "_feasible_point"):
        return fn._feasible_point(like)
    if isinstance(fn, TransformedDistribution):
        # The declared support is only the last codomain, which may be far too wide.
        base = fn.base_dist
        dtype = like.dtype if like.is_floating_point() else torch.get_default_dtype()
        origin = like.new_zeros(base.batch_shape + base.event_shape, dtype=dtype)
        point = origin + feasible_point(base, origin)
        for transform in fn.transforms:
            point = transform(point)
        return point
    try:
        return point_inside(fn.support, fn.event_shape, like)
    except (AttributeError, NotImplementedError):
        return fn.sample()


def point_inside(
    support: constraints.Constraint, event_shape: torch.Size, like: Tensor
) -> Tensor | float:
    """Returns a member of ``support``, or raises ``NotImplementedError`` if none is known."""
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if support is constraints.real or support in (constraints.boolean, constraints.integer):
        return 0
    if isinstance(support, constraints.multinomial):
        return like.new_zeros(event_shape)
    if support is constraints.one_hot:
        return (torch.arange(event_shape[-1], device=like.device) == 0).to(like.dtype)
    low, high = getattr(support, "lower_bound", None), getattr(support, "upper_bound", None)
    if low is not None and support.is_discrete:
        return low
    if low is not None and high is not None:
        return _between(low, high)
    if low is not None:
        return low + abs(low) + 1
    if high is not None:
        return high - abs(high) - 1
    if isinstance(support, constraints.MixtureSameFamilyConstraint):
        point = point_inside(support.base_constraint, event_shape, like)
        if isinstance(point, Tensor) and point.dim() > len(event_shape):
            raise NotImplementedError("The components have different supports.")
        return point
    transform = transform_to(support)
    dtype = like.dtype if like.is_floating_point() else None
    return transform(
        torch.zeros(transform.inverse_shape(event_shape), dtype=dtype, device=like.device)
    )


def _between(low: Tensor | float, high: Tensor | float) -> Tensor | float:
    """The midpoint, or a nearby point where a bound is infinite."""
    middle = (low + high) / 2
    if isinstance(middle, Tensor):
        low, high = torch.as_tensor(low).to(middle), torch.as_tensor(high).to(middle)
        near_zero = torch.minimum(torch.maximum(torch.zeros_like(middle), low + 1), high - 1)
        return torch.where(middle.isfinite(), middle, near_zero)
    return middle if abs(middle) < torch.inf else min(max(0.0, low + 1), high - 1)


def _gated(fn: Scorer, mask: Tensor) -> Scorer:
    """Keeps the padding in unchecked parameters from the gradients of the other parameters."""
    if isinstance(fn, Independent):
        base = _gated(fn.base_dist, pad_rightmost(mask, fn.reinterpreted_batch_ndims))
        return fn if base is fn.base_dist else Independent(base, fn.reinterpreted_batch_ndims)
    return fn._gated(mask) if hasattr(fn, "_gated") else fn


def _unwrap(fn: Scorer) -> Scorer:
    """Strips the wrappers that change only shapes or weights."""
    while isinstance(fn, Independent) or getattr(fn, "_keeps_base_values", False):
        fn = fn.base_dist
    return fn


def _is_cached_draw(fn: Scorer, value: Tensor) -> bool:
    """Whether ``fn`` drew ``value`` and remembers its preimage, which a copy would lose."""
    fn = _unwrap(fn)
    if hasattr(fn, "_remembers"):
        return fn._remembers(value)
    transforms = fn.transforms if isinstance(fn, TransformedDistribution) else []
    while transforms and hasattr(transforms[-1], "parts"):
        transforms = transforms[-1].parts
    cached = getattr(transforms[-1], "_cached_x_y", None) if transforms else None
    return cached is not None and cached[1] is value


def _in_support(fn: Scorer, value: Tensor) -> Tensor:
    try:
        return fn.support.check(value.long() if value.dtype == torch.bool else value)
    except (AttributeError, NotImplementedError, ValueError):
        event_dim = len(getattr(fn, "event_shape", ()))
        return constraints.independent(constraints.real, event_dim).check(value)


def _score_parts(fn: Scorer, value: Tensor, *args: Any, **kwargs: Any) -> ScoreParts:
    if hasattr(fn, "score_parts"):
        return fn.score_parts(value, *args, **kwargs)
    return split_log_prob(fn.log_prob(value, *args, **kwargs), getattr(fn, "has_rsample", False))


def _zero_log_prob(fn: Scorer, value: Tensor) -> Tensor:
    value_batch = drop_rightmost(value.shape, len(getattr(fn, "event_shape", ())))
    shape = broadcast_shape(getattr(fn, "batch_shape", ()), value_batch)
    dtype = value.dtype if value.is_floating_point() else None
    return torch.zeros(shape, dtype=dtype, device=value.device)
