"""Probabilistic programming on PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from ppl import distributions, nn, poutine, settings
from ppl.absent import explain_absent_names
from ppl.poutine import condition, do, markov
from ppl.poutine.frames import as_tensors
from ppl.poutine.labels import index_labels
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
from ppl.standin import replace_pyro
from ppl.util import set_rng_seed

if TYPE_CHECKING:
    from ppl.infer.posterior.engines import prior
    from ppl.series.ode import odeint
    from ppl.series.scan import scan
    from ppl.workflow import fit, load, render_model

__version__ = "0.1.0"

__all__ = [
    "__version__",
    "as_tensors",
    "clear_param_store",
    "condition",
    "deterministic",
    "distributions",
    "do",
    "enable_validation",
    "factor",
    "fit",
    "get_param_store",
    "index_labels",
    "load",
    "markov",
    "module",
    "nn",
    "odeint",
    "param",
    "plate",
    "plate_stack",
    "poutine",
    "prior",
    "random_module",
    "render_model",
    "replace_pyro",
    "sample",
    "scan",
    "set_rng_seed",
    "settings",
    "subsample",
    "validation_enabled",
]


_HOMES = {
    **dict.fromkeys(("fit", "load", "render_model"), "ppl.workflow"),
    "odeint": "ppl.series.ode",
    "prior": "ppl.infer.posterior.engines",
    "scan": "ppl.series.scan",
}


def __getattr__(name: str) -> Any:
    """Imports the heavier subpackages on first use, which keeps ``import ppl`` quick."""
    if name in ("compiler", "contrib", "infer", "optim", "workflow"):
        return importlib.import_module(f"ppl.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'ppl' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lets completion offer the names that are not imported yet."""
    return [*globals().keys() | __all__]


explain_absent_names(globals())
