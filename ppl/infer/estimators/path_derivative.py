"""Path-derivative gradients: "sticking the landing" (Roeder, Wu and Duvenaud 2017).

The gradient of log q at a fixed draw has mean zero. Without it, the gradient estimate has no
variance at all once the guide is the posterior.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints

from ppl.distributions import Delta
from ppl.infer.estimators.terms import Term, Weight, gradient_only, weigh
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import unwrap
from ppl.poutine.runtime import Message


def _support(fn: object) -> constraints.Constraint | None:
    try:
        support = getattr(fn, "support", None)
    except NotImplementedError:
        return None
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def _has_centred_score(site: Message) -> bool:
    """Whether a site is a pathwise draw from a density whose support stays in one place."""
    fn = unwrap(site["fn"])
    if site["is_observed"] or not getattr(site["fn"], "has_rsample", False):
        return False
    if isinstance(fn, Delta) or (support := _support(fn)) is None or support.is_discrete:
        return False
    if isinstance(fn, td.TransformedDistribution) and isinstance(type(fn).support, property):
        # Its declared support ignores where the transforms put the edges of the base.
        return _support(fn.base_dist) is constraints.real
    return not any(isinstance(x, Tensor) and x.requires_grad for x in vars(support).values())


def score_correction(
    sites: Sequence[Message], kl_weight: Weight, total: Callable[[list[Term]], Tensor]
) -> Tensor:
    """Returns a zero whose gradient cancels the scores of the guide's ``sites`` in an ELBO.

    ``total`` must add up terms in the way that the ELBO does.
    """
    sites = [site for site in sites if _has_centred_score(site)]
    terms = []
    for site in sites:
        score = gradient_only(log_density(site, site["value"].detach()))
        terms.append(Term(site, weigh(scaled(score, site), kl_weight), 1))
    correction = total(terms)
    draws = [site["value"] for site in sites if site["value"].requires_grad]
    if len(draws) > 1 and correction.requires_grad:
        # A later site's parameters may depend on an earlier draw; that path must survive.
        for draw, slope in _partial_derivatives(correction, draws):
            correction = correction - gradient_only((draw * slope).sum())
    return correction


def _partial_derivatives(output: Tensor, draws: list[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Differentiates by each draw with the others held fixed, in one backward pass."""
    found = []

    def intercept(draw: Tensor, slope: Tensor | None) -> Tensor | None:
        if slope is None:
            return None
        found.append((draw, slope))
        return torch.zeros_like(slope)

    with ExitStack() as hooks:
        for draw in draws:
            hooks.enter_context(draw.register_hook(partial(intercept, draw)))
        torch.autograd.grad(output, draws, retain_graph=True, allow_unused=True)
    return found
