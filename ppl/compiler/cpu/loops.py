"""Chooses the shape of a kernel's loop nest."""

import math
from typing import NamedTuple

from ppl.compiler.cpu.memory import MAX_LANES
from ppl.compiler.cpu.tiling import TILE_LANES, WORTH_TILING
from ppl.compiler.ir.fusion import Kernel
from ppl.compiler.ir.graph import Fold, Placement
from ppl.compiler.ir.layout import lanes_for, row_axis
from ppl.compiler.llvm.builder import ROUTINES
from ppl.compiler.llvm.engine import vector_bytes

_FEW_NODES = 6


class Nest(NamedTuple):
    """The axes that have a loop, outermost first. A pass covers ``width`` of the last axis."""

    order: list[int]
    width: int
    is_light: bool = False  # The body is so short that loads and sums set the pace.


def plan_nest(kernel: Kernel, is_tiled: bool) -> Nest:
    domain, first = kernel.domain, kernel.nodes[0]
    order, last = list(range(len(domain))), len(domain) - 1
    if not domain or first.op == "scan":
        return Nest(order, 1)
    if first.op == "scatter" and (
        first.of(Placement).strides[-1] != 1 or first.args[1].strides[-1]
    ):
        return Nest(order, 1)  # Two lanes might hit one address.
    floats = [node.dtype.itemsize for node in kernel.nodes if node.dtype.is_floating_point]
    native = min(vector_bytes() // min(floats, default=4), 16)
    is_light = len(kernel.nodes) <= _FEW_NODES and all(n.op not in ROUTINES for n in kernel.nodes)
    cuts_last = is_tiled and row_axis(domain) == last
    whole_row = lanes_for(domain[-1])
    # A whole row in registers lets sums over rows stay there too.
    if whole_row <= (min(8 * native, MAX_LANES) if is_light else native) and not cuts_last:
        return Nest(order[:-1], whole_row, is_light)
    folds = [node.of(Fold).axes for node in kernel.nodes if node.op == "reduce"]
    if not (is_light and folds):
        return Nest(order, native, is_light)
    # Several registers hide the latency of a running sum.
    width = min(4 * native, TILE_LANES if cuts_last else MAX_LANES)
    sums_columns = all(last - 1 in fold and last not in fold for fold in folds)
    is_cached = math.prod(domain[-2:]) <= WORTH_TILING
    if sums_columns and (is_cached or (is_tiled and row_axis(domain) == last - 1)):
        order[-2:] = last, last - 1  # Down one strip of columns at a time.
    return Nest(order, width, is_light)
