"""Calls of one function on many rows of inputs: what they cost, and what may replace them."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl.compiler.errors import CompileError
from ppl.compiler.run.function import CompiledFunction
from ppl.compiler.run.policy import COST, Request
from ppl.compiler.state.observer import Observation, is_debugged
from ppl.compiler.state.origins import Trust
from ppl.compiler.state.snapshot import Snapshot

_Result = TypeVar("_Result")

# Compiling takes as long as eager torch needs to compute so many entries: once, and per operator.
_ENTRIES_PER_PROGRAM, _ENTRIES_PER_OPERATOR = 1e8, 1e6


class Census(TorchFunctionMode):
    """Counts the calls that give a tensor, and the entries of those that are not views."""

    def __init__(self) -> None:
        super().__init__()
        self.operators = self.entries = 1

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor):
            self.operators += 1
            self.entries += 0 if result._is_view() else result.numel()
        return result

    def favours_compiling(self, rows: int) -> bool:
        """Whether native code would beat batched torch operators over so many rows."""
        return rows * self.entries > _ENTRIES_PER_PROGRAM + _ENTRIES_PER_OPERATOR * self.operators


class RowFunction(CompiledFunction):
    """``fn`` of a dict of tensors, compiled at its first call where that is safe."""

    def __init__(self, fn: Callable[[dict[str, Tensor]], Any], names: list[str]) -> None:
        super().__init__()
        self.fn, self.names = fn, names

    def function(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(dict(zip(self.names, args, strict=True)))

    def context(self) -> list[object]:
        return [self.fn]

    def of(self, row: Mapping[str, Tensor]) -> Any:
        # A clone, as a program takes an argument to start where its storage does.
        args = tuple(row[name].clone() for name in self.names)
        return self(args, {}, Request(Trust.VERIFIED, foreseen=COST))


def call_watched(fn: Callable[..., _Result], *args: Any) -> tuple[_Result, bool]:
    """Calls ``fn``, and says whether it surely had no effect beyond torch's random numbers."""
    try:
        snapshot = None if is_debugged() else Snapshot([fn])
    except CompileError:
        snapshot = None
    if snapshot is None:
        return fn(*args), False

    def versions() -> list[int]:
        return [x._version for x in snapshot.tensors if not x.is_inference()]

    before, observation = versions(), Observation()
    with observation.watching():
        result = fn(*args)
    is_same = versions() == before and snapshot.change() is None and snapshot.obstacle is None
    return result, is_same and snapshot.doubt_about(observation) is None
