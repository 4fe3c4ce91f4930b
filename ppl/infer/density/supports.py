"""What autoguides need to know of a constraint: its bijection and its bounds."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributions import biject_to

from ppl.distributions import constraints
from ppl.distributions.constraints import Constraint
from ppl.distributions.structure import map_tensors
from ppl.distributions.transforms import (
    CholeskyTransform,
    ComposeTransform,
    ExpTransform,
    Transform,
)
from ppl.distributions.util import tril_matrix_to_vec, vec_to_tril_matrix


class _PackedCholesky(Transform):
    """Fills a Cholesky factor from a vector: the logs of its diagonal, then what lies below."""

    domain = constraints.real_vector
    codomain = constraints.lower_cholesky
    bijective = True

    def _call(self, x: Tensor) -> Tensor:
        size = self.forward_shape(x.shape)[-1]
        diagonal = torch.diag_embed(x[..., :size].exp())
        return diagonal if size == 1 else diagonal + vec_to_tril_matrix(x[..., size:], diag=-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return torch.cat([y.diagonal(0, -2, -1).log(), tril_matrix_to_vec(y, diag=-1)], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x[..., : y.shape[-1]].sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        size = math.isqrt(2 * shape[-1])
        return torch.Size([*shape[:-1], size, size])

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return torch.Size([*shape[:-2], shape[-1] * (shape[-1] + 1) // 2])


def core_of(support: Constraint) -> Constraint:
    """``support`` without the wrappers that only declare event dims or mixture components."""
    while isinstance(support, constraints.independent) or (
        isinstance(support, constraints.MixtureSameFamilyConstraint) and not bounds_of(support)
    ):
        support = support.base_constraint
    return support


def bijection(support: Constraint) -> Transform:
    """The map from unconstrained space onto ``support``; it may have fewer event dims."""
    core = core_of(support)
    if core is constraints.positive or core is constraints.nonnegative:
        return ExpTransform()  # Torch's adds 0 and multiplies by 1, at every step.
    if core is constraints.lower_cholesky:
        return _PackedCholesky()
    if core is constraints.positive_definite:
        return ComposeTransform([_PackedCholesky(), CholeskyTransform().inv])
    return biject_to(core)


def map_bounds(support: Constraint, change: Callable[[Tensor], Tensor]) -> Constraint:
    """``support`` with ``change`` applied to each tensor in it; itself if there is none."""
    return map_tensors(support, change)


def bounds_of(support: Constraint) -> list[Tensor]:
    """The tensors that ``support`` holds."""
    found: list[Tensor] = []

    def note(bound: Tensor) -> Tensor:
        found.append(bound)
        return bound

    map_bounds(support, note)
    return found


def has_own_bounds(support: Constraint) -> bool:
    """Whether ``support`` was built from a distribution's parameters, unlike ``positive``."""
    core = core_of(support)
    return bool(vars(core)) and all(core is not shared for shared in vars(constraints).values())
