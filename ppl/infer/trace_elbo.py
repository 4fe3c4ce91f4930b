"""The ELBO estimated from one run of the guide and the model."""

import torch
from torch import Tensor

from ppl.infer.elbo import ELBO
from ppl.infer.estimators.path_derivative import score_correction
from ppl.infer.estimators.terms import (
    Costs,
    Term,
    add_up,
    gradient_only,
    guide_term,
    model_term,
    warn_if_invalid,
)
from ppl.infer.tracing.plate_coupling import independent_plates
from ppl.infer.tracing.runner import Run, Runner

__all__ = ["JitTrace_ELBO", "Trace_ELBO"]


class Trace_ELBO(ELBO):
    """The mean of log p(x, z) - log q(z) over draws from the guide, for any model and guide.

    Reparameterised draws get pathwise gradients. Others get score-function gradients, in which
    each entry of a plate answers only for its own terms and those outside the plate.

    >>> def model():
    ...     ppl.sample("y", dist.Bernoulli(0.5), obs=torch.tensor(1.0))
    >>> round(ppl.infer.Trace_ELBO().loss(model, lambda: None), 3)
    0.693
    """

    def _estimate(self, program: Runner) -> Tensor:
        terms = self._terms(program.run())
        total = self._pathwise_total(terms)
        if scored := [(term.site, term.score) for term in terms if term.score is not None]:
            costs = Costs.of(terms)
            for site, score in scored:
                cost = costs.seen_from(independent_plates(site))
                total = total + gradient_only((score * cost).sum())
        return total

    def _terms(self, run: Run) -> list[Term]:
        weight = self._latent_weight()
        terms = [guide_term(site, weight) for site in run.guide.values()]
        return terms + [model_term(site, run, weight) for site in run.model.values()]

    def _pathwise_total(self, terms: list[Term]) -> Tensor:
        total = add_up(terms)
        warn_if_invalid(total, terms)
        if self.path_derivative and torch.is_grad_enabled():
            sampled = [term.site for term in terms if term.sign < 0]
            total = total + score_correction(sampled, self._latent_weight(), add_up)
        return total


class JitTrace_ELBO(Trace_ELBO):
    """:class:`Trace_ELBO`, with each ``SVI.step`` compiled."""

    jit = True
