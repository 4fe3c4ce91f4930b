"""Keeps the particles of a run apart, for objectives that are no plain mean over them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ppl.infer.elbo import ELBO
from ppl.infer.tracing.runner import Run, Runner
from ppl.infer.tracing.sites import is_subsampled
from ppl.poutine.runtime import Message


def particle_rows(tensor: Tensor, program: Runner, event_dim: int = 0) -> Tensor:
    """A site's tensor as a matrix, with a row for each particle of the run."""
    if program.particle_plate is None:
        return tensor.reshape(1, tensor.numel())
    rank = event_dim - program.particle_plate.dim
    shape = ((1,) * rank + tuple(tensor.shape))[-rank:][1:]
    return tensor.expand(program.particles, *shape).reshape(program.particles, math.prod(shape))


def particle_totals(tensors: Iterable[Tensor], program: Runner) -> Tensor:
    """The sum of batch-shaped tensors, with an entry for each particle of the run."""
    first, *rest = [particle_rows(x, program).sum(1) for x in tensors] or [
        torch.zeros(program.particles)
    ]
    return sum(rest, first)


def require_pathwise(objective: object, run: Run) -> None:
    """Raises for a guide site through whose draws no gradient flows."""
    for name, site in run.guide.items():
        if not (site["is_observed"] or getattr(site["fn"], "has_rsample", False)):
            raise ValueError(
                f"{type(objective).__name__} needs a reparameterised guide, but the "
                f"{type(site['fn']).__name__} at site {name!r} has no rsample. Use a continuous "
                "distribution there, or Trace_ELBO."
            )


def refuse_minibatches(objective: object, sites: Iterable[Message]) -> None:
    """Raises for a subsampled plate, which would put noise into the particles' weights."""
    for site in sites:
        for frame in filter(is_subsampled, site["cond_indep_stack"]):
            raise ValueError(
                f"{type(objective).__name__} weighs particles by all the data, but site "
                f"{site['name']!r} is in the subsampled plate {frame.name!r}. Use all of its rows."
            )


def refuse_elbo_options(objective: ELBO) -> None:
    """Raises if the objective was given an option that only an ELBO has a meaning for."""
    if objective.path_derivative or objective._latent_weight() is not None:
        raise ValueError(
            f"{type(objective).__name__} takes neither kl_weight nor path_derivative. Leave them "
            "out, or use Trace_ELBO."
        )
