"""Small convolutions, as matrix products with the patches of the input.

Arrays are held with the batch last here, so that every copy moves whole vectors. Elementwise work
between two layers follows that order by itself.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ppl.compiler.ir.graph import Value, constant
from ppl.compiler.ir.layout import Layout, Shape, dense_strides
from ppl.compiler.ir.primitives import reduce, scatter
from ppl.compiler.rules.linear_algebra import product
from ppl.compiler.rules.table import CONTEXT, aten, lowers, result

_SMALLEST_BATCH = 8
_MOST_PATCH_ELEMENTS = 2**21  # Torch's kernels need no copy, and win once it leaves the cache.


class _Geometry(NamedTuple):
    """A convolution from ``wide`` to ``narrow``. A transposed one goes the other way."""

    wide: Shape  # (batch, channels, *sizes), as is ``narrow``.
    narrow: Shape
    kernel: Shape
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    @property
    def padded(self) -> Shape:
        sizes = (size + 2 * extra for size, extra in zip(self.wide[2:], self.padding, strict=True))
        return self.wide[1], *sizes, self.wide[0]

    @property
    def interior(self) -> Layout:
        strides = dense_strides(self.padded)
        start = sum(map(int.__mul__, self.padding, strides[1:]))
        return Layout((*self.wide[1:], self.wide[0]), strides, start)

    @property
    def patches(self) -> Layout:
        """Within the padded array: (channels, *kernel, *positions, batch)."""
        channel, *steps, _ = dense_strides(self.padded)
        taps, hops = (map(int.__mul__, each, steps) for each in (self.dilation, self.stride))
        shape = self.wide[1], *self.kernel, *self.narrow[2:], self.wide[0]
        return Layout(shape, (channel, *taps, *hops, 1), 0)

    def is_native(self, groups: int) -> bool:
        is_small = 0 < math.prod(self.patches.shape) <= _MOST_PATCH_ELEMENTS
        is_inside = self.patches.extent <= math.prod(self.padded) and all(
            (n - 1) * s + (k - 1) * d < size
            for n, k, s, d, size in zip(
                self.narrow[2:],
                self.kernel,
                self.stride,
                self.dilation,
                self.padded[1:-1],
                strict=True,
            )
        )
        return groups == 1 and self.wide[0] >= _SMALLEST_BATCH and is_small and is_inside


def _geometry(wide: Shape, narrow: Shape, weight: Value, *options: Sequence[int]) -> _Geometry:
    dims = weight.ndim - 2
    stride, padding, dilation = ([*each] * (dims // len(each)) for each in options)
    return _Geometry(wide, narrow, weight.shape[2:], stride, padding, dilation)


def _batch_last(x: Value) -> Value:
    return x.pick([*range(1, x.ndim), 0])


def _batch_first(x: Value) -> Value:
    return x.pick([x.ndim - 1, *range(x.ndim - 1)])


def _matrix(x: Value, rows: int) -> Value:
    return x.reshape((rows, x.size // rows))


def _patches(wide: Value, geometry: _Geometry) -> Value:
    padded = _batch_last(wide).dense()
    if any(geometry.padding):
        padded = scatter(constant(0, wide.dtype).expand(geometry.padded), geometry.interior, padded)
    rows = geometry.wide[1] * math.prod(geometry.kernel)
    return _matrix(padded.restride(geometry.patches).dense(), rows)


def _to_narrow(wide: Value, weight: Value, geometry: _Geometry) -> Value:
    batch, *shape = geometry.narrow
    flat = product(_matrix(weight, shape[0]), _patches(wide, geometry))
    return _batch_first(flat.reshape((*shape, batch)))


def _to_wide(narrow: Value, weight: Value, geometry: _Geometry) -> Value:
    channels, patches = geometry.narrow[1], geometry.patches
    flat = product(_matrix(weight, channels).pick([1, 0]), _matrix(_batch_last(narrow), channels))
    zeros = constant(0, narrow.dtype).expand(geometry.padded)
    padded = scatter(zeros, patches, flat.reshape(patches.shape), add=True)
    return _batch_first(padded.restride(geometry.interior))


@lowers(aten.convolution.default)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    wide, narrow = (x.shape, result().layout.shape)[:: -1 if transposed else 1]
    geometry = _geometry(wide, narrow, weight, stride, padding, dilation)
    if not geometry.is_native(groups):
        return NotImplemented
    y = (_to_wide if transposed else _to_narrow)(x, weight, geometry)
    return y if bias is None else y + bias.reshape((bias.size, *[1] * (y.ndim - 2)))


@lowers(aten.convolution_backward.default)
def convolution_backward(
    grad: Value,
    x: Value,
    weight: Value,
    bias_sizes: Sequence[int] | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    wide, narrow = (grad, x) if transposed else (x, grad)
    geometry = _geometry(wide.shape, narrow.shape, weight, stride, padding, dilation)
    if not geometry.is_native(groups):
        return NotImplemented
    rows = _matrix(_batch_last(narrow), narrow.shape[1])
    grads = (
        (_to_narrow if transposed else _to_wide)(grad, weight, geometry),
        product(rows, _patches(wide, geometry).pick([1, 0])).reshape(weight.shape),
        reduce("add", grad, [0, *range(2, grad.ndim)]),
    )

    return [x for x, given in zip(grads, CONTEXT.get().recorded, strict=True) if given is not None]
