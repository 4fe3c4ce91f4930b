"""Reweighted wake-sleep (Bornschein and Bengio 2015; Le et al. 2019)."""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import check_count
from ppl.distributions import Delta
from ppl.infer.elbo import ELBO
from ppl.infer.estimators.terms import (
    Term,
    gradient_only,
    is_prior_draw,
    sum_entries,
    warn_if_invalid,
)
from ppl.infer.objectives.by_particle import (
    particle_totals,
    refuse_elbo_options,
    refuse_minibatches,
)
from ppl.infer.tracing.checks import check_model_guide_match, check_site_shape
from ppl.infer.tracing.runner import Model, Runner
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import PARTICLE_PLATE, sample_sites, unwrap
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_factor
from ppl.primitives import plate
from ppl.settings import validation_enabled

__all__ = ["ReweightedWakeSleep"]


class _FixDraws(poutine.Messenger):
    """Lets no gradient flow through the value of a latent site."""

    def _pyro_post_sample(self, msg: Message) -> None:
        if not msg["is_observed"] and isinstance(value := msg["value"], Tensor):
            msg["value"] = value.detach() if value.requires_grad else value


class ReweightedWakeSleep(ELBO):
    """Trains the model by the importance-weighted bound, and the guide to cover the posterior.

    No draw needs to be reparameterised. ``loss`` and ``loss_and_grads`` return the pair of the
    model's loss and the guide's. ``differentiable_loss`` is their sum. No plate may be subsampled.

    :param insomnia: the share of the guide's loss that comes from weighted draws given the data.
        The rest comes from draws of the model, latents and data alike. For that, the guide must
        read its data from the keyword ``observations``, a dict by the names of the observed sites.
    :param model_has_params: False, with ``insomnia=0``, skips the run on the data.
    :param num_sleep_particles: the number of draws of the model; by default, ``num_particles``.
    """

    def __init__(
        self,
        num_particles: int = 2,
        insomnia: float = 1.0,
        model_has_params: bool = True,
        num_sleep_particles: int | None = None,
        vectorize_particles: bool = True,
        max_plate_nesting: float | None = math.inf,
        strict_enumeration_warning: bool = True,
    ) -> None:
        check_count("num_particles", num_particles, 2)
        num_sleep_particles = num_particles if num_sleep_particles is None else num_sleep_particles
        check_count("num_sleep_particles", num_sleep_particles, 1)
        if not 0 <= insomnia <= 1:
            raise ValueError(f"insomnia must lie between 0 and 1, but got {insomnia!r}.")
        super().__init__(
            num_particles, max_plate_nesting, None, vectorize_particles, strict_enumeration_warning
        )
        self.insomnia, self.model_has_params = insomnia, model_has_params
        self.num_sleep_particles = num_sleep_particles

    def differentiable_loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Tensor:
        return self._losses(model, guide, args, kwargs).sum()

    def loss(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Any:
        """Returns estimates of the model's loss and of the guide's."""
        with torch.no_grad():
            return tuple(self._losses(model, guide, args, kwargs).tolist())

    def loss_and_grads(self, model: Model, guide: Model, *args: Any, **kwargs: Any) -> Any:
        """Like :meth:`loss`, and adds the gradients of both to each parameter's ``grad``."""
        losses = self._losses(model, guide, args, kwargs)
        if losses.requires_grad:
            losses.sum().backward()
        return tuple(losses.tolist())

    def _losses(self, model: Model, guide: Model, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        refuse_elbo_options(self)
        losses = None
        if self.model_has_params or self.insomnia > 0:
            losses = super().differentiable_loss(model, guide, *args, **kwargs)
        if self.insomnia < 1:
            asleep = (1 - self.insomnia) * self._sleep(model, guide, args, kwargs)
            asleep = torch.stack([torch.zeros_like(asleep), asleep])
            losses = asleep if losses is None else losses + asleep
        assert losses is not None
        return losses

    def _estimate(self, program: Runner) -> tuple[Tensor, Tensor]:
        with _FixDraws():
            run = program.run()
        refuse_minibatches(self, run.model.values())
        guided = [Term(site, scaled(log_density(site), site), -1) for site in run.guide.values()]
        terms = []
        for site in run.model.values():
            value = scaled(log_density(site), site)
            # Where the prior stands in for the guide, it cancels, but for the gradient.
            terms.append(Term(site, gradient_only(value) if is_prior_draw(site, run) else value, 1))
        log_p, log_q = (particle_totals((t.value for t in x), program) for x in (terms, guided))
        warn_if_invalid((log_p - log_q).sum(), guided + terms)
        return log_p, log_q

    def _combine(self, estimates: list[tuple[Tensor, Tensor]]) -> Tensor:
        log_p, log_q = map(torch.cat, zip(*estimates, strict=True))
        log_weights = log_p - log_q.detach()
        bound = log_weights.logsumexp(0) - math.log(self.num_particles)
        covered = (log_weights.detach().softmax(0) * log_q).sum()
        return torch.stack([bound, self.insomnia * covered])

    def _sleep(self, model: Model, guide: Model, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        count, particles, nesting = self.num_sleep_particles, None, None
        if self.vectorize_particles:
            nesting = self._plate_nesting(model, guide, args, kwargs) + 1
            particles = plate(PARTICLE_PLATE, count, dim=-nesting)
        with particles or nullcontext():
            dreams = [dream(model, args, kwargs) for _ in range(1 if particles else count)]
            return sleep_loss(guide, dreams, args, kwargs, nesting) / count


def dream(model: Model, args: tuple, kwargs: dict[str, Any]) -> Trace:
    """One draw of the model's latents together with new data."""
    with torch.no_grad():
        trace = poutine.trace(poutine.uncondition(model)).get_trace(*args, **kwargs)
    for name, site in trace.nodes.items():
        if site_is_factor(site):
            raise ValueError(
                f"The guide is trained on draws of the model, which would ignore factor {name!r}. "
                "Observe a distribution in its place."
            )
    return trace


def sleep_loss(
    guide: Model,
    dreams: Iterable[Trace],
    args: tuple,
    kwargs: dict[str, Any],
    nesting: int | None = None,
) -> Tensor:
    """The sum of ``-log q(z | x)`` over traces from :func:`dream`."""
    densities = []
    for trace in dreams:
        model = sample_sites(trace)
        data = {name: x["value"] for name, x in model.items() if x["infer"].get("was_observed")}
        if not data:
            raise ValueError(
                "The model observes no site, so there are no data to train the guide on. Give "
                "each site of data an obs=, which may be any placeholder."
            )
        replayed = poutine.trace(poutine.replay(guide, trace))
        sites = sample_sites(replayed.get_trace(*args, **{**kwargs, "observations": data}))
        for name, site in sites.items():
            is_drawn = name in model and name not in data
            if not is_drawn or isinstance(unwrap(site["fn"]), Delta):
                raise ValueError(
                    f"The guide is scored at the model's latents, but its site {name!r} is none of "
                    "them, or is a point mass. Give each latent a distribution of its own."
                )
            if validation_enabled():
                check_site_shape(site, nesting)
            densities.append(scaled(log_density(site), site))
        if validation_enabled():
            check_model_guide_match(model, sites, (), nesting)
    return -sum_entries(densities)
