"""Runs consecutive large kernels tile by tile.

All kernels of a stage finish one block of rows before any starts the next, so ``X @ b``, a
likelihood and ``X.T @ g`` read ``X`` from memory once. Tiles are also the unit of work for
threads. A sum over rows is kept for each tile and added up afterwards in double, so its
value does not depend on the number of threads.
"""

import math
from dataclasses import dataclass

import torch

from ppl.compiler.ir.fusion import Kernel
from ppl.compiler.ir.graph import Algorithm, Fold, Node, Value
from ppl.compiler.ir.layout import dense_strides, row_axis

CACHE_LINE = 64  # Bytes.
WORTH_TILING = 2**15  # Elements.
_TILE_ELEMENTS = 2**13
TILE_LANES = 16  # Tiles have a multiple of this many rows, so that each holds whole vectors.
_WORTH_THREADS = 2**18  # Elements times nodes.


@dataclass
class Stage:
    """Kernels that run once for each of ``tiles`` blocks of ``tile_rows`` rows.

    The last tile takes the remainder too. With one tile, the kernels are simply run whole.
    """

    kernels: list[Kernel]
    tiles: int = 1
    tile_rows: int = 0

    @property
    def is_parallel(self) -> bool:
        work = sum(math.prod(kernel.domain) * len(kernel.nodes) for kernel in self.kernels)
        return work >= _WORTH_THREADS or self.kernels[0].is_solo


def tile(kernels: list[Kernel]) -> list[Stage]:
    """Groups kernels, in order, into stages."""
    stages: list[Stage] = []
    group: list[Kernel] = []
    makers: dict[Node, Kernel] = {}
    for kernel in kernels:
        if group and not (kernel.rows == group[0].rows and _follows_by_rows(kernel, makers)):
            stages += _stages(group)
            group, makers = [], {}
        first = kernel.nodes[0]
        if first.op == "serial":
            stages.append(Stage([kernel], first.of(Algorithm).parts))
        elif kernel.rows < 2 * TILE_LANES:
            stages.append(Stage([kernel]))
        else:
            group.append(kernel)
            makers.update(dict.fromkeys(kernel.nodes, kernel))
    return stages + _stages(group)


def folds_rows(node: Node) -> bool:
    """Whether ``node`` reduces over the axis that tiles cut."""
    return node.op == "reduce" and row_axis(node.domain) in node.of(Fold).axes


def _follows_by_rows(kernel: Kernel, makers: dict[Node, Kernel]) -> bool:
    """Whether row i of ``kernel`` needs only row i of what ``makers`` compute."""
    axis = row_axis(kernel.domain)
    for node in kernel.nodes:
        for position, arg in enumerate(node.args):
            if arg.node.op == "concat" and any(x.node in makers for x in arg.node.args):
                return False
            if arg.node in makers:
                if folds_rows(arg.node) or (node.op == "gather" and position == 0):
                    return False
                if not _is_row_aligned(arg, axis):
                    return False
    return True


def _is_row_aligned(view: Value, axis: int) -> bool:
    producer = view.node
    rows = row_axis(producer.domain)
    if producer.op == "reduce":
        rows -= sum(folded < rows for folded in producer.of(Fold).axes)
    stride = dense_strides(producer.shape)[rows]
    period = stride * producer.shape[rows]
    within = view.offset % period + sum(
        (size - 1) * (step % period)
        for other, (size, step) in enumerate(zip(view.shape, view.strides, strict=True))
        if other != axis
    )
    return view.strides[axis] == stride and within < stride


def _stages(group: list[Kernel]) -> list[Stage]:
    largest = max((math.prod(kernel.domain) for kernel in group), default=0)
    if largest < WORTH_TILING:
        return [Stage([kernel]) for kernel in group]
    rows = group[0].rows
    fitting = min(_TILE_ELEMENTS * rows // largest, rows // 2)
    tile_rows = max(fitting - fitting % TILE_LANES, TILE_LANES)
    stage = Stage(group, rows // tile_rows, tile_rows)
    totals: list[Kernel] = []
    for kernel in group:
        for position, node in enumerate(kernel.nodes):
            if folds_rows(node):
                # A gap keeps threads from updating their sums in one cache line.
                line = CACHE_LINE // node.dtype.itemsize
                room = [(math.prod(node.shape) // line + 2) * line]
                shape = (stage.tiles, *(room if node.shape else []))
                partial = Node("reduce", node.dtype, shape, node.args, node.detail, node.domain)
                kernel.nodes[position] = partial
                totals += _combine(partial, node)
    return [stage, *(Stage([kernel]) for kernel in totals)]


def _combine(partial: Node, node: Node) -> list[Kernel]:
    """Redefines ``node`` as the fold of the tiles' results."""
    wide = torch.float64 if node.dtype == torch.float32 else node.dtype
    shape = (partial.shape[0], *node.shape)
    strides = (math.prod(partial.shape[1:]), *dense_strides(node.shape))
    widened = Node("cast", wide, shape, [Value(partial, shape, strides)])
    total = Node(
        "reduce",
        wide,
        node.shape,
        [widened.view()],
        Fold(node.of(Fold).combiner, (0,)),
        shape,
    )
    node.become(Node("cast", node.dtype, node.shape, [total.view()]))
    return [Kernel(shape, [widened, total]), Kernel(node.shape, [node])]
