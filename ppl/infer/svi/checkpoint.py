"""Saves and restores everything that decides the rest of a fit."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ppl import settings
from ppl.common.interrupts import DeferInterrupt
from ppl.common.messages import listing
from ppl.infer.tracing.capture import Capture
from ppl.optim import PyroOptim
from ppl.params import encoding, get_param_store
from ppl.params.checkpoint import read_checkpoint, write_checkpoint
from ppl.params.state import pack_state, unpack_state
from ppl.poutine.messenger import unwrap
from ppl.util import get_rng_state, set_rng_state


class Position(NamedTuple):
    steps: int = 0
    has_run: bool = False  # Whether model, guide and loss have done the set-up of a first call.
    counts: dict[str, Any] | None = None  # Those that decide when steps are compiled.


class Loaded(NamedTuple):
    """What is still to be done about a checkpoint that was loaded before the first call."""

    path: str
    strict: bool
    names: frozenset[str]  # The parameters in the file's store.
    local: dict[str, Tensor]
    guide_only: bool  # The saved fit had called its guide, but had yet to evaluate a loss.


class Fitting(NamedTuple):
    model: Callable[..., Any]
    guide: Callable[..., Any]
    optim: PyroOptim

    def local_tensors(self) -> dict[str, Tensor]:
        """The state that model and guide keep out of the store under ``module_local_params``."""
        return self.module_tensors() if settings.module_local_params() else {}

    def module_tensors(self) -> dict[str, Tensor]:
        """The state of model and guide, if they are modules or methods of modules."""
        tensors: dict[str, Tensor] = {}
        for role, program in (("model", self.model), ("guide", self.guide)):
            if (module := _module_of(program)) is not None:
                tensors |= module.state_dict(prefix=f"local/{role}.", keep_vars=True)
        return {name: x for name, x in tensors.items() if isinstance(x, Tensor) and not is_lazy(x)}

    def guide_has_run(self) -> bool:
        """Whether the guide seems to have been called: an automatic one has parameters by then."""
        module = _module_of(self.guide)
        return bool(len(get_param_store()) if module is None else list(module.parameters()))

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Puts the random state, and the values of parameters and buffers, back on exit."""
        store = get_param_store()
        state, rng = store.get_state(), get_rng_state()
        local = {name: value.detach().clone() for name, value in self.local_tensors().items()}
        try:
            yield
        finally:
            with DeferInterrupt():
                set_rng_state(rng)
                store.set_state(state)
                _set_local(self, local)


def _module_of(program: Callable[..., Any]) -> torch.nn.Module | None:
    owner = getattr(unwrap(program), "__self__", unwrap(program))
    return owner if isinstance(owner, torch.nn.Module) else None


def save_fit(
    path: str | os.PathLike[str], fit: Fitting, progress: Position, loaded: Loaded | None
) -> None:
    """Writes the store, the optimizer, the random state and ``progress`` to one file."""
    store = get_param_store()
    # A module's parameters reach the store only when it runs.
    local = fit.local_tensors() if progress.has_run else fit.module_tensors()
    if settings.module_local_params() and not fit.optim.needs_closure:
        covered = set(local.values())
        if any(p not in covered and store.param_name(p) is None for p in fit.optim.optim_objs):
            raise ValueError(
                "Cannot save: under module_local_params, a trained module is neither the model nor "
                "the guide, nor part of them. Make it a submodule, or turn the setting off."
            )
    if loaded is not None:  # The file is to be as it was loaded.
        progress = progress._replace(has_run=not loaded.guide_only)
        local = fit.local_tensors() | loaded.local
    tensors, record = pack_state(store.get_state())
    metadata = {
        "store": record,
        "optim": encoding.split(fit.optim.get_state(), "optim", tensors),
        "rng": encoding.split(get_rng_state(), "rng", tensors),
        "svi": {
            **progress._asdict(),
            "guide_has_run": loaded is not None or fit.guide_has_run(),
            "optimizer": fit.optim.kind(),
        },
    }
    write_checkpoint(path, tensors | local, metadata)


def stage_fit(
    path: str | os.PathLike[str], fit: Fitting, has_run: bool, strict: bool
) -> tuple[Position, Loaded | None, Callable[[], None]]:
    """Reads and checks a file, changing nothing. The returned function installs it."""
    path, store, optim = os.fspath(path), get_param_store(), fit.optim
    tensors, metadata = read_checkpoint(path)
    local = {name: tensor for name, tensor in tensors.items() if name.startswith("local/")}
    try:
        if "svi" not in metadata:
            raise ValueError(
                "It was not written by svi.save(). Read it with the load() of the parameter store "
                "or optimizer that saved it."
            )
        record = metadata["svi"]
        if record["optimizer"] != optim.kind():
            raise ValueError(
                f"It was saved with {record['optimizer']}, but this SVI uses {optim.kind()}. To "
                "take only the parameters, use ppl.get_param_store().load()."
            )
        state = unpack_state(tensors, metadata["store"])
        optim_state = encoding.join(metadata["optim"], tensors)
        if strict and has_run:
            trained = (store.param_name(param) for param in optim.optim_objs)
            _check_names("lacks", (n for n in trained if n and n not in state["params"]))
            saved = (name for name in optim_state if name in state["params"])
            _check_names("has the unknown", (name for name in saved if name not in store))
        store.check_state(state)
        _check_local(fit, local, strict and has_run)
        install_optim = optim.stage_state(optim_state)
        rng = _checked_rng_state(encoding.join(metadata["rng"], tensors))
    except ValueError as error:
        raise ValueError(f"Cannot load {path!r}. {error}") from error

    def install() -> None:
        _set_local(fit, local)
        store.set_loaded_state(state)
        install_optim()
        set_rng_state(rng)

    progress = Position(record["steps"], record["has_run"], record.get("counts"))
    loaded = Loaded(path, strict, frozenset(state["params"]), local, not progress.has_run)
    was_set_up = progress.has_run or record.get("guide_has_run", False)
    return progress, loaded if was_set_up and not has_run else None, install


def rehearse(fit: Fitting, loaded: Loaded, evaluate: partial[object]) -> None:
    """Does the set-up of a first call, which the saved fit had behind it, leaving no other trace.

    Set-up draws random numbers (a guide's prototype, initial values), which would otherwise shift
    the stream that the checkpoint restored. ``evaluate`` is the loss with all its arguments.
    """
    earlier, store = fit.module_tensors(), get_param_store()
    known, strict = set(store), loaded.strict and not loaded.guide_only
    if loaded.guide_only:
        evaluate = partial(fit.guide, *evaluate.args[2:], **evaluate.keywords)
    with fit.preserved(), torch.enable_grad(), Capture() as capture:
        evaluate()
    for name in set(store) - known if loaded.guide_only else ():
        del store[name]  # The saved fit had yet to draw its initial value.
    for leaf in capture.names:
        leaf.grad = None
    try:
        _check_local(fit, loaded.local, strict)
        if strict:
            stored = (store.param_name(leaf) for leaf in capture.names)
            _check_names("lacks", (name for name in stored if name and name not in loaded.names))
    except ValueError as error:
        raise ValueError(f"Cannot resume from {loaded.path!r}. {error}") from None
    _set_local(fit, {name: value for name, value in loaded.local.items() if name not in earlier})


def _check_local(fit: Fitting, saved: dict[str, Tensor], same_names: bool) -> None:
    live = fit.module_tensors() if saved else fit.local_tensors()
    if same_names and settings.module_local_params():
        _check_names("lacks", (name for name in live if name not in saved))
        _check_names("has the unknown", (name for name in saved if name not in live))
    for name, value in live.items():
        if name in saved and saved[name].shape != value.shape:
            raise ValueError(
                f"It has {name!r} with shape {tuple(saved[name].shape)}, but the module's has "
                f"shape {tuple(value.shape)}. Use the model and guide that it was saved with."
            )


def _set_local(fit: Fitting, saved: dict[str, Tensor]) -> None:
    for name, value in fit.module_tensors().items() if saved else ():
        if name in saved:
            value.detach().copy_(saved[name])


def _check_names(problem: str, names: Iterable[str]) -> None:
    if found := listing(map(repr, names)):
        raise ValueError(
            f"It {problem} parameter {found}, so it seems to come from another model or guide. If "
            "the difference is intended, load it with strict=False."
        )


def _checked_rng_state(rng: dict[str, Any]) -> dict[str, Any]:
    present = get_rng_state()
    try:
        set_rng_state(rng)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"Its random state does not fit this installation: {error}") from error
    finally:
        set_rng_state(present)
    return rng
