"""Weighting log densities."""

from torch import Tensor

from ppl import settings
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message


class ScaleMessenger(Messenger):
    """Multiplies the log density of each site by ``scale``, a positive number or tensor."""

    def __init__(self, scale: float | Tensor) -> None:
        if isinstance(scale, Tensor):
            is_positive = not settings.validation_enabled() or (scale > 0).all()
        else:
            is_positive = scale > 0
        if not is_positive:
            raise ValueError(
                f"poutine.scale needs scale > 0, but got {scale}. To leave sites or entries out, "
                "use poutine.mask."
            )
        self.scale = scale

    def _process_message(self, msg: Message) -> None:
        msg["scale"] = self.scale * msg["scale"]
