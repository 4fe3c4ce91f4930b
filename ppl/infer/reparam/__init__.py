"""Reparameterisers, for ``poutine.reparam``: the same model in easier coordinates."""

from ppl.absent import explain_absent_names
from ppl.infer.reparam.loc_scale import LocScaleReparam
from ppl.infer.reparam.neutra import NeuTraReparam
from ppl.infer.reparam.split import SplitReparam
from ppl.infer.reparam.strategies import AutoReparam, MinimalReparam
from ppl.infer.reparam.transform import TransformReparam
from ppl.infer.reparam.unit_jacobian import DiscreteCosineReparam, HaarReparam, UnitJacobianReparam
from ppl.infer.reparam.via_normal import ProjectedNormalReparam, StudentTReparam

__all__ = [
    "AutoReparam",
    "DiscreteCosineReparam",
    "HaarReparam",
    "LocScaleReparam",
    "MinimalReparam",
    "NeuTraReparam",
    "ProjectedNormalReparam",
    "SplitReparam",
    "StudentTReparam",
    "TransformReparam",
    "UnitJacobianReparam",
]

explain_absent_names(globals())
