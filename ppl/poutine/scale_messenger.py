"""Weighting log densities."""

import torch
from torch import Tensor

from ppl import settings
from ppl.poutine.messenger import Messenger
from ppl.poutine.observations import as_tensor
from ppl.poutine.runtime import Message


class ScaleMessenger(Messenger):
    """Multiplies the log density of each site by ``scale``, a positive number or tensor."""

    def __init__(self, scale: float | Tensor) -> None:
        if not isinstance(scale, Tensor | int | float):
            weights = as_tensor("poutine.scale", scale)
            scale = weights.to(torch.get_default_device(), torch.get_default_dtype())
        if isinstance(scale, Tensor):
            is_positive = not settings.validation_enabled() or bool((scale > 0).all())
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
