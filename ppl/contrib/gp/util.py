"""Conditioning a Gaussian process on some of its values, and a training loop."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import ppl
from ppl.distributions.util import eye_like
from ppl.infer import SVI, TraceMeanField_ELBO

__all__ = ["conditional", "train"]


def add_diagonal(matrix: Tensor, amount: Tensor | float) -> Tensor:
    return matrix + amount * eye_like(matrix, matrix.shape[-1])


def factorize(covariance: Tensor, amount: Tensor | float) -> Tensor:
    """The Cholesky factor of ``covariance`` with ``amount`` added to its diagonal."""
    tril, failed = torch.linalg.cholesky_ex(add_diagonal(covariance, amount))
    if failed:
        cause = (
            "Rounding is the usual cause: give the model a larger jitter, or float64 inputs."
            if covariance.isfinite().all()
            else "It is not finite: look for NaN in the inputs, or lower the learning rate."
        )
        raise torch.linalg.LinAlgError(f"The kernel matrix is not positive-definite. {cause}")
    return tril


def solve(tril: Tensor, matrix: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(tril, matrix, upper=False)


def solve_rows(tril: Tensor, rows: Tensor) -> Tensor:
    """Solves for each vector along the last dim, without copying ``tril`` for each."""
    return solve(tril, rows.reshape(-1, rows.shape[-1]).T).T.reshape(rows.shape)


def gram(columns: Tensor, full_cov: bool) -> Tensor:
    """``columns.mT @ columns``, or only its diagonal."""
    return columns.mT @ columns if full_cov else columns.square().sum(-2)


def conditional(
    Xnew: Tensor,
    X: Tensor,
    kernel: Callable[..., Tensor],
    f_loc: Tensor,
    f_scale_tril: Tensor | None = None,
    Lff: Tensor | None = None,
    full_cov: bool = False,
    whiten: bool = False,
    jitter: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """The mean and the variance, or with ``full_cov`` the covariance, of a process at ``Xnew``.

    Its values at ``X`` are normal with ``f_loc`` and ``f_scale_tril``, or equal to ``f_loc`` if no
    scale is given. Leading dims of ``f_loc`` are separate functions.

    :param Lff: the Cholesky factor of ``kernel(X)``, if that is known already.
    :param whiten: whether ``f_loc`` and ``f_scale_tril`` describe ``inv(Lff) @ f``, and not ``f``.
    """
    Lff = factorize(kernel(X), jitter) if Lff is None else Lff
    weights = solve(Lff, kernel(X, Xnew))
    loc = (f_loc if whiten else solve_rows(Lff, f_loc)) @ weights
    spread = kernel(Xnew, diag=not full_cov) - gram(weights, full_cov)
    if not full_cov:
        spread = spread.clamp(min=0)
    if f_scale_tril is not None:
        columns = f_scale_tril.mT if whiten else solve_rows(Lff, f_scale_tril.mT)
        spread = spread + gram(columns @ weights, full_cov)
    return loc, spread.expand(*loc.shape, -1) if full_cov else spread.expand(loc.shape)


def train(
    gpmodule: Any,
    optimizer: torch.optim.Optimizer | None = None,
    loss_fn: Callable[..., Tensor] | None = None,
    retain_graph: bool | None = None,
    num_steps: int = 1000,
) -> list[float]:
    """Fits a model with its own guide, and returns the loss of each step.

    :param optimizer: a torch optimizer of the module's parameters; by default, Adam at rate 0.01.
    :param loss_fn: a function of model and guide; by default, that of ``TraceMeanField_ELBO``.
    """
    if optimizer is None and loss_fn is None and not retain_graph:
        svi = SVI(gpmodule.model, gpmodule.guide, ppl.optim.Adam(lr=0.01), TraceMeanField_ELBO())
        return svi.run(num_steps, progress_bar=False).losses.tolist()
    optimizer = optimizer or torch.optim.Adam(gpmodule.parameters(), lr=0.01)
    loss_fn = loss_fn or TraceMeanField_ELBO().differentiable_loss

    def closure() -> Any:
        optimizer.zero_grad()
        loss = loss_fn(gpmodule.model, gpmodule.guide)
        loss.backward(retain_graph=retain_graph)
        return loss.detach()

    return [float(optimizer.step(closure)) for _ in range(num_steps)]
