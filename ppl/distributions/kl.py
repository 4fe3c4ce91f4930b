"""Closed-form KL divergences for ppl's own classes."""

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from ppl.distributions.delta import Delta
from ppl.distributions.masking import parameter_of
from ppl.distributions.score_parts import scale_and_mask
from ppl.distributions.shapes import broadcast_shape, sum_rightmost
from ppl.distributions.torch_distribution import (
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)
from ppl.distributions.transformed import FoldedDistribution

__all__ = ["kl_divergence", "register_kl"]


@register_kl(Delta, td.Distribution)
def _delta_any(p: Delta, q: td.Distribution) -> Tensor:
    """The term that a point mass adds to an ELBO; the true divergence may be infinite."""
    return p.log_density - q.log_prob(p.v)


@register_kl(Independent, Independent)
def _independent_independent(p: Independent, q: Independent) -> Tensor:
    shared = min(p.reinterpreted_batch_ndims, q.reinterpreted_batch_ndims)
    return sum_rightmost(kl_divergence(_peel(p, shared), _peel(q, shared)), shared)


def _peel(fn: Independent, count: int) -> td.Distribution:
    remaining = fn.reinterpreted_batch_ndims - count
    return Independent(fn.base_dist, remaining) if remaining else fn.base_dist


@register_kl(Independent, td.MultivariateNormal)
def _independent_multivariate_normal(p: Independent, q: td.MultivariateNormal) -> Tensor:
    base = p.base_dist
    if isinstance(base, Delta):
        return p.log_prob(base.v) - q.log_prob(base.v)
    if not isinstance(base, td.Normal) or p.reinterpreted_batch_ndims != 1:
        raise NotImplementedError(f"No KL is known from {p} to a MultivariateNormal.")
    scale_tril = torch.diag_embed(base.scale)
    return kl_divergence(
        td.MultivariateNormal(base.loc, scale_tril=scale_tril, validate_args=False), q
    )


@register_kl(FoldedDistribution, td.TransformedDistribution)
@register_kl(td.TransformedDistribution, FoldedDistribution)
@register_kl(FoldedDistribution, FoldedDistribution)
def _folded(p: td.Distribution, q: td.Distribution) -> Tensor:
    # Torch would answer with the KL of the bases, which holds only for invertible maps.
    raise NotImplementedError("A folded distribution has no closed-form KL.")


@register_kl(MaskedDistribution, MaskedDistribution)
def _masked_masked(p: MaskedDistribution, q: MaskedDistribution) -> Tensor:
    if p._mask is False or q._mask is False:
        return parameter_of(p).new_zeros(broadcast_shape(p.batch_shape, q.batch_shape))
    return scale_and_mask(kl_divergence(p.base_dist, q.base_dist), mask=p._mask & q._mask)


@register_kl(ExpandedDistribution, ExpandedDistribution)
def _expanded_expanded(p: ExpandedDistribution, q: ExpandedDistribution) -> Tensor:
    return kl_divergence(p.base_dist, q.base_dist).expand(
        broadcast_shape(p.batch_shape, q.batch_shape)
    )
