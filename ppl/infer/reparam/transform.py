"""Moves a transformed distribution's site to its base distribution."""

from typing import TypeGuard

import torch.distributions as td

from ppl.infer.reparam.reparam import (
    Reparam,
    ReparamMessage,
    ReparamResult,
    derived,
    sample_auxiliary,
    unchanged,
    unwrap,
)


def is_transformed(fn: object) -> TypeGuard[td.TransformedDistribution]:
    """Whether draws of ``fn`` are its base's, transformed. A straight-through one rounds them."""
    return isinstance(fn, td.TransformedDistribution) and not hasattr(fn, "_remembers")


class TransformReparam(Reparam):
    """Draws ``<site>_base`` from the base of a ``TransformedDistribution``, and transforms it.

    Observed sites are left as they are.
    """

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        name, start, fn = msg["name"], msg["value"], unwrap(msg["fn"])
        if msg["is_observed"]:
            return unchanged(msg)
        if not is_transformed(fn):
            raise TypeError(
                f"TransformReparam needs a TransformedDistribution, but site {name!r} is a "
                f"{type(fn).__name__}. Leave the site out of the configuration."
            )
        transform = td.ComposeTransform(fn.transforms)
        batch_shape, event_shape = msg["fn"].batch_shape, msg["fn"].event_shape
        shape = transform.inverse_shape(batch_shape + event_shape)
        base = sample_auxiliary(
            f"{name}_base",
            fn.base_dist,
            shape,
            len(shape) - len(batch_shape),
            None if start is None else transform.inv(start),
        )
        return derived(transform(base), len(event_shape))
