"""Helpers for writing and scoring distributions."""

import torch
from torch import Tensor, logsumexp
from torch.distributions.utils import (
    broadcast_all,
    clamp_probs,
    lazy_property,
    logits_to_probs,
    probs_to_logits,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)

from ppl.distributions.conversion import deep_to
from ppl.distributions.score_parts import scale_and_mask
from ppl.distributions.shapes import broadcast_shape, sum_leftmost, sum_rightmost


def scalar_like(prototype: Tensor, fill_value: float) -> Tensor:
    """Returns ``fill_value`` as a scalar with the dtype and device of ``prototype``."""
    return prototype.new_full((), fill_value)


def eye_like(value: Tensor, m: int, n: int | None = None) -> Tensor:
    """Returns an identity matrix with the dtype and device of ``value``."""
    return torch.eye(m, m if n is None else n, dtype=value.dtype, device=value.device)


def is_identically_zero(x: object) -> bool:
    """Whether ``x`` is the plain number 0, which stands for an absent term."""
    return isinstance(x, int | float) and x == 0


def is_identically_one(x: object) -> bool:
    """Whether ``x`` is the plain number 1, which stands for an absent factor."""
    return isinstance(x, int | float) and x == 1


__all__ = [
    "broadcast_all",
    "broadcast_shape",
    "clamp_probs",
    "deep_to",
    "eye_like",
    "is_identically_one",
    "is_identically_zero",
    "lazy_property",
    "logits_to_probs",
    "logsumexp",
    "probs_to_logits",
    "scalar_like",
    "scale_and_mask",
    "sum_leftmost",
    "sum_rightmost",
    "tril_matrix_to_vec",
    "vec_to_tril_matrix",
]
