"""Neural transport: a fitted guide's flow as a change of variables for the model."""

import threading
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ppl import poutine, primitives
from ppl.ambient import HANDLER_STACK
from ppl.distributions import Delta
from ppl.infer.autoguide.call import Visit
from ppl.infer.autoguide.joint import AutoContinuous
from ppl.infer.density.supports import bijection
from ppl.infer.reparam.reparam import Reparam, ReparamMessage, ReparamResult, unchanged
from ppl.poutine.mask_messenger import MaskMessenger
from ppl.poutine.messenger import Messenger, block_messengers
from ppl.poutine.reparam_messenger import ReparamMessenger
from ppl.poutine.runtime import Message
from ppl.poutine.scale_messenger import ScaleMessenger


def _weights_within_model() -> list[Messenger]:
    """The masks and scales between the present site and ``poutine.reparam``."""
    inner = takewhile(lambda h: not isinstance(h, ReparamMessenger), HANDLER_STACK.get())
    return [handler for handler in inner if isinstance(handler, MaskMessenger | ScaleMessenger)]


class NeuTraReparam(Reparam):
    """Replaces all of a fitted ``guide``'s sites by one, ``<first site>_shared_latent``.

    Its posterior is standard normal if the guide is exact. Use one instance for all sites.
    """

    def __init__(self, guide: AutoContinuous) -> None:
        if not isinstance(guide, AutoContinuous):
            raise TypeError(
                "NeuTraReparam needs a joint guide, such as AutoMultivariateNormal or "
                f"AutoIAFNormal, but got a {type(guide).__name__}."
            )
        self.guide = guide
        self._pending: dict[int, dict[str, Tensor]] = {}  # By thread; empty between runs.

    def reparam(self, fn: Callable[..., Any] | None = None) -> Any:
        """Wraps the model ``fn``."""
        return poutine.reparam(fn, config=self._configure)

    def _configure(self, msg: Message) -> "NeuTraReparam":
        return self

    def _check_fitted(self) -> None:
        if not self.guide.latent_sites:
            raise ValueError("NeuTraReparam's guide has never been called. Fit it first.")

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        self._check_fitted()
        name, fn, latents = msg["name"], msg["fn"], self.guide.latent_sites
        latent = next((latent for latent in latents if latent.name == name), None)
        if latent is None:
            return unchanged(msg)
        if msg["is_observed"] or any(plate.subsample_size for plate in latent.plates):
            raise ValueError(
                f"NeuTraReparam cannot transport site {name!r}, which is observed or subsampled. "
                "Fit the guide to the model as it is run here, on all rows."
            )
        thread, weights = threading.get_ident(), _weights_within_model()
        if latent is latents[0]:
            inner = {plate.name for plate in latent.plates}
            with block_messengers(
                lambda h: h in weights or (isinstance(h, primitives.plate) and h.name in inner)
            ):
                self._pending[thread] = self._transport(f"{name}_shared_latent")
        pending = self._pending.get(thread, {})
        if name not in pending:
            raise ValueError(
                f"NeuTraReparam met site {name!r} before {latents[0].name!r}. Give the same "
                "instance to every site of the guide, and keep their order."
            )
        free = pending.pop(name)
        if not pending:
            del self._pending[thread]
        visit = Visit(latent, bijection(fn.support), None, ())
        value = visit.constrain(free)
        log_density, log_jacobian = fn.log_prob(value), visit.log_jacobian(free, value)
        if weights:  # They belong to the site's density, and not to the change of variables.
            for mask in (h.mask for h in weights if isinstance(h, MaskMessenger)):
                if isinstance(mask, Tensor):
                    log_jacobian = torch.where(mask, log_jacobian, -visit.padding_cost(free))
            with block_messengers(lambda h: h in weights):
                primitives.factor(f"{name}_jacobian", log_jacobian)
            log_jacobian = torch.zeros_like(log_jacobian)
        log_density = log_density + log_jacobian
        value = value.expand(log_density.shape + fn.event_shape)
        return {
            "fn": Delta(value, log_density, latent.event_dim),
            "value": value,
            "is_observed": True,
        }

    def _flow(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        # The guide's parameters are constants of the new model.
        with poutine.block():
            transform = self.guide.get_transform()
            flat = transform(noise)
            log_jacobian = transform.log_abs_det_jacobian(noise, flat)
        return flat, log_jacobian.sum(-1) if transform.domain.event_dim == 0 else log_jacobian

    def _transport(self, name: str) -> dict[str, Tensor]:
        with poutine.block():
            base = self.guide.get_base_dist()
        noise = primitives.sample(name, base.mask(False))
        flat, log_jacobian = self._flow(noise)
        primitives.factor(f"{name}_jacobian", log_jacobian)
        return self.guide.split_latent(flat, overlap=True)

    def transform_sample(self, latent: Tensor, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Maps draws of the shared latent, with any leading dims, to the model's own sites."""
        self._check_fitted()
        with torch.no_grad():
            return self.guide.site_values(self._flow(latent)[0], *args, **kwargs)
