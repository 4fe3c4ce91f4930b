"""The energy score of posterior predictions (Gneiting and Raftery 2007), which needs no density."""

import math
from typing import Any

import torch
import torch.distributions as td
from torch import Tensor

from ppl.common.messages import check_count
from ppl.distributions import ExpandedDistribution, MaskedDistribution
from ppl.distributions.masking import without_padding
from ppl.distributions.shapes import pad_rightmost
from ppl.distributions.util import scale_and_mask
from ppl.infer.elbo import ELBO
from ppl.infer.objectives.by_particle import particle_rows, refuse_elbo_options, require_pathwise
from ppl.infer.tracing.runner import Model, Runner
from ppl.infer.tracing.scoring import log_density, scaled
from ppl.infer.tracing.sites import batch_shape_of, unwrap
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_factor
from ppl.settings import validation_enabled

__all__ = ["EnergyDistance"]


class EnergyDistance(ELBO):
    """The loss ``E|X - x|^beta - E|X - X'|^beta / 2 - prior_scale * E log p(z)``.

    ``x`` is all the data as one vector, and ``X`` and ``X'`` are predictions of it from two draws
    of the guide. A site's scale and mask apply to its squared differences. The guide and the
    observed sites must be reparameterised, and the latter need no ``log_prob``.

    >>> def model():
    ...     ppl.sample("y", dist.Delta(torch.tensor(1.0)), obs=torch.tensor(4.0))
    >>> ppl.infer.EnergyDistance().loss(model, lambda: None)
    3.0

    :param beta: between 0 and 2. Choose one for which the data have a finite moment.
    :param prior_scale: the weight of the latents' log density and of the model's factors.
    :param num_particles: at least 2. They are drawn at once, so the model must broadcast.
    """

    def __init__(
        self,
        beta: float = 1.0,
        prior_scale: float = 0.0,
        num_particles: int = 2,
        max_plate_nesting: float | None = math.inf,
    ) -> None:
        if not 0 < beta < 2:
            raise ValueError(f"beta must lie strictly between 0 and 2, but got {beta!r}.")
        if not 0 <= prior_scale < math.inf:
            raise ValueError(f"prior_scale must be a number from 0 up, but got {prior_scale!r}.")
        check_count("num_particles", num_particles, 2)
        super().__init__(num_particles, max_plate_nesting, vectorize_particles=True)
        self.beta, self.prior_scale = beta, prior_scale

    def __call__(self, model: Model, guide: Model, /, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """Returns the differentiable loss."""
        return self.differentiable_loss(model, guide, *args, **kwargs)

    def _estimate(self, program: Runner) -> Tensor:
        refuse_elbo_options(self)
        run = program.run()
        require_pathwise(self, run)
        data = [x for x in run.model.values() if x["is_observed"] and not site_is_factor(x)]
        if not data:
            raise ValueError("EnergyDistance found no observed site to predict. Pass the data.")
        errors, spreads = zip(*(_squared_distances(site, program) for site in data), strict=True)
        count = self.num_particles
        total = self._power(spreads).sum() / (2 * (count - 1)) - self._power(errors).sum()
        for site in run.model.values():
            if self.prior_scale and (site_is_factor(site) or not site["is_observed"]):
                total = total + self.prior_scale * scaled(log_density(site), site).sum()
            elif site_is_factor(site):
                raise ValueError(
                    f"Factor {site['name']!r} predicts no data, so EnergyDistance counts it with "
                    "the prior, which has no weight. Pass prior_scale, or observe a distribution."
                )
        return total

    def _power(self, squares: tuple[Tensor, ...]) -> Tensor:
        total = sum(squares[1:], squares[0])
        is_zero = total == 0  # The root has no finite slope there.
        return torch.where(is_zero, 0.0, torch.where(is_zero, 1.0, total) ** (self.beta / 2))


def _squared_distances(site: Message, program: Runner) -> tuple[Tensor, Tensor]:
    """From each particle's prediction to the site's data, and to each other prediction."""
    fn, shape = site["fn"], batch_shape_of(site)
    if not getattr(fn, "has_rsample", False):
        raise ValueError(
            f"EnergyDistance differentiates predictions, but the {type(unwrap(fn)).__name__} at "
            f"the observed site {site['name']!r} has no rsample. Use a continuous distribution "
            "there, or Trace_ELBO."
        )
    fn = fn if fn.batch_shape == shape else fn.expand(shape)
    if isinstance(site["mask"], Tensor):
        fn = without_padding(fn, site["mask"], site["value"])
    prediction, event_dim = fn.rsample(), len(fn.event_shape)
    mask, scale = _entries_counted(site), site["scale"]
    scale = pad_rightmost(scale, event_dim) if isinstance(scale, Tensor) else scale
    weights = scale_and_mask(torch.ones_like(prediction), scale, mask)
    data = scale_and_mask(site["value"].to(prediction.dtype), mask=mask)
    if validation_enabled() and not data.isfinite().all():
        raise ValueError(
            f"The data of site {site['name']!r} are not finite. To leave NaN out, pass "
            "missing='skip' to ppl.sample."
        )
    weights, prediction, data = (
        particle_rows(x.expand(weights.shape), program, event_dim)
        for x in (weights, scale_and_mask(prediction, mask=mask), data)
    )
    gaps = prediction[:, None] - prediction
    return (weights * (prediction - data).square()).sum(-1), (weights * gaps.square()).sum(-1)


def _entries_counted(site: Message) -> Tensor | bool:
    """All masks on a site, those inside ``.to_event()`` too, shaped like its value."""
    fn, masks = site["fn"], [(site["mask"], site["fn"])]
    while isinstance(fn, td.Independent | MaskedDistribution | ExpandedDistribution):
        masks.append((getattr(fn, "counted", None), fn))
        fn = fn.base_dist
    counted: Tensor | bool = True
    for mask, owner in masks:
        if isinstance(mask, Tensor):
            counted = pad_rightmost(mask, len(owner.event_shape)) & counted
        elif mask is False:
            return False
    return counted
