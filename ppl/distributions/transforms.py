"""Invertible maps: torch's transforms, and those that reach ppl's extra constraints."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import biject_to, transform_to
from torch.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    CumulativeDistributionTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
    identity_transform,
)
from torch.nn.functional import logsigmoid, softplus

from ppl.absent import explain_absent_names
from ppl.distributions import constraints, intervals  # noqa: F401  (it registers a bijection)
from ppl.distributions.direct_layers import (
    BatchNorm,
    BlockAutoregressive,
    Planar,
    Radial,
    batchnorm,
    block_autoregressive,
    planar,
    radial,
)
from ppl.distributions.directions import Normalize
from ppl.distributions.flow_layers import (
    Spline,
    affine_autoregressive,
    affine_coupling,
    conditional_affine_autoregressive,
    conditional_affine_coupling,
    conditional_spline,
    conditional_spline_autoregressive,
    iterated,
    spline,
    spline_autoregressive,
    spline_coupling,
)
from ppl.distributions.frequencies import DiscreteCosineTransform, HaarTransform
from ppl.distributions.network_layers import (
    AffineAutoregressive,
    AffineCoupling,
    ConditionalAffineAutoregressive,
    ConditionalAffineCoupling,
    ConditionalSpline,
    ConditionalSplineAutoregressive,
    SplineAutoregressive,
    SplineCoupling,
)
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_transform import ComposeTransformModule


def _diagonal(matrix: Tensor) -> Tensor:
    return matrix.diagonal(dim1=-2, dim2=-1)


class _FixedTransform(Transform):
    """A transform without parameters, so that all instances of one class are equal."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self)

    def __hash__(self) -> int:
        return hash(type(self))

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self if cache_size == self._cache_size else type(self)(cache_size)


class OrderedTransform(_FixedTransform):
    """Maps a vector to an increasing one: ``y[0] = x[0]``, ``y[i] = y[i-1] + exp(x[i])``."""

    domain = constraints.real_vector
    codomain = constraints.ordered_vector
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return torch.cat([x[..., :1], x[..., 1:].exp()], -1).cumsum(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y[..., :1], (y[..., 1:] - y[..., :-1]).log()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., 1:].sum(-1)


class SoftplusLowerCholeskyTransform(_FixedTransform):
    """Keeps a square matrix's lower triangle, with softplus applied to the diagonal."""

    domain = constraints.independent(constraints.real, 2)
    codomain = constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + torch.diag_embed(softplus(_diagonal(x)))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + torch.diag_embed(SoftplusTransform().inv(_diagonal(y)))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(_diagonal(x)).sum(-1)


class UnitLowerCholeskyTransform(_FixedTransform):
    """Keeps a square matrix's strict lower triangle, with ones on the diagonal."""

    domain = constraints.independent(constraints.real, 2)
    codomain = constraints.unit_lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.clone()


class CholeskyTransform(_FixedTransform):
    """Maps a positive definite matrix to its Cholesky factor."""

    domain: constraints.Constraint = constraints.positive_definite
    codomain: constraints.Constraint = constraints.lower_cholesky
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        return torch.linalg.cholesky(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y @ y.mT

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        # Column i of the factor is divided by L[i, i]; its diagonal entry is a square root.
        diagonal = _diagonal(y)
        rows_below = torch.arange(y.shape[-1] - 1, -1, -1, dtype=y.dtype, device=y.device)
        return -(rows_below * diagonal.log() + self._log_diagonal_stretch(diagonal)).sum(-1)

    def _log_diagonal_stretch(self, diagonal: Tensor) -> Tensor | float:
        return (2 * diagonal).log()


class CorrMatrixCholeskyTransform(CholeskyTransform):
    """Maps a correlation matrix to its Cholesky factor."""

    domain = constraints.corr_matrix
    codomain = constraints.corr_cholesky

    def _log_diagonal_stretch(self, diagonal: Tensor) -> Tensor | float:
        return 0.0  # The diagonal is not free on either side.


class Permute(Transform):
    """Reorders the entries along ``dim``: ``y[i] = x[permutation[i]]``."""

    bijective = True

    def __init__(self, permutation: Tensor, *, dim: int = -1, cache_size: int = 1) -> None:
        if dim >= 0:
            raise ValueError(f"Permute counts dim from the right, so it is negative; got {dim}.")
        super().__init__(cache_size)
        self.permutation, self.dim = permutation, dim
        self.domain = self.codomain = constraints.independent(constraints.real, -dim)

    def _call(self, x: Tensor) -> Tensor:
        return x.index_select(self.dim, self.permutation)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.index_select(self.dim, self.permutation.argsort())

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: self.dim])

    def with_cache(self, cache_size: int = 1) -> Transform:
        return Permute(self.permutation, dim=self.dim, cache_size=cache_size)


def permute(input_dim: int, permutation: Tensor | None = None, dim: int = -1) -> Permute:
    """Builds a :class:`Permute`, by default of a random order."""
    return Permute(torch.randperm(input_dim) if permutation is None else permutation, dim=dim)


class LowerCholeskyAffine(Transform):
    """The map ``y = loc + scale_tril @ x`` for a lower triangular ``scale_tril``."""

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(self, loc: Tensor, scale_tril: Tensor, cache_size: int = 0) -> None:
        if loc.dim() < 1 or scale_tril.shape[-2:] != loc.shape[-1:] * 2:
            raise ValueError(
                "LowerCholeskyAffine needs loc of shape (..., n) and scale_tril of shape "
                f"(..., n, n), but got {tuple(loc.shape)} and {tuple(scale_tril.shape)}."
            )
        super().__init__(cache_size)
        self.loc = loc
        self.scale_tril = scale_tril

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + (x.unsqueeze(-2) @ self.scale_tril.mT).squeeze(-2)

    def _inverse(self, y: Tensor) -> Tensor:
        offset = (y - self.loc).unsqueeze(-1)
        return torch.linalg.solve_triangular(self.scale_tril, offset, upper=False).squeeze(-1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return _diagonal(self.scale_tril).abs().log().sum(-1).expand(y.shape[:-1])

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return broadcast_shape(shape, self.loc.shape, self.scale_tril.shape[:-1])

    inverse_shape = forward_shape

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        return LowerCholeskyAffine(self.loc, self.scale_tril, cache_size)


@biject_to.register(constraints._LessThanEq)
@transform_to.register(constraints._LessThanEq)
def _to_less_than_eq(constraint: constraints.less_than) -> Transform:
    return biject_to(constraints.less_than(constraint.upper_bound))


@biject_to.register(constraints.ordered_vector)
@transform_to.register(constraints.ordered_vector)
def _to_ordered(constraint: constraints.Constraint) -> Transform:
    return OrderedTransform()


@biject_to.register(constraints.positive_ordered_vector)
@transform_to.register(constraints.positive_ordered_vector)
def _to_positive_ordered(constraint: constraints.Constraint) -> Transform:
    return ComposeTransform([OrderedTransform(), ExpTransform()])


@biject_to.register(constraints.softplus_positive)
@transform_to.register(constraints.softplus_positive)
def _to_softplus_positive(constraint: constraints.Constraint) -> Transform:
    return SoftplusTransform()


@biject_to.register(constraints.corr_matrix)
@transform_to.register(constraints.corr_matrix)
def _to_corr_matrix(constraint: constraints.Constraint) -> Transform:
    return ComposeTransform([CorrCholeskyTransform(), CorrMatrixCholeskyTransform().inv])


@transform_to.register(constraints.softplus_lower_cholesky)
def _to_softplus_lower_cholesky(constraint: constraints.Constraint) -> Transform:
    return SoftplusLowerCholeskyTransform()


@transform_to.register(constraints.unit_lower_cholesky)
def _to_unit_lower_cholesky(constraint: constraints.Constraint) -> Transform:
    return UnitLowerCholeskyTransform()


__all__ = [
    "AbsTransform",
    "AffineAutoregressive",
    "AffineCoupling",
    "AffineTransform",
    "BatchNorm",
    "BlockAutoregressive",
    "CatTransform",
    "CholeskyTransform",
    "ComposeTransform",
    "ComposeTransformModule",
    "ConditionalAffineAutoregressive",
    "ConditionalAffineCoupling",
    "ConditionalSpline",
    "ConditionalSplineAutoregressive",
    "CorrCholeskyTransform",
    "CorrMatrixCholeskyTransform",
    "CumulativeDistributionTransform",
    "DiscreteCosineTransform",
    "ExpTransform",
    "HaarTransform",
    "IndependentTransform",
    "LowerCholeskyAffine",
    "LowerCholeskyTransform",
    "Normalize",
    "OrderedTransform",
    "Permute",
    "Planar",
    "PositiveDefiniteTransform",
    "PowerTransform",
    "Radial",
    "ReshapeTransform",
    "SigmoidTransform",
    "SoftmaxTransform",
    "SoftplusLowerCholeskyTransform",
    "SoftplusTransform",
    "Spline",
    "SplineAutoregressive",
    "SplineCoupling",
    "StackTransform",
    "StickBreakingTransform",
    "TanhTransform",
    "Transform",
    "UnitLowerCholeskyTransform",
    "affine_autoregressive",
    "affine_coupling",
    "batchnorm",
    "biject_to",
    "block_autoregressive",
    "conditional_affine_autoregressive",
    "conditional_affine_coupling",
    "conditional_spline",
    "conditional_spline_autoregressive",
    "identity_transform",
    "iterated",
    "permute",
    "planar",
    "radial",
    "spline",
    "spline_autoregressive",
    "spline_coupling",
    "transform_to",
]

explain_absent_names(globals())
