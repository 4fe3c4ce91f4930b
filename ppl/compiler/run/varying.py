"""Decides which float arguments a program reads at each call instead of building them in."""

import torch

from ppl.compiler.errors import CompileError
from ppl.compiler.lower import lower
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import Function, record, trial
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import tree_flatten

# A schedule may start so near 0 that the term which it weighs would not be missed.
_GENERIC_VALUE = 0.73


class VaryingFloats:
    """The positions, among a function's float arguments, of those that have changed."""

    def __init__(self) -> None:
        self.dtypes: dict[int, torch.dtype] = {}
        self.objection: str | None = None  # Why one of them has to stay a float.
        self._latest: list[float] = []
        self._fixed: set[int] = set()

    def revise(self, function: Function, arguments: Arguments, snapshot: Snapshot) -> Arguments:
        """Returns the arguments with a tensor for each changing float that can be one."""
        plain = Arguments(arguments.args, arguments.kwargs, {})
        pairs = enumerate(zip(self._latest, plain.floats, strict=False))
        changed = {position for position, (old, new) in pairs if old != new} - self._fixed
        is_double = any(t.dtype == torch.float64 for t in (*plain.tensors, *snapshot.leaves))
        working = torch.float64 if is_double else torch.get_default_dtype()
        candidates, self.dtypes = sorted({*changed, *self.dtypes}), {}
        self._latest = plain.floats
        for position in candidates:
            dtypes = self.dtypes | {position: working}
            try:
                _compare(function, Arguments(plain.args, plain.kwargs, dtypes), snapshot)
                self.dtypes = dtypes
            except CompileError as error:
                self._fixed.add(position)
                self.objection = str(error)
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
    with trial(snapshot) as recorders:
        leaves = tree_flatten(record(function, arguments, snapshot, recorders))[0]
        if arguments.varying and recorders[0].refusal is None:
            lower(recorders[0].tape)  # Raises if Python has read a number that varies.
        return [x.detach().clone() if type(x) is torch.Tensor else x for x in leaves]


def _agree(a: object, b: object) -> bool:
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return type(a) is type(b) and a == b
    return (a.shape, a.dtype) == (b.shape, b.dtype) and a.allclose(b, 1e-4, 1e-6, equal_nan=True)
