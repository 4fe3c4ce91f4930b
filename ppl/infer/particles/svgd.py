"""Stein variational gradient descent (Liu and Wang 2016; Singhal, Lahlou and Ranganath 2019)."""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from ppl import primitives
from ppl.common.messages import check_count
from ppl.infer.autoguide.call import Values
from ppl.infer.autoguide.joint import AutoContinuous
from ppl.infer.density.initialization import init_to_median
from ppl.infer.svi import SVI, SVIResult
from ppl.infer.trace_elbo import Trace_ELBO
from ppl.infer.tracing.dim_audit import DimAudit
from ppl.infer.tracing.runner import Model
from ppl.infer.tracing.sites import PARTICLE_PLATE
from ppl.ops.factors import PlateDim
from ppl.optim import PyroOptim
from ppl.settings import validation_enabled
from ppl.util import preserve_rng_state

__all__ = ["SVGD", "IMQSteinKernel", "RBFSteinKernel", "SteinKernel"]

_PARTICLES = "svgd_particles"


class SteinKernel(ABC):
    """The kernel by which :class:`SVGD` shares gradients among particles and keeps them apart."""

    @abstractmethod
    def log_kernel_and_grad(self, particles: Tensor) -> tuple[Tensor, Tensor]:
        """Two ``(N, N, D)`` tensors for ``(N, D)`` particles.

        Entry ``(n, m, d)`` of the first is the log kernel between coordinate ``d`` of particles
        ``n`` and ``m``. That of the second is its derivative by the coordinate of particle ``n``.
        """


class _MedianKernel(SteinKernel):
    """Its bandwidth is the median squared distance between particles, over ``log(N + 1)``."""

    def __init__(self, bandwidth_factor: float | None = None) -> None:
        self.bandwidth_factor = bandwidth_factor

    @property
    def bandwidth_factor(self) -> float | None:
        """Multiplies the bandwidth. It may be assigned between steps."""
        return self._bandwidth_factor

    @bandwidth_factor.setter
    def bandwidth_factor(self, factor: float | None) -> None:
        if factor is not None and not 0 < factor < math.inf:
            raise ValueError(f"bandwidth_factor must be positive, but got {factor!r}.")
        self._bandwidth_factor = factor

    def _gaps_and_bandwidth(self, particles: Tensor) -> tuple[Tensor, Tensor]:
        count = len(particles)
        gaps = particles - particles[:, None]
        first, second = torch.triu_indices(count, count, 1, device=particles.device)
        median = (particles[first] - particles[second]).square().median(0).values
        median = torch.where(median > 0, median, 1.0)  # Most particles share this coordinate.
        return gaps, median * ((self.bandwidth_factor or 1.0) / math.log(count + 1))


class RBFSteinKernel(_MedianKernel):
    """The kernel ``exp(-(x - y)^2 / h)`` for each coordinate, with ``h`` from the particles."""

    def log_kernel_and_grad(self, particles: Tensor) -> tuple[Tensor, Tensor]:
        gaps, bandwidth = self._gaps_and_bandwidth(particles)
        return -gaps.square() / bandwidth, 2 * gaps / bandwidth


class IMQSteinKernel(_MedianKernel):
    """The kernel ``(alpha + (x - y)^2 / h)^beta`` for each coordinate, with heavy tails."""

    def __init__(
        self, alpha: float = 0.5, beta: float = -0.5, bandwidth_factor: float | None = None
    ) -> None:
        if not beta < 0 < alpha:
            raise ValueError(f"alpha must be positive and beta negative, not {alpha} and {beta}.")
        super().__init__(bandwidth_factor)
        self.alpha, self.beta = alpha, beta

    def log_kernel_and_grad(self, particles: Tensor) -> tuple[Tensor, Tensor]:
        gaps, bandwidth = self._gaps_and_bandwidth(particles)
        base = self.alpha + gaps.square() / bandwidth
        return self.beta * base.log(), -2 * self.beta * gaps / (bandwidth * base)


class _Particles(AutoContinuous):
    """A point mass for a model in a plate of particles: one flat vector holds all of them."""

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        return primitives.param(_PARTICLES, self._init_loc)


class SVGD:
    """Moves ``num_particles`` points in unconstrained space until they spread like the posterior.

    The model must broadcast over a plate of particles, and have only continuous latents. Its
    parameters are not trained.

    >>> def model():
    ...     ppl.sample("level", dist.Normal(3.0, 1.0))
    >>> svgd = ppl.infer.SVGD(model, ppl.infer.RBFSteinKernel(), ppl.optim.Adam(lr=0.1), 20, 0)
    >>> for step in range(50):
    ...     _ = svgd.step()
    >>> round(svgd.get_named_particles()["level"].mean().item())
    3

    :param mode: ``"univariate"`` gives each coordinate its own kernel. ``"multivariate"`` uses
        their product for all, which makes the spread too small in many dimensions.
    """

    def __init__(
        self,
        model: Model,
        kernel: SteinKernel,
        optim: PyroOptim,
        num_particles: int,
        max_plate_nesting: int,
        mode: str = "univariate",
    ) -> None:
        check_count("num_particles", num_particles, 2)
        check_count("max_plate_nesting", max_plate_nesting, 0)
        if mode not in ("univariate", "multivariate"):
            raise ValueError(f"mode must be 'univariate' or 'multivariate', but got {mode!r}.")
        if not hasattr(kernel, "log_kernel_and_grad") or isinstance(kernel, type):
            raise TypeError(f"SVGD needs a kernel such as RBFSteinKernel(), but got {kernel!r}.")
        self.model = _InPlate(model, num_particles, max_plate_nesting)
        self.guide = _Particles(self.model, init_to_median)
        self.kernel, self.optim = kernel, optim
        self.num_particles, self.max_plate_nesting = num_particles, max_plate_nesting
        self._loss = _SteinLoss(kernel, self.model, mode)
        #: Takes the steps, and so serves for checkpoints and for the compiler's report.
        self.svi = SVI(self.model, self.guide, optim, self._loss)

    def step(self, /, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Moves the particles once, and returns each site's mean squared gradient."""
        self.svi.step(*args, **kwargs)
        names = (latent.name for latent in self.guide.latent_sites)
        return dict(zip(names, self._loss.squared_gradients.tolist(), strict=True))

    def run(self, /, num_steps: int, *args: Any, **kwargs: Any) -> SVIResult:
        """Takes many steps, as ``SVI.run`` does. The losses are the mean negative log density."""
        return self.svi.run(num_steps, *args, **kwargs)

    def get_named_particles(self) -> Values:
        """The particles of each site, along its first dim."""
        if not self.guide.latent_sites:
            raise RuntimeError("There are no particles yet. Call step() first.")
        return self.guide.site_values(primitives.param(_PARTICLES).detach().clone())


class _InPlate:
    def __init__(self, model: Model, size: int, nesting: int) -> None:
        self.model, self.size, self.nesting = model, size, nesting

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with primitives.plate(PARTICLE_PLATE, self.size, dim=-1 - self.nesting):
            return self.model(*args, **kwargs)


class _SteinLoss:
    """The mean negative log density, with the gradient that SVGD follows."""

    def __init__(self, kernel: SteinKernel, plated: _InPlate, mode: str) -> None:
        self.kernel, self.mode, self.count = kernel, mode, plated.size
        self.energy = Trace_ELBO(max_plate_nesting=plated.nesting + 1)
        self.unaudited: PlateDim | None = PlateDim(PARTICLE_PLATE, -1 - plated.nesting)
        self.squared_gradients = torch.empty(0)

    def __call__(self, model: Model, guide: _Particles, /, *args: Any, **kwargs: Any) -> Tensor:
        if self.unaudited and validation_enabled():  # A sum over particles would pass unnoticed.
            guide._prepare(args, kwargs)
            with preserve_rng_state(), DimAudit(self.unaudited, self.count):
                self.energy.loss(model, guide, *args, **kwargs)
            self.unaudited = None
        energy = self.energy.differentiable_loss(model, guide, *args, **kwargs)
        flat = primitives.param(_PARTICLES)
        if not energy.requires_grad:
            return energy / self.count
        sizes = [latent.start.numel() for latent in guide.latent_sites]
        points, slopes = (
            torch.cat([piece.reshape(self.count, -1) for piece in x.split(sizes)], 1)
            for x in (flat.detach(), *torch.autograd.grad(energy, flat))
        )
        log_kernel, repulsion = self.kernel.log_kernel_and_grad(points)
        if self.mode == "multivariate":
            log_kernel = log_kernel.sum(-1, keepdim=True)
        gradient = (log_kernel.exp() * (slopes[:, None] - repulsion)).mean(0)
        pieces = gradient.split([size // self.count for size in sizes], 1)
        squares = torch.stack([piece.square().mean() for piece in pieces])
        if self.squared_gradients.shape != squares.shape:
            self.squared_gradients = torch.zeros_like(squares)
        self.squared_gradients.copy_(squares)  # In place, which native code can do too.
        surrogate = (flat * torch.cat([piece.reshape(-1) for piece in pieces])).sum()
        return energy.detach() / self.count + (surrogate - surrogate.detach())
