"""Rules that choose a reparameteriser for each site."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch.distributions as td

from ppl import poutine
from ppl.distributions import ProjectedNormal
from ppl.infer.reparam.loc_scale import LocScaleReparam, check_centered, is_loc_scale
from ppl.infer.reparam.reparam import Reparam, unwrap
from ppl.infer.reparam.transform import TransformReparam, is_transformed
from ppl.infer.reparam.via_normal import ProjectedNormalReparam
from ppl.poutine.runtime import Message


class Strategy(ABC):
    """A configuration for ``poutine.reparam`` that is also a decorator for models.

    ``config`` holds the choices made so far, by site name.
    """

    def __init__(self) -> None:
        self.config: dict[str, Reparam | None] = {}

    @abstractmethod
    def configure(self, msg: Message) -> Reparam | None:
        """Chooses for a site, the first time that it is seen."""

    def __call__(self, msg_or_fn: Message | Callable[..., Any]) -> Any:
        if callable(msg_or_fn):
            return poutine.reparam(msg_or_fn, config=self)
        name = msg_or_fn["name"]
        if name not in self.config:
            self.config[name] = self.configure(msg_or_fn)
        return self.config[name]


class MinimalReparam(Strategy):
    """Changes only the latents that autoguides and MCMC cannot handle: projected normals."""

    def configure(self, msg: Message) -> Reparam | None:
        return None if msg["is_observed"] else _needed(unwrap(msg["fn"]))


def _needed(fn: object) -> Reparam | None:
    if is_transformed(fn) and _needed(unwrap(fn.base_dist)):
        return TransformReparam()
    return ProjectedNormalReparam() if isinstance(fn, ProjectedNormal) else None


class AutoReparam(Strategy):
    """Moves transformed latents to their base, and decentres location-scale latents.

    It also does what :class:`MinimalReparam` does. ``centered`` is as in
    :class:`LocScaleReparam`; use 0.0 for MCMC.
    """

    def __init__(self, *, centered: float | None = None) -> None:
        check_centered(centered)
        super().__init__()
        self.centered = centered

    def configure(self, msg: Message) -> Reparam | None:
        fn = unwrap(msg["fn"])
        if msg["is_observed"] or not isinstance(fn, td.Distribution):
            return None
        if is_transformed(fn) and all(t.bijective for t in fn.transforms):
            return TransformReparam()
        if is_loc_scale(fn) and not msg["name"].endswith("_decentered"):
            return LocScaleReparam(self.centered)
        return _needed(fn)
