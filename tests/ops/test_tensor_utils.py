"""Tools for series, and plated einsum, against NumPy, SciPy, Pyro and unrolled sums."""

import numpy as np
import pyro.ops.tensor_utils as theirs
import pytest
import scipy.fft
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ppl.ops import tensor_utils as ours
from ppl.ops.contract import einsum
from ppl.ops.special import safe_log

quick = settings(deadline=None, derandomize=True, max_examples=25)


@quick
@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from(["full", "same", "valid"]))
def test_convolve(m, n, mode):
    signal, kernel = torch.randn(2, m).double(), torch.randn(n).double()
    expected = [np.convolve(row, kernel, mode) for row in signal]
    np.testing.assert_allclose(ours.convolve(signal, kernel, mode), expected, atol=1e-12)


@quick
@given(st.integers(1, 40), st.integers(1, 9))
def test_bases_and_seasons(size, period):
    x = torch.randn(size, 2).double()
    np.testing.assert_allclose(ours.dct(x, 0), scipy.fft.dct(x.numpy(), axis=0, norm="ortho"))
    assert_close(ours.idct(ours.dct(x, 0), 0), x)
    assert_close(ours.haar_transform(x.T), theirs.haar_transform(x.T))
    assert_close(ours.inverse_haar_transform(ours.haar_transform(x.T)), x.T)
    assert_close(ours.periodic_repeat(x, period, -2), theirs.periodic_repeat(x, period, -2))
    assert_close(ours.periodic_cumsum(x, period, -2), theirs.periodic_cumsum(x, period, -2))


@pytest.mark.parametrize("arguments", [(5,), (8,), (30, 365.25, 7), (9, 6)])
def test_periodic_features(arguments):
    found = ours.periodic_features(*arguments)
    assert_close(found, theirs.periodic_features(*arguments), atol=1e-4, rtol=0)


def test_logs_and_norms_have_finite_gradients_at_zero():
    x = torch.tensor([0.0, 1e-20, 2.0], requires_grad=True)
    assert_close(safe_log(x), x.log())
    assert torch.autograd.grad(safe_log(x).sum(), x)[0].tolist() == [2**23, 2**23, 0.5]
    direction = ours.safe_normalize(x[:2] * 0)
    assert direction.tolist() == [1, 0]
    assert torch.autograd.grad(direction.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("is_log", [False, True])
def test_einsum_equals_the_unrolled_sum(is_log):
    w, x = (torch.rand(shape).double().requires_grad_() for shape in [(2, 3), (2, 4, 2)])
    unrolled = [torch.einsum(f"ab,ac,ad->{out}", w, *x.unbind(-1)) for out in ("", "ba", "c", "d")]
    expected = (*unrolled[:2], torch.stack(unrolled[2:]))
    if is_log:
        logs = einsum(
            "ab,aci->,ba,ic", w.log(), x.log(), plates="i", backend="ppl.ops.einsum.torch_log"
        )
        found = tuple(each.exp() for each in logs)
    else:
        found = einsum("ab,aci->,ba,ic", w, x, plates="i")
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each[2][0, 1], [w, x]) for each in (found, expected)))


def test_einsum_refuses_what_it_cannot_do():
    x = torch.ones(2, 2)
    with pytest.raises(NotImplementedError, match="exponential"):
        einsum("ai,bj,abij->", x, x, torch.ones(2, 2, 2, 2), plates="ij")
    with pytest.raises(ValueError, match="with its plates"):
        einsum("ai->a", x, plates="i")
    with pytest.raises(ValueError, match="sizes 2 and 3"):
        einsum("ab,b->", x, torch.ones(3))
