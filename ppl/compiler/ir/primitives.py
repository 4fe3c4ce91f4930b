"""The primitives that are not elementwise, such as reduce, gather, scatter and matmul."""

import functools
import math
from collections.abc import Hashable, Sequence

import torch

from ppl.compiler.ir.arithmetic import identity
from ppl.compiler.ir.graph import (
    TINY,
    Algorithm,
    Fold,
    Joint,
    Node,
    Placement,
    Value,
    constant,
    of_scalars,
    over_domain,
    shared,
    spread,
)
from ppl.compiler.ir.layout import Layout, Shape, loop_order, row_axis

# Tiles bound the terms that a sum adds along the row axis. Past this many along the others,
# float32 would lose digits.
_LONG_SUM = 4096
_NARROW = 8  # Columns.


def reduce(op: str, source: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    """Folds ``axes`` with ``op``: add, mul, max, min, and, or."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(source.shape))
    if source.is_of_scalars and 0 < source.size <= TINY and math.prod(shape) == 1:
        result = functools.reduce(lambda a, b: a.map(op, b), source.elements()).expand(shape)
    elif source.size:
        result = _reduce(op, source, axes, shape)
    else:
        result = constant(identity(op, source.dtype), source.dtype).expand(shape)
    return result if keepdim else result.pick([a for a in range(len(shape)) if a not in axes])


def _reduce(op: str, source: Value, axes: Sequence[int], shape: Shape) -> Value:
    looped = [
        axis
        for axis, size in enumerate(source.shape)
        if size != 1 and (source.strides[axis] or (op == "mul" and axis in axes))
    ]
    looped = loop_order(source.shape, looped, [source.strides])
    folded = tuple(position for position, axis in enumerate(looped) if axis in axes)
    if folded:
        walked = source.pick(looped)
        rows = row_axis(walked.shape)
        terms = math.prod(walked.shape[position] for position in folded if position != rows)
        if op == "add" and source.dtype == torch.float32 and terms > _LONG_SUM:
            return _reduce(op, source.cast(torch.float64), axes, shape).cast(torch.float32)
        kept = [axis for axis in looped if axis not in axes]
        kept_shape = tuple(shape[axis] for axis in kept)
        node = shared("reduce", source.dtype, kept_shape, [walked], Fold(op, folded), walked.shape)
        result = spread(node, shape, kept)
    else:
        result = Value(source.node, shape, source.strides, source.offset)
    repeats = math.prod(source.shape[axis] for axis in axes if axis not in looped)
    return result * repeats if op == "add" else result


def scan(op: str, source: Value, axis: int) -> Value:
    """The running fold of ``op`` along ``axis``."""
    if not source.ndim or not source.size or source.shape[axis] == 1:
        return source
    axis %= source.ndim
    axes = [*(a for a, size in enumerate(source.shape) if a != axis and size != 1), axis]
    walked = source.pick(axes)
    node = shared("scan", source.dtype, walked.shape, [walked], Fold(op, (len(axes) - 1,)))
    return spread(node, source.shape, axes)


def gather(source: Value, offsets: Value) -> Value:
    """Reads ``offsets`` elements of the node past each element of ``source``.

    The caller has checked the offsets.
    """
    if source.constant is not None or offsets.constant is not None:
        shift = int(offsets.constant or 0)
        return Value(source.node, source.shape, source.strides, source.offset + shift)
    if source.node.op == "iota":
        return source + offsets
    return over_domain("gather", source.dtype, [source, offsets])


def scatter(
    base: Value, target: Layout, values: Value, offsets: Value | None = None, add: bool = False
) -> Value:
    """A copy of ``base`` with ``values`` written, in order, at ``target`` plus ``offsets``.

    Both address the row-major flattening of ``base``. The caller has checked the offsets.
    """
    if 0 in target.shape or not base.size:
        return base
    if offsets is None and base.size <= TINY and math.prod(target.shape) == 1:
        scalars, (value,) = base.elements(), values.elements()
        scalars[target.offset] = scalars[target.offset] + value if add else value
        return of_scalars(scalars, base.shape)
    offsets = constant(0, torch.int64) if offsets is None else offsets
    axes = [axis for axis, size in enumerate(target.shape) if size != 1]
    args = [value.expand(target.shape).pick(axes) for value in (values, offsets)]
    where = Placement(tuple(target.strides[axis] for axis in axes), target.offset, add)
    start = base.dense().node
    node = shared("scatter", base.dtype, start.shape, [*args, start.view()], where, args[0].shape)
    return node.view(base.shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    """``parts``, none of which is empty, end to end along ``axis``."""
    first, lengths = parts[0], tuple(part.shape[axis] for part in parts)
    if len(parts) == 1:
        return first
    axis %= first.ndim
    shape = (*first.shape[:axis], sum(lengths), *first.shape[axis + 1 :])
    if math.prod(shape[:axis]) == 1 and all(
        part.size == 1 or (part.is_of_scalars and part.size <= TINY) for part in parts
    ):
        return of_scalars([scalar for part in parts for scalar in part.elements()], shape)
    axes = [a for a, size in enumerate(shape) if size != 1]
    args, joint = [part.pick(axes) for part in parts], Joint(axes.index(axis), lengths)
    return shared("concat", first.dtype, tuple(shape[a] for a in axes), args, joint).view(shape)


def matmul(a: Value, b: Value, is_triangular: bool = False) -> Value:
    """A product of matrices, or of batches of them, whose method the back end chooses.

    ``is_triangular`` promises that ``a`` is upper triangular and ``b`` lower.
    """
    shape = (*a.shape[:-1], b.shape[-1])
    if a.ndim == 3 and shape[0] == 1:
        return matmul(a.pick([1, 2]), b.pick([1, 2]), is_triangular).unsqueeze(0)
    if shape[-1] < min(shape[-2], _NARROW):  # Vectors run along the rows of the result.
        swap = [*range(a.ndim - 2), a.ndim - 1, a.ndim - 2]
        return matmul(b.pick(swap), a.pick(swap)).pick(swap)
    return shared("matmul", a.dtype, shape, [a, b], is_triangular, ()).view()


def serial(name: str, size: int, operands: Sequence[Value], *options: Hashable) -> Value:
    """Runs one of the algorithms of the back end, which fills ``size`` elements."""
    args = [operand.dense() for operand in operands]
    return shared("serial", args[0].dtype, (size,), args, Algorithm(name, options), ()).view()


def add_sparse(dense: Value, sparse: Value) -> Value | None:
    """``dense + sparse`` as a scatter, if ``sparse`` is a small slice among zeros.

    The gradient of ``x[t]`` is such a value, so this keeps a loop over ``t`` linear.
    """
    node = sparse.node
    if node.op != "scatter" or dense.shape != sparse.shape or not sparse.squeeze().is_whole:
        return None
    values, offsets, base = node.args
    if offsets.constant != 0 or not _is_zeros(base.node) or 8 * values.size > sparse.size:
        return None
    where = node.of(Placement)
    return scatter(dense, Layout(values.shape, where.strides, where.offset), values, add=True)


def _is_zeros(node: Node) -> bool:
    return node.op == "copy" and node.args[0].constant == 0
