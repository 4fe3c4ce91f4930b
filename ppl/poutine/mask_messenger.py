"""Leaving entries out of log densities."""

from torch import Tensor

from ppl.distributions.masking import parameter_of
from ppl.distributions.validation import Masking
from ppl.poutine.messenger import Messenger
from ppl.poutine.observations import as_mask, combine_masks
from ppl.poutine.runtime import Message


class MaskMessenger(Messenger, Masking):
    """Leaves out each entry where ``mask`` is False: from validation, density and gradient.

    The mask broadcasts against batch shapes, and nested masks combine by AND.
    """

    def __init__(self, mask: bool | Tensor) -> None:
        self.mask = as_mask("poutine.mask", mask)
        self._is_converted = self.mask is not mask  # Then it has no device of its own.

    def _process_message(self, msg: Message) -> None:
        mask = self.mask
        if self._is_converted and isinstance(mask, Tensor) and msg["type"] == "sample":
            mask = mask.to(parameter_of(msg["fn"]).device)
        try:
            msg["mask"] = combine_masks(msg["mask"], mask)
        except RuntimeError as error:
            raise ValueError(f"The masks at site {msg['name']!r} do not combine: {error}") from None
