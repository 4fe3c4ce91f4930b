"""The native special functions agree with SciPy, and with torch at the edges."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import special

from ppl.compiler import jit

DTYPES = [torch.float32, torch.float64]


def polygamma(order):
    return lambda x: torch.polygamma(order, x), lambda x: special.polygamma(order, x)


# The function, its reference, and the range of the argument's magnitude.
FUNCTIONS = {
    "exp": (torch.exp, np.exp, -80, 80),
    "expm1": (torch.expm1, special.expm1, -80, 80),
    "log": (torch.log, np.log, 0, 1e37),
    "log1p": (torch.log1p, special.log1p, -0.9999, 1e37),
    "tanh": (torch.tanh, np.tanh, -30, 30),
    "sigmoid": (torch.sigmoid, special.expit, -80, 80),
    "logsigmoid": (torch.nn.functional.logsigmoid, special.log_expit, -80, 80),
    "lgamma": (torch.lgamma, special.gammaln, -20.3, 1e30),
    "digamma": (torch.digamma, np.vectorize(mpmath.digamma, otypes=[float]), -20.3, 1e30),
    "trigamma": (*polygamma(1), 0, 1e30),
    "tetragamma": (*polygamma(2), 0, 1e10),
    "erf": (torch.erf, special.erf, -10, 10),
    "erfc": (torch.erfc, special.erfc, -9, 9),
    "erfinv": (torch.erfinv, special.erfinv, -0.999999, 0.999999),
    "ndtri": (torch.special.ndtri, special.ndtri, 0, 0.999999),
}
# These cross zero away from the origin, where only an absolute error can be small.
CROSSING_ZERO = {"lgamma", "digamma"}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(name, dtype):
    function, reference, low, high = FUNCTIONS[name]
    small = torch.logspace(-9, math.log10(high), 2000, dtype=dtype)
    x = torch.cat([small, -small, torch.linspace(low, min(high, 30), 4001, dtype=dtype) + 1e-7])
    x = x[(low < x) & (x < high) & ((x > 0) | (x != x.round()))]
    expected = torch.from_numpy(reference(x.double().numpy()))
    eps = torch.finfo(dtype).eps
    tolerance = (4 if dtype == torch.float32 else 64) * eps
    floor = 8 * tolerance if name in CROSSING_ZERO else 0
    actual = jit(function, strict=True)(x).double()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=floor)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"trigamma", "tetragamma"}))
def test_edges(name, dtype):
    function, limits = FUNCTIONS[name][0], torch.finfo(dtype)
    edges = [0, 1, 2, 100, 800, limits.tiny / 8, limits.tiny, limits.max, math.inf, math.nan]
    x = torch.tensor([sign * edge for edge in edges for sign in (1.0, -1.0)], dtype=dtype)
    actual = jit(function, strict=True)(x)
    torch.testing.assert_close(actual, function(x), rtol=1e-5, atol=limits.tiny, equal_nan=True)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_polygamma_of_negative_numbers(order):
    x = torch.tensor([-0.3, -1.7, -12.25], dtype=torch.float64)
    expected = torch.tensor(
        [float(mpmath.polygamma(order, point)) for point in x.tolist()], dtype=x.dtype
    )
    torch.testing.assert_close(jit(polygamma(order)[0], strict=True)(x), expected)


def test_long_sums_keep_their_digits():
    x = torch.full((3_000_000,), 0.1)
    sums = jit(lambda x: (x.sum(), x.view(-1, 30).sum(0), x.view(100, -1).sum(1)), strict=True)(x)
    for actual in sums:
        expected = torch.full_like(actual, 0.1 * x.numel() / actual.numel())
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


def test_results_do_not_depend_on_the_number_of_threads():
    x, compiled = torch.randn(200_000, 5), jit(lambda x: x.exp().sum(0), strict=True)
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            results.append(compiled(x))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(result, results[0]) for result in results)
