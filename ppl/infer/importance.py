"""Importance sampling."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.distributions import MaskedDistribution
from ppl.infer.abstract_infer import TracePosterior, require_mass, stack_log_weights
from ppl.infer.tracing.checks import check_model_guide_match, check_site_shape
from ppl.infer.tracing.runner import PARTICLE_PLATE, Model, infer_plate_nesting
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import is_subsampled, sample_sites, split_mask
from ppl.ops.psis import pareto_khat
from ppl.poutine.devices import beside
from ppl.poutine.observations import diagnose_data
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.primitives import plate
from ppl.settings import validation_enabled
from ppl.util import user_stacklevel

__all__ = ["Importance", "psis_diagnostic", "vectorized_importance_weights"]

_DEFAULT_SAMPLES = 10


def trace_pair(
    model: Model, guide: Model | None, /, *args: Any, **kwargs: Any
) -> tuple[Trace, Trace]:
    """The traces of the model, run at the guide's draws, and of the guide."""
    proposal = Trace() if guide is None else poutine.trace(guide).get_trace(*args, **kwargs)
    return poutine.trace(poutine.replay(model, proposal)).get_trace(*args, **kwargs), proposal


def log_weight(model_trace: Trace, guide_trace: Trace, nesting: int | None = None) -> Tensor:
    """log p - log q. Given ``nesting``, it has an entry for each particle left of those dims.

    The prior is the proposal for a latent that the guide lacks.
    """
    model, guide = sample_sites(model_trace), sample_sites(guide_trace)
    if nesting is not None:
        for site in (*guide.values(), *model.values()):
            check_site_shape(site, nesting + 1)
    if validation_enabled() and guide:
        check_model_guide_match(model, guide, (), None)
    total: Tensor = torch.zeros(())
    for site, term in _terms(model, guide):
        for frame in filter(is_subsampled, site["cond_indep_stack"]):
            raise ValueError(
                f"Site {site['name']!r} is in the subsampled plate {frame.name!r}, and a minibatch "
                "would bias its importance weights. Use all of the plate's rows."
            )
        if term.isnan().any():
            raise ValueError(
                diagnose_data(site) or f"The log density of site {site['name']!r} is NaN."
            )
        if nesting is None:
            total = total + term.sum()
        else:
            has_particles = term.dim() > nesting
            total = total + (term.reshape(len(term), -1).sum(1) if has_particles else term.sum())
    return total


def _terms(
    model: dict[str, Message], guide: dict[str, Message]
) -> Iterator[tuple[Message, Tensor]]:
    for name, site in model.items():
        fn, scale = site["fn"], site["scale"]
        if site["is_observed"] or name in guide:
            yield site, scaled(log_density(site), site)
        elif isinstance(fn, MaskedDistribution) and fn.counted is False:  # A flat prior.
            yield site, -log_density({**site, "fn": split_mask(site)[0]})
        elif isinstance(scale, Tensor) or scale != 1:
            density = log_density(site)
            yield site, scaled(density, site) - density
    for site in guide.values():
        yield site, -log_density(site)  # A scale does not change how the site was drawn.


class LogWeightsMixin:
    """What the ``log_weights`` of independent draws say."""

    log_weights: Any

    def get_log_normalizer(self) -> Tensor:
        """The log of the mean weight, which estimates the evidence."""
        log_weights = stack_log_weights(self.log_weights)
        return log_weights.logsumexp(0) - math.log(len(log_weights))

    def get_normalized_weights(self, log_scale: bool = False) -> Tensor:
        """The weights scaled to sum to 1, or their logs."""
        shares = require_mass(stack_log_weights(self.log_weights)).log_softmax(0)
        return shares if log_scale else shares.exp()

    def get_ESS(self) -> Tensor:
        """Kish's effective sample size."""
        return 1 / self.get_normalized_weights().square().sum()


class Importance(TracePosterior, LogWeightsMixin):
    """Weighs ``num_samples`` draws from ``guide``, or from the prior, by the model's density."""

    def __init__(
        self, model: Model, guide: Model | None = None, num_samples: int | None = None
    ) -> None:
        super().__init__()
        if num_samples is None:
            num_samples = _DEFAULT_SAMPLES
            message = f"num_samples was not given, so Importance takes only {num_samples}."
            warnings.warn(message, stacklevel=user_stacklevel())
        if num_samples < 1:
            raise ValueError(f"num_samples must be positive, but got {num_samples}.")
        self.model, self.guide, self.num_samples = model, guide, num_samples

    def _traces(self, *args: Any, **kwargs: Any) -> Iterator[tuple[Trace, Tensor]]:
        for _ in range(self.num_samples):
            traces = trace_pair(self.model, self.guide, *args, **kwargs)
            yield traces[0], log_weight(*traces)


def vectorized_importance_weights(
    model: Model,
    guide: Model,
    /,
    *args: Any,
    num_samples: int = 1,
    max_plate_nesting: int | None = None,
    normalized: bool = False,
    **kwargs: Any,
) -> tuple[Tensor, Trace, Trace]:
    """The log weights of draws made at once in an outer plate, then the two programs' traces."""
    nesting = max_plate_nesting
    if nesting is None:
        nesting = infer_plate_nesting(model, guide, args, kwargs)

    def in_plate(fn: Model) -> Model:
        def run() -> Any:
            with plate(PARTICLE_PLATE, num_samples, dim=-1 - nesting):
                return fn(*args, **kwargs)

        return run

    with beside(args, kwargs):
        traces = trace_pair(in_plate(model), in_plate(guide))
    log_weights = log_weight(*traces, nesting).expand(num_samples)
    return log_weights.log_softmax(0) if normalized else log_weights, *traces


def psis_diagnostic(
    model: Model,
    guide: Model,
    /,
    *args: Any,
    num_particles: int = 1000,
    max_simultaneous_particles: int | None = None,
    max_plate_nesting: int | None = None,
    **kwargs: Any,
) -> float:
    """The Pareto shape of the largest importance weights. Above 0.7, the guide is unreliable."""
    batch = max_simultaneous_particles or num_particles
    kwargs |= {"max_plate_nesting": max_plate_nesting}
    with torch.no_grad():
        parts = [
            vectorized_importance_weights(model, guide, *args, num_samples=len(rows), **kwargs)[0]
            for rows in torch.arange(num_particles).split(batch)
        ]
    if num_particles <= 20:
        raise ValueError(f"{num_particles} particles are too few to show a tail. Take 1000 or so.")
    return pareto_khat(require_mass(torch.cat(parts)))
