"""Zuko's flows as distributions, under Pyro's name."""

import torch.distributions as td

from ppl.distributions.flows import FlowDistribution

__all__ = ["ZukoToPyro"]


class ZukoToPyro(FlowDistribution):
    """A ``FlowDistribution``: ``ZukoToPyro(flow())`` can be passed to ``ppl.sample``."""

    def __init__(self, dist: td.Distribution) -> None:
        super().__init__(dist)
        self.dist = dist
