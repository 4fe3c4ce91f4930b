"""The tail-adaptive f-divergence (Wang, Liu and Liu 2018)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.infer.elbo import ELBO
from ppl.infer.estimators.path_derivative import score_correction
from ppl.infer.estimators.terms import Term, guide_term, model_term, warn_if_invalid
from ppl.infer.objectives.by_particle import (
    particle_totals,
    refuse_elbo_options,
    refuse_minibatches,
    require_pathwise,
)
from ppl.infer.tracing.runner import Runner

__all__ = ["TraceTailAdaptive_ELBO"]


class _Particles(NamedTuple):
    log_weights: Tensor
    terms: list[Term]
    program: Runner


class TraceTailAdaptive_ELBO(ELBO):
    """Follows a divergence that covers the posterior's mass, with weights that cannot explode.

    The particle with the r-th largest importance weight counts in proportion to
    ``r ** tail_adaptive_beta``. Only the gradient has a meaning of its own: the value of the loss
    is the negative ELBO, to monitor the fit by. The guide must be reparameterised, and no plate
    subsampled. The other arguments are those of :class:`ELBO`.
    """

    def __init__(self, *args: Any, tail_adaptive_beta: float = -1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        refuse_elbo_options(self)
        if not tail_adaptive_beta <= 0:
            raise ValueError(f"tail_adaptive_beta must be at most 0, not {tail_adaptive_beta!r}.")
        if self.num_particles < 2:
            raise ValueError("TraceTailAdaptive_ELBO ranks particles: pass num_particles above 1.")
        self.tail_adaptive_beta = tail_adaptive_beta

    def _estimate(self, program: Runner) -> _Particles:
        run = program.run()
        require_pathwise(self, run)
        refuse_minibatches(self, run.model.values())
        terms = [guide_term(site, None) for site in run.guide.values()]
        terms += [model_term(site, run, None) for site in run.model.values()]
        return _Particles(particle_totals((t.signed() for t in terms), program), terms, program)

    def _combine(self, estimates: list[_Particles]) -> Tensor:
        log_weights = torch.cat([particles.log_weights for particles in estimates])
        elbo = log_weights.detach().mean()
        warn_if_invalid(elbo, (term for particles in estimates for term in particles.terms))
        if not log_weights.requires_grad:
            return elbo
        ranks = (log_weights >= log_weights[:, None]).sum(1).to(log_weights.dtype)
        shares = ranks**self.tail_adaptive_beta
        shares = shares / shares.sum()
        surrogate = (shares * log_weights).sum()
        # Under these weights the guide's score has no mean of zero, so it must be left out.
        for particles, own in zip(estimates, shares.chunk(len(estimates)), strict=True):
            surrogate = surrogate + _without_score(particles, own)
        return elbo + (surrogate - surrogate.detach())


def _without_score(particles: _Particles, shares: Tensor) -> Tensor:
    def total(terms: list[Term]) -> Tensor:
        return (shares * particle_totals((t.value for t in terms), particles.program)).sum()

    return score_correction([term.site for term in particles.terms if term.sign < 0], None, total)
