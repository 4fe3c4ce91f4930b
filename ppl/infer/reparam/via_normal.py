"""Writes a site in terms of a normal variable."""

import torch

from ppl.distributions import Gamma, Normal, ProjectedNormal, StudentT
from ppl.infer.reparam.reparam import (
    Reparam,
    ReparamMessage,
    ReparamResult,
    derived,
    sample_auxiliary,
    unchanged,
    unwrap,
)
from ppl.ops.tensor_utils import safe_normalize


def _check_family(reparam: Reparam, msg: ReparamMessage, family: type) -> None:
    if not isinstance(fn := unwrap(msg["fn"]), family):
        raise TypeError(
            f"{type(reparam).__name__} needs a {family.__name__}, but site {msg['name']!r} is a "
            f"{type(fn).__name__}."
        )


class StudentTReparam(Reparam):
    """Draws a precision ``<site>_gamma``, given which the site, latent or observed, is normal."""

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        _check_family(self, msg, StudentT)
        fn, event_shape = unwrap(msg["fn"]), msg["fn"].event_shape
        shape, prior = msg["fn"].batch_shape + event_shape, Gamma(fn.df / 2, fn.df / 2)
        precision = sample_auxiliary(f"{msg['name']}_gamma", prior, shape, len(event_shape), None)
        normal = Normal(fn.loc, fn.scale * precision.rsqrt()).to_event(len(event_shape))
        return {"fn": normal, "value": msg["value"], "is_observed": msg["is_observed"]}


class ProjectedNormalReparam(Reparam):
    """Draws the standard normal ``<site>_normal``, which is shifted and scaled to length 1.

    Observed sites are left as they are.
    """

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        if msg["is_observed"]:
            return unchanged(msg)
        _check_family(self, msg, ProjectedNormal)
        centre, start, event_shape = (
            unwrap(msg["fn"]).concentration,
            msg["value"],
            msg["fn"].event_shape,
        )
        if start is not None:  # The point on the start's ray that is near the centre.
            start = start * (start * centre).sum(-1, keepdim=True).clamp(min=1) - centre
        noise = sample_auxiliary(
            f"{msg['name']}_normal",
            Normal(torch.zeros_like(centre), 1.0),
            msg["fn"].batch_shape + event_shape,
            len(event_shape),
            start,
        )
        return derived(safe_normalize(centre + noise), len(event_shape))
