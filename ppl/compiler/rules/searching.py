"""Operators that find positions."""

from typing import Any

import torch

from ppl.compiler.ir.graph import Value, constant, iota, require
from ppl.compiler.ir.layout import Layout, dense_strides
from ppl.compiler.ir.primitives import reduce, scan, scatter
from ppl.compiler.rules.creation import above_diagonal
from ppl.compiler.rules.table import aten, lowers, promote, result

_FEW_EDGES = 128  # Up to here, comparing with every edge beats a call into torch.


def _true_places(mask: Value, count: int) -> Value:
    """The coordinates of the true elements, one row each. There must be ``count`` of them."""
    ones = mask.cast(torch.int64).reshape((mask.size,))
    require(reduce("add", ones, [0]).eq(count))
    ranks = ones.eq(1).where(scan("add", ones, 0) - 1, count).min(count)  # The rest go to a spare.
    spare = constant(0, torch.int64).expand((count + 1,))
    flat = scatter(spare, Layout(ones.shape, (0,), 0), iota(ones.shape), ranks).slice(0, 0, count)
    places = constant(0, torch.int64).expand((count, mask.ndim))
    for axis, (size, stride) in enumerate(zip(mask.shape, dense_strides(mask.shape), strict=True)):
        coordinate = flat.map("div", stride).map("fmod", size).unsqueeze(1)
        places = iota(places.shape, 1).eq(axis).where(coordinate, places)
    return places


@lowers(aten.nonzero)
def nonzero(x: Value) -> Any:
    if x.node.varies or not x.size or not x.ndim:
        return NotImplemented
    return _true_places(x.ne(0), result().layout.shape[0])


@lowers(aten.tril_indices)
def tril_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Value:
    mask = above_diagonal((rows, columns)) <= offset
    return _true_places(mask, result().layout.shape[1]).pick([1, 0])


@lowers(aten.triu_indices)
def triu_indices(rows: int, columns: int, offset: int = 0, **options: Any) -> Value:
    mask = above_diagonal((rows, columns)) >= offset
    return _true_places(mask, result().layout.shape[1]).pick([1, 0])


@lowers(aten.searchsorted.Tensor)
def searchsorted(edges: Value, x: Value, right: bool = False, **options: Any) -> Any:
    if edges.shape[-1] > _FEW_EDGES or options.get("sorter") is not None:
        return NotImplemented
    edges, x = promote(edges, x)
    size = edges.shape[-1]
    if size > 1:  # A binary search gives something else if the edges are out of order.
        require(
            edges.slice(edges.ndim - 1, 0, size - 1) <= edges.slice(edges.ndim - 1, 1, size - 1)
        )
    edges, x = edges.unsqueeze(-2) if edges.ndim > 1 else edges, x.unsqueeze(-1)
    stops = edges > x if right or options.get("side") == "right" else edges >= x
    return reduce("add", (~stops).cast(torch.int64), [x.ndim - 1])


@lowers(aten.bucketize.Tensor)
def bucketize(x: Value, edges: Value, **options: Any) -> Any:
    return searchsorted(edges, x, **options)
