"""Distributions of real vectors and of matrices."""

import math
from typing import Any, Self, cast

import torch
import torch.distributions as td
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from ppl.distributions import constraints, densities
from ppl.distributions.continuous import Chi2, Normal
from ppl.distributions.family import Real, as_parameter, require_one
from ppl.distributions.numerics import widen
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.distributions.transformed import TransformedDistribution
from ppl.distributions.transforms import CorrMatrixCholeskyTransform, LowerCholeskyAffine
from ppl.distributions.validation import OutOfBounds, check_parameter, describe_invalid, holds

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)


def _joint_shape(owner: object, loc: Tensor, name: str, matrix: Tensor) -> torch.Size:
    """The batch and event shape of a vector and a matching square matrix."""
    if (
        loc.dim() < 1
        or matrix.dim() < 2
        or matrix.shape[-1] != matrix.shape[-2]
        or loc.shape[-1] != matrix.shape[-1]
    ):
        raise ValueError(
            f"{type(owner).__name__} needs loc of shape (..., n) and {name} of shape (..., n, n), "
            f"but got {tuple(loc.shape)} and {tuple(matrix.shape)}."
        )
    return broadcast_shape(loc.shape, matrix.shape[:-1])


_LARGE = 32  # From so many rows on, differentiating a factorisation costs more than an inverse.


class _NormalDensity(torch.autograd.Function):
    """The log density of rows of residuals, with the closed form of its gradient."""

    generate_vmap_rule = True

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        rows, covariance, _ = ctx.saved_tensors
        precision = covariance.inverse()
        pulls, stretch = rows @ precision, tangents[1]
        by_rows = (pulls * (pulls @ stretch / 2 - tangents[0])).sum(-1)
        return cast(Tensor, by_rows - (precision * stretch).sum() / 2)

    @staticmethod
    def forward(rows: Tensor, covariance: Tensor, tril: Tensor) -> Tensor:
        white = torch.linalg.solve_triangular(tril, rows.mT, upper=False)
        log_normalizer = tril.diagonal().log().sum() + len(tril) * math.log(2 * math.pi) / 2
        return -white.square().sum(0) / 2 - log_normalizer

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        rows, covariance, tril = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative has to reach the covariance.
            tril = torch.linalg.cholesky(covariance)
        pulls = torch.cholesky_solve(rows.mT, tril)
        weighed = pulls * grad
        by_covariance = (weighed @ pulls.mT - grad.sum() * torch.cholesky_inverse(tril).mT) / 2
        return -weighed.mT, by_covariance, None


class MultivariateNormal(td.MultivariateNormal, TorchDistribution):
    """The normal distribution of a vector, given one of three forms of its covariance."""

    _given_covariance: Tensor | None = None  # If it is one large matrix.

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = {
            "covariance_matrix": covariance_matrix,
            "precision_matrix": precision_matrix,
            "scale_tril": scale_tril,
        }
        name = require_one(self, **forms)
        loc, matrix = as_parameter(self, "loc", loc), as_parameter(self, name, forms[name])
        shape = _joint_shape(self, loc, name, matrix)
        self.loc, self.__dict__[name] = loc.expand(shape), matrix.expand((*shape, -1))
        self._batch_shape, self._event_shape = shape[:-1], shape[-1:]
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            check_parameter(self, "loc", loc, constraints.real)
            rule = constraints.symmetric if scale_tril is None else constraints.lower_cholesky
            check_parameter(self, name, matrix, rule)
        if covariance_matrix is not None:
            self._given_covariance = matrix if matrix.dim() == 2 and len(matrix) >= _LARGE else None
            matrix = self._factor(name, matrix)
        elif precision_matrix is not None:
            # Factoring in reverse order gives precision = U @ U.T, so the scale is inv(U.T).
            upper = self._factor(name, matrix.flip(-2, -1)).flip(-2, -1)
            identity = torch.eye(shape[-1], dtype=upper.dtype, device=upper.device)
            matrix = torch.linalg.solve_triangular(upper.mT, identity, upper=False)
        self._unbroadcasted_scale_tril = matrix

    def _factor(self, name: str, matrix: Tensor) -> Tensor:
        """The Cholesky factor, whose existence is also the check of positive definiteness."""
        tril, failed = torch.linalg.cholesky_ex(matrix)
        if not holds(valid := failed == 0):
            raise OutOfBounds(
                f"Expected parameter {name} of {type(self).__name__} to be positive definite, but "
                f"{describe_invalid(matrix, valid, 2)}. If rounding is the cause, add a small "
                "number to the diagonal or use float64."
            )
        return tril

    def log_prob(self, value: Tensor) -> Tensor:
        value, covariance = value.to(self.loc.dtype), self._given_covariance
        if covariance is None or not covariance.requires_grad:
            return super().log_prob(value)
        residual = self._checked(value, value.dtype) - self.loc
        rows, tril = residual.reshape(-1, len(covariance)), self._unbroadcasted_scale_tril
        log_prob: Tensor = _NormalDensity.apply(rows, covariance, tril.detach())
        return log_prob.reshape(residual.shape[:-1])

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new: Self = super().expand(batch_shape, _instance)
        new._given_covariance = self._given_covariance
        return new


class LowRankMultivariateNormal(td.LowRankMultivariateNormal, TorchDistribution):
    """The normal distribution with covariance ``cov_factor @ cov_factor.T + diag(cov_diag)``."""

    def log_prob(self, value: Tensor) -> Tensor:
        # The residual is split into its most likely factors and the rest. Torch subtracts two
        # quadratic forms instead, which cancel when the factors outweigh the diagonal.
        residual = self._checked(value, self.loc.dtype).to(self.loc.dtype) - self.loc
        factor, diagonal = self._unbroadcasted_cov_factor, self._unbroadcasted_cov_diag
        tril, solve = self._capacitance_tril, torch.linalg.solve_triangular
        pull = (residual / diagonal).unsqueeze(-2) @ factor
        if tril.dim() == 2:  # One solve then serves all the values.
            pull = pull.reshape(-1, len(tril))
        weights = solve(tril, solve(tril.mT, pull, upper=True, left=False), upper=False, left=False)
        weights = weights.reshape(*residual.shape[:-1], 1, -1) if tril.dim() == 2 else weights
        rest = residual - (weights @ factor.mT).squeeze(-2)
        cost = (rest.square() / diagonal + (2 * math.pi * diagonal).log()).sum(-1)
        log_det = tril.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return -(cost + weights.square().sum((-2, -1))) / 2 - log_det


class MultivariateStudentT(TorchDistribution):
    """Student's t distribution of a vector: a normal vector over one shared chi variable."""

    arg_constraints = {
        "df": constraints.positive,
        "loc": constraints.real_vector,
        "scale_tril": constraints.lower_cholesky,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self, df: Real, loc: Tensor, scale_tril: Tensor, validate_args: bool | None = None
    ) -> None:
        loc, scale_tril = (
            as_parameter(self, "loc", loc),
            as_parameter(self, "scale_tril", scale_tril),
        )
        df = torch.as_tensor(df, dtype=loc.dtype, device=loc.device)
        shape = broadcast_shape(_joint_shape(self, loc, "scale_tril", scale_tril), (*df.shape, 1))
        self.df, self.loc = df.expand(shape[:-1]), loc.expand(shape)
        self._affine = LowerCholeskyAffine(loc, scale_tril)
        super().__init__(shape[:-1], shape[-1:], validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        loc = self.loc.expand((*batch_shape, -1))
        return self._rebuilt(
            batch_shape, _instance, df=self.df.expand(batch_shape), loc=loc, _affine=self._affine
        )

    @property
    def scale_tril(self) -> Tensor:
        """The Cholesky factor of the scale matrix."""
        return self._affine.scale_tril.expand((*self.loc.shape, -1))

    @property
    def covariance_matrix(self) -> Tensor:
        """The scale matrix; the covariance is this times ``df / (df - 2)``."""
        return self.scale_tril @ self.scale_tril.mT

    @property
    def precision_matrix(self) -> Tensor:
        """The inverse of the scale matrix."""
        return torch.cholesky_inverse(self.scale_tril)

    @property
    def mean(self) -> Tensor:
        return torch.where(self.df.unsqueeze(-1) > 1, self.loc, torch.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        inflation = td.StudentT(self.df, validate_args=False).variance
        return inflation.unsqueeze(-1) * self.scale_tril.square().sum(-1)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        noise = torch.randn(self.shape(sample_shape), dtype=self.loc.dtype, device=self.loc.device)
        precision = Chi2(self.df, validate_args=False).rsample(sample_shape) / self.df
        return self._affine(noise * precision.rsqrt().unsqueeze(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self._checked(value, self.loc.dtype).to(self.loc.dtype)
        z, size = self._affine.inv(value), self._event_shape[0]
        peak = densities.student_t_peak(widen(self.df), size).to(z.dtype)
        log_kernel = -(self.df + size) / 2 * (z.square().sum(-1) / self.df).log1p()
        return peak + log_kernel - self._affine.log_abs_det_jacobian(z, z)


class LogisticNormal(td.LogisticNormal, TransformedDistribution):
    """A normal vector, mapped by stick breaking onto a simplex of one more entry."""

    def __init__(self, loc: Real, scale: Real, validate_args: bool | None = None) -> None:
        base = Normal(loc, scale, validate_args)
        base = base if base.batch_shape else base.expand([1])
        TransformedDistribution.__init__(
            self, base.to_event(1), td.StickBreakingTransform(), validate_args
        )

    def _push(self, x: Tensor) -> Tensor:
        offsets = torch.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()
        taken, left = logsigmoid(x - offsets), logsigmoid(offsets - x).cumsum(-1)
        shares = (pad(taken, (0, 1)) + pad(left, (1, 0))).softmax(-1)
        return shares.clamp(min=torch.finfo(x.dtype).tiny)

    def log_prob(self, value: Tensor) -> Tensor:
        # What is left of the stick is summed from its far end, where a difference would cancel.
        value = self._checked(value, self.loc.dtype)
        logs, left = value.log(), value.flip(-1).cumsum(-1).flip(-1)[..., 1:].log()
        offsets = torch.arange(left.shape[-1], 0, -1, dtype=left.dtype, device=left.device).log()
        return self.base_dist.log_prob(logs[..., :-1] - left + offsets) - logs.sum(-1)


class LKJCholesky(td.LKJCholesky, TorchDistribution):
    """The Cholesky factor of a correlation matrix drawn from :class:`LKJ`."""

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.lkj_cholesky, value, self.concentration)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # A row is a normal vector next to a chi variable, scaled to length 1.
        eta = self.concentration.detach().unsqueeze(-1)
        df = 2 * eta + torch.arange(self.dim - 1, -1, -1, dtype=eta.dtype, device=eta.device)
        diagonal = Chi2(df, validate_args=False).sample(sample_shape).sqrt()
        below = torch.randn(self.shape(sample_shape), dtype=eta.dtype, device=eta.device).tril(-1)
        rows = below + torch.diag_embed(diagonal)
        return rows / torch.linalg.vector_norm(rows, dim=-1, keepdim=True)


def _lifted(matrix: Tensor) -> Tensor:
    """Shrinks correlations by as much as rounding may add, so that a matrix stays definite."""
    size = matrix.shape[-1]
    identity = torch.eye(size, dtype=matrix.dtype, device=matrix.device)
    return matrix * (1 - 2 * size * torch.finfo(matrix.dtype).eps * (1 - identity))


class LKJ(TransformedDistribution):
    """Correlation matrices with density proportional to ``det(x) ** (concentration - 1)``."""

    support = constraints.corr_matrix
    base_dist: LKJCholesky

    def __init__(
        self, dim: int, concentration: Real = 1.0, validate_args: bool | None = None
    ) -> None:
        factor = LKJCholesky(dim, concentration, validate_args)
        super().__init__(factor, CorrMatrixCholeskyTransform().inv, validate_args)

    def _push(self, x: Tensor) -> Tensor:
        return _lifted(super()._push(x))

    @property
    def mean(self) -> Tensor:
        like = self.base_dist.concentration
        return torch.eye(self.event_shape[0], dtype=like.dtype, device=like.device).expand(
            self.shape()
        )


class Wishart(td.Wishart, TorchDistribution):  # type: ignore[override]
    """The distribution of the scatter matrix of ``df`` normal vectors."""

    def rsample(
        self, sample_shape: Shape = SCALAR, max_try_correction: int | None = None
    ) -> Tensor:
        """Draws by Bartlett's decomposition. No draw needs a second try."""
        return _lifted(self._bartlett_sampling(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._score_wide(densities.wishart, value, self.df, self._unbroadcasted_scale_tril)
