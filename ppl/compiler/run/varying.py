"""Decides which float arguments a program reads at each call instead of building them in."""

from itertools import repeat
from types import FrameType

import torch

from ppl.compiler.errors import CompileError
from ppl.compiler.ir.tape import collect
from ppl.compiler.lower import lower
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import Function, Rebinds, record, trial
from ppl.compiler.record.floats import VaryingFloat
from ppl.compiler.state.bytecode import mentions_on
from ppl.compiler.state.observer import Observation
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import tree_flatten

# A schedule may start so near 0 that the term which it weighs would not be missed.
_GENERIC_VALUE = 0.73
_TYPE_TESTS = ("isinstance", "type", "__class__", "is_tensor", "isscalar", "hasattr")


class VaryingFloats:
    """The positions, among a function's float arguments, of those that have changed."""

    def __init__(self) -> None:
        self.dtypes: dict[int, torch.dtype] = {}
        self.objection: str | None = None  # Why one of them has to stay a float.
        self.fixed: set[int] = set()  # The positions of those.
        self.changed: set[int] = set()
        self.latest: list[float] = []

    def note(self, floats: list[float]) -> None:
        """Takes the floats of a call that has no program."""
        pairs = enumerate(zip(self.latest, floats, strict=False))
        self.changed |= {position for position, (old, new) in pairs if old != new}
        self.latest = floats

    @property
    def untried(self) -> set[int]:
        return self.changed - self.fixed - self.dtypes.keys()

    def revise(self, function: Function, arguments: Arguments, snapshot: Snapshot) -> Arguments:
        """Returns the arguments with a tensor for each changing float that can be one."""
        plain = Arguments(arguments.args, arguments.kwargs, {})
        is_double = any(t.dtype == torch.float64 for t in (*plain.tensors, *snapshot.leaves))
        working = torch.float64 if is_double else torch.get_default_dtype()
        accepted: dict[int, torch.dtype] = {}
        for position in sorted(self.changed - self.fixed):
            dtypes = accepted | {position: working}
            if position < len(plain.floats):
                try:
                    _compare(function, Arguments(plain.args, plain.kwargs, dtypes), snapshot)
                except Rebinds:
                    raise
                except CompileError as error:
                    self.fixed.add(position)
                    self.objection = str(error)
                    continue
            accepted = dtypes
        self.dtypes = accepted
        return Arguments(plain.args, plain.kwargs, self.dtypes)


def _compare(function: Function, arguments: Arguments, snapshot: Snapshot) -> None:
    """Requires the same results from floats as from the tensors that stand in for them."""
    for given in (arguments, arguments.with_varying(_GENERIC_VALUE)):
        try:
            expected = _results(function, Arguments(given.args, given.kwargs, {}), snapshot)
        except CompileError:
            if given is arguments:
                raise
            return  # The function does not take that value.
        found = _results(function, given, snapshot)
        if len(found) != len(expected) or not all(map(_agree, found, expected)):
            raise CompileError("it tells a float from a tensor")


def _results(function: Function, arguments: Arguments, snapshot: Snapshot) -> list[object]:
    def refuse_type_tests(frame: FrameType) -> None:
        used = mentions_on(frame.f_code, [frame.f_lineno])
        if used.matches_classes or not used.names.isdisjoint(_TYPE_TESTS):
            values = [frame.f_locals.get(name) for name in used.variables]
            values += [*map(getattr, values, repeat("__dict__"), repeat(None))]
            if collect(values, VaryingFloat):
                recorders[-1].refuse("it asks for its type")

    observation = Observation(refuse_type_tests) if arguments.varying else None
    with trial(snapshot) as recorders:
        result = record(function, arguments, snapshot, recorders, observation=observation)
        if arguments.varying and recorders[0].refusal is None:
            lower(recorders[0].tape)  # Raises if Python has read a number that varies.
        return [
            x.detach().clone() if type(x) is torch.Tensor else x for x in tree_flatten(result)[0]
        ]


def _agree(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and a == b
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.allclose(b, 1e-4, 1e-6, equal_nan=True)
