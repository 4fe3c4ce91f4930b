"""Regroups the long sums that a loop leaves, such as its loss and the gradients of its weights."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from ppl.compiler.ir.graph import Node, Value
from ppl.compiler.ir.packing import SMALLEST_PACK, runs
from ppl.compiler.ir.primitives import concat, matmul, reduce

_FEWEST_PRODUCTS = 4


def regroup_sums(nodes: Sequence[Node], inspected: set[Node]) -> None:
    """Makes one reduction of terms that lie in one node, and one product of a sum of products."""
    uses = Counter(arg.node for node in nodes for arg in node.args)
    uses.update(inspected)
    inner: set[Node] = set()
    for root in reversed(nodes):
        if root.op != "add" or root in inner:
            continue
        terms, pending = [], list(root.args)
        while pending:
            view = pending.pop()
            if view.node.op == "add" and uses[view.node] == 1 and view.is_whole:
                inner.add(view.node)
                pending += view.node.args
            else:
                terms.append(view)
        if len(terms) >= _FEWEST_PRODUCTS and len(fewer := _regrouped(terms, uses)) < len(terms):
            # What varies least comes first, so that it can be added up once a run.
            fewer.reverse()
            first, *others = sorted(fewer, key=lambda term: term.node.varies)
            total = sum(others, first)
            root.become(Node("copy", root.dtype, root.shape, [total]))


def _regrouped(terms: list[Value], uses: Counter[Node]) -> list[Value]:
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for term in terms:
        node = term.node
        is_product = node.op == "matmul" and uses[node] == 1 and len(node.shape) == 2
        groups[
            (node.shape if is_product else node), term.strides, is_product and term.offset
        ].append(term)
    fewer: list[Value] = []
    for group in groups.values():
        first = group[0]
        if first.node is not group[-1].node and len(group) >= _FEWEST_PRODUCTS:
            left = concat([term.node.args[0].pick([1, 0]) for term in group], 0).pick([1, 0])
            product = matmul(left, concat([term.node.args[1] for term in group], 0))
            fewer.append(Value(product.dense().node, first.shape, first.strides, first.offset))
        elif first.node is group[-1].node and len(group) >= SMALLEST_PACK:
            ordered = sorted(group, key=lambda term: term.offset)
            fewer += [reduce("add", run, [0]) for run in runs(ordered)]
        else:
            fewer += group
    return fewer
