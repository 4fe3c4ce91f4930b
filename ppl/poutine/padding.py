"""Tells distributions of the enclosing masks, so that their parameters may hold padding."""

from functools import reduce
from operator import and_

from torch import Tensor

from ppl.distributions.validation import MASK_SOURCES
from ppl.poutine.mask_messenger import MaskMessenger
from ppl.poutine.runtime import HANDLER_STACK


def _tensor_mask() -> Tensor | None:
    """Unlike ``get_mask``, this ignores the ``False`` that ``Predictive`` puts around a model."""
    masks = [handler.mask for handler in HANDLER_STACK.get() if isinstance(handler, MaskMessenger)]
    tensors = [mask for mask in masks if isinstance(mask, Tensor)]
    return reduce(and_, tensors) if tensors else None


MASK_SOURCES.append(_tensor_mask)
