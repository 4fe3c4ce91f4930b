"""Splits a site into parts, so that each can have its own guide or mass matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.distributions import ImproperUniform, constraints
from ppl.distributions.constraints import Constraint
from ppl.infer.density.supports import core_of, map_bounds
from ppl.infer.reparam.reparam import (
    Reparam,
    ReparamMessage,
    ReparamResult,
    sample_auxiliary,
    unchanged,
)

__all__ = ["SplitReparam", "default_support", "real_support", "same_support"]


def same_support(fn: Any, *args: Any) -> Constraint:
    """Gives each part the support of the whole."""
    return fn.support


def real_support(fn: Any, *args: Any) -> Constraint:
    """Lets each part take any real values."""
    return constraints.real


def default_support(fn: Any, part: slice, dim: int) -> Constraint:
    """Gives the entries ``part`` along ``dim`` the bounds that they have in the whole."""
    support = core_of(fn.support)
    if support.event_dim >= -dim or isinstance(support, constraints.cat | constraints.stack):
        raise ValueError(
            f"SplitReparam cannot cut the support {support} along dim {dim}. If each part has a "
            "support of its own, pass a support_fn that returns it."
        )
    index: Any = (..., part, *[slice(None)] * (-1 - dim))
    return map_bounds(support, lambda x: x[index] if x.dim() >= -dim and x.shape[dim] > 1 else x)


class SplitReparam(Reparam):
    """Draws ``<site>_split_0`` and so on, which are joined along the event dim ``dim``.

    The parts have flat priors and the site keeps its density, so the model then runs only under a
    guide or a sampler. Observed sites are left as they are.

    :param sections: the size of each part, or one size for all, as in ``torch.split``.
    :param support_fn: gives a part's support from the distribution, the part's slice and ``dim``.
    """

    def __init__(
        self,
        sections: int | Sequence[int],
        dim: int,
        support_fn: Callable[[Any, slice, int], Constraint] = default_support,
    ) -> None:
        self.sections, self.dim, self.support_fn = sections, dim, support_fn

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        name, start, fn, dim = msg["name"], msg["value"], msg["fn"], self.dim
        if msg["is_observed"]:
            return unchanged(msg)
        sections: Any = self.sections
        if not -len(fn.event_shape) <= dim < 0 or (
            not isinstance(sections, int) and sum(sections) != fn.event_shape[dim]
        ):
            raise ValueError(
                f"Cannot split site {name!r}, of event shape {tuple(fn.event_shape)}, into "
                f"{sections} along dim {dim}, which must be an event dim counted from the right."
            )
        parts: list[Tensor] = []
        offset = 0
        for number, part in enumerate(torch.empty(fn.event_shape).split(sections, dim)):
            size = part.shape[dim]
            support = self.support_fn(fn, slice(offset, offset + size), dim)
            parts.append(
                sample_auxiliary(
                    f"{name}_split_{number}",
                    ImproperUniform(support, fn.batch_shape, part.shape),
                    fn.batch_shape + part.shape,
                    part.dim(),
                    None if start is None else start.narrow(dim, offset, size),
                )
            )
            offset += size
        return {"fn": fn, "value": torch.cat(parts, dim), "is_observed": True}
