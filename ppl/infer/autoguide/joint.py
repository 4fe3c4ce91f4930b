"""Autoguides with one distribution over the concatenation of all unconstrained latents."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppl import poutine, primitives
from ppl.distributions import (
    Delta,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    TorchDistribution,
    TransformedDistribution,
    constraints,
)
from ppl.distributions.transforms import AffineTransform, LowerCholeskyAffine, Transform
from ppl.distributions.util import eye_like
from ppl.infer.autoguide.base import AutoGuide
from ppl.infer.autoguide.call import Values, Visit
from ppl.infer.autoguide.mean_field import check_init_scale
from ppl.infer.autoguide.quantiles import site_quantiles
from ppl.infer.density.initialization import InitFn, init_to_median, init_to_value
from ppl.infer.density.log_density import ModelDensity
from ppl.nn.module import PyroParam
from ppl.ops.precision import in_float64


class AutoContinuous(AutoGuide):
    """The base of guides over one flat vector of ``latent_dim`` unconstrained values.

    A subclass defines :meth:`get_posterior`, or :meth:`get_transform` to shape standard noise.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        init_loc_fn: InitFn = init_to_median,
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, create_plates=create_plates)
        self.init_loc_fn = init_loc_fn

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.latent_dim = sum(latent.start.numel() for latent in self._latents)
        if self.latent_dim == 0:
            raise RuntimeError(
                f"{type(self).__name__} found no continuous latent site. Use an empty guide."
            )

    def _init_loc(self) -> Tensor:
        """The flat vector of starting values."""
        return torch.cat([latent.start.reshape(-1) for latent in self._latents])

    def get_base_dist(self) -> TorchDistribution:
        """The noise that :meth:`get_transform` maps to the posterior."""
        like = next(self.parameters(), self._latents[0].start)
        return Normal(like.new_zeros(self.latent_dim), 1.0).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        """The bijection from :meth:`get_base_dist` to :meth:`get_posterior`."""
        raise NotImplementedError(f"{type(self).__name__} has no get_transform().")

    def get_posterior(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        """The distribution of the flat unconstrained vector."""
        return TransformedDistribution(self.get_base_dist(), self.get_transform(*args, **kwargs))

    def sample_latent(self, *args: Any, **kwargs: Any) -> Tensor:
        """Draws the flat unconstrained vector, at an auxiliary site."""
        posterior = self.get_posterior(*args, **kwargs)
        name = f"_{self._pyro_name}_latent"
        return primitives.sample(name, posterior, infer={"is_auxiliary": True})

    def split_latent(self, flat: Tensor, overlap: bool = False) -> Values:
        """Cuts ``flat`` into each site's unconstrained value.

        Its leading dims are sample dims, or with ``overlap`` the batch dims of outer plates,
        which already leave room for the site's own.
        """
        pieces = flat.split([latent.start.numel() for latent in self._latents], dim=-1)
        values = {}
        for latent, piece in zip(self._latents, pieces, strict=True):
            lead = flat.shape[:-1]
            if overlap:
                lead = lead[: max(len(lead) - latent.batch_dim, 0)]
            if lead.numel() != flat.shape[:-1].numel():
                raise ValueError(
                    f"Site {latent.name!r} has {latent.batch_dim} batch dims, which collide with "
                    "a plate around the guide. Raise max_plate_nesting, or use .to_event()."
                )
            values[latent.name] = piece.reshape(lead + latent.start.shape)
        return values

    def site_values(self, flat: Tensor, /, *args: Any, **kwargs: Any) -> Values:
        """The sites' values at flat vectors with any leading dims. Takes the model's arguments."""
        if not self._has_moving_support():
            free = self.split_latent(flat)
            return {
                x.name: free[x.name] if x.transform is None else x.transform(free[x.name])
                for x in self._latents
            }
        rows = flat.reshape(-1, self.latent_dim)
        draws = [self._constrain(self.split_latent(row), args, kwargs) for row in rows]
        return {
            x.name: torch.stack([draw[x.name] for draw in draws]).reshape(flat.shape[:-1] + x.shape)
            for x in self._latents
        }

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draws every latent site, and returns the values by name."""
        self._prepare(args, kwargs)
        pieces = self.split_latent(self.sample_latent(*args, **kwargs), overlap=True)

        def draw(visit: Visit) -> Tensor:
            name = visit.latent.name
            normal = self._loc_scale(*args, **kwargs) if visit.is_angle else None
            marginal = [visit.select(self.split_latent(x)[name]) for x in normal or ()]
            return _emit(visit, pieces[name], marginal)

        return self._visit(draw, args, kwargs)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor] | None:
        """The mean and marginal scale of the flat vector, if it is normal."""
        return None

    def median(self, *args: Any, **kwargs: Any) -> Values:
        """The image of the posterior's location; for a flow, medians estimated from draws."""
        with self._summarising(args, kwargs):
            normal = self._loc_scale(*args, **kwargs)
            if normal is not None:
                return self._constrain(self.split_latent(normal[0]), args, kwargs)
            medians = self.quantiles([0.5], *args, **kwargs)
            return {name: value[0] for name, value in medians.items()}

    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """The marginal quantiles of each site, stacked along a new first dim."""
        with self._summarising(args, kwargs):
            normal = self._loc_scale(*args, **kwargs)
            locs, scales = ({}, {}) if normal is None else map(self.split_latent, normal)
            normals = {name: (loc, scales[name]) for name, loc in locs.items()}

            def draw_free(count: int) -> Values:
                return self.split_latent(
                    self.get_posterior(*args, **kwargs).sample(torch.Size([count]))
                )

            return site_quantiles(self, quantiles, normals, draw_free, args, kwargs)


def _emit(visit: Visit, whole: Tensor, normal: Sequence[Tensor]) -> Tensor:
    free = visit.select(whole)
    value = visit.constrain(free)
    if visit.transform is None and visit.mask is None:
        return visit.emit(value)
    log_density = -visit.log_jacobian(free, value, normal)
    if visit.mask is not None:
        log_density = torch.where(visit.mask, log_density, visit.padding_cost(free))
    return visit.emit(value, log_density)


class _AutoGaussian(AutoContinuous):
    """A normal posterior with the parameters ``loc`` and ``scale``, and perhaps more."""

    scale_constraint = constraints.softplus_positive
    loc: Tensor
    scale: Any

    def __init__(
        self,
        model: Callable[..., Any],
        init_loc_fn: InitFn = init_to_median,
        init_scale: float = 0.1,
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_loc_fn, create_plates=create_plates)
        self._init_scale = check_init_scale(init_scale)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        start = self._init_loc()
        self.loc = nn.Parameter(start)
        self.scale = PyroParam(torch.full_like(start, self._init_scale), self.scale_constraint)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        posterior = self.get_posterior(*args, **kwargs)
        return posterior.mean, posterior.stddev


class AutoDiagonalNormal(_AutoGaussian):
    """A normal posterior with diagonal covariance."""

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        return AffineTransform(self.loc, self.scale, event_dim=1)

    def get_posterior(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        return Normal(self.loc, self.scale, validate_args=False).to_event(1)


class AutoMultivariateNormal(_AutoGaussian):
    """A normal posterior whose full covariance has the factor ``scale[:, None] * scale_tril``."""

    scale_tril_constraint = constraints.unit_lower_cholesky
    scale_tril: Any

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        identity = eye_like(self._init_loc(), self.latent_dim)
        self.scale_tril = PyroParam(identity, self.scale_tril_constraint)

    def _cholesky(self) -> Tensor:
        return self.scale.unsqueeze(-1) * self.scale_tril

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        return LowerCholeskyAffine(self.loc, self._cholesky())

    def get_posterior(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        return MultivariateNormal(self.loc, scale_tril=self._cholesky(), validate_args=False)


class AutoLowRankMultivariateNormal(_AutoGaussian):
    """A normal posterior whose covariance is diagonal plus a matrix of rank ``rank``.

    The rank defaults to the square root of ``latent_dim``.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        init_loc_fn: InitFn = init_to_median,
        init_scale: float = 0.1,
        rank: int | None = None,
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        if rank is not None and not (isinstance(rank, int) and rank > 0):
            raise ValueError(f"rank must be a positive integer or None, but got {rank!r}.")
        super().__init__(model, init_loc_fn, init_scale, create_plates=create_plates)
        self._init_scale *= 0.5**0.5  # The diagonal and the factor share the starting variance.
        self.rank = rank

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.rank = self.rank or round(self.latent_dim**0.5)
        factor = self._init_loc().new_empty(self.latent_dim, self.rank)
        self.cov_factor = nn.Parameter(factor.normal_(std=self.rank**-0.5))

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        posterior = self.get_posterior(*args, **kwargs)
        return LowerCholeskyAffine(posterior.loc, posterior.scale_tril)

    def get_posterior(self, *args: Any, **kwargs: Any) -> LowRankMultivariateNormal:
        scale = self.scale
        factor = scale.unsqueeze(-1) * self.cov_factor
        return LowRankMultivariateNormal(self.loc, factor, scale.square(), validate_args=False)


class AutoLaplaceApproximation(AutoContinuous):
    """Finds the mode in unconstrained space; :meth:`laplace_approximation` adds the spread."""

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.loc = nn.Parameter(self._init_loc())

    def get_posterior(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        return Delta(self.loc, event_dim=1)

    def _loc_scale(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return self.loc, torch.zeros_like(self.loc)

    def laplace_approximation(self, *args: Any, **kwargs: Any) -> AutoMultivariateNormal:
        """A normal guide at the present mode, whose precision is the Hessian of the loss there.

        Takes the model's arguments.
        """
        with self._summarising(args, kwargs):
            mode = self.loc.detach().clone()
        density = ModelDensity(self.model, args, kwargs, method="The Laplace approximation")
        with poutine.block():
            density.draw_start(init_to_value(values=self.site_values(mode, *args, **kwargs)))
            density.find_unused(self.split_latent(mode))
            hessian = torch.autograd.functional.hessian(
                lambda flat: -density(self.split_latent(flat)), mode
            )
        # With the order reversed, the inverse of the precision's factor is the covariance's.
        factor, failed_at = torch.linalg.cholesky_ex(in_float64(hessian).flip(0, 1))
        if failed_at:
            names = [latent.name for latent in self._latents for _ in range(latent.start.numel())]
            raise ValueError(
                f"The loss does not curve upwards at site {names[-int(failed_at)]!r}, so this "
                "point is no mode. Fit for longer, or give the site a more informative prior."
            )
        identity = eye_like(factor, len(mode))
        cholesky = torch.linalg.solve_triangular(factor.flip(0, 1).mT, identity, upper=False)
        return LaplacePosterior(self, mode, cholesky.to(mode.dtype).to(mode.device))


class LaplacePosterior(AutoMultivariateNormal):
    """The result of a Laplace approximation. It holds buffers, and nothing to train."""

    def __init__(self, source: AutoContinuous, loc: Tensor, cholesky: Tensor) -> None:
        super().__init__(source.model, create_plates=source.create_plates)
        self._latents, self._followed = source._latents, source._followed
        self.latent_dim, self._ready = source.latent_dim, True
        scale = cholesky.norm(dim=-1)
        self.register_buffer("loc", loc)
        self.register_buffer("scale", scale)
        self.register_buffer("scale_tril", cholesky / scale.unsqueeze(-1))
