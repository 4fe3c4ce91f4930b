"""Operators that move elements: indexing, joining, padding, and their backward passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ppl.compiler.ir.arithmetic import Number
from ppl.compiler.ir.graph import Node, Value, constant, iota, require
from ppl.compiler.ir.layout import Layout, Shape, broadcast
from ppl.compiler.ir.primitives import concat, gather, scatter
from ppl.compiler.rules.table import as_value, aten, lowers, result

Indices = Sequence[Value | None]


def _checked(index: Value, size: int, wrap: bool) -> Value:
    """An index that is safe to use. The step is rejected if it had to be changed."""
    index = index.cast(torch.int64)
    is_rising_range = index.node.op == "iota" and min(index.offset, *index.strides, 0) >= 0
    if is_rising_range and index.offset + _layout(index).extent <= size:
        return index
    if wrap:
        index = (index < 0).where(index + size, index)
    inside = (index >= 0) & (index < size)
    require(inside)
    return inside.where(index, 0)


def _positions(shape: Shape) -> Value:
    """A stand-in for a dense array, whose views give the layouts to scatter to."""
    return Node("positions", torch.int64, shape).view()


def _layout(view: Value) -> Layout:
    return Layout(view.shape, view.strides, view.offset)


def _embed(base: Value, view: Callable[[Value], Value], values: Value) -> Value:
    """``base`` with ``values`` in place of what ``view`` shows of it."""
    target = view(_positions(base.shape))
    if target.size == base.size and target.shape == base.shape:
        return values.cast(base.dtype).expand(base.shape)
    if target.size == base.size and target.squeeze().shape == base.squeeze().shape:
        return values.cast(base.dtype).expand(target.shape).reshape(base.shape)
    return scatter(base, _layout(target), values.cast(base.dtype))


def _zeros() -> Value:
    return constant(0, result().dtype).expand(result().layout.shape)


def _advanced(x: Value, indices: Indices, wrap: bool = True) -> tuple[Value, Value]:
    """``x[indices]`` as a view at index 0 of the indexed axes, and the offsets from there."""
    used = {axis: index for axis, index in enumerate(indices) if index is not None}
    block = broadcast([index.shape for index in used.values()])
    offsets = constant(0, torch.int64)
    for axis, index in used.items():
        offsets = _checked(index, x.shape[axis], wrap) * x.strides[axis] + offsets
    offsets, view = offsets.expand(block), x.pick([a for a in range(x.ndim) if a not in used])
    # As in NumPy, indexed axes that are not adjacent move to the front.
    place = min(used) if max(used) - min(used) == len(used) - 1 else 0
    shape = (*view.shape[:place], *block, *view.shape[place:])
    for _ in range(place, view.ndim):
        offsets = offsets.unsqueeze(-1)
    for _ in block:
        view = view.unsqueeze(place)
    return view.expand(shape), offsets.expand(shape)


def _has_mask(indices: Indices) -> bool:
    return any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices)


@lowers(aten.index.Tensor, aten._unsafe_index)
def index(x: Value, indices: Indices) -> Any:
    return NotImplemented if _has_mask(indices) else gather(*_advanced(x, indices))


@lowers(aten.index_put, aten._index_put_impl, aten._unsafe_index_put)
def index_put(
    x: Value, indices: Indices, values: Value, accumulate: bool = False, unsafe: bool = False
) -> Any:
    values = values.cast(x.dtype)
    if accumulate and x.dtype == torch.bool:
        return NotImplemented
    if _has_mask(indices):
        mask = indices[0]
        if len(indices) != 1 or mask is None or values.size != 1:
            return NotImplemented
        mask = mask.cast(torch.bool).reshape(mask.shape + (1,) * (x.ndim - mask.ndim))
        return mask.where(x + values.squeeze() if accumulate else values.squeeze(), x)
    target, offsets = _advanced(_positions(x.shape), indices)
    values = values.pick(range(max(values.ndim - target.ndim, 0), values.ndim))
    return scatter(x, _layout(target), values, offsets, accumulate)


def _along(x: Value, dim: int, positions: Value) -> tuple[Value, Value]:
    x = x if x.ndim else x.unsqueeze(0)
    return _advanced(x, [*[None] * (dim % x.ndim), positions], wrap=False)


@lowers(aten.index_select)
def index_select(x: Value, dim: int, positions: Value) -> Value:
    return gather(*_along(x, dim, positions)).reshape(result().layout.shape)


@lowers(aten.embedding)
def embedding(weight: Value, positions: Value, *options: Any) -> Value:
    return gather(*_along(weight, 0, positions))


@lowers(aten.index_add)
def index_add(x: Value, dim: int, positions: Value, source: Value, alpha: Number = 1) -> Any:
    if x.dtype == torch.bool:
        return NotImplemented
    target, offsets = _along(_positions(x.shape), dim, positions)
    return scatter(x, _layout(target), source.reshape(target.shape) * alpha, offsets, add=True)


@lowers(aten.index_copy)
def index_copy(x: Value, dim: int, positions: Value, source: Value) -> Value:
    target, offsets = _along(_positions(x.shape), dim, positions)
    return scatter(x, _layout(target), source.reshape(target.shape), offsets)


@lowers(aten.index_fill)
def index_fill(x: Value, dim: int, positions: Value, value: Value | Number) -> Value:
    x = x if x.ndim else x.unsqueeze(0)
    filled = index_put(x, [*[None] * (dim % x.ndim), positions], as_value(value, x.dtype))
    return filled.reshape(result().layout.shape)


@lowers(aten.diagonal_copy)
def diagonal_copy(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    rest = x.pick([a for a in range(x.ndim) if a not in (dim1 % x.ndim, dim2 % x.ndim)])
    down, across = x.strides[dim1], x.strides[dim2]
    start = x.offset + (offset * across if offset > 0 else -offset * down)
    length = min(x.shape[dim1] + min(offset, 0), x.shape[dim2] - max(offset, 0))
    return Value(x.node, (*rest.shape, max(length, 0)), (*rest.strides, down + across), start)


@lowers(aten.embedding_dense_backward)
def embedding_backward(
    grad: Value, positions: Value, rows: int, padding: int, scale_by_frequency: bool
) -> Any:
    if scale_by_frequency:
        return NotImplemented
    return index_add(_zeros(), 0, positions, positions.eq(padding).unsqueeze(-1).where(0, grad))


def _per_element(x: Value, dim: int, positions: Value) -> tuple[Value, Value]:
    """The view and offsets for an index that has one entry for each element moved."""
    x, positions = (value if value.ndim else value.unsqueeze(0) for value in (x, positions))
    strides = list(x.strides)
    offsets = _checked(positions, x.shape[dim], wrap=False) * strides[dim]
    strides[dim] = 0
    return Value(x.node, positions.shape, tuple(strides), x.offset), offsets


@lowers(aten.gather)
def gather_along(x: Value, dim: int, positions: Value, sparse_grad: bool = False) -> Value:
    return gather(*_per_element(x, dim, positions)).reshape(positions.shape)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter_along(
    x: Value, dim: int, positions: Value, source: Value | Number, add: bool = False
) -> Any:
    if add and x.dtype == torch.bool:
        return NotImplemented
    if not positions.size:
        return x
    target, offsets = _per_element(_positions(x.shape), dim, positions)
    source = as_value(source, x.dtype)
    if source.ndim:
        source = Value(source.node, target.shape, source.strides, source.offset)
    if (
        target.shape[dim] == 1
        and x.ndim
        and target.size * x.shape[dim] == x.size <= 16 * target.size
    ):
        # One write in each short row, as for a categorical: a comparison beats a serial loop.
        hit = _checked(positions, x.shape[dim], wrap=False).eq(iota(x.shape, dim))
        return hit.where(x + source if add else source, x)
    return scatter(x, _layout(target), source, offsets, add)


@lowers(aten.scatter_add)
def scatter_add(x: Value, dim: int, positions: Value, source: Value) -> Any:
    return scatter_along(x, dim, positions, source, add=True)


@lowers(aten.cat)
def cat(parts: Sequence[Value], dim: int = 0) -> Value:
    return concat([part.cast(result().dtype) for part in parts if part.size], dim)


@lowers(aten.stack)
def stack(parts: Sequence[Value], dim: int = 0) -> Value:
    return cat([part.unsqueeze(dim) for part in parts], dim)


@lowers(aten.slice_scatter)
def slice_scatter(
    x: Value,
    source: Value,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Value:
    rows = range(x.shape[dim])[start:end:step]
    return _embed(x, lambda whole: whole.slice(dim, rows.start, len(rows), step), source)


@lowers(aten.select_scatter)
def select_scatter(x: Value, source: Value, dim: int, position: int) -> Value:
    position %= x.shape[dim]
    return slice_scatter(x, source.unsqueeze(dim), dim, position, position + 1)


@lowers(aten.slice_backward)
def slice_backward(grad: Value, sizes: Shape, dim: int, start: int, end: int, step: int) -> Value:
    return slice_scatter(_zeros(), grad, dim, start, end, step)


@lowers(aten.select_backward)
def select_backward(grad: Value, sizes: Shape, dim: int, position: int) -> Value:
    return select_scatter(_zeros(), grad, dim, position)


@lowers(aten.diagonal_scatter)
def diagonal_scatter(
    x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1
) -> Value:
    return scatter(x, _layout(diagonal_copy(_positions(x.shape), offset, dim1, dim2)), source)


@lowers(aten.diag_embed)
def diag_embed(x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    return diagonal_scatter(_zeros(), x, offset, dim1, dim2)


@lowers(aten.diagonal_backward)
def diagonal_backward(grad: Value, sizes: Shape, offset: int, dim1: int, dim2: int) -> Value:
    return diagonal_scatter(_zeros(), grad, offset, dim1, dim2)


@lowers(aten.constant_pad_nd)
def pad(x: Value, widths: Sequence[int], value: Number = 0) -> Value:
    whole = constant(value, x.dtype).expand(result().layout.shape)
    target = _positions(whole.shape)
    for dim, before, after in zip(range(-1, -x.ndim - 1, -1), widths[::2], widths[1::2]):  # noqa: B905
        length = max(x.shape[dim] + min(before, 0) + min(after, 0), 0)
        x, target = x.slice(dim, max(-before, 0), length), target.slice(dim, max(before, 0), length)
    return scatter(whole, _layout(target), x)


@lowers(aten.flip)
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.ndim else ():
        x = x.slice(dim, x.shape[dim] - 1, x.shape[dim], -1)
    return x


@lowers(aten.roll)
def roll(x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return roll(x.reshape((x.size,)), shifts, [0]).reshape(x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        x = gather(*_along(x, dim, iota((size,), start=-shift % size).map("fmod", size)))
    return x


@lowers(aten.repeat)
def repeat(x: Value, repeats: Sequence[int]) -> Value:
    x = x.expand((1,) * (len(repeats) - x.ndim) + x.shape)
    shape = tuple(n for pair in zip(repeats, x.shape, strict=True) for n in pair)
    strides = tuple(n for stride in x.strides for n in (0, stride))
    return Value(x.node, shape, strides, x.offset).reshape(result().layout.shape)
