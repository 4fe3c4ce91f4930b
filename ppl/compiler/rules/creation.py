"""Operators that make, fill or copy a tensor."""

from typing import Any

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Value, constant, iota
from ppl.compiler.rules.table import as_value, aten, lowers, result


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def zeros(*args: Any, **options: Any) -> Value:
    return constant(0, result().dtype)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(*args: Any, **options: Any) -> Value:
    return constant(1, result().dtype)


@lowers(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor)
def full(*args: Any, **options: Any) -> Value:
    return as_value(args[-1], result().dtype)


@lowers(aten.clone, aten._to_copy, aten.lift_fresh_copy)
def clone(x: Value, **options: Any) -> Value:
    return x


@lowers(aten.copy)
def copy(destination: Value, source: Value | Number, non_blocking: bool = False) -> Value:
    source = as_value(source, destination.dtype)
    return source.pick(range(max(source.ndim - destination.ndim, 0), source.ndim))


@lowers(aten.arange)
def arange(*bounds: Number, **options: Any) -> Value:
    start, _, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    positions = iota(result().layout.shape)
    if result().dtype.is_floating_point:
        return positions.cast(torch.float64) * step + start
    return Value(positions.node, positions.shape, (int(step),), int(start))


@lowers(aten.linspace.default)
def linspace(start: Number, end: Number, steps: int, **options: Any) -> Any:
    if not result().dtype.is_floating_point:
        return NotImplemented
    positions = iota((steps,)).cast(torch.float64)
    step = (end - start) / max(steps - 1, 1)
    from_end = end - (steps - 1 - positions) * step
    return (positions < max(steps // 2, 1)).where(start + positions * step, from_end)


def above_diagonal(shape: tuple[int, ...]) -> Value:
    """Column minus row."""
    return Value(iota(()).node, shape[-2:], (-1, 1))


@lowers(aten.eye)
def eye(*sizes: int, **options: Any) -> Value:
    return above_diagonal(result().layout.shape).eq(0)


@lowers(aten.tril)
def tril(x: Value, diagonal: int = 0) -> Value:
    return (above_diagonal(x.shape) <= diagonal).where(x, 0)


@lowers(aten.triu)
def triu(x: Value, diagonal: int = 0) -> Value:
    return (above_diagonal(x.shape) >= diagonal).where(x, 0)
