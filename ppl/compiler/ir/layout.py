"""Strided layouts, and the order in which loops should walk them."""

from collections.abc import Sequence
from typing import NamedTuple

Shape = tuple[int, ...]

# A shorter innermost axis leaves most lanes of a vector idle.
_SHORT_AXIS = 8
_LONG_AXIS = 64


class Layout(NamedTuple):
    """Where the elements of an array lie in a flat buffer, counted in elements."""

    shape: Shape
    strides: Shape
    offset: int

    @property
    def extent(self) -> int:
        """How many elements of the buffer lie between the first and the last, both included."""
        if 0 in self.shape:
            return 0
        return 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))

    def memory_order(self) -> list[int] | None:
        """The axes from outermost to innermost, or None if there are gaps or overlaps."""
        order = sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis])
        expected = 1
        for axis in reversed(order):
            if self.shape[axis] > 1 and self.strides[axis] != expected:
                return None
            expected *= self.shape[axis]
        return order


def lanes_for(count: int) -> int:
    """The width of the narrowest vector that holds ``count`` elements: a power of two."""
    return 1 << (count - 1).bit_length()


def dense_strides(shape: Sequence[int]) -> Shape:
    """The strides of a row-major array."""
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def compose(outer: Layout, inner: Layout) -> Layout | None:
    """``outer``, which addresses the row-major flattening of ``inner``, over ``inner``'s buffer.

    None if no strides can say it, as when ``outer`` flattens a transposed matrix.
    """
    runs: list[list[int]] = []  # [size, stride] of each run of mergeable axes, innermost first.
    for size, stride in zip(reversed(inner.shape), reversed(inner.strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= size
        elif size != 1:
            runs.append([size, stride])
    reached = [0] * len(runs)

    def translate(distance: int, repeats: int) -> int:
        total = 0
        for position, (size, stride) in enumerate(runs):
            distance, digit = divmod(distance, size)
            reached[position] += digit * repeats
            total += digit * stride
        return total

    offset = inner.offset + translate(outer.offset, 1)
    strides = tuple(translate(s, n - 1) for n, s in zip(outer.shape, outer.strides, strict=True))
    if any(last >= size for last, (size, _) in zip(reached, runs, strict=True)):
        return None
    return Layout(outer.shape, strides, offset)


def loop_order(shape: Shape, axes: list[int], operands: Sequence[Shape]) -> list[int]:
    """Orders ``axes`` so that the last suits vectors, given the strides of each operand."""
    if len(axes) < 2:
        return axes
    leader = next((strides for strides in operands if all(strides[a] for a in axes)), None)
    if leader is not None:
        axes = sorted(axes, key=lambda axis: -abs(leader[axis]))
        innermost = axes[-1]
    else:
        innermost = max(
            reversed(axes),
            key=lambda a: shape[a] >= _SHORT_AXIS and all(abs(s[a]) <= 1 for s in operands),
        )
    longest = max(axes, key=shape.__getitem__)
    if shape[innermost] < _SHORT_AXIS and shape[longest] >= _LONG_AXIS:
        innermost = longest
    return [*(axis for axis in axes if axis != innermost), innermost]


def row_axis(shape: Shape) -> int:
    """The axis along which a large loop nest over ``shape`` is cut into tiles."""
    return max(range(len(shape)), key=lambda axis: min(shape[axis], _LONG_AXIS))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """The shape that all of ``shapes`` expand to."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                result[axis] = shape[axis]
    return tuple(result)
