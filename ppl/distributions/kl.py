"""Closed-form KL divergences for ppl's own classes."""

import itertools
import math
from typing import Any, cast

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import kl_divergence, register_kl

from ppl.distributions.categorical import Categorical, Dirichlet
from ppl.distributions.continuous import (
    Beta,
    Cauchy,
    ContinuousBernoulli,
    Exponential,
    Gamma,
    Gumbel,
    HalfNormal,
    Laplace,
    Normal,
    Pareto,
    Uniform,
)
from ppl.distributions.counts import Bernoulli, Binomial, Geometric, Poisson
from ppl.distributions.delta import Delta
from ppl.distributions.family import BinaryFamily
from ppl.distributions.masking import parameter_of
from ppl.distributions.numerics import safe_log, weigh, widen
from ppl.distributions.score_parts import scale_and_mask
from ppl.distributions.shapes import broadcast_shape, sum_rightmost
from ppl.distributions.structure import widened
from ppl.distributions.torch_distribution import (
    ExpandedDistribution,
    Independent,
    MaskedDistribution,
)
from ppl.distributions.transformed import FoldedDistribution
from ppl.distributions.validation import holds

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


def _in_float64(p: Any, q: Any) -> Tensor:
    """Torch's formula, whose terms are far larger than their sum at large parameters."""
    twins = widened(p), widened(q)
    for twin in twins:  # As instances of torch's classes, so that the registry finds its rule.
        twin.__class__ = next(x for x in type(twin).__mro__ if x in vars(td).values())
    return cast(Tensor, p._narrowed(kl_divergence(*twins), parameter_of(q)))


_FAMILIES = (Beta, Cauchy, Exponential, Gamma, Gumbel, HalfNormal, Laplace, Normal, Pareto, Uniform)
for _pair in (*itertools.product(_FAMILIES, repeat=2), (Dirichlet, Dirichlet)):
    register_kl(*_pair)(_in_float64)


@register_kl(Normal, Normal)
def _normal_normal(p: Normal, q: Normal) -> Tensor:
    ratio, z = p.scale / q.scale, (p.loc - q.loc) / q.scale  # The square of a ratio may underflow.
    return (ratio.square() - 1 + z.square()) / 2 - ratio.log()


def _expected_log_ratio(weight: Tensor, log_p: Tensor, log_q: Tensor) -> Tensor:
    """``weight * (log_p - log_q)``, to which an impossible outcome adds no NaN."""
    is_possible = log_p > -math.inf
    is_finite = is_possible & (log_q > -math.inf)
    terms = weight * (log_p.where(is_finite, 0.0) - log_q.where(is_finite, 0.0))
    return terms.where(is_finite | ~is_possible, math.inf)


@register_kl(Categorical, Categorical)
def _categorical_categorical(p: Categorical, q: Categorical) -> Tensor:
    return _expected_log_ratio(p.logits.exp(), p.logits, q.logits).sum(-1)


def _one_trial(p: BinaryFamily, q: BinaryFamily) -> Tensor:
    (p1, p0), (q1, q0) = p._wide_log_chances(), q._wide_log_chances()
    return _expected_log_ratio(p1.exp(), p1, q1) + _expected_log_ratio(p0.exp(), p0, q0)


@register_kl(Bernoulli, Bernoulli)
def _bernoulli_bernoulli(p: Bernoulli, q: Bernoulli) -> Tensor:
    return p._narrowed(_one_trial(p, q))


@register_kl(Geometric, Geometric)
def _geometric_geometric(p: Geometric, q: Geometric) -> Tensor:
    return p._narrowed(_one_trial(p, q) / p._wide_log_chances()[0].exp())


@register_kl(Binomial, Binomial)
def _binomial_binomial(p: Binomial, q: Binomial) -> Tensor:
    if not holds(p.total_count >= q.total_count):
        raise NotImplementedError("No KL is known to a Binomial with more trials.")
    divergence = weigh(widen(p.total_count), -_one_trial(p, q)).neg()
    return p._narrowed(divergence.where(p.total_count == q.total_count, math.inf))


@register_kl(Poisson, Poisson)
def _poisson_poisson(p: Poisson, q: Poisson) -> Tensor:
    first, second = widen(p.rate), widen(q.rate)
    return p._narrowed(
        _expected_log_ratio(first, safe_log(first), safe_log(second)) - first + second
    )


@register_kl(ContinuousBernoulli, ContinuousBernoulli)
def _continuous_bernoulli_pair(p: ContinuousBernoulli, q: ContinuousBernoulli) -> Tensor:
    mean = p._moments()[0]  # Both log densities are linear.
    return p._narrowed(p._widened().log_prob(mean) - q._widened().log_prob(mean))
