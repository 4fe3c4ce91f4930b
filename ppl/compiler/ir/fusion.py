"""Groups nodes into kernels: loop nests whose values pass between nodes in registers."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ppl.compiler.ir.graph import VIRTUAL, Delegation, Joint, Node, Piece
from ppl.compiler.ir.layout import Shape, dense_strides, loop_order, row_axis

# LLVM's time grows faster than a function's length, so long programs are cut into short ones.
_MAX_KERNEL_NODES = 200
_WORTH_SINKING = 64
_MANY_ROWS = 1024

# Each of these is a kernel by itself.
SOLO = frozenset({"scatter", "scan", "serial", "call", "result", "concat"})
# These have no code: other nodes fill their memory.
FILLED = frozenset({"result", "concat"})


@dataclass(eq=False)
class Kernel:
    """Nodes, in order, that one loop nest over ``domain`` computes."""

    domain: Shape
    nodes: list[Node]

    @property
    def is_solo(self) -> bool:
        return self.nodes[0].op in SOLO

    @property
    def rows(self) -> int:
        """The extent of the axis that tiles would cut."""
        return self.domain[row_axis(self.domain)] if self.domain and not self.is_solo else 0


def needs_computing(node: Node) -> bool:
    return node.op != "input" and node.op not in VIRTUAL


def live_nodes(roots: Iterable[Node]) -> list[Node]:
    """The nodes that ``roots`` need, each after its operands."""
    order: list[Node] = []
    visited: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
            if node.op == "call":
                order += [result.node for result in node.of(Delegation).results]
        elif node.op == "result":
            stack.append((node.args[0].node, False))
        elif node not in visited and needs_computing(node):
            visited.add(node)
            stack.append((node, True))
            stack += [(arg.node, False) for arg in reversed(node.args)]
    return order


def give_scatters_own_bases(nodes: list[Node], pinned: set[Node]) -> None:
    """Copies each base that is needed elsewhere, since a scatter writes into its base."""
    uses = Counter(arg.node for node in nodes for arg in node.args)
    for node in nodes:
        if node.op == "scatter":
            *operands, view = node.args
            base = view.node
            shared = uses[base] > 1 or base in pinned or base.op == "input"
            if shared or bool(base.varies) != bool(node.varies):
                source = base.args if base.op == "copy" else [view]
                copy = Node("copy", base.dtype, base.shape, source, varies=node.varies)
                node.args = (*operands, copy.view())


def place_pieces(nodes: Iterable[Node]) -> None:
    """Has the operands of each ``concat`` stored in its memory by the loops that compute them."""
    for node in (node for node in nodes if node.op == "concat"):
        strides, start, places = dense_strides(node.shape), 0, []
        axis = node.of(Joint).axis
        for part in node.args:
            axes = [a for a, size in enumerate(part.shape) if size != 1]
            axes = loop_order(part.shape, axes, [part.strides, strides])
            piece, walked = Piece(node, tuple(strides[a] for a in axes), start), part.pick(axes)
            places.append(
                Node("place", node.dtype, walked.shape, [walked], piece, None, node.varies)
            )
            start += strides[axis] * (part.shape[axis] if part.shape else 1)
        node.args = tuple(place.view() for place in places)


def reads_in_registers(consumer: Node, producers: set[Node]) -> bool:
    """Whether ``consumer`` needs only the element that ``producers`` have just computed."""
    return all(
        arg.is_whole and arg.node.op != "reduce" and not (consumer.op == "gather" and position == 0)
        for position, arg in enumerate(consumer.args)
        if arg.node in producers
    )


def fuse(nodes: Sequence[Node]) -> list[Kernel]:
    """Orders ``nodes`` into kernels. Operands that are not among them count as computed."""
    rank = {node: position for position, node in enumerate(nodes)}
    consumers: dict[Node, list[Node]] = defaultdict(list)
    waiting: dict[Node, int] = {}
    # Ranks of the nodes that could start now, by domain; None holds the solo ones.
    ready: dict[Shape | None, list[int]] = defaultdict(list)

    def make_ready(node: Node) -> None:
        heapq.heappush(ready[None if node.op in SOLO else node.domain], rank[node])

    for node in nodes:
        operands = {arg.node for arg in node.args if arg.node in rank}
        waiting[node] = len(operands)
        for operand in operands:
            consumers[operand].append(node)
        if not operands:
            make_ready(node)

    kernels: list[Kernel] = []
    while ready:
        domain = _next_domain(ready, kernels[-1].rows if kernels else 0)
        queue, later = ready[domain], []
        members: list[Node] = []
        inside: set[Node] = set()
        while queue and len(members) < (1 if domain is None else _MAX_KERNEL_NODES):
            node = nodes[heapq.heappop(queue)]
            members.append(node)
            inside.add(node)
            for consumer in consumers[node]:
                waiting[consumer] -= 1
                if waiting[consumer]:
                    continue
                fits = consumer.domain == domain and consumer.op not in SOLO
                if fits and reads_in_registers(consumer, inside):
                    make_ready(consumer)
                else:
                    later.append(consumer)
        if not queue:
            del ready[domain]
        for node in later:
            make_ready(node)
        if members[0].op not in FILLED:
            kernels.append(Kernel(members[0].domain, members))
    return _sink(kernels, consumers, rank)


def _next_domain(domains: Iterable[Shape | None], rows: int) -> Shape | None:
    """Small loops go first, so that each large one finds as much ready as it can.

    The exception is another pass over the same rows, which can then share tiles with the last.
    """

    def cost(domain: Shape | None) -> tuple[bool, float]:
        if domain is None:
            return True, 1.5
        continues = rows >= _MANY_ROWS and bool(domain) and domain[row_axis(domain)] == rows
        return not continues, math.prod(domain)

    return min(domains, key=cost)


def _sink(
    kernels: list[Kernel], consumers: dict[Node, list[Node]], rank: dict[Node, int]
) -> list[Kernel]:
    """Moves work that started early into the loop that uses it, to save a store and a load."""
    home = {node: position for position, kernel in enumerate(kernels) for node in kernel.nodes}
    for position in reversed(range(len(kernels))):
        kernel = kernels[position]
        if kernel.is_solo or math.prod(kernel.domain) < _WORTH_SINKING:
            continue
        for node in reversed(kernel.nodes):
            if node.op == "place":
                continue
            first_use = min((home[consumer] for consumer in consumers[node]), default=position)
            target = kernels[first_use]
            if target is kernel or target.is_solo or target.domain != kernel.domain:
                continue
            users = [consumer for consumer in consumers[node] if home[consumer] == first_use]
            if len(target.nodes) < 2 * _MAX_KERNEL_NODES and all(
                reads_in_registers(user, {node}) for user in users
            ):
                home[node] = first_use
                target.nodes.append(node)
        kernel.nodes = [node for node in kernel.nodes if home[node] == position]
    for kernel in kernels:
        kernel.nodes.sort(key=rank.__getitem__)
    return [kernel for kernel in kernels if kernel.nodes]
