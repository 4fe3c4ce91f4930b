"""Whose code a function is, by the place of its file, and how far ppl trusts it."""

import builtins
import os
import site
import sys
import sysconfig
import time
import types
from enum import Enum, IntEnum, auto
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch


class Trust(IntEnum):
    """What lets a call run compiled though a snapshot might miss a change."""

    NONE = 0  # A plain step: nothing does.
    VERIFIED = 1  # A run: it compares its tape with a new recording when it starts.
    ASKED = 2  # The user has asked for compiled code, and does without side effects.
    IMPOSSIBLE = 3  # No call has this much.


class Doubt(NamedTuple):
    """Why a call runs eagerly unless it has the trust that it ``needs``."""

    needs: Trust
    reason: str


class Origin(Enum):
    USER = auto()  # A snapshot follows all that this code mentions.
    PACKAGE = auto()  # The same, but only for the functions that have been seen to run.
    CORE = auto()  # It reads only its arguments, and global state that a snapshot knows.
    HELPER = auto()  # The same, but it may call what it is given on the user's behalf.
    UNVETTED = auto()  # A snapshot does not look into it, and it may read anything.
    EFFECTS = auto()  # It is there to print, to write files or to tell the time.

    @property
    def is_followed(self) -> bool:
        return self in (Origin.USER, Origin.PACKAGE)


# The longest dotted prefix decides. The rest of the standard library is UNVETTED.
_LIBRARIES = {
    name: origin
    for origin, names in {
        Origin.CORE: "ppl torch numpy opt_einsum zuko importlib._bootstrap",
        Origin.HELPER: "_collections_abc _weakrefset abc bisect builtins cmath collections "
        "contextlib contextvars copy copyreg dataclasses enum fractions functools heapq itertools "
        "math numbers operator re string types typing _abc _bisect _collections _contextvars "
        "_functools _heapq _operator _typing",
        Origin.UNVETTED: "ppl.settings ppl.optim ppl.infer.svi torch.backends torch.distributed "
        "torch.hub torch.jit torch.optim torch.random torch.serialization torch.utils.data "
        "numpy.random numpy.lib._npyio_impl numpy.lib.npyio numpy._core.memmap "
        "pandas polars pyarrow scipy sklearn hypothesis pytest _pytest",
        Origin.EFFECTS: "bdb pdb io _io pathlib pprint shutil socket subprocess time tqdm "
        "matplotlib IPython ipykernel torch.utils.tensorboard",
    }.items()
    for name in names.split()
}
_EXCEPTIONS = {
    id(function): origin
    for origin, functions in {
        Origin.EFFECTS: (print, input, breakpoint, open, time.sleep),
        Origin.UNVETTED: (
            *(eval, exec, compile, globals, id, hash, builtins.__import__),
            *(np.fromfile, np.datetime64, torch.from_file),
        ),
        Origin.CORE: (torch.is_grad_enabled, torch.get_default_dtype),
    }.items()
    for function in functions
}
_OWN_FOLDER = Path(__file__).parents[2]
_PACKAGE_FOLDERS = [
    *map(Path, [*site.getsitepackages(), site.getusersitepackages()]),
    *(Path(library.__file__ or "").parents[1] for library in (torch, np)),
]
_STANDARD_FOLDERS = [
    Path(sysconfig.get_path("stdlib")) / "lib-dynload",
    Path(sys.base_prefix) / "DLLs",
    Path(os.__file__).parent,
]
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_NATIVE_MEMBERS = (types.WrapperDescriptorType, types.MethodDescriptorType)


@cache
def _by_name(module: str, otherwise: Origin) -> Origin:
    return _LIBRARIES.get(module) or (
        _by_name(module.rpartition(".")[0], otherwise) if module else otherwise
    )


@cache
def _by_file(file: str) -> Origin:
    path = Path(file)
    places = [(_OWN_FOLDER.parent, Origin.CORE)] if path.is_relative_to(_OWN_FOLDER) else []
    places += [(folder, Origin.PACKAGE) for folder in _PACKAGE_FOLDERS]
    places += [(folder, Origin.UNVETTED) for folder in _STANDARD_FOLDERS]
    for folder, otherwise in places:
        if path.is_relative_to(folder):
            return _by_name(".".join(path.relative_to(folder).parts), otherwise)
    return Origin.USER


def origin_of_space(space: dict[str, Any]) -> Origin:
    """The origin of the code that has these globals."""
    file, name = space.get("__file__"), space.get("__name__")
    if isinstance(file, str):
        return _by_file(file)
    is_native = isinstance(name, str) and (
        name in sys.builtin_module_names
        or name.startswith("torch._C")
        or getattr(space.get("__spec__"), "origin", None) == "frozen"
    )
    # The constructor of a named tuple is generated code that can reach nothing.
    if space.get("__builtins__") == {}:
        return Origin.HELPER
    return _by_name(str(name), Origin.UNVETTED) if is_native else Origin.USER


@lru_cache(maxsize=1024)
def origin_of_class(kind: type) -> Origin:
    """The origin of a class's own members."""
    if is_native(kind):
        return origin_of_native(kind)
    module = sys.modules.get(str(kind.__module__))
    origin = origin_of_space(getattr(module, "__dict__", {}))
    if origin.is_followed or vars(module).get(kind.__name__) is kind:
        return origin
    # A class can claim any module, and one that a factory makes often claims the factory's.
    functions = [x for x in vars(kind).values() if isinstance(x, types.FunctionType)]
    is_its_own = any(function.__globals__ is vars(module) for function in functions)
    return origin if is_its_own or origin is Origin.CORE else Origin.USER


@lru_cache(maxsize=1024)
def is_native(kind: type) -> bool:
    """Whether a class is written in C, so that its instances may hold what Python cannot see."""
    return not kind.__flags__ & _HEAP_TYPE or any(
        (isinstance(member, _NATIVE_MEMBERS) and member.__objclass__ is kind)
        or (isinstance(member, types.BuiltinFunctionType) and member.__self__ is kind)
        for member in vars(kind).values()
    )


def origin_of_native(item: Any) -> Origin:
    """The origin of a function or class that is written in C, and so has no file of its own."""
    if id(item) in _EXCEPTIONS:
        return _EXCEPTIONS[id(item)]
    module = item.__module__
    if isinstance(item, type):
        if module == "builtins" and item.__flags__ & _HEAP_TYPE:  # An extension that names none.
            return Origin.UNVETTED
    elif item.__self__ is torch._C:  # These read and write torch's global switches.
        return Origin.UNVETTED
    elif module is None:  # A method is as good as its object, which is looked at too.
        return Origin.HELPER
    # In the class of Cython's functions, it is the descriptor of each function's module.
    return _by_name(module, Origin.UNVETTED) if isinstance(module, str) else Origin.UNVETTED


def doubt_about(origin: Origin, what: str) -> Doubt | None:
    """The doubt that using ``what``, of this origin, raises."""
    if origin is Origin.EFFECTS:
        return Doubt(Trust.ASKED, f"it uses {what}, which compiled code would leave out")
    if origin is Origin.UNVETTED:
        return Doubt(
            Trust.VERIFIED, f"it uses {what}, which may depend on state that ppl cannot see"
        )
    return None
