"""The algebra of a linear Gaussian chain, whose steps can be joined in any grouping."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Span(NamedTuple):
    """Some steps of a Gaussian chain, as a function of the state ``z`` before them.

    The state after is ``Normal(matrix @ z + mean, covariance)``, and the observations have log
    density ``constant + information @ z - z @ precision @ z / 2``. Vectors are stored as columns
    and the constant as a 1 by 1 matrix, so that time is dim -3 of every field.
    """

    matrix: Tensor
    mean: Tensor
    covariance: Tensor
    information: Tensor
    precision: Tensor
    constant: Tensor

    def then(self, later: "Span") -> "Span":
        """Joins two spans, integrating out the state between them."""
        identity = torch.eye(
            self.matrix.shape[-1], dtype=self.matrix.dtype, device=self.matrix.device
        )
        coupling = identity + self.covariance @ later.precision
        shrink = torch.linalg.inv(coupling)
        pull = later.information - later.precision @ self.mean
        matrix, covariance = shrink @ self.matrix, shrink @ self.covariance
        shift = covariance @ pull
        quadratic = self.mean.mT @ (later.information + pull) + pull.mT @ shift
        log_det = torch.linalg.slogdet(coupling).logabsdet[..., None, None]
        return Span(
            later.matrix @ matrix,
            later.matrix @ (self.mean + shift) + later.mean,
            later.matrix @ covariance @ later.matrix.mT + later.covariance,
            self.information + matrix.mT @ pull,
            self.precision + matrix.mT @ later.precision @ self.matrix,
            self.constant + later.constant + (quadratic - log_det) / 2,
        )

    def evidence(self) -> "Span":
        """A span that keeps the state, and observes what this one does."""
        zeros = self.matrix.new_zeros(self.matrix.shape[-2:])
        identity = torch.eye(len(zeros), dtype=zeros.dtype, device=zeros.device)
        return self._replace(matrix=identity, mean=zeros[:, :1], covariance=zeros)

    def at(self, steps: slice) -> "Span":
        return Span(*(field[..., steps, :, :] for field in self))


def move(matrix: Tensor, mean: Tensor, tril: Tensor) -> Span:
    """A step to ``Normal(z @ matrix + mean, tril @ tril.T)`` that observes nothing."""
    zeros = mean.new_zeros(matrix.shape[-2:])
    return Span(matrix.mT, mean.unsqueeze(-1), tril @ tril.mT, zeros[:, :1], zeros, zeros[:1, :1])


def observe(matrix: Tensor, residual: Tensor, tril: Tensor) -> Span:
    """Keeps the state, and observes ``residual ~ Normal(z @ matrix, tril @ tril.T)``."""
    design = torch.linalg.solve_triangular(tril, matrix.mT, upper=False)
    seen = torch.linalg.solve_triangular(tril, residual.unsqueeze(-1), upper=False)
    log_normalizer = (tril.diagonal(dim1=-2, dim2=-1).log() + math.log(2 * math.pi) / 2).sum(-1)
    identity = torch.eye(matrix.shape[-2], dtype=matrix.dtype, device=matrix.device)
    zeros = torch.zeros_like(identity)
    constant = -(seen.mT @ seen) / 2 - log_normalizer[..., None, None]
    return Span(identity, zeros[:, :1], zeros, design.mT @ seen, design.mT @ design, constant)


def observe_some(matrix: Tensor, residual: Tensor, tril: Tensor, is_seen: Tensor) -> Span:
    """Like :func:`observe`, but an entry that is not seen becomes a standard normal at 0."""
    identity = torch.eye(tril.shape[-1], dtype=tril.dtype, device=tril.device)
    covariance = torch.where(is_seen[..., None] & is_seen[..., None, :], tril @ tril.mT, identity)
    span = observe(matrix * is_seen[..., None, :], residual, torch.linalg.cholesky(covariance))
    excess = (~is_seen).sum(-1).to(tril.dtype)[..., None, None] * (math.log(2 * math.pi) / 2)
    return span._replace(constant=span.constant + excess)
