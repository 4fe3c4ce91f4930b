"""``AdagradRMSProp`` as a torch optimizer. For SVI, use :class:`ppl.optim.AdagradRMSProp`."""

from ppl.optim import rules
from ppl.optim.torch_rule import TorchRule

__all__ = ["AdagradRMSProp"]


class AdagradRMSProp(TorchRule):
    """ADVI's step size, ``eta * step ** (delta - 1/2) / (1 + sqrt(s))``.

    ``s`` is a moving average of squared gradients that gives weight ``t`` to the newest.
    Options: ``eta=1, delta=1e-16, t=0.1``.
    """

    rule = rules.AdagradRMSProp
