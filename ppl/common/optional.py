"""Imports the libraries that only some features need."""

import importlib
import warnings
from types import ModuleType


def import_extra(module: str, extra: str) -> ModuleType:
    """Imports ``module``, or says how to install it with the package's ``extra``."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # ArviZ 0.23 announces its successor.
            return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, which is part of ppl's {extra!r} extra: pip install {package}"
        ) from error
