"""Vindex against indexing one batch entry at a time."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppl.ops.indexing import Vindex

BATCH = (2, 3)
SHAPES = st.sampled_from([(), (3,), (2, 1), (2, 3), (1,)])


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.none() | SHAPES, st.lists(SHAPES | st.sampled_from([":", 1]), min_size=1, max_size=3))
def test_equals_entrywise_indexing(batch_shape, specs):
    event_shape = (4, 5, 6)[: len(specs)]
    tensor = torch.randn((batch_shape or ()) + event_shape)
    keys = [{":": slice(None), 1: 1}.get(x) or torch.randint(4, x) for x in specs]
    actual = Vindex(tensor)[(*keys,) if batch_shape is None else (..., *keys)]
    kept = tuple(size for size, x in zip(event_shape, specs, strict=True) if x == ":")
    for entry in itertools.product(*map(range, BATCH)):
        plain = [key.expand(BATCH)[entry].item() if torch.is_tensor(key) else key for key in keys]
        expected = tensor.expand(BATCH + event_shape)[entry][tuple(plain)]
        assert torch.equal(actual.expand(BATCH + kept)[entry], expected)


@pytest.mark.parametrize(
    ("other", "error"),
    [
        (slice(1), NotImplementedError),
        (..., NotImplementedError),
        (torch.tensor([True, False]), TypeError),
    ],
)
def test_unsupported_key(other, error):
    with pytest.raises(error, match="Vindex"):
        Vindex(torch.eye(2))[torch.arange(2), other]
