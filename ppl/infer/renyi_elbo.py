"""The Renyi bound (Li and Turner 2016), of which the importance-weighted bound is one case."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.infer.elbo import ELBO
from ppl.infer.estimators.terms import (
    Term,
    gradient_only,
    guide_term,
    model_term,
    sum_to_plates,
    warn_if_invalid,
)
from ppl.infer.tracing.runner import Runner
from ppl.infer.tracing.sites import plates_of
from ppl.ops.factors import PlateDim, logsumexp

__all__ = ["JitRenyiELBO", "RenyiELBO"]


class _Particles(NamedTuple):
    terms: list[Term]
    plate: PlateDim | None  # The plate of vectorized particles.


class RenyiELBO(ELBO):
    """The bound ``log(mean(w ** (1 - alpha))) / (1 - alpha)`` over importance weights ``w``.

    At ``alpha=0`` it is the IWAE bound. Each entry of a plate that holds every site gets a bound
    of its own. The other arguments are those of :class:`ELBO`.
    """

    def __init__(self, alpha: float = 0, num_particles: int = 2, *args: Any, **kwargs: Any) -> None:
        if alpha == 1:
            raise ValueError("RenyiELBO needs alpha != 1. Its limit there is Trace_ELBO.")
        super().__init__(num_particles, *args, **kwargs)
        if self.path_derivative:
            raise ValueError(
                "RenyiELBO cannot take path_derivative=True: under importance weights the score "
                "has no mean of zero, so the gradient would be biased."
            )
        self.alpha = alpha

    def _estimate(self, program: Runner) -> _Particles:
        run, weight = program.run(share_minibatch=True), self._latent_weight()
        terms = [guide_term(site, weight, full_gradient=True) for site in run.guide.values()]
        terms += [model_term(site, run, weight) for site in run.model.values()]
        return _Particles(terms, program.particle_plate)

    def _combine(self, estimates: list[_Particles]) -> Tensor:
        terms = [term for particles in estimates for term in particles.terms]
        if not terms:
            return torch.zeros((), device="cpu")
        shared = frozenset.intersection(*(plates_of(term.site) for term in terms))
        # A minibatch estimates a sum of bounds, so its scale belongs outside the logarithm.
        scale = math.prod(
            frame.full_size / frame.size
            for frame in terms[0].site["cond_indep_stack"]
            if (frame.name, frame.dim) in shared and frame.full_size not in (None, frame.size)
        )

        def by_particle(groups: list[list[Tensor]]) -> Tensor:
            zero = terms[0].value.new_zeros(())
            sums = [sum((sum_to_plates(x, shared) for x in group), zero) for group in groups]
            return sums[0] if estimates[0].plate else torch.stack(torch.broadcast_tensors(*sums))

        power = 1 - self.alpha
        log_weights = by_particle([[t.signed() for t in e.terms] for e in estimates])
        log_weights = log_weights * (power / scale)
        log_mean = logsumexp(log_weights, [0]) - math.log(self.num_particles)
        total = log_mean.sum()
        if any(term.score is not None for term in terms):
            scores = by_particle(
                [[t.score for t in e.terms if t.score is not None] for e in estimates]
            )
            advantage = log_mean.detach() - _leave_one_out(log_weights.detach())
            total = total + gradient_only((scores * advantage).sum())
        total = total * (scale / power)
        warn_if_invalid(total, terms)
        return total


class JitRenyiELBO(RenyiELBO):
    """:class:`RenyiELBO`, with each ``SVI.step`` compiled."""

    jit = True


def _leave_one_out(log_weights: Tensor) -> Tensor:
    """The log mean weight of all other particles: a baseline that ignores the particle's draw."""
    nothing = torch.full_like(log_weights[:1], -torch.inf)
    before = torch.cat([nothing, log_weights[:-1]]).logcumsumexp(0)
    after = torch.cat([nothing, log_weights[1:].flip(0)]).logcumsumexp(0).flip(0)
    log_mean = before.logaddexp(after) - math.log(max(len(log_weights) - 1, 1))
    return torch.where(log_mean.isfinite(), log_mean, 0.0)
