"""Probabilistic programming on PyTorch."""

import importlib
from types import ModuleType

from ppl import distributions, nn, poutine, settings
from ppl.poutine import condition, do, markov
from ppl.primitives import (
    clear_param_store,
    deterministic,
    enable_validation,
    factor,
    get_param_store,
    module,
    param,
    plate,
    plate_stack,
    random_module,
    sample,
    subsample,
    validation_enabled,
)
from ppl.util import set_rng_seed

__version__ = "0.1.0"

__all__ = [
    "__version__",
    "clear_param_store",
    "condition",
    "deterministic",
    "distributions",
    "do",
    "enable_validation",
    "factor",
    "get_param_store",
    "markov",
    "module",
    "nn",
    "param",
    "plate",
    "plate_stack",
    "poutine",
    "random_module",
    "sample",
    "set_rng_seed",
    "settings",
    "subsample",
    "validation_enabled",
]


def __getattr__(name: str) -> ModuleType:
    """Imports the heavier subpackages on first use, which keeps ``import ppl`` quick."""
    if name in ("compiler", "infer", "optim"):
        return importlib.import_module(f"ppl.{name}")
    raise AttributeError(f"module 'ppl' has no attribute {name!r}")
