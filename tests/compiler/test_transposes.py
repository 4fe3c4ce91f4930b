"""Operands that are read across their rows, against eager torch."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from ppl.compiler import explain, jit

SHAPES = [(4, 301), (37, 50), (16, 64), (3, 500), (5, 18, 21), (2, 9, 7, 33), (70, 1001)]
USES = {
    "copy": lambda view, other: view.contiguous(),
    "shared copy": lambda view, other: (view.contiguous() * 2 + other, other - view),
    "sum": lambda view, other: (other * view).sum(-1),
    "repeated": lambda view, other: torch.stack([other, other + 1]) * view,
    "written to": lambda view, other: (
        view.contiguous().index_add(0, ZERO, other[:1]),
        view + other,
    ),
    "scattered": lambda view, other: other.index_add(0, torch.arange(len(view)) // 2, view),
}
ZERO = torch.zeros(1, dtype=torch.int64)


@pytest.mark.parametrize("use", USES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.sampled_from(SHAPES), st.sampled_from([torch.float32, torch.float64, torch.int64]), st.data()
)
def test_any_order_of_axes(use, shape, dtype, data):
    order = data.draw(st.permutations(range(len(shape))))
    flipped = data.draw(st.lists(st.sampled_from(order), unique=True))
    skipped = data.draw(st.integers(0, 1))

    def function(x, other):
        return USES[use]((x + 1)[..., skipped:].permute(order).flip(flipped), other)

    x = torch.randint(99, shape).to(dtype)
    other = torch.randint(99, x[..., skipped:].permute(order).shape).to(dtype)
    compiled = jit(function, strict=True)
    for _ in range(2):
        x = x.roll(1)
        assert_close(compiled(x, other), function(x, other), rtol=0, atol=0, check_stride=False)


@pytest.mark.parametrize(("size", "count"), [(10, 0), (100, 1), (1100, 0)])
def test_only_a_matrix_of_middling_size_is_copied_and_only_once(size, count):
    plan = explain(lambda x: (x + x.T, x * x.T), torch.randn(size, size))
    assert sum("serial" in line for line in plan.schedule) == count
