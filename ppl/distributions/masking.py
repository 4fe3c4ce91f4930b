"""Scores a value under a mask, so that masked entries reach no check, sum or gradient.

Zeroing a density afterwards is not enough, because zero times NaN is NaN in the backward pass.
So masked entries are first replaced by a point inside the support.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.distributions import (
    Categorical,
    Distribution,
    Independent,
    TransformedDistribution,
    transform_to,
)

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
    fn = without_padding(fn, mask, value)
    return torch.where(mask, fn.log_prob(fill_masked(fn, value, mask), *args, **kwargs), 0.0)


def masked_score_parts(
    fn: Scorer, value: Tensor, mask: Mask, *args: Any, **kwargs: Any
) -> ScoreParts:
    """Like :func:`masked_log_prob`, for ``score_parts``; ``fn`` may be a plain torch class.

    A masked draw can still steer unmasked sites, so ``score_function`` keeps the density of
    masked entries. Those outside the support cannot be draws, and give 0.
    """
    if mask is None or mask is True:
        return _score_parts(fn, value, *args, **kwargs)
    if mask is not False:
        fn = without_padding(fn, mask, value)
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
    check_mask_fits(mask, value, event_dim)
    if isinstance(fn, Categorical):
        # All rows share one support, so an enumerated value need not grow to the mask's shape.
        shared = [
            dim for dim in range(-mask.dim(), 0) if dim < -value.dim() or value.shape[dim] == 1
        ]
        mask = mask.any(shared, keepdim=True) if shared else mask
    with torch.no_grad():
        try:
            point = feasible_point(fn, value)
        except NotImplementedError:  # A bare likelihood, with neither a support nor a sampler.
            point = _first_unmasked(value, mask, event_dim)
    filled = torch.where(pad_rightmost(mask, event_dim), value, point)
    core_dim = len(getattr(without_wrappers(fn), "event_shape", ()))
    if core_dim and filled.shape[-core_dim:] != value.shape[-core_dim:]:
        return value  # Broadcasting would hide a wrong event shape from validation.
    return filled


def _first_unmasked(value: Tensor, mask: Tensor, event_dim: int) -> Tensor:
    """The first event of ``value`` that ``mask`` keeps; if it keeps none, one without NaN."""
    batch_shape = broadcast_shape(mask.shape, drop_rightmost(value.shape, event_dim))
    event_shape = value.shape[value.dim() - event_dim :]
    if not batch_shape.numel():
        return value
    events = value.expand(batch_shape + event_shape).reshape(batch_shape.numel(), *event_shape)
    first = mask.expand(batch_shape).reshape(-1).byte().argmax(0, keepdim=True)
    return events.index_select(0, first).squeeze(0).nan_to_num(1.0)


def feasible_point(fn: Scorer, like: Tensor) -> Tensor | float:
    """Returns a point well inside the support of ``fn`` that broadcasts against its values."""
    fn = without_wrappers(fn)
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
        low, high = (torch.zeros_like(middle) + bound for bound in (low, high))
        near_zero = torch.minimum(torch.maximum(torch.zeros_like(middle), low + 1), high - 1)
        return torch.where(middle.isfinite(), middle, near_zero)
    return middle if abs(middle) < torch.inf else min(max(0.0, low + 1), high - 1)


def check_mask_fits(mask: Tensor, value: Tensor, event_dim: int) -> None:
    """Raises ``ValueError`` unless ``mask`` broadcasts against the batch dims of ``value``."""
    try:
        broadcast_shape(mask.shape, drop_rightmost(value.shape, event_dim))
    except ValueError:
        raise ValueError(
            f"A mask of shape {tuple(mask.shape)} does not fit a value of shape "
            f"{tuple(value.shape)} with {event_dim} event dims. A mask covers batch dims only; "
            "to mask within an event, call .mask() before .to_event()."
        ) from None


def without_padding(fn: Scorer, mask: Tensor, value: Tensor) -> Scorer:
    """Keeps the padding in unchecked parameters from the gradients of the other parameters."""
    if isinstance(fn, Independent) or getattr(fn, "_keeps_base_rows", False):
        count = getattr(fn, "reinterpreted_batch_ndims", 0)
        base = without_padding(fn.base_dist, pad_rightmost(mask, count), value)
        if base is not fn.base_dist:
            fn = copy.copy(fn)
            fn.base_dist = base
        return fn
    return fn._without_padding(mask, value) if hasattr(fn, "_without_padding") else fn


def parameter_of(fn: Scorer) -> Tensor:
    """A floating tensor with the dtype and device that ``fn`` computes in."""
    pending = [fn]
    for each in pending:
        for part in getattr(each, "__dict__", {}).values():
            if isinstance(part, Tensor) and part.is_floating_point():
                return part
            if isinstance(part, Distribution) and part not in pending:
                pending.append(part)
    return torch.empty(())


def without_wrappers(fn: Scorer) -> Scorer:
    """Strips the wrappers that change only shapes or weights."""
    while isinstance(fn, Independent) or getattr(fn, "_keeps_base_values", False):
        fn = fn.base_dist
    return fn


def _is_cached_draw(fn: Scorer, value: Tensor) -> bool:
    """Whether ``fn`` drew ``value`` and remembers its preimage, which a copy would lose."""
    fn = without_wrappers(fn)
    if hasattr(fn, "_remembers"):
        return fn._remembers(value)
    transforms = fn.transforms if isinstance(fn, TransformedDistribution) else []
    while transforms and hasattr(transforms[-1], "parts"):
        transforms = transforms[-1].parts
    last: Any = transforms[-1] if transforms else None
    if hasattr(last, "_remembers"):
        return last._remembers(value)
    cached = getattr(last, "_cached_x_y", None)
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
    dtype = (value if value.is_floating_point() else parameter_of(fn)).dtype
    return torch.zeros(shape, dtype=dtype, device=value.device)
