"""Makes ``import pyro`` give ppl, for scripts and packages that cannot be edited."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: The release whose interface ppl follows. Pyro's own examples assert it.
_PYRO_VERSION = "1.9.1"


class _StandIn(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, dot, rest = name.partition(".")
        if package != "pyro":
            return None
        importlib.import_module(f"ppl{dot}{rest}")  # If ppl lacks it, this says what to use.
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == "pyro":
            package = sys.modules["ppl"]
            vars(module).update(
                __version__=_PYRO_VERSION,
                __all__=package.__all__,
                __getattr__=lambda name: getattr(package, name),
            )
        else:
            del sys.modules[module.__name__]
        # All at once: Python binds what it imports to its parent, where it may hide a function.
        for name, ours in list(sys.modules.items()):
            if name.startswith("ppl."):
                sys.modules.setdefault(f"pyro{name.removeprefix('ppl')}", ours)


_STAND_IN = _StandIn()


def replace_pyro() -> None:
    """Makes ``import pyro`` give ppl from now on, also in packages that are built on Pyro.

    Call it before importing any of them. ``python -m ppl script.py`` does so for a script.

    :raises RuntimeError: if Pyro itself has been imported.
    """
    if _STAND_IN in sys.meta_path:
        return
    if sys.modules.get("pyro") is not None:
        raise RuntimeError(
            "Pyro is already imported, and its handlers would not see ppl's sites. Restart "
            "Python, and call ppl.replace_pyro() before importing Pyro or a package built on it."
        )
    sys.modules.pop("pyro", None)
    sys.meta_path.insert(0, _STAND_IN)
