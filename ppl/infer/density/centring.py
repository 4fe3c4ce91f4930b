"""Standardises a hierarchical site by an estimate of its posterior given its parents.

Say that a site has the prior N(m, s) given its parents, and that its children's log density is
about ``h x - q x**2 / 2``. The product is a normal, and the site's coordinate becomes its distance
from that normal's mean, in sds. With q = 0 this is the non-centred form, and with a large q the
centred one. Each entry has its own q and h, and any values of them leave the posterior exact.
"""

from typing import Any, NamedTuple

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions.util import eye_like
from ppl.infer.tracing.sites import unwrap

_LOCATION_SCALE = (td.Normal, td.StudentT, td.Laplace, td.Cauchy, td.Gumbel, td.LogNormal)
_LARGEST_EVENT = 500  # Each gradient factorises a matrix of this order.


class Outline(NamedTuple):
    """The normal that a prior resembles in unconstrained space."""

    loc: Tensor
    scale: Tensor  # A lower Cholesky factor, if it is joint.
    is_joint: bool = False


class Pull(NamedTuple):
    """The q and h of a site. For a joint prior, q is a matrix for each event."""

    curvature: Tensor
    slope: Tensor


def outline(fn: Any) -> Outline | None:
    """None for a family whose spread in unconstrained space is fixed, or unknown."""
    fn = unwrap(fn)
    if isinstance(fn, _LOCATION_SCALE):
        return Outline(fn.loc, fn.scale)
    if isinstance(fn, td.MultivariateNormal) and fn.event_shape[0] <= _LARGEST_EVENT:
        return Outline(fn.loc, fn._unbroadcasted_scale_tril, True)
    if isinstance(fn, td.Gamma):
        return Outline((fn.concentration / fn.rate).log(), fn.concentration.rsqrt())
    if isinstance(fn, td.Beta):
        a, b = fn.concentration1, fn.concentration0
        return Outline((a / b).log(), (1 / a + 1 / b).sqrt())
    return None


def from_standard(prior: Outline, pull: Pull, z: Tensor) -> tuple[Tensor, Tensor]:
    """A site's unconstrained value at the standardised ``z``, and terms of the log Jacobian."""
    (loc, scale, is_joint), (q, h) = prior, pull
    if not is_joint:
        sd = scale * (1 + q * scale.square()).rsqrt()
        return loc + sd * (z + sd * (h - q * loc)), sd.log().expand(z.shape)
    root, shift = _joint_terms(prior, pull)
    noise = torch.linalg.solve_triangular(root.mT, shift + z.unsqueeze(-1), upper=True)
    log_sd = scale.diagonal(0, -2, -1).log() - root.diagonal(0, -2, -1).log()
    return loc + (scale @ noise).squeeze(-1), log_sd


def to_standard(prior: Outline, pull: Pull, x: Tensor) -> Tensor:
    """The inverse of :func:`from_standard`."""
    (loc, scale, is_joint), (q, h) = prior, pull
    if not is_joint:
        sd = scale * (1 + q * scale.square()).rsqrt()
        return (x - loc) / sd - sd * (h - q * loc)
    root, shift = _joint_terms(prior, pull)
    noise = torch.linalg.solve_triangular(scale, (x - loc).unsqueeze(-1), upper=False)
    return (root.mT @ noise - shift).squeeze(-1)


def _joint_terms(prior: Outline, pull: Pull) -> tuple[Tensor, Tensor]:
    """The root of the precision of the prior's noise given the children, and its whitened mean."""
    (loc, scale, _), (q, h) = prior, pull
    root = torch.linalg.cholesky(scale.mT @ q @ scale + eye_like(scale, scale.shape[-1]))
    slope = scale.mT @ (h.unsqueeze(-1) - q @ loc.unsqueeze(-1))
    return root, torch.linalg.solve_triangular(root, slope, upper=False)
