"""The passes that take a graph to a schedule of loops, in their order."""

from typing import NamedTuple

from ppl.compiler.cpu.products import choose_products
from ppl.compiler.cpu.tiling import Stage, tile
from ppl.compiler.cpu.transposes import order_operands
from ppl.compiler.ir import verifier
from ppl.compiler.ir.fusion import fuse, give_scatters_own_bases, place_pieces
from ppl.compiler.ir.graph import Node
from ppl.compiler.ir.packing import pack
from ppl.compiler.ir.sums import regroup_sums
from ppl.compiler.lower import Lowered

_LONG_GRAPH = 1200  # Nodes. A shorter one has no loop worth looking for.


class LoopPlan(NamedTuple):
    """The stages that run once, those that run each step, and the nodes that must stay put."""

    once: list[Stage]
    body: list[Stage]
    pinned: set[Node]


def make_schedule(lowered: Lowered, hoist: bool) -> LoopPlan:
    """Plans the loops of ``lowered``, whose nodes the passes rewrite in place."""
    nodes = lowered.live()
    with lowered.graph.building():
        if len(nodes) >= _LONG_GRAPH:
            lowered.graph.nodes.clear()  # A node that has been rewritten must not be found again.
            lowered.move(pack(nodes, set(lowered.results)))
            regroup_sums(lowered.live(), set(lowered.inspected))
            nodes = lowered.live()
        choose_products(nodes)
    nodes = lowered.live() if any(node.op in ("serial", "result") for node in nodes) else nodes
    if order_operands(nodes, set(lowered.results), hoist):
        nodes = lowered.live()
    give_scatters_own_bases(nodes, set(lowered.inspected))
    place_pieces(nodes)
    nodes = lowered.live()
    verifier.check_graph(nodes)
    once, body = _split(nodes, set(lowered.results), hoist)
    kernels = fuse(once), fuse(body)
    verifier.check_kernels([*kernels[0], *kernels[1]], nodes)
    each_step = set(body)
    carried = {arg.node for node in body for arg in node.args if arg.node not in each_step}
    return LoopPlan(tile(kernels[0]), tile(kernels[1]), carried.union(lowered.inspected))


def _split(nodes: list[Node], results: set[Node], hoist: bool) -> tuple[list[Node], list[Node]]:
    """The nodes that depend on data alone, if those are hoisted, and all the others."""
    once: list[Node] = []
    body: list[Node] = []
    for node in nodes:
        (body if node.varies or node in results or not hoist else once).append(node)
    return once, body
