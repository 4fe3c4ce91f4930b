"""Factorisations and solves, and their gradients, as native code against eager torch."""

import pytest
import torch
from torch import linalg
from torch.testing import assert_close

from ppl.compiler import jit


def factor(a, upper=False):
    return linalg.cholesky(a @ a.mT + torch.eye(a.shape[-1]), upper=upper)


PROGRAMS = {
    "cholesky": lambda a, b: factor(a) + factor(a, upper=True),
    "cholesky_solve": lambda a, b: torch.cholesky_solve(b, factor(a)),
    "cholesky_inverse": lambda a, b: torch.cholesky_inverse(factor(a, True), upper=True),
    "triangular": lambda a, b: linalg.solve_triangular(factor(a).mT, b, upper=True),
    "from the right": lambda a, b: linalg.solve_triangular(
        factor(a), b.mT, upper=False, left=False
    ),
    "inv": lambda a, b: linalg.inv(a),
    "solve": lambda a, b: linalg.solve(a, b) + linalg.solve(a.mT, b),
    "solve a vector": lambda a, b: linalg.solve(a, b[..., 0]),
    "slogdet": lambda a, b: torch.mul(*linalg.slogdet(a)) + linalg.slogdet(a.mT)[1],
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize(
    "shape", [(4, 1, 2), (2, 3, 1), (19, 11), (1, 41, 70), (2, 36, 2)], ids=str
)
def test_values_and_gradients(name, shape):
    def both(a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        result = PROGRAMS[name](a, b)
        return result.detach(), torch.autograd.grad(
            result.sin().sum(), (a, b), materialize_grads=True
        )

    compiled = jit(both, strict=True)
    for _ in range(2):
        a, b = torch.randn(*shape[:-1], shape[-2]).double(), torch.randn(shape).double()
        assert_close(compiled(a, b), both(a, b), rtol=1e-6, atol=1e-7)
    assert compiled.report.compiled


@pytest.mark.parametrize("size", [16, 32, 67, 130, 301])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_blocked_factor_inverse_and_solve(size, dtype):
    def solved(matrix, b):
        tril = linalg.cholesky(matrix)
        return tril, torch.cholesky_inverse(tril), torch.cholesky_solve(b, tril)

    root, b = torch.randn(2, size, size, dtype=dtype), torch.randn(2, size, 1, dtype=dtype)
    matrix = root @ root.mT / size + torch.eye(size)
    compiled = jit(solved, strict=True)
    compiled(2 * matrix, b)
    assert_close(compiled(matrix, b), solved(matrix, b))
    assert compiled.report.compiled


def test_singular_matrix_is_reported_by_torch():
    compiled = jit(linalg.inv)
    compiled(torch.eye(2))
    with pytest.raises(linalg.LinAlgError):
        compiled(torch.ones(2, 2))


def test_lstm():
    network, x = torch.nn.LSTM(3, 4, num_layers=2), torch.randn(5, 2, 3)

    def gradients(x):
        return torch.autograd.grad(network(x)[0].square().sum(), list(network.parameters()))

    assert_close(jit(gradients, strict=True)(x), gradients(x))
