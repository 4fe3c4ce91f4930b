"""A loop over the rows of some tensors that carries others along, in the quickest sound way."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.compiler.run.native_recurrence import Step, Tensors, in_python, natively
from ppl.compiler.torch_internals import tree_flatten, tree_unflatten
from ppl.ops.batching import all_at_once
from ppl.ops.dependence import HIDDEN, DependenceTracker

#: A shorter loop runs in Python, and a compiled step unrolls it.
LONG_LOOP = 16


class Nest:
    """The tensors in nested tuples, lists and dicts, and the way to put others in their places."""

    def __init__(self, nest: Any) -> None:
        self._leaves, self.structure = tree_flatten(nest)
        self.tensors: Tensors = [_as_tensor(x) for x in self._leaves if x is not None]

    def holding(self, tensors: Tensors) -> Any:
        supply = iter(tensors)
        leaves = [None if x is None else next(supply) for x in self._leaves]
        return tree_unflatten(leaves, self.structure)


def _as_tensor(leaf: Any) -> Tensor:
    if isinstance(leaf, Tensor):
        return leaf
    try:
        tensor = torch.as_tensor(leaf)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"A scan's carry, inputs and results hold tensors, numbers or None, in tuples, lists "
            f"or dicts, but one is a {type(leaf).__name__}. Convert it with ppl.as_tensors."
        ) from None
    return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor


class Recurrence(NamedTuple):
    """Nests of tensors. ``before`` and ``ys`` have a row for each step."""

    last: Any
    ys: Any
    before: Any  # The carry that each step was given.


def recur(
    f: Callable[[Any, Any], tuple[Any, Any]], init: Any, xs: Any, length: int, reverse: bool = False
) -> Recurrence:
    """Runs ``carry, y = f(carry, x)`` for each row ``x``. Only torch's draws may be its effects."""
    start, inputs, outputs = Nest(init), Nest(xs), list[Nest]()

    def step(carries: Tensors, rows: Tensors) -> Tensors:
        carry, y = map(Nest, f(start.holding(carries), inputs.holding(rows)))
        if carry.structure != start.structure or len(carry.tensors) != len(carries):
            raise ValueError(
                f"A scan's body must return a carry of the form that it was given, "
                f"{start.holding(['x'] * len(carries))}, but returned "  # type: ignore[list-item]
                f"{carry.holding(['x'] * len(carry.tensors))}."  # type: ignore[list-item]
            )
        outputs[:] = [y]
        return carry.tensors + y.tensors

    first = [x[-1 if reverse else 0] for x in inputs.tensors]
    carries, passes = _settle(step, start.tensors, first)

    def steady(carries: Tensors, rows: Tensors) -> Tensors:
        results = step(carries, rows)
        fitted = (
            x.to(like.dtype).expand_as(like) for x, like in zip(results, carries, strict=False)
        )
        return [*fitted, *results[len(carries) :]]

    results, loop = None, (steady, carries, inputs.tensors, length, reverse)
    if length >= LONG_LOOP and (carries or outputs[0].tensors):
        if passes is not None:
            with suppress(RuntimeError, ValueError, TypeError, IndexError):
                results = _in_passes(*loop, passes + bool(outputs[0].tensors))
        results = results or natively(*loop)
    results = results or in_python(*loop)
    histories = results[: len(carries)]
    return Recurrence(
        start.holding([x[0 if reverse else -1] for x in histories]),
        outputs[0].holding(results[len(carries) :]),
        start.holding([x[1:] if reverse else x[:-1] for x in histories]),
    )


def _settle(step: Step, carries: Tensors, row: Tensors) -> tuple[Tensors, int | None]:
    """The carries in the shapes and dtypes that steps give them, and how far back they look.

    That is None if there is no limit, as in a running sum, or if the step draws.
    """
    for _ in range(len(carries) + 2):
        with torch.no_grad(), DependenceTracker() as tracker:
            given = [x.clone() for x in carries]
            for position, tensor in enumerate(given):
                tracker.name(tensor, str(position))
            results = step(given, row)
        pairs = list(zip(carries, results, strict=False))
        try:
            grown = [
                x.to(torch.result_type(x, y) if x.dtype != y.dtype else x.dtype) for x, y in pairs
            ]
            grown = [
                torch.broadcast_tensors(x, y)[0] if x.shape != y.shape else x
                for x, y in zip(grown, results, strict=False)
            ]
        except RuntimeError:
            break
        if all(
            (x.shape, x.dtype) == (y.shape, y.dtype) for x, y in zip(carries, grown, strict=True)
        ):
            parents = [tracker.names([x], escaped=True) for x in results]
            is_random = any(HIDDEN in names for names in parents)
            return carries, None if is_random else _depth(parents[: len(carries)])
        carries = grown
    shapes = [[tuple(x.shape) for x in each] for each in zip(*pairs, strict=True)]
    raise ValueError(
        f"A scan's carry must keep its shapes, but its body turns {shapes[0]} into {shapes[1]}. "
        "Return what grows as the second result, which is stacked."
    )


def _depth(parents: list[frozenset[str]]) -> int | None:
    known: set[str] = set()
    for depth in range(len(parents) + 1):
        if len(known) == len(parents):
            return depth
        known = {str(position) for position, names in enumerate(parents) if names <= known}
    return None


def _in_passes(
    step: Step, carries: Tensors, rows: Tensors, length: int, reverse: bool, passes: int
) -> Tensors:
    """All steps at once. Each pass makes those carries right that look one step further back."""
    before = [x.expand(length, *x.shape) for x in carries]
    for _ in range(passes):
        results = all_at_once(lambda both: step(*both), (before, rows), length, draws=False)
        pairs = zip(carries, results, strict=False)
        histories = [torch.cat([y, x[None]] if reverse else [x[None], y]) for x, y in pairs]
        before = [x[1:] if reverse else x[:-1] for x in histories]
    return [*histories, *results[len(carries) :]]
