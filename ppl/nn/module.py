"""``PyroModule``: a torch module in which reading an attribute is a param or sample statement."""

import functools
from abc import ABCMeta
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import constraints
from torch.distributions.constraints import Constraint

from ppl import primitives, settings
from ppl.distributions.structure import map_tensors
from ppl.nn.attributes import PyroParam, PyroSample
from ppl.params import get_param_store, param_with_module_name
from ppl.params.values import constrain, unconstrain
from ppl.poutine.runtime import am_i_wrapped

__all__ = [
    "PyroModule",
    "PyroModuleList",
    "PyroParam",
    "PyroSample",
    "clear",
    "pyro_method",
    "to_pyro_module_",
]

_Method = TypeVar("_Method", bound=Callable[..., Any])
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


class _Tree:
    """Stands for a root module and all the ``PyroModule``s below it."""

    has_run = False


# The trees that this thread is in a call of, each with the values that the call has drawn.
_CALLS: ContextVar[dict[_Tree, dict[tuple[int, str], Any]] | None] = ContextVar(
    "pyro_module_calls", default=None
)


def pyro_method(fn: _Method) -> _Method:
    """Makes a method of a :class:`PyroModule` an entry point, as ``forward`` is.

    Within it, parameters are registered and each random attribute is drawn once.
    """

    @functools.wraps(fn)
    def call(self: "PyroModule", /, *args: Any, **kwargs: Any) -> Any:
        outer = _CALLS.get()
        try:
            if outer is None or self._pyro_tree not in outer:
                self._pyro_tree.has_run = True
                _CALLS.set({**(outer or {}), self._pyro_tree: {}})
            self._register_contents()
            return fn(self, *args, **kwargs)
        finally:
            _CALLS.set(outer)

    wrapper: Any = call
    return wrapper


class _BesideABCMeta(type):
    """Lets a metaclass list ``ABCMeta`` before ``type(PyroModule)``, as Pyro's does."""

    def mro(cls) -> list[type]:
        try:
            return super().mro()
        except TypeError:
            if ABCMeta not in cls.__bases__:
                raise
            others = tuple(base for base in cls.__bases__ if base is not ABCMeta)
            return [cls, *type(cls.__name__, others, {}).__mro__[1:]]


class _PyroModuleMeta(ABCMeta, metaclass=_BesideABCMeta):
    """Programs combine ``type(PyroModule)`` with ``ABCMeta``, which plain ``type`` cannot precede.

    Deriving from ``ABCMeta`` lets a module inherit from ``ABC`` without a metaclass of its own.
    """

    def __init__(cls, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if all(type(base) in (type, _PyroModuleMeta) for base in cls.__mro__):
            cls.__abstractmethods__ = frozenset()  # Nothing asked for them to be enforced.


class PyroModule(nn.Module, metaclass=_PyroModuleMeta):
    """A torch module whose attributes take part in inference.

    During a call, reading a ``torch.nn.Parameter`` or :class:`PyroParam` attribute is a
    ``ppl.param`` statement, reading a :class:`PyroSample` is a ``ppl.sample`` statement, and
    reading a plain submodule is a ``ppl.module`` statement. A site's name is the dotted path from
    the root module, after the root's ``name``.

    ``PyroModule[torch.nn.Linear]`` is the class that inherits from both.
    """

    # Where calls such as double() and cuda() have moved the module. Its priors follow.
    _pyro_dtype: torch.dtype | None = None
    _pyro_device: torch.device | None = None

    def __init__(self, name: str = "") -> None:
        self._start_tree(name)
        super().__init__()

    def _start_tree(self, name: str) -> None:
        self._pyro_name = name
        self._pyro_tree = _Tree()
        self._pyro_samples: dict[str, Any] = {}
        self._pyro_params: dict[str, tuple[Constraint, int | None]] = {}  # Last: see __setattr__.

    def __class_getitem__(cls, base: type[nn.Module]) -> type[Any]:
        if not (isinstance(base, type) and issubclass(base, nn.Module)):
            raise TypeError(f"PyroModule[...] takes a subclass of torch.nn.Module, not {base!r}.")
        if base is nn.Module:
            return PyroModule
        if issubclass(base, PyroModule):
            return base
        for known in base.__subclasses__():
            if vars(known).get("_pyro_base") is base:
                return known
        mixins = (_Positional,) if issubclass(base, nn.Sequential | nn.ModuleList) else ()
        members = {"_pyro_base": base, "__module__": __name__}
        meta: Any = _PyroModuleMeta
        if not issubclass(meta, type(base)):
            meta = type(f"Pyro{type(base).__name__}", (type(base), meta), {})
        return meta(f"Pyro{base.__name__}", (*mixins, base, PyroModule), members)

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        if isinstance(self, nn.RNNBase):  # It keeps the weights that it last read, graph and all.
            reduced[2]["_flat_weights"] = map_tensors(
                reduced[2]["_flat_weights"], lambda x: x if x.is_leaf else x.detach()
            )
        base = vars(type(self)).get("_pyro_base")  # Pickle cannot import a class made on the fly.
        return reduced if base is None else (_new_mixed, (base,), *reduced[2:])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        floats = (torch.float32, torch.float64)
        probes = [torch.empty(0, dtype=dtype, device="cpu") for dtype in floats]
        first = fn(probes[0].to(self._pyro_device))
        if first.dtype != torch.float32 or (first.is_cpu and fn(probes[1]).dtype == first.dtype):
            self._pyro_dtype = first.dtype
        if self._pyro_device is not None or not first.is_cpu:
            self._pyro_device = first.device
        result = super()._apply(fn, recurse)
        self._pyro_samples = {key: self._placed(x) for key, x in self._pyro_samples.items()}
        return result

    def _placed(self, prior: Any) -> Any:
        """``prior`` in the dtype and on the device that this module was moved to."""
        dtype, device = self._pyro_dtype, self._pyro_device
        if dtype is None and device is None:
            return prior
        return map_tensors(prior, lambda x: x.to(device, dtype if x.is_floating_point() else None))

    @pyro_method
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs)

    def named_pyro_params(
        self, prefix: str = "", recurse: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Like ``named_parameters``, but with the constrained name and value of a PyroParam."""
        for path, _ in self.named_parameters(recurse=recurse):
            parent, _, key = path.rpartition(".")
            owner = self.get_submodule(parent)
            if key.removesuffix("_unconstrained") in getattr(owner, "_pyro_params", ()):
                key = key.removesuffix("_unconstrained")
            yield ".".join(filter(None, (prefix, parent, key))), getattr(owner, key)

    def _pyro_get_fullname(self, name: str) -> str:
        return f"{self._pyro_name}.{name}" if self._pyro_name else name

    def _join_tree(self, name: str, tree: _Tree) -> None:
        if name != self._pyro_name:  # Its old names must not stay taken.
            for key, leaf in self._parameters.items():
                if leaf is not None:
                    self._release(key.removesuffix("_unconstrained"), leaf)
        self._pyro_name, self._pyro_tree = name, tree
        for key, child in self._modules.items():
            if isinstance(child, PyroModule):
                child._join_tree(self._pyro_get_fullname(key), tree)

    def _in_call(self) -> bool:
        return self._pyro_tree in (_CALLS.get() or ())

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._replace_child(name, module)
        super().add_module(name, module)
        if isinstance(module, PyroModule):
            module._join_tree(self._pyro_get_fullname(name), self._pyro_tree)

    def __getattr__(self, name: str) -> Any:
        own = self.__dict__
        if "_modules" not in own or "_pyro_params" not in own:  # Not yet built or unpickled.
            return super().__getattr__(name)
        if name in own["_pyro_params"]:
            return self._read_param(name, f"{name}_unconstrained", *own["_pyro_params"][name])
        if name in own["_pyro_samples"]:
            return self._read_sample(name, own["_pyro_samples"][name])
        value: Any = super().__getattr__(name)
        if name in own["_modules"]:
            if value is not None and self._in_call():
                self._register_child(name, value)
        elif name in own["_buffers"]:
            if self._in_call() and not settings.module_local_params():
                get_param_store().adopt_buffer(self._pyro_get_fullname(name), self, name)
        elif value is not None and name.removesuffix("_unconstrained") not in own["_pyro_params"]:
            return self._read_param(name, name, constraints.real, None)
        return value

    def _read_param(
        self, name: str, key: str, constraint: Constraint, event_dim: int | None
    ) -> Tensor:
        parameters: dict[str, Any] = self._parameters
        leaf, full_name = parameters[key], self._pyro_get_fullname(name)
        # torch.func.functional_call lends a module plain tensors, which are not ours to store.
        stored = isinstance(leaf, nn.Parameter) and not settings.module_local_params()
        if not self._in_call():
            # An unnamed module that never ran may yet get a parent, and with it another name.
            if stored and (self._pyro_name or self._pyro_tree.has_run):
                get_param_store().preview(full_name, leaf, constraint)
            return leaf if constraint is constraints.real else constrain(leaf, constraint)
        if stored:
            parameters[key] = leaf = get_param_store().adopt(full_name, leaf, self, constraint)
        return _declare(full_name, leaf, constraint, event_dim)

    def _read_sample(self, name: str, prior: Any) -> Any:
        drawn = (_CALLS.get() or {}).get(self._pyro_tree)
        if drawn is not None and (id(self), name) in drawn:
            return drawn[id(self), name]
        value = self._placed(prior if hasattr(prior, "sample") else prior(self))
        if isinstance(value, Tensor):
            value = primitives.deterministic(self._pyro_get_fullname(name), value)
        else:
            value = primitives.sample(self._pyro_get_fullname(name), value)
        if drawn is not None:
            drawn[id(self), name] = value
        return value

    def _register_child(self, name: str, child: nn.Module) -> None:
        if isinstance(child, PyroModule):
            calls = _CALLS.get()
            assert calls is not None
            calls.setdefault(child._pyro_tree, {})  # A shared child is in its last parent's tree.
            child._register_contents()
        elif not settings.module_local_params():
            primitives.module(self._pyro_get_fullname(name), child)
        elif am_i_wrapped():
            for key, leaf in child.named_parameters():
                if leaf.requires_grad:
                    _declare(param_with_module_name(self._pyro_get_fullname(name), key), leaf)

    def _register_contents(self) -> None:
        """Torch's containers reach their children without reading an attribute."""
        if isinstance(self, _CONTAINERS):
            for name, child in self._modules.items():
                if child is not None:
                    self._register_child(name, child)

    def __setattr__(self, name: str, value: Any) -> None:
        if "_pyro_params" not in self.__dict__:
            if isinstance(value, PyroParam | PyroSample):
                raise AttributeError(f"Call super().__init__() before assigning {name!r}.")
            super().__setattr__(name, value)
        elif isinstance(value, PyroParam):
            if value.init_value is None:
                raise ValueError(f"The PyroParam {name!r} needs an initial value.")
            leaf = unconstrain(self._pyro_get_fullname(name), value.init_value, value.constraint)
            self._assign_leaf(name, f"{name}_unconstrained", nn.Parameter(leaf))
            self._pyro_params[name] = value.constraint, value.event_dim
        elif isinstance(value, nn.Parameter):
            self._assign_leaf(name, name, value)
        elif isinstance(value, PyroSample):
            self._discard(name)
            self._pyro_samples[name] = value.prior
        elif isinstance(value, Tensor) and name in self._pyro_params:
            self._overwrite(name, value)
        else:
            if name in self._pyro_params or name in self._pyro_samples:
                self._discard(name)
            self._replace_child(name, value)
            super().__setattr__(name, value)
            if isinstance(value, PyroModule):
                value._join_tree(self._pyro_get_fullname(name), self._pyro_tree)

    def _assign_leaf(self, name: str, key: str, leaf: nn.Parameter) -> None:
        if "." in name:
            raise KeyError(f"The parameter name {name!r} cannot contain a dot.")
        present = self._parameters.get(key)
        if present is not None and present.shape == leaf.shape and self._in_call():
            return  # A declaration in forward() runs at every step, and must not undo training.
        if present is None:
            self._discard(name)
        elif present is not leaf:
            self._release(name, present)
        self._parameters[key] = leaf

    def _overwrite(self, name: str, value: Tensor) -> None:
        leaf, full_name = getattr(self, f"{name}_unconstrained"), self._pyro_get_fullname(name)
        new = unconstrain(full_name, value, self._pyro_params[name][0])
        if new.shape != leaf.shape:
            raise ValueError(
                f"Parameter {full_name!r} has shape {tuple(getattr(self, name).shape)}, but was "
                f"assigned shape {tuple(value.shape)}. Assign a new PyroParam to change its shape."
            )
        with torch.no_grad():
            leaf.copy_(new)

    def __delattr__(self, name: str) -> None:
        if not self._discard(name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}.")

    def _discard(self, name: str) -> bool:
        """Removes an attribute of any kind, and says whether there was one."""
        if name in self._pyro_samples:
            del self._pyro_samples[name]
            return True
        key = name if self._pyro_params.pop(name, None) is None else f"{name}_unconstrained"
        if (leaf := self._parameters.get(key)) is not None:
            self._release(name, leaf)
        elif (child := self._modules.get(key)) is not None:
            self._release_child(key, child)
        if not any(
            key in held for held in (self._parameters, self._buffers, self._modules, vars(self))
        ):
            return False
        super().__delattr__(key)
        return True

    def _replace_child(self, name: str, new: object) -> None:
        """Frees the old child's names, or the new one would take on the values stored there."""
        old = self.__dict__.get("_modules", {}).get(name)
        # An assignment in forward() runs at every step, and must not undo training.
        if old is not None and old is not new and not self._in_call():
            self._release_child(name, old)

    def _release_child(self, name: str, child: nn.Module) -> None:
        store, prefix = get_param_store(), f"{self._pyro_get_fullname(name)}."
        for leaf in child.parameters():
            stored_name = store.param_name(leaf) or ""
            if stored_name.replace("$$$", ".").startswith(prefix):
                del store[stored_name]
        store.release_buffers(prefix)

    def _release(self, name: str, leaf: Tensor) -> None:
        store, full_name = get_param_store(), self._pyro_get_fullname(name)
        if store.param_name(leaf) == full_name:
            del store[full_name]


def _declare(
    name: str, leaf: Tensor, constraint: Constraint = constraints.real, event_dim: int | None = None
) -> Tensor:
    def fetch(*args: Any, **kwargs: Any) -> Tensor:
        return constrain(leaf, constraint)

    args = (name, leaf) if constraint is constraints.real else (name,)
    return primitives.param_statement(fetch, args, constraint, event_dim)


def _new_mixed(base: type[nn.Module]) -> nn.Module:
    return object.__new__(PyroModule.__class_getitem__(base))


class _Positional:
    """Keeps the names of a list's items equal to their positions."""

    def __getitem__(self: Any, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return _torch_list(self).__getitem__(index)
        items = list(self._modules.values())[index]  # A new PyroModule would rename them.
        return nn.Sequential(*items) if isinstance(self, nn.Sequential) else nn.ModuleList(items)

    def __delitem__(self: Any, index: int | slice) -> None:
        _torch_list(self).__delitem__(index)
        self._join_tree(self._pyro_name, self._pyro_tree)

    def insert(self: Any, index: int, module: nn.Module) -> Any:
        result = _torch_list(self).insert(index, module)
        self._join_tree(self._pyro_name, self._pyro_tree)
        return result


def _torch_list(items: _Positional) -> Any:
    return super(_Positional, items)


class PyroModuleList(_Positional, nn.ModuleList, PyroModule):
    """A ``torch.nn.ModuleList`` whose items are named by their position."""


def to_pyro_module_(m: nn.Module, recurse: bool = True) -> None:
    """Turns a torch module, and with ``recurse`` those inside it, into PyroModules in place."""
    if not isinstance(m, nn.Module):
        raise TypeError(f"to_pyro_module_ needs a torch.nn.Module, but got {type(m).__name__}.")
    if recurse:
        for child in m.children():
            to_pyro_module_(child)
    converted: Any = m
    if not isinstance(m, PyroModule):
        converted.__class__ = PyroModule.__class_getitem__(type(m))
        converted._start_tree("")
    converted._join_tree(converted._pyro_name, converted._pyro_tree)


def clear(mod: PyroModule) -> None:
    """Removes a module's parameters and submodules, from it and from the store."""
    for name in list(mod._pyro_params):
        delattr(mod, name)
    for name in [*mod._parameters, *mod._modules]:
        delattr(mod, name)
