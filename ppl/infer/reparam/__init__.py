"""Reparameterisers, for ``poutine.reparam``: the same model in easier coordinates."""

from ppl.absent import explain_absent_names
from ppl.infer.reparam.loc_scale import LocScaleReparam
from ppl.infer.reparam.neutra import NeuTraReparam
from ppl.infer.reparam.strategies import AutoReparam
from ppl.infer.reparam.transform import TransformReparam

__all__ = ["AutoReparam", "LocScaleReparam", "NeuTraReparam", "TransformReparam"]

explain_absent_names(globals())
