"""Sets of values: torch's constraints, and the ordered, softplus and Cholesky ones."""

import torch
from torch import Tensor
from torch.distributions.constraints import (
    Constraint,
    MixtureSameFamilyConstraint,
    boolean,
    cat,
    corr_cholesky,
    dependent,
    dependent_property,
    greater_than,
    greater_than_eq,
    half_open_interval,
    independent,
    integer_interval,
    interval,
    is_dependent,
    less_than,
    lower_cholesky,
    lower_triangular,
    multinomial,
    nonnegative,
    nonnegative_integer,
    one_hot,
    positive,
    positive_definite,
    positive_integer,
    positive_semidefinite,
    real,
    real_vector,
    simplex,
    square,
    stack,
    symmetric,
    unit_interval,
)

from ppl.absent import explain_absent_names


def _has_unit_diagonal(matrix: Tensor) -> Tensor:
    return ((matrix.diagonal(dim1=-2, dim2=-1) - 1).abs() < 1e-6).all(-1)


class _Integer(Constraint):
    """Whole numbers of either sign."""

    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return value % 1 == 0


class _Circular(Constraint):
    """Angles in radians. Any real number is one, and means the same a whole turn further."""

    def check(self, value: Tensor) -> Tensor:
        return real.check(value)


class _LessThanEq(less_than):
    """Numbers up to and including a bound."""

    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


class _AnyInterval(interval):
    """An interval whose tensor bounds may be infinite in some entries."""


class _OrderedVector(Constraint):
    """Vectors that increase strictly."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return (value[..., :-1] < value[..., 1:]).all(-1) & real_vector.check(value)


class _PositiveOrderedVector(Constraint):
    """Positive vectors that increase strictly."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return ordered_vector.check(value) & (value > 0).all(-1)


class _SoftplusPositive(greater_than):
    """Positive numbers, reached through softplus rather than exp."""

    def __init__(self) -> None:
        super().__init__(0.0)


class _SoftplusLowerCholesky(Constraint):
    """Cholesky factors, with the diagonal reached through softplus rather than exp."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return lower_cholesky.check(value)


class _UnitLowerCholesky(Constraint):
    """Lower triangular matrices with ones on the diagonal."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return lower_triangular.check(value) & _has_unit_diagonal(value)


class _CorrMatrix(Constraint):
    """Positive definite matrices with ones on the diagonal."""

    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return torch.logical_and(positive_definite.check(value), _has_unit_diagonal(value))


class _Sphere(Constraint):
    """Vectors of length 1."""

    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        # Data that were normalised in float32 count in any dtype.
        return (value.square().sum(-1) - 1).abs() < 1e-5 * value.shape[-1] ** 0.5


class zero_sum(Constraint):
    """Tensors that sum to zero along each of their last ``event_dim`` dims."""

    def __init__(self, event_dim: int = 1) -> None:
        self.event_dim = event_dim

    def check(self, value: Tensor) -> Tensor:
        dims = range(-self.event_dim, 0)
        slack = 1e-5 * value.abs().sum(list(dims), keepdim=True) + 1e-6
        checks = [(value.sum(dim, keepdim=True).abs() <= slack).flatten(-len(dims)) for dim in dims]
        return torch.cat(checks, -1).all(-1)

    def __repr__(self) -> str:
        return f"ZeroSum(event_dim={self.event_dim})"


circular = _Circular()
corr_matrix = _CorrMatrix()
integer = _Integer()
ordered_vector = _OrderedVector()
positive_ordered_vector = _PositiveOrderedVector()
softplus_lower_cholesky = _SoftplusLowerCholesky()
softplus_positive = _SoftplusPositive()
sphere = _Sphere()
unit_lower_cholesky = _UnitLowerCholesky()

__all__ = [
    "Constraint",
    "MixtureSameFamilyConstraint",
    "boolean",
    "cat",
    "circular",
    "corr_cholesky",
    "corr_matrix",
    "dependent",
    "dependent_property",
    "greater_than",
    "greater_than_eq",
    "half_open_interval",
    "independent",
    "integer",
    "integer_interval",
    "interval",
    "is_dependent",
    "less_than",
    "lower_cholesky",
    "lower_triangular",
    "multinomial",
    "nonnegative",
    "nonnegative_integer",
    "one_hot",
    "ordered_vector",
    "positive",
    "positive_definite",
    "positive_integer",
    "positive_ordered_vector",
    "positive_semidefinite",
    "real",
    "real_vector",
    "simplex",
    "softplus_lower_cholesky",
    "softplus_positive",
    "sphere",
    "square",
    "stack",
    "symmetric",
    "unit_interval",
    "unit_lower_cholesky",
    "zero_sum",
]

explain_absent_names(globals())
