"""The guide that ``ppl.fit`` chooses: a normal distribution, trained in whitened coordinates."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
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
from ppl.distributions.util import eye_like
from ppl.infer.autoguide import AutoContinuous
from ppl.infer.density.search import MAX_FULL_RANK
from ppl.nn.module import pyro_method
from ppl.ops.precision import in_float64

_MAX_LOW_RANK = 2000
_RANK = 10
_MAX_LEADERS = 8
_INITIAL_SCALE = 0.1
_ENTRIES_AT_ONCE = 100_000  # More would leave the cache.
_MEAN_RADIUS = 1.3545  # Of sqrt(1 + x^2) for a standard normal x.


class WhitenedNormal(AutoContinuous):
    """The unconstrained latents are ``center + basis @ u``, and the parameters describe ``u``.

    ``u`` stays near a standard normal, so one rate suits every model. ``basis`` is a matrix for
    the full-rank family, and otherwise a vector of scales. That family also bends its noise, as a
    plain normal gives the scale of a hierarchy some three quarters of its true spread.
    The sparse family is skewed too, and leaves its correlations to the density's transport.
    """

    center: Tensor
    basis: Tensor
    log_det: Tensor
    order: Tensor
    #: Whether the guide bends, and leaves its score out of gradients. That needs the plain ELBO.
    path_derivative = False
    family: str

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        start, size = self._init_loc(), self.latent_dim
        self.shift = nn.Parameter(torch.zeros_like(start))
        self.log_scale = nn.Parameter(torch.zeros_like(start))
        if size <= MAX_FULL_RANK:
            self.family = "full rank"
            self.mixing = nn.Parameter(start.new_zeros(size, size))
            self.register_buffer("order", self._scales_first(), persistent=False)
            self.skew = nn.Parameter(torch.zeros_like(start))
            self.funnel = nn.Parameter(start.new_zeros(size - self._leaders, self._leaders))
        elif size <= _MAX_LOW_RANK:
            self.family = "low rank"
            self.mixing = nn.Parameter(start.new_empty(size, _RANK).normal_(std=0.1))
        else:
            self.family = "mean field"
        basis = start.new_empty((size,) * (2 if self.family == "full rank" else 1))
        frame = {"center": start.clone(), "basis": basis, "log_det": start.new_zeros(())}
        for name, value in frame.items():
            self.register_buffer(name, value, persistent=False)
        self.start_at(start, torch.full_like(start, _INITIAL_SCALE))

    def become_sparse(self) -> None:
        """Gives up its own correlations, for coordinates that need none."""
        if self.family == "low rank":
            del self.mixing
        if self.family != "sparse":
            self.family, self.skew = "sparse", nn.Parameter(torch.zeros_like(self.shift))

    def _scales_first(self) -> Tensor:
        """An order of the entries. It starts with the few that may be scales of the others."""
        starts = [0, *itertools.accumulate(x.start.numel() for x in self._latents)]
        bounded = [i for i, x in enumerate(self._latents) if x.transform is not None]
        first: list[int] = []
        for index in sorted(bounded, key=lambda i: starts[i + 1] - starts[i]):
            if len(first) + starts[index + 1] - starts[index] <= _MAX_LEADERS:
                first += range(starts[index], starts[index + 1])
        self._leaders = len(first)
        rest = [entry for entry in range(self.latent_dim) if entry not in first]
        return torch.tensor(first + rest, device=self.shift.device)

    @torch.no_grad()
    def start_at(self, center: Tensor, root: Tensor) -> None:
        """Starts at the normal with this mean, and these scales or root of its covariance."""
        if self.family == "full rank":
            # A triangular root makes each leading entry of the noise stand for one scale.
            root, order = root.diag() if root.dim() == 1 else root, self.order.to(root.device)
            lower = torch.linalg.qr(root[order].mT)[1].mT
            root = (lower * lower.diagonal().sign())[order.argsort()]
        self.set_frame(center, root)

    @torch.no_grad()
    def set_frame(self, center: Tensor, basis: Tensor) -> None:
        """Changes the coordinates in place, so that compiled steps remain valid."""
        self.center.copy_(center.to(self.center.dtype))
        self.basis.copy_(basis.to(self.basis.dtype))
        log_det = in_float64(basis).slogdet()[1] if basis.dim() == 2 else basis.log().sum()
        self.log_det.copy_(log_det.to(self.log_det.dtype))

    @torch.no_grad()
    def rewhiten(self) -> None:
        """Moves what the parameters have learnt into the frame; the distribution stays the same."""
        is_full = self.family == "full rank"
        basis = self.basis @ self._factor() if is_full else self.basis * self.log_scale.exp()
        self.set_frame(self._from_whitened(self.shift), basis)
        for parameter in (self.shift, self.log_scale, *([self.mixing] if is_full else [])):
            parameter.zero_()

    def snapshot(self) -> dict[str, Tensor]:
        return {name: value.detach().clone() for name, value in self._tensors().items()}

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        for name, value in self._tensors().items():
            value.copy_(state[name])

    @contextmanager
    def holding(self, state: dict[str, Tensor]) -> Iterator[None]:
        """Stands for an earlier snapshot, for a while."""
        present = self.snapshot()
        self.restore(state)
        try:
            yield
        finally:
            self.restore(present)

    def _tensors(self) -> dict[str, Tensor]:
        return {**dict(self.named_parameters()), **dict(self.named_buffers())}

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

    def _skewed(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Skews standard normal noise.

        Returns the result, its log density, and minus the gradient of that by the result.
        """
        skew, radius = 0.9 * self.skew.tanh(), (1 + noise.square()).sqrt()
        skewed = noise + skew * (radius - _MEAN_RADIUS)
        with torch.no_grad():
            jacobian = 1 + skew * noise / radius
            terms = (noise.square() + math.log(2 * math.pi)) / 2 + jacobian.log()
            return skewed, -terms.sum(-1), (noise + skew / (radius**3 * jacobian)) / jacobian

    def _bend(self, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Like :meth:`_skewed`, but also lets the leading entries scale the others."""
        (skewed, log_density, slope), count = self._skewed(noise), self._leaders
        funnel = self.funnel / math.sqrt(max(count, 1))
        log_stretch = skewed[..., :count] @ funnel.mT
        stretch = log_stretch.exp()
        bent = torch.cat([skewed[..., :count], skewed[..., count:] * stretch], -1)
        with torch.no_grad():
            pull = (1 - slope[..., count:] * skewed[..., count:]) @ funnel
            slope = torch.cat([slope[..., :count] + pull, slope[..., count:] / stretch], -1)
            return bent, log_density - log_stretch.sum(-1), slope

    def _draw_with_path_derivative(self) -> tuple[Tensor, Tensor]:
        """A draw and its log density. An ELBO's option would double the program to compile."""
        noise, scale = torch.randn_like(self.shift), self.log_scale.exp()
        log_det = self.log_scale.sum()
        if self.family == "full rank":
            factor, (bent, log_density, slope) = self._factor(), self._bend(noise)
            u, value = self.shift + factor @ bent, (log_density - log_det).detach()
            if not torch.is_grad_enabled():
                return u, value
            slope = torch.linalg.solve_triangular(factor.detach().mT, slope[:, None], upper=True)
            return u, value - slope[:, 0] @ (u - u.detach())
        if self.family == "sparse":
            skewed, log_density, slope = self._skewed(noise)
            u = self.shift + scale * skewed
            return u, (log_density - log_det).detach() - (slope / scale).detach() @ (u - u.detach())
        if self.family == "low rank":
            mixing = self.mixing * _RANK**-0.5
            noise = noise + mixing @ torch.randn_like(mixing[0])
            offset, noise, mixing = scale * noise, noise.detach(), mixing.detach()
            root = torch.linalg.cholesky(mixing.mT @ mixing + eye_like(mixing, _RANK))
            half = torch.linalg.solve_triangular(root, (noise @ mixing)[:, None], upper=False)
            inner = torch.linalg.solve_triangular(root.mT, half, upper=True)[:, 0]
            slope = (noise - mixing @ inner) / scale  # By the Woodbury identity.
            log_det = log_det + root.diagonal().log().sum()
        else:
            offset, slope = scale * noise, noise / scale
        # The slope is the precision times the offset: minus the gradient of the log density.
        slope, u = slope.detach().reshape(-1), self.shift + offset
        value = -(slope @ offset + self.latent_dim * math.log(2 * math.pi)) / 2 - log_det
        return u, value.detach() - slope @ (u - u.detach())

    def _from_whitened(self, u: Tensor) -> Tensor:
        return self.center + (u @ self.basis.mT if self.basis.dim() == 2 else u * self.basis)

    @pyro_method
    def draw_one(self) -> tuple[Tensor, Tensor]:
        """A flat vector and its log density, for a loss that scores it without sample sites."""
        u, log_density = self._draw_with_path_derivative()
        return self._from_whitened(u), log_density - self.log_det

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        name, infer = f"_{self._pyro_name}", {"is_auxiliary": True}
        if self.path_derivative:
            u, log_density = self._draw_with_path_derivative()
        else:
            u = primitives.sample(f"{name}_whitened", self._whitened(), infer=infer)
            log_density = torch.zeros_like(u[..., 0])
        flat = Delta(self._from_whitened(u), log_density - self.log_det, 1, validate_args=False)
        return primitives.sample(f"{name}_latent", flat, infer=infer)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.family == "full rank":
            return self._from_whitened(self.shift), (self.basis @ self._factor()).norm(dim=-1)
        return self._from_whitened(self.shift), self.basis * self._whitened().stddev

    @torch.no_grad()
    def draw_flat(self, count: int) -> tuple[Tensor, Tensor]:
        """Unconstrained draws, one in each row, and their log densities."""
        rows = max(_ENTRIES_AT_ONCE // self.latent_dim, 1)
        parts = [self._draw_rows(min(rows, count - start)) for start in range(0, count or 1, rows)]
        return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])

    def _draw_rows(self, count: int) -> tuple[Tensor, Tensor]:
        if self.family == "full rank":
            bent, log_density, _ = self._bend(
                self.shift.new_empty(count, self.latent_dim).normal_()
            )
            flat = self._from_whitened(self.shift + bent @ self._factor().mT)
            return flat, log_density - self.log_scale.sum() - self.log_det
        if self.family == "sparse":
            noise = self.shift.new_empty(count, self.latent_dim).normal_()
            skewed, log_density, _ = self._skewed(noise)
            flat = self._from_whitened(self.shift + self.log_scale.exp() * skewed)
            return flat, log_density - self.log_scale.sum() - self.log_det
        whitened = self._whitened()
        u = whitened.sample(torch.Size([count]))
        return self._from_whitened(u), whitened.log_prob(u) - self.log_det


def no_guide(*args: Any, **kwargs: Any) -> None:
    """The guide of a model that has no continuous latent site."""
