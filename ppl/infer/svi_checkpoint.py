"""Saves and restores everything that decides the rest of a fit."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ppl.infer.capture import Capture
from ppl.infer.step_diagnosis import listing
from ppl.optim import PyroOptim, nested
from ppl.optim.interrupts import DeferInterrupt
from ppl.params import get_param_store
from ppl.params.checkpoint import read_checkpoint, write_checkpoint
from ppl.params.state import pack_state, unpack_state
from ppl.util import get_rng_state, set_rng_state


class Progress(NamedTuple):
    steps: int = 0
    has_run: bool = False  # Whether model, guide and loss have done the set-up of a first call.


class Loaded(NamedTuple):
    """What is still to be done about a checkpoint that was loaded before the first call."""

    path: str
    names: frozenset[str] | None  # The parameters in the file, unless others are allowed.


def save_fit(path: str | os.PathLike[str], optim: PyroOptim, progress: Progress) -> None:
    """Writes the store, the optimizer, the random state and ``progress`` to one file."""
    tensors, store = pack_state(get_param_store().get_state())
    metadata = {
        "store": store,
        "optim": nested.split(optim.get_state(), "optim", tensors),
        "rng": nested.split(get_rng_state(), "rng", tensors),
        "svi": {**progress._asdict(), "optimizer": optim._kind()},
    }
    write_checkpoint(path, tensors, metadata)


def stage_fit(
    path: str | os.PathLike[str], optim: PyroOptim, has_run: bool, strict: bool
) -> tuple[Progress, Loaded, Callable[[], None]]:
    """Reads and checks a file, changing nothing. The returned function installs it."""
    path, store = os.fspath(path), get_param_store()
    tensors, metadata = read_checkpoint(path)
    try:
        if "svi" not in metadata:
            raise ValueError(
                "It was not written by svi.save(). Read it with the load() of the parameter store "
                "or optimizer that saved it."
            )
        record = metadata["svi"]
        if record["optimizer"] != optim._kind():
            raise ValueError(
                f"It was saved with {record['optimizer']}, but this SVI uses {optim._kind()}. To "
                "take only the parameters, use ppl.get_param_store().load()."
            )
        device = torch.get_default_device()
        on_device = {name: t.to(device) for name, t in tensors.items() if name.startswith("store/")}
        state = unpack_state(on_device, metadata["store"])
        optim_state = nested.join(metadata["optim"], tensors)
        if strict and has_run:
            trained = (store.param_name(param) for param in optim.optim_objs)
            _check_names("lacks", (n for n in trained if n and n not in state["params"]))
            saved = (name for name in optim_state if name in state["params"])
            _check_names("has the unknown", (name for name in saved if name not in store))
        store.check_state(state)
        install_optim = optim._stage(optim_state)
        rng = _checked_rng_state(nested.join(metadata["rng"], tensors))
    except ValueError as error:
        raise ValueError(f"Cannot load {path!r}. {error}") from error

    def install() -> None:
        store.set_state(state)
        install_optim()
        set_rng_state(rng)

    loaded = Loaded(path, frozenset(state["params"]) if strict else None)
    return Progress(record["steps"], record["has_run"]), loaded, install


def rehearse(evaluate: Callable[[], object], loaded: Loaded) -> None:
    """Does the set-up of a first call, which the saved fit had behind it, leaving no other trace.

    Set-up draws random numbers (a guide's prototype, initial values), which would otherwise shift
    the stream that the checkpoint restored.
    """
    with no_trace_left(), Capture() as capture:
        evaluate()
    if loaded.names is not None:
        try:
            _check_names("lacks", (n for n in capture.names.values() if n not in loaded.names))
        except ValueError as error:
            raise ValueError(f"Cannot resume from {loaded.path!r}. {error}") from None


@contextmanager
def no_trace_left() -> Iterator[None]:
    """Puts the random state, and the values of parameters and module buffers, back on exit."""
    store = get_param_store()
    state, rng = store.get_state(), get_rng_state()
    try:
        yield
    finally:
        with DeferInterrupt():
            set_rng_state(rng)
            store.set_state(state)


def _check_names(problem: str, names: Iterable[str]) -> None:
    if found := listing(map(repr, names)):
        raise ValueError(
            f"It {problem} parameter {found}, so it seems to come from another model or guide. If "
            "the difference is intended, load it with strict=False."
        )


def _checked_rng_state(rng: dict[str, Any]) -> dict[str, Any]:
    if "cuda" in rng:  # The file may come from a machine with more devices.
        rng["cuda"] = rng["cuda"][: torch.cuda.device_count()]
    present = get_rng_state()
    try:
        set_rng_state(rng)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"Its random state does not fit this installation: {error}") from error
    finally:
        set_rng_state(present)
    return rng
