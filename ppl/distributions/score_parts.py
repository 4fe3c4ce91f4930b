"""The terms that a guide site adds to a gradient estimator, and how sites are weighted."""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Mask = Tensor | bool | None
_Term = TypeVar("_Term", Tensor, Tensor | float)


def scale_and_mask(tensor: _Term, scale: Tensor | float = 1.0, mask: Mask = None) -> _Term:
    """Returns ``tensor * scale``, with exactly 0 wherever ``mask`` is false.

    A plain 0, which stands for an absent term, is returned as it is.
    """
    if not isinstance(tensor, Tensor):
        if tensor == 0:
            return tensor
        return scale_and_mask(torch.tensor(float(tensor)), scale, mask)
    scaled = isinstance(scale, Tensor) or scale != 1
    if mask is None or mask is True:
        return tensor * scale if scaled else tensor
    if mask is False:
        return torch.zeros_like(tensor * scale if isinstance(scale, Tensor) else tensor)
    # Masking comes first, or a masked infinity would reach the gradient of the scale.
    kept = torch.where(mask, tensor, 0.0)
    if isinstance(scale, Tensor):
        return kept * torch.where(mask, scale, 0.0)
    return kept * scale if scaled else kept


class ScoreParts(NamedTuple):
    """A guide site's log density, and its roles in the gradient; an absent term is 0."""

    log_prob: Tensor
    score_function: Tensor | float
    entropy_term: Tensor | float

    def scale_and_mask(self, scale: Tensor | float = 1.0, mask: Mask = None) -> "ScoreParts":
        """Weights the cost terms. The score function is a probability and keeps its weight."""
        log_prob = scale_and_mask(self.log_prob, scale, mask)
        if self.entropy_term is self.log_prob:
            return ScoreParts(log_prob, self.score_function, log_prob)
        entropy_term = scale_and_mask(self.entropy_term, scale, mask)
        return ScoreParts(log_prob, self.score_function, entropy_term)


def split_log_prob(log_prob: Tensor, has_rsample: bool) -> ScoreParts:
    """Assigns a log density to the pathwise term or to the score-function term."""
    return ScoreParts(log_prob, 0, log_prob) if has_rsample else ScoreParts(log_prob, log_prob, 0)
