"""An autoguide that keeps the correlations of thousands of latents, by the model's structure."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ppl import poutine, primitives
from ppl.distributions import Delta, Normal, constraints
from ppl.distributions.transforms import AffineTransform, ComposeTransform, Transform
from ppl.infer.autoguide.joint import AutoContinuous
from ppl.infer.density.initialization import InitFn, init_to_median
from ppl.infer.density.log_density import ModelDensity
from ppl.infer.density.search import find_modes
from ppl.infer.density.start import is_repeatable
from ppl.infer.density.surface import Surface
from ppl.infer.density.transport import MAX_LATENTS, SparseTransport, fit_transport
from ppl.infer.posterior.structure import WholePlates
from ppl.nn.module import PyroParam
from ppl.util import preserve_rng_state, set_rng_seed


class AutoSparseNormal(AutoContinuous):
    """A dense normal over a few global latents and, given those, a sparse one over the local ones.

    It suits time series, groups and crossed effects with up to 50,000 latents. Its first call
    finds which latents are linked and fits their correlations, on all the data. SVI then trains
    ``loc`` and ``scale``, which shift and stretch standard noise, so a rate near 0.003 suits it.
    """

    scale: Any

    def __init__(
        self,
        model: Callable[..., Any],
        init_loc_fn: InitFn = init_to_median,
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_loc_fn, create_plates=create_plates)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        start = self._init_loc()
        with preserve_rng_state(), poutine.block(), torch.no_grad():
            set_rng_seed(0)  # So that a resumed fit finds the structure that its buffers have.
            transport = self._search(args, kwargs)
        self._levels, self.factor = transport.levels, nn.Module()
        for name, part in transport.parts.items():
            dtype = start.dtype if part.is_floating_point() else part.dtype
            self.factor.register_buffer(name, part.to(dtype).to(start.device))
        self.loc = nn.Parameter(torch.zeros_like(start))
        self.scale = PyroParam(torch.ones_like(start), constraints.positive)

    def _search(self, args: tuple, kwargs: dict[str, Any]) -> SparseTransport:
        name = type(self).__name__
        density = ModelDensity(WholePlates()(self.model), args, kwargs, method=name)
        start = density.draw_start(self.init_loc_fn)
        if list(start) != [x.name for x in self._latents] or not is_repeatable(density, start):
            raise ValueError(
                f"{name} needs the whole model, and one that draws no numbers of its own. Use "
                "AutoLowRankMultivariateNormal for a part of a model."
            )
        density.find_unused(start)
        surface = Surface(density, start)
        modes = find_modes(surface) if self.latent_dim <= MAX_LATENTS else []
        if not modes or (transport := fit_transport(surface, modes[0])) is None:
            raise ValueError(
                f"{name} found no sparse factor for these {self.latent_dim:,} latents: they are "
                f"more than {MAX_LATENTS:,}, or too many of them are linked with each other. Use "
                "AutoLowRankMultivariateNormal."
            )
        return transport

    def _transport(self) -> SparseTransport:
        return SparseTransport(dict(self.factor.named_buffers()), self._levels)

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        return ComposeTransform([AffineTransform(self.loc, self.scale, 1), self._transport()])

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        name, infer = f"_{self._pyro_name}", {"is_auxiliary": True}
        normal = Normal(self.loc, self.scale, validate_args=False).to_event(1)
        noise = primitives.sample(f"{name}_noise", normal, infer=infer)
        flat, log_det = self._transport().forward(noise)
        point = Delta(flat, -log_det, 1, validate_args=False)
        return primitives.sample(f"{name}_latent", point, infer=infer)
