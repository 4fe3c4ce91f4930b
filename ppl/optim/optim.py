"""The optimizer for parameters that appear as a program runs."""

import copy
import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ppl.common.interrupts import DeferInterrupt
from ppl.compiler.state.walk import Opaque
from ppl.optim import rules, wrapped
from ppl.optim.clipping import Clipping
from ppl.optim.gradients import all_finite, grad_or_zeros, regradient
from ppl.optim.rule_state import RuleState, update_together
from ppl.optim.torch_rule import TorchRule
from ppl.params import encoding, get_param_store
from ppl.params.checkpoint import read_checkpoint, write_checkpoint
from ppl.params.names import (
    module_from_param_with_module_name,
    normalize_param_name,
    user_param_name,
)

__all__ = ["PyroOptim"]

Options = Mapping[str, Any] | Callable[..., Mapping[str, Any]]
State = dict[str, dict[str, Any]]

_RULES: dict[object, type[rules.Rule]] = {
    torch.optim.Adagrad: rules.Adagrad,
    torch.optim.Adam: rules.Adam,
    torch.optim.AdamW: rules.AdamW,
    torch.optim.RMSprop: rules.RMSprop,
    torch.optim.SGD: rules.SGD,
}


@dataclass(eq=False, slots=True)
class Entry(Opaque):
    """All that is kept for one parameter."""

    name: str
    shape: tuple[int, ...]
    optimizer: Any  # A RuleState, or else a torch optimizer.
    clipping: Clipping
    scheduler: LRScheduler | None = None

    def recorded_parts(self) -> Iterable[object]:
        return self.optimizer, self.clipping  # A scheduler acts only through their tensors.


class PyroOptim:
    """Applies a torch optimizer to parameters, setting up each one when it is first seen.

    :param optim_constructor: a ``torch.optim.Optimizer`` class, or a function like one.
    :param optim_args: its keyword arguments, or a function that returns them given a parameter's
        name, or given ``(module_name, param_name)``.
    :param clip_args: ``clip_norm`` and/or ``clip_value``, which limit each parameter's gradient
        separately, or a function that returns them, as for ``optim_args``.
    """

    #: Whether :meth:`update` needs, as a third argument, a function that evaluates the loss again.
    #: Whether an update evaluates the loss again, as LBFGS does.
    needs_closure: ClassVar[bool] = False

    def __init__(
        self,
        optim_constructor: Callable[..., Optimizer],
        optim_args: Options,
        clip_args: Options | None = None,
    ) -> None:
        self.pt_optim_constructor = optim_constructor
        self.pt_optim_args = optim_args
        self.pt_clip_args = {} if clip_args is None else clip_args
        for label, options in (("optim_args", optim_args), ("clip_args", self.pt_clip_args)):
            if not (isinstance(options, Mapping) or callable(options)):
                raise TypeError(
                    f"{label} must be a dict, or a function that returns one, but got "
                    f"{options!r}. For example, write Adam({{'lr': 0.01}}) or Adam(lr=0.01)."
                )
        self._rule = _rule_of(optim_constructor)
        if self._rule is not None and isinstance(optim_args, Mapping):
            self._rule.from_options(optim_args)
        if isinstance(self.pt_clip_args, Mapping):
            Clipping.from_options(self.pt_clip_args)
        self._entries: dict[int, Entry] = {}  # By the parameter's id, until it is freed.
        self._params: dict[int, weakref.ref[Tensor]] = {}
        self._waiting: State = {}  # Loaded for parameters that have not been seen since.
        self._unnamed = 0

    @property
    def recordable(self) -> bool:
        """Whether :meth:`update`, after :meth:`prepare`, is only in-place tensor arithmetic."""
        return self._rule is not None and type(self).__call__ is PyroOptim.__call__

    @property
    def optim_objs(self) -> dict[Tensor, Any]:
        """Each parameter's scheduler or, without one, its optimizer, which has ``param_groups``."""
        return {param: entry.scheduler or entry.optimizer for param, entry in self._live()}

    def __call__(self, params: Iterable[Tensor], *args: Any, **kwargs: Any) -> None:
        """Updates the parameters that have a ``.grad``, or warns if one of those is not finite.

        Other arguments go to torch's ``step``.
        """
        # A closure has yet to compute the gradients, so their absence means nothing.
        has_closure = any(map(callable, (*args, *kwargs.values())))
        leaves = [leaf for leaf in dict.fromkeys(params) if has_closure or leaf.grad is not None]
        grads = [grad_or_zeros(leaf) for leaf in leaves]
        if has_closure or all_finite(leaves, grads):
            self.update(leaves, grads, *args, **kwargs)

    def prepare(self, params: Iterable[Tensor]) -> None:
        """Creates the state of any parameter that lacks it, without taking a step."""
        for param in params:
            if id(param) not in self._entries:
                name = get_param_store().param_name(param)
                key = f"<unnamed {self._unnamed}>" if name is None else name
                entry = self._build(param, key, self._waiting.get(key))
                with DeferInterrupt():
                    self._keep(param, entry)
                    self._waiting.pop(key, None)
                    self._unnamed += name is None

    def update(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> None:
        """Takes one step for distinct leaves ``params``, given ``grads``, which it only reads."""
        if len(params) != len(grads):
            raise ValueError(f"Got {len(params)} parameters but {len(grads)} gradients.")
        if not params:
            return
        self.prepare(params)
        entries = [self._entries[id(param)] for param in params]
        optimizers = [entry.optimizer for entry in entries]
        if self._rule is not None and (args or kwargs):
            grads = regradient(params, *args, **kwargs)
        with torch.no_grad():
            grads = [entry.clipping(grad) for entry, grad in zip(entries, grads, strict=True)]
            if self._rule is not None:
                with DeferInterrupt():
                    update_together(optimizers, params, grads)
                return
        wrapped.step_all(optimizers, params, grads, *args, **kwargs)

    def get_state(self) -> State:
        """Returns a copy of each parameter's state, by the parameter's name."""
        store = get_param_store()
        # Parameters that left the store can share a name with one that is in it, which wins.
        live = sorted(self._live(), key=lambda pair: store.param_name(pair[0]) is not None)
        state = {entry.name: self._export(entry) for _, entry in live}
        return copy.deepcopy({**state, **self._waiting})

    def set_state(self, state_dict: Mapping[str, dict[str, Any]]) -> None:
        """Replaces all state, options included, by a result of :meth:`get_state`.

        It may come before or after the parameters are first seen. An error changes nothing.
        """
        self.stage_state(state_dict)()

    def stage_state(self, state_dict: Mapping[str, dict[str, Any]]) -> Callable[[], None]:
        """Checks ``state_dict``, and returns a function that installs it and cannot fail."""
        waiting = copy.deepcopy(dict(state_dict))
        store = get_param_store()
        for name, state in waiting.items():
            self._stand_in(name, state)
        rebuilt = [
            (param, self._build(param, entry.name, waiting.pop(entry.name)))
            for param, entry in self._live()
            if entry.name in waiting and store.param_name(param) == entry.name
        ]

        def install() -> None:
            with DeferInterrupt():
                self._entries, self._params, self._waiting, self._unnamed = {}, {}, waiting, 0
                for param, entry in rebuilt:
                    self._keep(param, entry)

        return install

    def save(self, filename: str | os.PathLike[str]) -> None:
        """Writes :meth:`get_state` to a checkpoint file."""
        tensors: dict[str, Tensor] = {}
        record = encoding.split(self.get_state(), "optim", tensors)
        write_checkpoint(filename, tensors, {"optim": record})

    def load(self, filename: str | os.PathLike[str], map_location: object = None) -> None:
        """Reads a file from :meth:`save` or ``SVI.save``.

        State always moves to its parameter's device, so ``map_location`` is never needed.
        """
        tensors, metadata = read_checkpoint(filename)
        if "optim" not in metadata:
            raise ValueError(
                f"Cannot load {os.fspath(filename)!r}: it holds no optimizer state. Pass a file "
                "from optim.save() or svi.save()."
            )
        self.set_state(encoding.join(metadata["optim"], tensors))

    def __getstate__(self) -> dict[str, Any]:
        # A copy's parameters have other ids.
        return {**vars(self), "_entries": self._live(), "_params": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _entries={}, _params={})
        for param, entry in state["_entries"]:
            self._keep(param, entry)

    def _live(self) -> list[tuple[Tensor, Entry]]:
        params = [ref() for ref in self._params.copy().values()]
        return [(param, self._entries[id(param)]) for param in params if param is not None]

    def _keep(self, param: Tensor, entry: Entry) -> None:
        self._params[id(param)] = weakref.ref(param, partial(_forget, weakref.ref(self), id(param)))
        self._entries[id(param)] = entry

    def kind(self) -> str:
        """The name by which a checkpoint knows this algorithm."""
        return name_of(self.pt_optim_constructor)

    def _create(self, param: Tensor, name: str) -> Entry:
        options = _options_for(self.pt_optim_args, name)
        clipping = Clipping.from_options(_options_for(self.pt_clip_args, name))
        if self._rule is None:
            optimizer = self.pt_optim_constructor([wrapped.alias(param)], **options)
        else:
            optimizer = RuleState(self._rule, options, param)
        return Entry(name, tuple(param.shape), optimizer, clipping)

    def _export(self, entry: Entry) -> dict[str, Any]:
        return {**self._state_of(entry), "kind": self.kind(), "shape": entry.shape}

    def _state_of(self, entry: Entry) -> dict[str, Any]:
        return entry.optimizer.state_dict()

    def _restore(self, entry: Entry, state: dict[str, Any], tensors: bool) -> None:
        if tensors and self._rule is None:
            wrapped.load_state(entry.optimizer, state)
        else:
            entry.optimizer.load_state_dict(state if tensors else {**state, "state": {}})

    def _build(
        self, param: Tensor, name: str, state: dict[str, Any] | None, tensors: bool = True
    ) -> Entry:
        try:
            entry = self._create(param, name)
        except (TypeError, ValueError) as error:
            error.add_note(f"Raised while setting up {self.kind()} for parameter {name!r}.")
            raise
        if state is None:
            return entry
        try:
            if state.get("kind", self.kind()) != self.kind():
                raise ValueError(f"it was saved by {state['kind']}")
            if tensors and tuple(state.get("shape", entry.shape)) != entry.shape:
                raise ValueError(f"it was saved for shape {state['shape']}, not {entry.shape}")
            self._restore(entry, state, tensors)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            reason = error if isinstance(error, ValueError) else repr(error)
            raise ValueError(
                f"The saved optimizer state of parameter {name!r} does not fit {self.kind()}: "
                f"{reason}. Use the optimizer and the model that it was saved with."
            ) from error
        return entry

    def _stand_in(self, name: str, state: dict[str, Any]) -> Entry:
        """An entry with the saved options and schedule, for a parameter that is not at hand."""
        return self._build(torch.zeros(1, 1, requires_grad=True), name, state, tensors=False)


def name_of(constructor: object) -> str:
    """The name of a class or function, looking through ``functools.partial``."""
    constructor = constructor.func if isinstance(constructor, partial) else constructor
    return getattr(constructor, "__name__", type(constructor).__name__)


def _rule_of(constructor: object) -> type[rules.Rule] | None:
    if not isinstance(constructor, type):
        return None
    if TorchRule in constructor.__bases__:  # A further subclass may step in its own way.
        return vars(constructor)["rule"]
    return _RULES.get(constructor)


def _options_for(source: Options, name: str) -> Mapping[str, Any]:
    if isinstance(source, Mapping):
        return source
    if len(inspect.signature(source).parameters) == 1:
        options = source(normalize_param_name(name))
    else:
        options = source(module_from_param_with_module_name(name), user_param_name(name))
    if not isinstance(options, Mapping):
        raise TypeError(
            f"{name_of(source)} must return a dict for every parameter, but returned {options!r} "
            f"for {name!r}."
        )
    return options


def _forget(owner: "weakref.ref[PyroOptim]", key: int, _: object) -> None:
    if (optim := owner()) is not None:
        optim._params.pop(key, None)
        optim._entries.pop(key, None)
