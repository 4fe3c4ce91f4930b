"""Normal vectors with a fixed structure: a walk, a zero sum, or neighbours that are alike."""

import math
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, transform_to
from torch.nn.functional import pad

from ppl.common.messages import check_count
from ppl.distributions import constraints
from ppl.distributions.family import Real, as_parameter
from ppl.distributions.shapes import pad_rightmost, sum_rightmost
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution

# ruff: noqa: RUF012  (torch declares arg_constraints as a property, so it cannot be a ClassVar)

_MAX_AREAS = 20_000  # The normaliser factorises a dense matrix of this order.


class _Scaled(TorchDistribution):
    """``scale`` times a fixed linear map of ``_rank`` standard normals."""

    arg_constraints = {"scale": constraints.positive}
    has_rsample = True
    _rank: int
    _log_det = 0.0  # Of the precision, on the subspace that the values span.

    def __init__(self, scale: Real, event_shape: Shape, validate_args: bool | None) -> None:
        self.scale = as_parameter(self, "scale", scale)
        super().__init__(self.scale.shape, event_shape, validate_args)

    def _contrasts(self, value: Tensor) -> Tensor:
        """Terms whose squares add up to the quadratic form."""
        raise NotImplementedError

    def _colour(self, noise: Tensor) -> Tensor:
        """A draw at a scale of 1, from standard normals of the event's shape."""
        raise NotImplementedError

    def _unit_variance(self) -> Tensor | float:
        raise NotImplementedError

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        parts = vars(self) | {"scale": self.scale.expand(batch_shape)}
        return self._rebuilt(batch_shape, _instance, **parts)

    @property
    def mean(self) -> Tensor:
        return self.scale.new_zeros(self.shape())

    mode = mean

    @property
    def variance(self) -> Tensor:
        return self.mean + pad_rightmost(self.scale, self.event_dim) ** 2 * self._unit_variance()

    def _log_normalizer(self) -> Tensor:
        return self._rank * (self.scale.log() + math.log(2 * math.pi) / 2) - self._log_det / 2

    def entropy(self) -> Tensor:
        return self._log_normalizer() + self._rank / 2

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        noise = torch.randn(
            self.shape(sample_shape), dtype=self.scale.dtype, device=self.scale.device
        )
        return pad_rightmost(self.scale, self.event_dim) * self._colour(noise)

    def log_prob(self, value: Tensor) -> Tensor:
        terms = self._contrasts(self._checked(value, self.scale.dtype))
        terms = terms / pad_rightmost(self.scale, self.event_dim)
        return -sum_rightmost(terms.square(), self.event_dim) / 2 - self._log_normalizer()


class GaussianRandomWalk(_Scaled):
    """The positions after each of ``num_steps`` normal steps of sd ``scale``, starting from 0."""

    support = constraints.real_vector

    def __init__(
        self, scale: Real = 1.0, num_steps: int = 1, *, validate_args: bool | None = None
    ) -> None:
        check_count("num_steps", num_steps, 1)
        self.num_steps = self._rank = int(num_steps)
        super().__init__(scale, (self.num_steps,), validate_args)

    def _contrasts(self, value: Tensor) -> Tensor:
        return value - pad(value[..., :-1], (1, 0))

    def _colour(self, noise: Tensor) -> Tensor:
        return noise.cumsum(-1)

    def _unit_variance(self) -> Tensor:
        return torch.arange(1, self.num_steps + 1, device=self.scale.device)


class ZeroSumNormal(_Scaled):
    """Independent normals of sd ``scale``, less their mean along each dim of ``event_shape``.

    As a prior on the effects of a factor's levels, it leaves the overall level to the intercept.
    """

    def __init__(
        self, scale: Real, event_shape: Shape, *, validate_args: bool | None = None
    ) -> None:
        if not isinstance(event_shape, tuple | list) or not event_shape or min(event_shape) < 1:
            raise ValueError(f"ZeroSumNormal needs an event_shape such as (4,), not {event_shape}.")
        self._rank = math.prod(size - 1 for size in event_shape)
        super().__init__(scale, event_shape, validate_args)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> constraints.Constraint:
        return constraints.zero_sum(self.event_dim)

    def _contrasts(self, value: Tensor) -> Tensor:
        return value

    def _colour(self, noise: Tensor) -> Tensor:
        for dim in range(-self.event_dim, 0):
            noise = noise - noise.mean(dim, keepdim=True)
        return noise

    def _unit_variance(self) -> float:
        return self._rank / self.event_shape.numel()


class _Isometry(Transform):
    """Maps onto a subspace, and keeps all distances."""

    bijective = True

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(x.shape[: x.dim() - self.domain.event_dim])


class ZeroSumTransform(_Isometry):
    """Adds an entry to each of the last ``transform_ndims`` dims, and makes each sum to zero."""

    def __init__(self, transform_ndims: int = 1, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self._dims = range(-transform_ndims, 0)
        self.domain = constraints.independent(constraints.real, transform_ndims)
        self.codomain = constraints.zero_sum(transform_ndims)

    def with_cache(self, cache_size: int = 1) -> "ZeroSumTransform":
        return ZeroSumTransform(len(self._dims), cache_size)

    def _call(self, x: Tensor) -> Tensor:
        for dim in self._dims:  # A reflection takes the last axis to the diagonal.
            root, total = math.sqrt(x.shape[dim] + 1), x.sum(dim, keepdim=True)
            x = torch.cat([x - total / (root * (root + 1)), -total / root], dim)
        return x

    def _inverse(self, y: Tensor) -> Tensor:
        for dim in self._dims:
            rest, last = y.split([y.shape[dim] - 1, 1], dim)
            y = rest - last / (math.sqrt(y.shape[dim]) + 1)
        return y

    def forward_shape(self, shape: Any, change: int = 1) -> torch.Size:
        start = len(shape) - len(self._dims)
        return torch.Size([*shape[:start], *(size + change for size in shape[start:])])

    def inverse_shape(self, shape: Any) -> torch.Size:
        return self.forward_shape(shape, -1)


@biject_to.register(constraints.zero_sum)
@transform_to.register(constraints.zero_sum)
def _to_zero_sum(constraint: constraints.zero_sum) -> Transform:
    return ZeroSumTransform(constraint.event_dim)


class Neighbours(constraints.Constraint):
    """Which areas of a map adjoin, from a symmetric matrix of weights. It serves :class:`ICAR`.

    As a constraint, it holds the vectors that sum to zero over each connected group of areas. An
    area without neighbours is free.
    """

    event_dim = 1

    def __init__(self, adj_matrix: Any) -> None:
        weights = _dense(adj_matrix)
        if weights.ndim != 2 or not 0 < len(weights) == weights.shape[1] <= _MAX_AREAS:
            raise ValueError(
                f"adj_matrix must be square, with at most {_MAX_AREAS:,} rows, but has the shape "
                f"{weights.shape}."
            )
        if not (np.isfinite(weights) & (weights >= 0)).all() or not np.allclose(weights, weights.T):
            raise ValueError(
                "adj_matrix must be symmetric, with no negative or missing entry. If it lists each "
                "pair once, add its transpose."
            )
        self.size, pairs = len(weights), np.triu(weights, 1).nonzero()
        self.pairs, self.roots = (
            torch.from_numpy(np.stack(pairs)),
            torch.from_numpy(weights[pairs] ** 0.5),
        )
        last = np.arange(self.size)  # Each area learns the last area of its group.
        while (last[pairs[0]] != last[pairs[1]]).any():
            for one, other in (pairs, pairs[::-1]):
                np.maximum.at(last, one, last[other])
            last = last[last]
        self.last = torch.from_numpy(last)
        self.counts = self.last.bincount()[self.last].double()
        self.is_linked = self.counts > 1
        self.islands = (~self.is_linked).nonzero()[:, 0]
        self.free = (
            ~self.is_linked | (self.last != torch.arange(self.size, device="cpu"))
        ).nonzero()[:, 0]
        self.log_det = float(2 * self._root().diagonal().log().sum())

    def _root(self) -> Tensor:
        """The Cholesky factor of the precision, completed by 1 along each group's mean."""
        matrix = (self.last[:, None] == self.last) / self.counts
        (first, second), weights = self.pairs, self.roots.square()
        for rows, columns, sign in (
            (first, first, 1),
            (second, second, 1),
            (first, second, -1),
            (second, first, -1),
        ):
            matrix.index_put_((rows, columns), sign * weights, accumulate=True)
        return torch.linalg.cholesky(matrix)

    @cached_property
    def mixing(self) -> Tensor:
        """A row of standard normals times this matrix is a draw."""
        identity = torch.eye(self.size, dtype=torch.float64, device="cpu")
        inverse: Tensor = torch.linalg.solve_triangular(self._root(), identity, upper=False)
        return inverse - self.group_sums(inverse) / self.counts

    def group_sums(self, x: Tensor) -> Tensor:
        """For each area, the sum over its group; 0 for one that is alone."""
        last = self.last.to(x.device)
        sums = torch.zeros_like(x).index_add(-1, last, x).index_select(-1, last)
        return sums * self.is_linked.to(x.device)

    def check(self, value: Tensor) -> Tensor:
        return (self.group_sums(value).abs() <= 1e-4 * self.group_sums(value.abs()) + 1e-6).all(-1)

    def __repr__(self) -> str:
        return "ZeroSumInEachConnectedGroup()"


def _dense(matrix: Any) -> np.ndarray:
    if isinstance(matrix, Tensor):
        matrix = matrix.detach().to_dense().cpu().numpy()
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix, dtype=float)


@lru_cache(maxsize=2)
def _neighbours(entries: bytes, shape: tuple[int, ...]) -> Neighbours:
    return Neighbours(np.frombuffer(entries).reshape(shape))


class _OntoGroups(_Isometry):
    """:class:`ZeroSumTransform` for each group, whose last area is the added entry."""

    domain = constraints.real_vector

    def __init__(self, areas: Neighbours) -> None:
        super().__init__()
        self.codomain = self._areas = areas

    def _call(self, x: Tensor) -> Tensor:
        areas, free = self._areas, self._areas.free.to(x.device)
        y = x.new_zeros(*x.shape[:-1], areas.size).index_add(-1, free, x)
        root = areas.counts.sqrt().to(x.dtype).to(x.device)
        return y - areas.group_sums(y) / (
            root * torch.ones_like(root).index_add(0, free, root[free])
        )

    def _inverse(self, y: Tensor) -> Tensor:
        areas = self._areas
        share = (areas.is_linked / (areas.counts.sqrt() + 1)).to(y.dtype).to(y.device)
        return (y - share * y[..., areas.last.to(y.device)])[..., areas.free.to(y.device)]

    def forward_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[:-1], self._areas.size])

    def inverse_shape(self, shape: Any) -> torch.Size:
        return torch.Size([*shape[:-1], len(self._areas.free)])


biject_to.register(Neighbours, _OntoGroups)
transform_to.register(Neighbours, _OntoGroups)


class ICAR(_Scaled):
    """The intrinsic conditional autoregression: a prior under which neighbouring areas are alike.

    Given the rest, an area is normal around the weighted mean of its neighbours, with the variance
    ``scale**2`` over the sum of their weights. Each connected group sums to zero, and an area that
    is alone is ``Normal(0, scale)``.

    :param adj_matrix: a symmetric matrix, or ``Neighbours(matrix)``. Make that once, outside the
        model, and the model compiles.
    """

    def __init__(
        self, adj_matrix: Any, scale: Real = 1.0, *, validate_args: bool | None = None
    ) -> None:
        if not isinstance(adj_matrix, Neighbours):
            weights = _dense(adj_matrix)
            adj_matrix = _neighbours(weights.tobytes(), weights.shape)
        self.areas: Neighbours = adj_matrix
        self._rank, self._log_det = len(adj_matrix.free), adj_matrix.log_det
        super().__init__(scale, (adj_matrix.size,), validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        return self.areas

    def _contrasts(self, value: Tensor) -> Tensor:
        first, second, alone = (
            value.index_select(-1, x.to(value.device))
            for x in (*self.areas.pairs, self.areas.islands)
        )
        return torch.cat(
            [(first - second) * self.areas.roots.to(value.dtype).to(value.device), alone], -1
        )

    def _colour(self, noise: Tensor) -> Tensor:
        return noise @ self.areas.mixing.to(noise.dtype).to(noise.device)

    def _unit_variance(self) -> Tensor:
        return self.areas.mixing.square().sum(0).to(self.scale.dtype).to(self.scale.device)
