"""Decides which nodes reach memory, and where in one arena each lies."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence

from ppl.compiler.cpu.tiling import CACHE_LINE, Stage
from ppl.compiler.ir.fusion import SOLO, Kernel, needs_computing
from ppl.compiler.ir.graph import Delegation, Node, Piece
from ppl.compiler.ir.layout import lanes_for

# Kernels may read one whole vector, of up to this many lanes, where less is left.
MAX_LANES = 64


def results_of(kernel: Kernel) -> list[Node]:
    """The nodes whose values a kernel produces."""
    first = kernel.nodes[0]
    if first.op == "call":
        return [result.node for result in first.of(Delegation).results]
    nodes = (node for node in kernel.nodes if node.op != "guard")
    return [node.of(Piece).whole if node.op == "place" else node for node in nodes]


class Arena:
    """Byte offsets for the nodes that outlive their kernel. Dead nodes' space is used again.

    ``pinned`` nodes keep their space for good, and ``external`` ones lie elsewhere.
    """

    def __init__(
        self, stages: Sequence[Stage], pinned: Collection[Node], external: Collection[Node]
    ) -> None:
        self.offsets: dict[Node, int] = {}
        self.size = 0
        self._free: dict[int, list[int]] = defaultdict(list)
        last_use: dict[Node, int] = {}
        for position, stage in enumerate(stages):
            for kernel in stage.kernels:
                inside = set(kernel.nodes)
                for node in kernel.nodes:
                    last_use.update((a.node, position) for a in node.args if a.node not in inside)
        dying: dict[int, list[Node]] = defaultdict(list)
        for position, stage in enumerate(stages):
            for node in (node for kernel in stage.kernels for node in results_of(kernel)):
                stored = node in last_use or node in pinned or node.op in SOLO
                if node in external or node in self.offsets or not (stored or node.op == "reduce"):
                    continue
                if node.op == "scatter":
                    base = node.args[-1].node
                    self.offsets[node] = self.offsets[base]
                    dying[position].remove(base)
                else:
                    self.offsets[node] = self._allocate(_padded_bytes(node))
                if node not in pinned:
                    dying[last_use.get(node, position)].append(node)
            for node in dying.pop(position, ()):
                self._free[_padded_bytes(node)].append(self.offsets[node])
        self.size += 8 * MAX_LANES

    def _allocate(self, size: int) -> int:
        if self._free[size]:
            return self._free[size].pop()
        start = self.size + -self.size % min(size, CACHE_LINE)
        self.size = start + size
        return start


def _padded_bytes(node: Node) -> int:
    """A short array takes up a whole vector, so that it is stored without a mask."""
    assert needs_computing(node)
    count = max(math.prod(node.shape), 1)
    if count < MAX_LANES:
        count = lanes_for(count)
    return max(count * node.dtype.itemsize, 8)
