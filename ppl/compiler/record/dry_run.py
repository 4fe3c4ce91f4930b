"""Trial calls that leave no trace, and the proof that one recording stands for all calls."""

import operator
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from ppl.compiler.errors import CompileError, Disturbed, changing_read
from ppl.compiler.ir.tape import Tape
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.recorder import RESEEDING, Recorder
from ppl.compiler.state.kept import Place
from ppl.compiler.state.observer import Observation
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import tree_flatten
from ppl.util import get_torch_rng_state, set_torch_rng_state

Function = Callable[..., Any]
_LONG_TAPE = 2000  # Operators.


class Finding(NamedTuple):
    """Whether a tape is still right, or None if a call could not tell, and where it is not."""

    is_current: bool | None
    line: str = "an unknown line"


class Rebinds(CompileError):
    """A trial changed Python state, and among other things put new tensors in ``places``."""

    def __init__(self, reason: str, places: list[Place]) -> None:
        super().__init__(reason)
        self.places = places


def record(
    function: Function,
    arguments: Arguments,
    snapshot: Snapshot,
    recorders: list[Recorder],
    expected: Tape | None = None,
    draws: dict[int, list[torch.Tensor]] | None = None,
    observation: Observation | None = None,
) -> Any:
    """Calls ``function`` under a new recorder, which joins ``recorders`` even if it raises."""
    args, kwargs, regions = arguments.isolated(snapshot)
    recorders.append(Recorder(snapshot, regions, expected, draws))
    recorders[-1].is_trial = draws is None
    before = tree_flatten((args, kwargs))
    result = recorders[-1].run(lambda: function(*args, **kwargs), observation)
    leaves, structure = tree_flatten((args, kwargs))
    if structure != before[1] or not all(map(operator.is_, leaves, before[0])):
        recorders[-1].refuse("it changes a list or dict among its arguments")
    if any(map(recorders[-1].has_written_to, snapshot.watch.arrays)):
        recorders[-1].refuse("it changes a tensor that shares memory with a NumPy array")
    return result


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().tolist()
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    else:
        (generator.setstate if hasattr(generator, "setstate") else generator.set_state)(state)


def _differ(state: Any, other: Any) -> bool:
    with np.printoptions(threshold=10_000):
        return repr(state) != repr(other)


@contextmanager
def trial(snapshot: Snapshot) -> Iterator[list[Recorder]]:
    """Undoes the calls recorded in the block, and refuses them if they changed Python state."""
    if snapshot.obstacle is not None:
        raise CompileError(snapshot.obstacle)
    restore = snapshot.watch.save()
    generators = [random, np.random, *snapshot.generators]
    states = [_generator_state(generator) for generator in generators]
    torch_state = get_torch_rng_state()
    torch.rand((), device="cpu")  # So that setting the seed shows, whatever the last call left.
    recorders: list[Recorder] = []
    kept = snapshot.kept.present()
    # With a decoy in each place that the snapshot skips, the tape shows whether it is read.
    decoys = {}
    for (space, name), tensor in kept:
        space[name] = tensor.detach().clone()
        decoys[id(space[name].untyped_storage())] = name, space[name]
    try:
        yield recorders
    except CompileError:
        raise
    except Exception as error:
        raise CompileError(f"a trial call raised {type(error).__name__}: {error}") from error
    finally:
        changed = snapshot.change()
        rebound = snapshot.watch.rebound() if changed else []
        if changed is not None:
            restore()
        for (space, name), tensor in kept:
            space[name] = tensor
        for recorder in reversed(recorders):
            recorder.undo()
        set_torch_rng_state(torch_state)
        drew = False
        for generator, state in zip(generators, states, strict=True):
            if _differ(state, _generator_state(generator)):
                _set_generator_state(generator, state)
                drew = True
    shared = Disturbed if threading.active_count() > 1 else CompileError
    for recorder in recorders:
        if recorder.refusal is not None:
            kind = shared if recorder.refusal.startswith(RESEEDING) else CompileError
            raise kind(recorder.refusal) from recorder.caught
    for region in recorders[0].unlisted:
        changed = decoys[id(region.storage)][0] if id(region.storage) in decoys else changed
    divergence = recorders[-1].divergence
    line = f" (at {divergence[1]})" if divergence else snapshot.place_of(changed or "random")
    if drew:
        raise CompileError(f"it draws random numbers outside torch's default generator{line}")
    if changed is not None:
        reason = (
            f"each call changes Python state, namely {changed!r}{line}; keep running state in a "
            "tensor that is updated in place, or pass it as an argument"
        )
        raise Rebinds(reason, rebound) if rebound else shared(reason)
    if divergence:
        for entry in recorders[-1].tape.entries[divergence[0] :][:1]:
            if entry.op is None and entry.args[0].dtype != torch.bool:
                raise changing_read(entry.line)
        raise CompileError(
            f"two calls ran different operators or used different numbers{line}; use torch.where "
            "instead of a Python branch, and keep changing numbers in tensors"
        )


def record_twice(
    function: Function,
    arguments: Arguments,
    snapshot: Snapshot,
    observation: Observation | None = None,
    is_proven: Callable[[], bool] = bool,
) -> Recorder:
    """A recording that a second call, at other draws and after any update, repeats exactly.

    A long call is spared the second if ``is_proven`` says that a snapshot sees all that it reads.
    """
    with trial(snapshot) as recorders:
        record(function, arguments, snapshot, recorders, observation=observation)
        is_sound = recorders[0].refusal is None and snapshot.change() is None
        if is_sound and not (len(recorders[0].tape.entries) > _LONG_TAPE and is_proven()):
            record(function, arguments, snapshot, recorders, recorders[0].tape)
    return recorders[0]


def audit(function: Function, arguments: Arguments, snapshot: Snapshot, tape: Tape) -> Finding:
    """Compares ``tape`` with what a trial call does now."""
    recorders: list[Recorder] = []
    has_returned = False
    with suppress(CompileError), trial(snapshot) as made:
        recorders = made
        record(function, arguments, snapshot, recorders, tape)
        has_returned = True
    if not recorders or recorders[0].caught or (recorders[0].refusal or "").startswith(RESEEDING):
        return Finding(None)
    if recorders[0].divergence is None:
        return Finding(has_returned)
    position, line = recorders[0].divergence
    pair = [x for each in (tape, recorders[0].tape) for x in each.entries[position : position + 1]]
    # The same question with another answer is for the program's guards to notice.
    is_guarded = len(pair) == 2 and all(
        (x.op, x.args, x.kwargs) == (pair[0].op, pair[0].args, pair[0].kwargs)
        and (x.op is None or x.has_dynamic_shape or isinstance(x.result, bool))
        for x in pair
    )
    return Finding(None) if is_guarded else Finding(False, line)
