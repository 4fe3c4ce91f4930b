"""The ELBO with closed-form KL divergences."""

import torch
import torch.distributions as td
from torch import Tensor

from ppl.distributions import Delta, MaskedDistribution
from ppl.distributions.util import scale_and_mask
from ppl.infer.estimators.terms import Term, Weight, guide_term, model_term, weigh
from ppl.infer.trace_elbo import Trace_ELBO
from ppl.infer.tracing.runner import Run
from ppl.infer.tracing.sites import split_mask, unwrap
from ppl.poutine.runtime import Message

__all__ = ["JitTraceMeanField_ELBO", "TraceMeanField_ELBO"]

_FIXED_BIJECTIONS = (
    td.ExpTransform,
    td.SigmoidTransform,
    td.SoftplusTransform,
    td.StickBreakingTransform,
    td.TanhTransform,
)


class TraceMeanField_ELBO(Trace_ELBO):
    """Replaces log q(z) - log p(z) by KL(q || p) wherever that is exact, and samples elsewhere.

    It estimates the same number as :class:`Trace_ELBO`, usually with less variance. Every draw
    in the guide must be reparameterised.
    """

    def _terms(self, run: Run) -> list[Term]:
        for name, site in run.guide.items():
            if not getattr(site["fn"], "has_rsample", False):
                raise NotImplementedError(
                    f"TraceMeanField_ELBO needs a fully reparameterized guide, but site {name!r} "
                    f"has a {type(unwrap(site['fn'])).__name__} without rsample. Use Trace_ELBO, "
                    "TraceGraph_ELBO or TraceEnum_ELBO."
                )
        weight = self._latent_weight()
        sampled = dict(run.guide)
        position = {name: index for index, name in enumerate(run.guide)}
        terms, latest = [], -1
        for name, site in run.model.items():
            term = None
            if name in position and not site["is_observed"]:
                # A closed form holds the prior fixed while z varies. It is not, if it was built
                # from a latent that the guide draws after z, and so perhaps from z.
                if position[name] > latest:
                    term = _closed_form(site, run, weight)
                latest = max(latest, position[name])
            if term is not None:
                del sampled[name]
            terms.append(term or model_term(site, run, weight))
        return terms + [guide_term(site, weight) for site in sampled.values()]


class JitTraceMeanField_ELBO(TraceMeanField_ELBO):
    """:class:`TraceMeanField_ELBO`, with each ``SVI.step`` compiled."""

    jit = True


def _closed_form(p: Message, run: Run, weight: Weight) -> Term | None:
    """Returns -KL for the entries that model and guide weight alike, and a sample for the rest."""
    q = run.guide[p["name"]]
    (p_fn, p_mask), (q_fn, q_mask) = split_mask(p), split_mask(q)
    alike = _equal(p_mask, q_mask) & _equal(p["scale"], q["scale"])
    if alike is False or p_mask is False or q["is_observed"]:
        return None
    if not (_has_exact_kl(p_fn) and _has_exact_kl(q_fn)):
        return None
    try:
        kl = td.kl_divergence(q_fn, p_fn)
    except NotImplementedError:
        return None
    if isinstance(p_mask, Tensor) and not kl.isfinite().all():
        return None  # Padding, which only the sampled term keeps from the gradient.
    value = -weigh(scale_and_mask(kl, p["scale"], p_mask), weight)
    if isinstance(alike, Tensor):
        sample = model_term(p, run, weight).value - guide_term(q, weight).value
        value = torch.where(alike, value, sample)
    return Term(p, value, 1)


def _equal(left: Tensor | float | None, right: Tensor | float | None) -> Tensor | bool:
    if left is right:
        return True
    # Equal values are not enough where gradients tell the two apart.
    return (
        not any(isinstance(x, Tensor) and x.requires_grad for x in (left, right)) and left == right
    )


def _has_exact_kl(fn: object) -> bool:
    """Whether a KL that torch finds for ``fn`` is sure to be right, in value and in gradient."""
    if not isinstance(fn, td.Distribution) or isinstance(fn, Delta | MaskedDistribution):
        return False
    owners = [cls for cls in type(fn).__mro__ if "log_prob" in vars(cls)]
    built_in = owners[0].__module__.startswith(("ppl.", "torch."))
    if not built_in and (isinstance(fn, td.ExponentialFamily) or _inherits_density(owners)):
        return False
    if isinstance(fn, td.Wishart):  # The rule for any exponential family loses the gradient.
        return False
    if isinstance(fn, td.HalfNormal | td.Gumbel | td.Pareto):
        return True
    # The rule for transformed pairs drops transforms that merely compare equal.
    if isinstance(fn, td.TransformedDistribution) and not all(
        type(transform) in _FIXED_BIJECTIONS for transform in fn.transforms
    ):
        return False
    return not hasattr(fn, "base_dist") or _has_exact_kl(fn.base_dist)


def _inherits_density(owners: list[type]) -> bool:
    """Whether a class overrides a concrete density, and so would be given its parent's KL."""
    return any(
        issubclass(cls, td.Distribution) and cls is not td.Distribution for cls in owners[1:]
    )
