"""Compiled derivatives, up to the third, equal eager ones with no call back into torch."""

import pytest
import torch
import torch.distributions as td
from torch.autograd import functional
from torch.nn.functional import silu

from ppl.compiler import jit


def uniform(low, high, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return low + (high - low) * torch.rand(shape, dtype=torch.float64, generator=generator)


def derivatives(f, order):
    def all_orders(x):
        x = x.detach().requires_grad_()
        results = [f(x)]
        for _ in range(order):
            results += torch.autograd.grad(results[-1].sum(), x, create_graph=True)
        return tuple(result.detach() for result in results)

    return all_orders


def assert_agrees(f, *calls):
    compiled = jit(f, strict=True)
    for args in calls:
        torch.testing.assert_close(compiled(*args), f(*args), rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    ("f", "low", "high"),
    [
        pytest.param(torch.log, 0.1, 100, id="log"),
        pytest.param(lambda x: silu(x.abs()), -100, 100, id="abs"),
        pytest.param(lambda x: silu(x.exp()), -5, 5, id="exp"),
        pytest.param(lambda x: silu(x.min(dim=1).values), -3, 100, id="min"),
        pytest.param(lambda x: silu(x.trunc() + x), -5, 5, id="trunc"),
    ],
)
def test_third_derivative(f, low, high):
    x = uniform(low, high, 1024, 1024)
    assert_agrees(derivatives(f, 3), [x], [x.flip(0)], [x.T.contiguous()])


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [(-1,), (0, 2), (0, 1, 2)])
def test_logsumexp_at_changing_shapes(dim, keepdim):
    f = derivatives(lambda x: x.logsumexp(dim, keepdim).square(), 2)
    shapes = [(30, 200, 40), (7, 1, 40), (30, 200, 40)]
    assert_agrees(f, *([uniform(-i, 1, *shape)] for i, shape in enumerate(shapes)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_logsumexp_in_half_precision(dtype):
    f = derivatives(lambda x: x.logsumexp(-1), 1)
    compiled = jit(f)
    for x in uniform(-1, 1, 3, 2, 3, 4, 5).to(dtype):
        expected = tuple(result.to(dtype) for result in f(x.double()))
        torch.testing.assert_close(compiled(x), expected, rtol=2e-2, atol=1e-3)


X, Y = uniform(0, 1, 10, 11), uniform(0, 1, 10, 1)


def simple_regression(beta):
    likelihood = td.Bernoulli(logits=X @ beta[:, None], validate_args=False)
    return likelihood.log_prob(Y).sum() + td.Normal(0.0, 1.0).log_prob(beta).sum()


def robust_regression(packed):
    nu, log_sigma, beta = packed[0], packed[1:11, None], packed[11:, None]
    sigma = log_sigma.exp()
    return (
        td.StudentT(nu, X @ beta, sigma).log_prob(Y).sum()
        + td.Gamma(0.5, 0.25).log_prob(nu)
        + (td.Exponential(0.5).log_prob(sigma) + log_sigma).sum()
        + td.Normal(0.5, 0.75).log_prob(beta).sum()
    )


@pytest.mark.parametrize(("score", "size"), [(simple_regression, 11), (robust_regression, 22)])
@pytest.mark.parametrize("task", ["vjp", "jvp", "vhp", "hvp", "jacobian", "hessian"])
def test_regression_scores(score, size, task):
    def f(point, vector):
        extra = {"jvp": [vector], "vhp": [vector], "hvp": [vector]}.get(task, [])
        return getattr(functional, task)(score, point, *extra)

    assert_agrees(f, *uniform(0.2, 2, 3, 2, size))
