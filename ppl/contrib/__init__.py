"""Libraries built on ppl. Each is imported on first use, and ``import ppl`` imports none."""

import importlib
from types import ModuleType

__all__ = ["autoguide", "autoname", "easyguide", "examples", "forecast", "gp", "util", "zuko"]


def __getattr__(name: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{name}")
    except ModuleNotFoundError as error:
        if name in __all__:
            raise
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}. {error}") from None
