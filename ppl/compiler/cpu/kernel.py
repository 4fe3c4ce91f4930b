"""Writes one kernel as a function ``failed = f(table, tile)``.

A kernel finds every address in its table. Kernels that differ only in where their operands
lie, as the turns of an unrolled loop do, therefore have the same text and are compiled once.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ppl.compiler.cpu.driver import Failure
from ppl.compiler.cpu.loops import plan_nest
from ppl.compiler.cpu.serial import ALGORITHMS
from ppl.compiler.cpu.tiling import CACHE_LINE, Stage, folds_rows
from ppl.compiler.ir.arithmetic import identity
from ppl.compiler.ir.fusion import Kernel
from ppl.compiler.ir.graph import RANDOM, Algorithm, Fold, Node, Piece, Placement, Value
from ppl.compiler.ir.layout import Shape, dense_strides, row_axis
from ppl.compiler.llvm import samplers, special  # noqa: F401 (registers routines)
from ppl.compiler.llvm.builder import BOOL, I64, ROUTINES, Function, Module, Reg, Var

_WORTH_INLINING = 256  # Elements.
_WORTH_PREFETCHING = 2**18  # Elements.
_GATHERS_AHEAD = 8  # Rows: fewer than the MAX_LANES words by which the arena is padded.
# Routines that are short enough to write out in a hot loop.
_INLINED = frozenset(
    {
        "exp",
        "log",
        "log1p",
        "log1p_of_fraction",
        "expm1",
        "tanh",
        "random_bits",
        "uniform",
        "normal",
    }
)


class Address(NamedTuple):
    """An entry of a kernel's table: so many elements into a node."""

    node: Node
    offset: int


def write_kernel(
    module: Module,
    kernel: Kernel,
    stage: Stage,
    in_arena: Collection[Node],
    external: Collection[Node],
) -> tuple[str, list[Address]]:
    """Adds a kernel to ``module``, and gives its name and the layout of its table."""
    writer = _Writer(module, kernel, stage, in_arena, external)
    return module.define(writer.function, writer.write()), list(writer.slots)


def _failure(guard: Node) -> Failure:
    return Failure.BY_CHANCE if guard.varies & RANDOM else Failure.FOR_ANY_DRAWS


def _is_number(view: Value) -> bool:
    return view.constant is not None and not math.isnan(view.constant)


class _Writer:
    def __init__(
        self,
        module: Module,
        kernel: Kernel,
        stage: Stage,
        in_arena: Collection[Node],
        external: Collection[Node],
    ) -> None:
        self.kernel, self.in_arena, self.external = kernel, in_arena, external
        self.function = Function(module, [(I64, 1), (I64, 1)])
        self.table, self.tile = self.function.parameters
        self.stage, self.domain, self.is_tiled = (
            stage,
            kernel.domain,
            stage.tiles > 1 and not kernel.is_solo,
        )
        self.order, self.width, self.is_light = plan_nest(kernel, self.is_tiled)
        self.slots: dict[Address, int] = {}
        self.bounds: list[tuple[Reg | int, Reg | int]] = [(0, size) for size in self.domain]
        if self.is_tiled:
            axis = row_axis(self.domain)
            start = self.tile * stage.tile_rows
            stop = self.tile.eq(stage.tiles - 1).where(self.domain[axis], start + stage.tile_rows)
            self.bounds[axis] = start, stop
        self.indices: dict[int, Reg] = {}
        self.values: dict[object, Reg] = {}
        self.accumulators: dict[Node, Var] = {}
        kinds = sorted({_failure(node) for node in kernel.nodes if node.op == "guard"})
        self.failed = {kind: Var(self.function.constant(False, BOOL, self.width)) for kind in kinds}
        # A row shorter than a vector has idle lanes. A longer one ends with a vector that
        # overlaps the one before, whose repeated lanes must not count twice.
        self.present: Reg | None = None
        self.counted: Reg | None = None
        if self.domain and self.domain[-1] < self.width:
            lanes = [lane < self.domain[-1] for lane in range(self.width)]
            self.present = self.counted = self.function.vector(lanes, BOOL)

    def write(self) -> Reg:
        first = self.kernel.nodes[0]
        if first.op == "serial":
            name, sizes, _ = first.of(Algorithm)
            ALGORITHMS[name](
                self._base(first), *(self._base(a.node, a.offset) for a in first.args), *sizes
            )
            return self.function.constant(0)
        self._nest(0)
        failures = self.function.constant(0)
        for kind, failed in self.failed.items():
            failures = failures | failed.value.any().cast(I64) * int(kind)
        return failures

    def _nest(self, depth: int) -> None:
        """Writes everything inside the first ``depth`` loops."""
        starting = [
            node
            for node in self.kernel.nodes
            if node.op in ("reduce", "scan") and self._accumulation_depth(node) == depth
        ]
        for node in starting:
            start = identity(node.of(Fold).combiner, node.dtype)
            self.accumulators[node] = Var(self.function.constant(start, node.dtype, self.width))
        if depth == len(self.order):
            for node in self.kernel.nodes:
                self._compute(node)
        else:
            self._load_invariants(depth)
            for _ in self._passes(self.order[depth]):
                known = self.values.copy()
                self._nest(depth + 1)
                self.values = known
        for node in starting:
            total = self.accumulators.pop(node).value
            if node.op == "reduce":
                self._store_total(node, total, depth)

    def _passes(self, axis: int) -> Iterator[None]:
        """Yields at each place where the body of the loop over ``axis`` belongs."""
        start, stop = self.bounds[axis]
        step = self.width if axis == len(self.domain) - 1 else 1
        variables = [*self.failed.values(), *self.accumulators.values()]
        remainder, counted = self.domain[axis] % step, self.counted
        # A light body is written twice, to keep the mask out of the loop.
        is_peeled = remainder and self.is_light and isinstance(stop, int)
        end = stop - remainder if is_peeled else stop
        with self.function.count(start, end, *variables, step=step) as index:
            self.indices[axis] = index
            if remainder and not is_peeled:
                self.indices[axis] = index.min(stop - step)
                self.counted = self.function.vector(range(step)) >= index - self.indices[axis]
            yield
        if is_peeled:
            self.indices[axis] = self.function.constant(self.domain[axis] - step)
            lanes = [lane >= step - remainder for lane in range(step)]
            self.counted = self.function.vector(lanes, BOOL)
            yield
        self.counted = counted
        del self.indices[axis]

    def _accumulation_depth(self, node: Node) -> int:
        """How many loops enclose the part of a fold that stays in a register."""
        if node.op == "scan":
            return len(self.domain) - 1
        depth = len(self.order)
        while depth and self.order[depth - 1] in node.of(Fold).axes:
            depth -= 1
        return depth

    def _load_invariants(self, depth: int) -> None:
        """Loads, outside the remaining loops, whatever does not change within them."""
        inside = set(self.kernel.nodes)
        for node in self.kernel.nodes:
            for arg in self._operands(node):
                if arg.node not in inside and not any(arg.strides[a] for a in self.order[depth:]):
                    self._read(arg)
            if depth == 0:
                for arg in node.args:
                    if arg.node not in inside and arg.node.op != "const":
                        self._base(arg.node, arg.offset)
                if node.op == "place":
                    self._base(node.of(Piece).whole, node.of(Piece).offset)
                elif node in self.in_arena or node in self.external:
                    self._base(node, node.of(Placement).offset if node.op == "scatter" else 0)

    def _operands(self, node: Node) -> tuple[Value, ...]:
        """The arguments that are read at the current element."""
        if node.op == "gather":
            return node.args[1:]
        return node.args[:2] if node.op == "scatter" else node.args

    def _base(self, node: Node, offset: int = 0) -> Reg:
        address = Address(node, offset)
        if address not in self.values:
            slot = self.slots.setdefault(address, len(self.slots))
            self.values[address] = self.function.load(self.table, slot)
        return self.values[address]

    def _position(self, strides: Shape) -> Reg:
        """The offset of the current element, or of the first lane's."""
        position = self.function.constant(0)
        for axis, index in self.indices.items():
            if strides[axis]:
                position = position + index * strides[axis]
        return position

    def _read(self, view: Value) -> Reg:
        node = view.node
        if node in self.values:
            return self.values[node]
        if view.constant is not None:
            return self.function.constant(view.constant, node.dtype)
        key = (node, view.strides, view.offset)
        if key not in self.values:
            self.values[key] = self._load(view, self._position(view.strides))
            if self.is_tiled:  # Lets the next tile arrive while this one is worked on.
                ahead = view.strides[row_axis(self.domain)] * self.stage.tile_rows
                self._prefetch(view, self._position(view.strides) + ahead)
        return self.values[key]

    def _prefetch(self, view: Value, position: Reg) -> None:
        """Starts loading the vector at ``position``, if it is part of a large array."""
        if math.prod(view.node.shape) >= _WORTH_PREFETCHING and view.strides[-1] == 1:
            base, line = self._base(view.node, view.offset), CACHE_LINE // view.dtype.itemsize
            for lane in range(0, min(self.width, self.domain[-1]), line):
                self.function.prefetch(base, position + lane, view.dtype)

    def _gather(self, source: Value, offsets: Value) -> Reg:
        position = self._position(source.strides)
        if offsets.strides == (1, 0) and offsets.node in self.in_arena:
            row = self.indices[0] + _GATHERS_AHEAD
            later = self.function.load(self._base(offsets.node, offsets.offset), row)
            self._prefetch(source, position + later)
        return self._load(source, position + self._read(offsets))

    def _load(self, view: Value, position: Reg) -> Reg:
        """Reads at ``position``, which is a scalar for the first lane or a vector."""
        node, width, base = view.node, self.width, self._base(view.node, view.offset)
        step = view.strides[-1] if width > 1 else 0
        if step == -1 and position.width == 1 and self.present is None and node.op != "iota":
            flipped = self.function.load(base, position - (width - 1), node.dtype, width)
            return flipped.shuffle(range(width)[::-1])
        if step not in (0, 1) or position.width > 1 or (step and node.op == "iota"):
            position = position + self.function.vector([lane * step for lane in range(width)])
        elif not step:
            width = 1
        if node.op == "iota":
            return base + position
        reads_past = position.width == 1 and node in self.in_arena
        return self.function.load(
            base, position, node.dtype, width, None if reads_past else self.present
        )

    def _compute(self, node: Node) -> None:
        function, op = self.function, node.op
        args = [self._read(arg) for arg in self._operands(node)]
        if op == "guard":
            bad = ~args[0] if self.present is None else ~args[0] & self.present
            failed = self.failed[_failure(node)]
            failed.value = failed.value | bad
            return
        if op == "scatter":
            self._scatter(node, *args)
            return
        if op == "place":
            self._place(node.of(Piece), args[0])
            return
        if op in ("reduce", "scan"):
            combiner, accumulator = node.of(Fold).combiner, self.accumulators[node]
            if self.counted is not None and len(self.domain) - 1 in node.of(Fold).axes:
                args[0] = self.counted.where(args[0], identity(combiner, node.dtype))
            accumulator.value = value = accumulator.value.map(combiner, args[0])
            if op == "reduce":
                return
        elif op == "gather":
            value = self._gather(*node.args)
        elif op in ("copy", "cast"):
            value = args[0].cast(node.dtype)
        elif op in ("max", "min") and _is_number(node.args[1]):
            # One instruction, where a bound that might be NaN takes three.
            value = (args[1] > args[0] if op == "max" else args[1] < args[0]).where(*args[::-1])
        elif op in ROUTINES:
            value = self._run(node, [arg.splat(self.width) for arg in args])
        else:
            value = args[0].apply(op, *args)
        self.values[node] = value
        if node in self.in_arena or node in self.external:
            position = self._position(dense_strides(node.shape))
            function.store(value.splat(self.width), self._base(node), position, self._mask(node))

    def _run(self, node: Node, args: list[Reg]) -> Reg:
        if self.present is not None and node.op not in _INLINED:
            # Stray numbers in idle lanes could send a routine down a slow path.
            args = [self.present.where(arg, 1) for arg in args]
        options: list[object] = [node.dtype] if node.op in ("uniform", "normal") else []
        options += [] if node.detail is None else [node.detail]
        self.function.inline = node.op in _INLINED and math.prod(self.domain) >= _WORTH_INLINING
        return self.function.run(node.op, args, *options)

    def _mask(self, node: Node) -> Reg | None:
        """A single short row in the arena is padded, so it needs no mask."""
        return None if len(node.shape) == 1 and node in self.in_arena else self.present

    def _place(self, piece: Piece, value: Reg) -> None:
        base, position = self._base(piece.whole, piece.offset), self._position(piece.strides)
        if self.width == 1 or (piece.strides[-1] == 1 and self.present is None):
            self.function.store(value.splat(self.width), base, position)
            return
        for lane in range(min(self.width, self.domain[-1])):
            self.function.store(value.lane(lane), base, position + lane * piece.strides[-1])

    def _scatter(self, node: Node, value: Reg, offset: Reg) -> None:
        base = self._base(node, node.of(Placement).offset)
        position = self._position(node.of(Placement).strides) + offset
        value = value.splat(self.width)
        if node.of(Placement).accumulate:
            old = self.function.load(base, position, node.dtype, self.width)
            value = old + value if self.counted is None else self.counted.where(old + value, old)
        self.function.store(value, base, position, self.present)

    def _store_total(self, node: Node, total: Reg, depth: int) -> None:
        """Adds a register's fold to the result, over whichever outer loops are folded too."""
        combiner, folded = node.of(Fold)
        kept = [axis for axis in range(len(self.domain)) if axis not in folded]
        strides = dict(zip(kept, dense_strides([self.domain[a] for a in kept]), strict=True))
        position = self._position(tuple(strides.get(axis, 0) for axis in range(len(self.domain))))
        if self.is_tiled and folds_rows(node):
            position = position + self.tile * math.prod(node.shape[1:])
        by_lane = len(self.domain) - 1 in kept
        total = total if by_lane else total.fold(combiner)
        outer = [axis for axis in folded if axis in self.order[:depth]]
        if outer:
            old = self.function.load(self._base(node), position, node.dtype, total.width)
            is_first = self.function.constant(True, BOOL)
            for axis in outer:
                is_first = is_first & self.indices[axis].eq(self.bounds[axis][0])
            total = is_first.where(total, old.map(combiner, total))
            if by_lane and self.counted is not None:
                total = self.counted.where(total, old)
        self.function.store(
            total, self._base(node), position, self._mask(node) if by_lane else None
        )
