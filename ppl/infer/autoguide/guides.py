"""The autoguides, under the module path that Pyro gives them."""

from ppl.infer.autoguide.base import AutoGuide
from ppl.infer.autoguide.composite import AutoCallable, AutoDiscreteParallel, AutoGuideList
from ppl.infer.autoguide.flows import AutoIAFNormal, AutoNormalizingFlow
from ppl.infer.autoguide.joint import (
    AutoContinuous,
    AutoDiagonalNormal,
    AutoLaplaceApproximation,
    AutoLowRankMultivariateNormal,
    AutoMultivariateNormal,
)
from ppl.infer.autoguide.mean_field import AutoDelta, AutoNormal
from ppl.infer.autoguide.utils import deep_setattr, helpful_support_errors

__all__ = [
    "AutoCallable",
    "AutoContinuous",
    "AutoDelta",
    "AutoDiagonalNormal",
    "AutoDiscreteParallel",
    "AutoGuide",
    "AutoGuideList",
    "AutoIAFNormal",
    "AutoLaplaceApproximation",
    "AutoLowRankMultivariateNormal",
    "AutoMultivariateNormal",
    "AutoNormal",
    "AutoNormalizingFlow",
    "deep_setattr",
    "helpful_support_errors",
]
