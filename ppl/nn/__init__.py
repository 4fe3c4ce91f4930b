"""Torch modules whose attributes are parameters and random variables."""

from ppl.absent import explain_absent_names
from ppl.nn.auto_reg_nn import AutoRegressiveNN, ConditionalAutoRegressiveNN, MaskedLinear
from ppl.nn.dense_nn import ConditionalDenseNN, DenseNN
from ppl.nn.module import (
    PyroModule,
    PyroModuleList,
    PyroParam,
    PyroSample,
    pyro_method,
    to_pyro_module_,
)

__all__ = [
    "AutoRegressiveNN",
    "ConditionalAutoRegressiveNN",
    "ConditionalDenseNN",
    "DenseNN",
    "MaskedLinear",
    "PyroModule",
    "PyroModuleList",
    "PyroParam",
    "PyroSample",
    "pyro_method",
    "to_pyro_module_",
]

explain_absent_names(globals())
