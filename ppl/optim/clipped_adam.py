"""``ClippedAdam`` as a torch optimizer. For SVI, use :class:`ppl.optim.ClippedAdam`."""

from ppl.optim import rules
from ppl.optim.torch_rule import TorchRule

__all__ = ["ClippedAdam"]


class ClippedAdam(TorchRule):
    """Adam with each gradient entry clamped, and a learning rate that decays geometrically.

    Options: ``lr=1e-3, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, clip_norm=10, lrd=1,
    centered_variance=False``.
    """

    rule = rules.ClippedAdam
