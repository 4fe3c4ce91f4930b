"""Turns the like nodes of an unrolled loop into single nodes with one more axis.

Two nodes are *like* if they do the same to like operands, and like nodes use them. Neither can then
depend on the other, as both lie equally deep in the graph. The turns of a true recurrence lie at
different depths, and stay as they are.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

from ppl.compiler.ir.fusion import SOLO
from ppl.compiler.ir.graph import Fold, Node, Value
from ppl.compiler.ir.primitives import concat

SMALLEST_PACK = 12
_LARGEST_MEMBER = 2048  # Elements. A larger loop has nothing to gain.
_UNPACKED = SOLO | {"matmul"}


def pack(nodes: Sequence[Node], results: set[Node]) -> Callable[[Value], Value]:
    """Packs ``nodes`` other than ``results``, and returns what a view of any has become."""
    homes: dict[Node, tuple[Node, int]] = {}

    def moved(view: Value) -> Value:
        if view.node not in homes:
            return view
        home, start = homes[view.node]
        return Value(home, view.shape, view.strides, view.offset + start)

    inputs: dict[Node, int] = {}
    for group in _like_nodes(nodes, results):
        rows = [(node, [moved(arg) for arg in node.args]) for node in group]
        # In the order of their operands, the members read those straight through.
        for arg in (arg for _, args in rows for arg in args if arg.node.op == "input"):
            inputs.setdefault(arg.node, len(inputs))
        rows.sort(key=lambda row: _order(row[1], inputs))
        first, count = group[0], len(group)
        operands = [_stacked(views) for views in zip(*(args for _, args in rows), strict=True)]
        detail = first.detail
        if isinstance(detail, Fold):
            detail = Fold(detail.combiner, tuple(axis + 1 for axis in detail.axes))
        shape, domain = (count, *first.shape), (count, *first.domain)
        packed = Node(first.op, first.dtype, shape, operands, detail, domain)
        homes.update((row[0], (packed, i * math.prod(first.shape))) for i, row in enumerate(rows))
    for node in nodes if homes else ():
        if node not in homes:
            node.args = tuple(map(moved, node.args))
            if node.op == "scatter":
                node.args = (*node.args[:2], node.args[2].dense())
    return moved


def _order(args: list[Value], inputs: dict[Node, int]) -> list[tuple[int, int]]:
    computed = [(0, arg.offset) for arg in args if arg.node not in inputs]
    return computed + [(inputs[arg.node], arg.offset) for arg in args if arg.node in inputs]


def _like_nodes(nodes: Sequence[Node], results: set[Node]) -> list[list[Node]]:
    """The groups that are worth packing, each after those that it reads."""
    numbers: dict[object, int] = {}
    kinds: dict[Node, int] = {}

    def kind_of(node: Node) -> Hashable:
        if node.op == "const" or (node.op == "input" and math.prod(node.shape) <= _LARGEST_MEMBER):
            return node.dtype, node.shape, node.varies
        return kinds.get(node, node)

    for node in nodes:
        if not (
            node.op in _UNPACKED or node in results or math.prod(node.domain) > _LARGEST_MEMBER
        ):
            operands = [(kind_of(arg.node), arg.strides) for arg in node.args]
            key = node.op, node.dtype, node.domain, node.detail, *operands
            kinds[node] = numbers.setdefault(key, len(numbers))
    sizes = Counter(kinds.values())
    uses: dict[Node, set[tuple[int, int]]] = defaultdict(set)
    groups: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in reversed(nodes):
        if sizes[kinds.get(node, -1)] >= SMALLEST_PACK:
            role = numbers.setdefault((kinds[node], frozenset(uses[node])), len(numbers))
            groups[kinds[node], role].append(node)
            for position, arg in enumerate(node.args):
                uses[arg.node].add((role, position))
    return [group[::-1] for _, group in sorted(groups.items()) if len(group) >= SMALLEST_PACK]


def runs(views: Sequence[Value]) -> list[Value]:
    """Joins neighbours that lie evenly spaced in one node, along a new first axis."""
    found: list[tuple[Value, int, int]] = []  # The first view, the count and the spacing.
    for view in views:
        first, count, step = found[-1] if found else (view, 0, 0)
        step = view.offset - first.offset if count == 1 else step
        is_alike = count and view.node is first.node and view.strides == first.strides
        if is_alike and view.offset == first.offset + count * step:
            found[-1] = first, count + 1, step
        else:
            found.append((view, 1, 0))
    return [Value(x.node, (n, *x.shape), (step, *x.strides), x.offset) for x, n, step in found]


def _stacked(views: Sequence[Value]) -> Value:
    """The views along a new first axis. Where they repeat an element, so does the result."""
    axes = [axis for axis, stride in enumerate(views[0].strides) if stride]
    whole = concat(runs([view.pick(axes) for view in views]), 0)
    strides = dict(zip([-1, *axes], whole.strides, strict=True))
    shape = (len(views), *views[0].shape)
    spread = tuple(strides.get(axis - 1, 0) for axis in range(len(shape)))
    return Value(whole.node, shape, spread, whole.offset)
