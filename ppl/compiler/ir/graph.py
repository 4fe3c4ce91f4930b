"""The graph of primitives that every operator is lowered to.

A ``Node`` computes a dense array with no axis of size 1. A ``Value`` is a strided view of a
node, as a tensor is of its storage, so views cost nothing and need no rules. Equal nodes are
shared as they are built, and work that is constant along an axis is done once.
"""

import ctypes
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar, cast

import torch

from ppl.compiler.ir.arithmetic import COMPARISONS, Arithmetic, Number
from ppl.compiler.ir.layout import Layout, Shape, broadcast, compose, dense_strides, loop_order
from ppl.compiler.ir.tape import Operation

# What a node depends on, as bits. A node with neither is computed once a run.
STATE, RANDOM = 1, 2

# These occupy no memory: a constant is an immediate, and each element of "iota" is its address.
VIRTUAL = frozenset({"const", "iota"})
# An array of up to so many scalars is worked on one by one, so that they can stay in registers.
TINY = 6


class Fold(NamedTuple):
    """What a ``reduce`` or a ``scan`` does: it joins elements along these axes of its domain."""

    combiner: str
    axes: tuple[int, ...]


class Placement(NamedTuple):
    """Where a ``scatter`` writes before its offsets apply, and whether it adds or overwrites."""

    strides: Shape
    offset: int
    accumulate: bool


class Algorithm(NamedTuple):
    """The routine that a ``serial`` node runs, and the sizes that it takes after its operands."""

    name: str
    options: tuple[Hashable, ...]
    parts: int = 1  # How many pieces of the result can be computed side by side.


class Delegation(NamedTuple):
    """The operator that a ``call`` leaves to torch, and the ``result`` nodes that it fills."""

    operation: Operation
    results: list["Value"]


class Joint(NamedTuple):
    """How a ``concat`` lays its operands end to end. ``lengths`` is None if all are scalars."""

    axis: int
    lengths: Shape | None


class Piece(NamedTuple):
    """Where in a ``concat`` a ``place`` stores its operand."""

    whole: "Node"
    strides: Shape
    offset: int


# A number is the value of a ``const``, the order of a ``polygamma``, or a ``matmul``'s promise.
Detail = Number | Fold | Placement | Algorithm | Delegation | Joint | Piece | None
_D = TypeVar("_D", Fold, Placement, Algorithm, Delegation, Joint, Piece)


class Node:
    """One primitive. ``domain`` is the loop nest that computes it, ``shape`` what it yields."""

    __slots__ = ("args", "detail", "domain", "dtype", "op", "shape", "varies")

    def __init__(
        self,
        op: str,
        dtype: torch.dtype,
        shape: Shape,
        args: Sequence["Value"] = (),
        detail: Detail = None,
        domain: Shape | None = None,
        varies: int = 0,
    ) -> None:
        self.op, self.dtype, self.shape, self.args = op, dtype, shape, tuple(args)
        self.detail = detail
        self.domain = shape if domain is None else domain
        for arg in args:
            varies |= arg.node.varies
        self.varies: int = varies

    def of(self, kind: type[_D]) -> _D:
        """The detail, which the caller knows from ``op`` to be of this kind."""
        assert isinstance(self.detail, kind), f"a {self.op} has no {kind.__name__}"
        return self.detail

    def become(self, other: "Node") -> None:
        """Computes what ``other`` does from now on, for all that read this node."""
        self.op, self.args, self.detail = other.op, other.args, other.detail
        self.domain = other.domain

    def view(self, shape: Shape | None = None) -> "Value":
        """The whole node, in its own shape or another of the same size."""
        shape = self.shape if shape is None else shape
        return Value(self, shape, dense_strides(shape))


class Graph:
    """The nodes built so far, and those that must run though nothing reads them."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, Node] = {}
        self.checks: list[Node] = []

    @contextmanager
    def building(self) -> Iterator[None]:
        """Makes this the graph that new nodes join."""
        token = _GRAPH.set(self)
        try:
            yield
        finally:
            _GRAPH.reset(token)


_GRAPH: ContextVar[Graph] = ContextVar("graph")


def shared(
    op: str,
    dtype: torch.dtype,
    shape: Shape,
    args: Sequence["Value"] = (),
    detail: Detail = None,
    domain: Shape | None = None,
) -> Node:
    """The graph's one node with these fields."""
    nodes = _GRAPH.get().nodes
    # repr tells 0.0 from -0.0, and makes NaN equal to itself.
    label = repr(detail) if op == "const" else detail
    key: Any = (op, dtype, shape, label, domain, *[(a.node, a.strides, a.offset) for a in args])
    node = nodes.get(key)
    if node is None:
        node = nodes[key] = Node(op, dtype, shape, args, detail, domain)
    return node


class Value(Arithmetic):
    """A strided view of a node."""

    __slots__ = ("node", "offset", "shape", "strides")

    def __init__(self, node: Node, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.node, self.shape, self.strides, self.offset = node, shape, strides, offset

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> Number | None:
        """The number that fills this value, if that is known now."""
        return cast(Number, self.node.detail) if self.node.op == "const" else None

    @property
    def is_whole(self) -> bool:
        """Whether this is its node exactly: same shape, same order."""
        return (
            self.shape == self.node.shape
            and not self.offset
            and self.strides == dense_strides(self.shape)
        )

    def apply(self, op: str, *operands: "Value | Number") -> "Value":
        return elementwise(op, *operands)

    def cast(self, dtype: torch.dtype) -> "Value":
        return self if dtype == self.dtype else elementwise("cast", self, dtype=dtype)

    def pick(self, axes: Sequence[int]) -> "Value":
        """Keeps ``axes`` in that order, at index 0 of the others."""
        shape, strides = self.shape, self.strides
        return Value(
            self.node,
            tuple([shape[axis] for axis in axes]),
            tuple([strides[axis] for axis in axes]),
            self.offset,
        )

    def squeeze(self) -> "Value":
        return self.pick([axis for axis, size in enumerate(self.shape) if size != 1])

    def unsqueeze(self, axis: int) -> "Value":
        axis %= self.ndim + 1
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        strides = (*self.strides[:axis], 0, *self.strides[axis:])
        return Value(self.node, shape, strides, self.offset)

    def expand(self, shape: Sequence[int]) -> "Value":
        if shape == self.shape:
            return self
        kept = [s if n != 1 else 0 for n, s in zip(self.shape, self.strides, strict=True)]
        return Value(self.node, tuple(shape), (*[0] * (len(shape) - self.ndim), *kept), self.offset)

    def slice(self, axis: int, start: int, length: int, step: int = 1) -> "Value":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = length, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return Value(self.node, tuple(shape), tuple(strides), offset)

    def restride(self, layout: Layout) -> "Value":
        """Views the row-major flattening of this value, after a copy if strides cannot say it."""
        if 0 in layout.shape:
            return constant(0, self.dtype).expand(layout.shape)
        if not layout.shape and len(self.shape) < 2:  # As in a loop, which must be lowered quickly.
            return self.element(self.offset + layout.offset * sum(self.strides))
        composed = compose(layout, Layout(self.shape, self.strides, self.offset))
        return Value(self.node, *composed) if composed else Value(self.dense().node, *layout)

    def reshape(self, shape: Sequence[int]) -> "Value":
        return self.restride(Layout(tuple(shape), dense_strides(shape), 0))

    @property
    def is_of_scalars(self) -> bool:
        """Whether each element is a node of its own."""
        return self.node.detail is _OF_SCALARS

    def element(self, offset: int) -> "Value":
        """The scalar at ``offset`` in the node."""
        node = self.node
        return node.args[offset] if node.detail is _OF_SCALARS else Value(node, (), (), offset)

    def elements(self) -> list["Value"]:
        """The scalars, in row-major order."""
        offsets = [self.offset]
        for size, stride in zip(self.shape, self.strides, strict=True):
            offsets = [start + index * stride for start in offsets for index in range(size)]
        return [self.element(offset) for offset in offsets]

    def in_memory(self) -> "Value":
        """The same elements, where a tensor can view them."""
        is_viewable = self.node.op not in VIRTUAL and min(self.strides, default=0) >= 0
        return self if is_viewable or not self.size else self.dense()

    def dense(self) -> "Value":
        """The same elements, filling a node of their own in row-major order."""
        source = self.squeeze()
        if source.is_whole and source.node.op not in VIRTUAL:
            return source.node.view(self.shape)
        return shared("copy", self.dtype, source.shape, [source]).view(self.shape)


_OF_SCALARS = Joint(0, None)


def of_scalars(scalars: Sequence[Value], shape: Shape) -> Value:
    """An array of these, in row-major order. Its memory is written only if it is read whole."""
    if len(scalars) == 1:
        return scalars[0].expand(shape)
    return shared("concat", scalars[0].dtype, (len(scalars),), scalars, _OF_SCALARS).view(shape)


def constant(number: Number, dtype: torch.dtype) -> Value:
    """A scalar, rounded or wrapped to ``dtype``."""
    if dtype == torch.bool:
        number = bool(number)
    elif dtype == torch.float32:
        number = ctypes.c_float(number).value
    elif dtype.is_floating_point:
        number = float(number)
    elif not dtype.is_complex:
        limits = torch.iinfo(dtype)
        number = (int(number) - limits.min) % 2**limits.bits + limits.min
    return Value(shared("const", dtype, (), detail=number), (), ())


def iota(shape: Shape, axis: int | None = None, start: int = 0) -> Value:
    """Each element's index along ``axis``, or its row-major position, plus ``start``."""
    strides = dense_strides(shape)
    if axis is not None:
        strides = tuple(int(other == axis % len(shape)) for other in range(len(shape)))
    return Value(shared("iota", torch.int64, ()), shape, strides, start)


def require(condition: Value) -> None:
    """Rejects any step on which an element of ``condition`` is false."""
    node = condition.node
    if (
        node.op == "reduce"
        and node.of(Fold).combiner == "and"
        and condition.size == 1
        and not node.shape
    ):
        require(node.args[0])
    elif condition.constant is not True and condition.size:
        keep(over_domain("guard", torch.bool, [condition]).node)


def keep(node: Node) -> None:
    """Runs ``node`` on every step for the errors it may find."""
    _GRAPH.get().checks.append(node)


def over_domain(op: str, dtype: torch.dtype, args: list[Value], detail: Detail = None) -> Value:
    """A node with one element for each distinct element of ``args``, which broadcast."""
    shape = args[0].shape
    if any(arg.shape != shape for arg in args):
        shape = broadcast([arg.shape for arg in args])
        args = [arg.expand(shape) for arg in args]
    if not shape:
        return Value(shared(op, dtype, (), args, detail), (), ())
    if 0 in shape:
        return constant(0, dtype).expand(shape)
    axes = [a for a, size in enumerate(shape) if size != 1 and any(v.strides[a] for v in args)]
    # Following a computed operand keeps the two in one loop.
    ranked = sorted(args, key=lambda arg: not arg.node.args) if len(axes) > 1 else args
    axes = loop_order(shape, axes, [arg.strides for arg in ranked])
    args = [arg.pick(axes) for arg in args]
    return spread(shared(op, dtype, args[0].shape, args, detail), shape, axes)


def spread(node: Node, shape: Shape, axes: Sequence[int]) -> Value:
    """Views ``node`` in ``shape``: its axes land on ``axes``, and it repeats along the others."""
    strides = [0] * len(shape)
    for axis, stride in zip(axes, dense_strides(node.shape), strict=True):
        strides[axis] = stride
    return Value(node, shape, tuple(strides))


def elementwise(
    op: str, *operands: Value | Number, dtype: torch.dtype | None = None, detail: Detail = None
) -> Value:
    """Applies a primitive. Its operands, but for the condition of ``where``, share a dtype."""
    for operand in operands[op == "where" :]:
        if type(operand) is Value:
            common = operand.node.dtype
            break
    args = [arg if type(arg) is Value else constant(cast(Number, arg), common) for arg in operands]
    if dtype is None:
        dtype = torch.bool if op in COMPARISONS else common
    kinds = [arg.node.op for arg in args]
    if "concat" in kinds and (result := _one_by_one(op, args, dtype, detail)) is not None:
        return result
    if "const" in kinds or op in _WITH_RULES:
        simpler = _simplify(op, args, dtype)
        if simpler is not None:
            return simpler.expand(broadcast([arg.shape for arg in args]))
    return over_domain(op, dtype, args, detail)


def _one_by_one(op: str, args: list[Value], dtype: torch.dtype, detail: Detail) -> Value | None:
    """The result as scalars, if it is tiny and an operand is made of them."""
    shape = broadcast([arg.shape for arg in args])
    if not (0 < math.prod(shape) <= TINY and any(arg.is_of_scalars for arg in args)):
        return None
    scalars = []
    for row in zip(*(arg.expand(shape).elements() for arg in args), strict=True):
        # The gradient of an entry is a vector of zeros but for one. Only -0.0 notices their loss.
        terms = [x for x in row if x.constant != 0] if op == "add" else row
        is_term = op == "add" and len(terms) == 1
        scalars.append(terms[0] if is_term else elementwise(op, *row, dtype=dtype, detail=detail))
    return of_scalars(scalars, shape)


# Rounding a double result of one of these to float32 gives the float32 result exactly.
_FOLDS: dict[str, Callable[..., Number]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": operator.abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": operator.eq,
    "ne": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
}


_WITH_RULES = frozenset({"abs", "neg", "eq", "ne"})  # Even where no operand is a constant.


def _simplify(op: str, args: list[Value], dtype: torch.dtype) -> Value | None:
    """An existing value that equals the result exactly, at NaN, infinity and -0.0 too."""
    numbers = [arg.constant for arg in args]
    first, last = numbers[0], numbers[-1]
    if None not in numbers and op in _FOLDS:
        return constant(_FOLDS[op](*numbers), dtype)
    if first is not None and op == "cast" and (dtype.is_floating_point or math.isfinite(first)):
        return constant(first, dtype)
    if first is not None and op == "not" and dtype == torch.bool:
        return constant(not first, dtype)
    if first is not None and op == "where":
        return args[1] if first else args[2]
    if first and last and op == "div" and dtype.is_floating_point:
        return constant(first / last, dtype)
    if (op in ("mul", "div") and last == 1) or (op == "and" and last is True):
        return args[0]
    if (op == "mul" and first == 1) or (op == "and" and first is True):
        return args[1]
    if op in ("add", "sub") and not dtype.is_floating_point and last == 0:
        return args[0]
    if op in ("abs", "neg") and args[0].node.op == "neg" and args[0].node.args[0].is_whole:
        inner = Value(args[0].node.args[0].node, args[0].shape, args[0].strides, args[0].offset)
        return abs(inner) if op == "abs" else inner
    if op in ("eq", "ne") and not args[0].dtype.is_floating_point:
        a, b = args
        if (a.node, a.shape, a.strides, a.offset) == (b.node, b.shape, b.strides, b.offset):
            return constant(op == "eq", dtype)
    return None
