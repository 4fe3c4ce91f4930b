"""The guide that ``ppl.fit`` chooses: a normal distribution, trained in whitened coordinates."""

from typing import Any

import torch
from torch import Tensor, nn

from ppl import primitives
from ppl.distributions import (
    Delta,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    TorchDistribution,
)
from ppl.infer.autoguide import AutoContinuous

MAX_FULL_RANK = 200
_MAX_LOW_RANK = 2000
_RANK = 10
_INITIAL_SCALE = 0.1


class WhitenedNormal(AutoContinuous):
    """The unconstrained latents are ``center + basis @ u``, and the parameters describe ``u``.

    ``u`` stays near a standard normal, so one rate suits every model. ``basis`` is a matrix for
    the full-rank family, and otherwise a vector of scales.
    """

    center: Tensor
    basis: Tensor
    log_det: Tensor

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        start, size = self._init_loc(), self.latent_dim
        self.shift = nn.Parameter(torch.zeros_like(start))
        self.log_scale = nn.Parameter(torch.zeros_like(start))
        if size <= MAX_FULL_RANK:
            self.family = "full rank"
            self.mixing = nn.Parameter(start.new_zeros(size, size))
        elif size <= _MAX_LOW_RANK:
            self.family = "low rank"
            self.mixing = nn.Parameter(start.new_empty(size, _RANK).normal_(std=0.1))
        else:
            self.family = "mean field"
        basis = start.new_empty((size,) * (2 if self.family == "full rank" else 1))
        frame = {"center": start.clone(), "basis": basis, "log_det": start.new_zeros(())}
        for name, value in frame.items():
            self.register_buffer(name, value, persistent=False)
        self.set_frame(start, torch.full_like(start, _INITIAL_SCALE))

    @torch.no_grad()
    def set_frame(self, center: Tensor, basis: Tensor) -> None:
        """Changes the coordinates in place, so that compiled steps remain valid."""
        basis = basis.diag() if basis.dim() < self.basis.dim() else basis
        self.center.copy_(center)
        self.basis.copy_(basis)
        self.log_det.copy_(basis.double().slogdet()[1] if basis.dim() == 2 else basis.log().sum())

    @torch.no_grad()
    def rewhiten(self) -> None:
        """Moves what the parameters have learnt into the frame; the distribution stays the same."""
        is_full = self.family == "full rank"
        basis = self.basis @ self._factor() if is_full else self.basis * self.log_scale.exp()
        self.set_frame(self._from_whitened(self.shift), basis)
        for parameter in (self.shift, self.log_scale, *([self.mixing] if is_full else [])):
            parameter.zero_()

    def _factor(self) -> Tensor:
        # A row's many entries together get as much noise from the optimizer as its diagonal.
        if self.family == "full rank":
            return self.log_scale.exp().diag() + self.mixing.tril(-1) * self.latent_dim**-0.5
        return self.log_scale.exp().unsqueeze(-1) * self.mixing * _RANK**-0.5

    def _whitened(self) -> TorchDistribution:
        if self.family == "full rank":
            return MultivariateNormal(self.shift, scale_tril=self._factor(), validate_args=False)
        if self.family == "low rank":
            variance = (2 * self.log_scale).exp()
            return LowRankMultivariateNormal(
                self.shift, self._factor(), variance, validate_args=False
            )
        return Normal(self.shift, self.log_scale.exp(), validate_args=False).to_event(1)

    def _from_whitened(self, u: Tensor) -> Tensor:
        return self.center + (u @ self.basis.mT if self.basis.dim() == 2 else u * self.basis)

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        name, infer = f"_{self._pyro_name}", {"is_auxiliary": True}
        u = primitives.sample(f"{name}_whitened", self._whitened(), infer=infer)
        flat = Delta(self._from_whitened(u), -self.log_det, event_dim=1, validate_args=False)
        return primitives.sample(f"{name}_latent", flat, infer=infer)

    def get_posterior(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        loc, scale = self._from_whitened(self.shift), self.log_scale.exp()
        if self.family == "full rank":
            factor = torch.linalg.qr((self.basis @ self._factor()).mT)[1].mT
            return MultivariateNormal(loc, scale_tril=factor * factor.diagonal().sign())
        if self.family == "low rank":
            factor = self.basis.unsqueeze(-1) * self._factor()
            return LowRankMultivariateNormal(loc, factor, (self.basis * scale).square())
        return Normal(loc, self.basis * scale).to_event(1)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.family == "full rank":
            return self._from_whitened(self.shift), (self.basis @ self._factor()).norm(dim=-1)
        return self._from_whitened(self.shift), self.basis * self._whitened().stddev

    @torch.no_grad()
    def draw_flat(self, count: int) -> tuple[Tensor, Tensor]:
        """Unconstrained draws, one in each row, and their log densities."""
        whitened = self._whitened()
        u = whitened.sample(torch.Size([count]))
        return self._from_whitened(u), whitened.log_prob(u) - self.log_det


def no_guide(*args: Any, **kwargs: Any) -> None:
    """The guide of a model that has no continuous latent site."""
