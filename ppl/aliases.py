"""Module paths that have no file of their own, and forward to the modules that hold their names."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: From a path to the modules that serve it, separated by spaces and searched in order.
ALIASES = {
    # Paths that Pyro documents.
    "ppl.infer.autoguide.initialization": "ppl.infer.density.initialization",
    # Paths that stand in pickles which a release wrote.
    "ppl.compiler.function": "ppl.compiler.run.function",
    "ppl.infer.autoguide.prototype": "ppl.infer.density.prototype",
    "ppl.infer.mcmc.space": "ppl.infer.density.space",
    "ppl.workflow.summary": "ppl.infer.posterior.summary",
}


class _AliasImporter(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in ALIASES else None

    def exec_module(self, module: ModuleType) -> None:
        for source in reversed(ALIASES[module.__name__].split()):
            names = vars(importlib.import_module(source))
            vars(module).update({key: names[key] for key in names if not key.startswith("__")})


sys.meta_path.append(_AliasImporter())
