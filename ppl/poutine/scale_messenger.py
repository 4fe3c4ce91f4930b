"""Weighting log densities."""

from torch import Tensor

from ppl import settings
from ppl.distributions.masking import parameter_of
from ppl.poutine.messenger import Messenger
from ppl.poutine.observations import as_tensor
from ppl.poutine.runtime import Message, get_mask


class ScaleMessenger(Messenger):
    """Multiplies the log density of each site by ``scale``, a positive number or tensor."""

    def __init__(self, scale: float | Tensor) -> None:
        self._is_converted = not isinstance(scale, Tensor | int | float)
        if self._is_converted:  # It takes the dtype and the device of each site.
            scale = as_tensor("poutine.scale", scale)
        if not _is_positive(scale):
            raise ValueError(
                f"poutine.scale needs scale > 0, but got {scale}. To leave sites or entries out, "
                "use poutine.mask."
            )
        self.scale = scale

    def _process_message(self, msg: Message) -> None:
        scale = self.scale
        if self._is_converted and isinstance(scale, Tensor):
            scale = scale.to(parameter_of(msg["fn"]) if msg["type"] == "sample" else scale)
        msg["scale"] = scale * msg["scale"]


def _is_positive(scale: Tensor | float) -> bool:
    if not isinstance(scale, Tensor):
        return scale > 0
    if not settings.validation_enabled() or (scale > 0).all():
        return True
    mask = get_mask()  # Weights may be padded like the data.
    return mask is False or (isinstance(mask, Tensor) and bool(((scale > 0) | ~mask).all()))
