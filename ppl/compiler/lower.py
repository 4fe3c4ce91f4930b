"""Turns a tape into a graph of primitives, replacing mutation by new values."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.compiler.errors import CompileError, changing_read
from ppl.compiler.ir.arithmetic import NATIVE_DTYPES
from ppl.compiler.ir.fusion import live_nodes
from ppl.compiler.ir.graph import (
    RANDOM,
    STATE,
    VIRTUAL,
    Delegation,
    Graph,
    Node,
    Value,
    constant,
    elementwise,
    iota,
    keep,
    require,
)
from ppl.compiler.ir.layout import Layout, Shape, dense_strides
from ppl.compiler.ir.primitives import scatter
from ppl.compiler.ir.tape import Operation, Ref, Tape, collect, from_bytes, substitute
from ppl.compiler.rules import CONTEXT, find_rule
from ppl.compiler.torch_internals import traits, written_arguments

KEY = "key"  # The source of the input that keys each step's random numbers.


class Output(NamedTuple):
    """A returned tensor: the node that fills it, and its shape and strides."""

    node: Node
    layout: Layout


@dataclass
class Lowered:
    """A recorded call as a graph: all that a back end is given."""

    graph: Graph = field(default_factory=Graph)
    inputs: dict[Hashable, Node] = field(default_factory=dict)
    constants: dict[Node, Tensor] = field(default_factory=dict)
    # The new contents of each input that the call writes to.
    updates: dict[Hashable, Node] = field(default_factory=dict)
    outputs: list[Output] = field(default_factory=list)
    # By position on the tape: the results of random operators, and reads that depend on them.
    draws: dict[int, list[Value]] = field(default_factory=dict)
    random_reads: set[int] = field(default_factory=set)
    # Floats that Python read, each with the constant that it must go on equalling.
    float_reads: list[tuple[Value, Tensor]] = field(default_factory=list)

    @property
    def results(self) -> list[Node]:
        """The nodes that each step writes out."""
        nodes = [*self.updates.values(), *(output.node for output in self.outputs)]
        return [node for node in nodes if 0 not in node.shape]

    @property
    def inspected(self) -> list[Node]:
        """The nodes that Python may look at after a step."""
        views = [draw for draws in self.draws.values() for draw in draws]
        return [view.node for view in views + [read for read, _ in self.float_reads]]

    def move(self, moved: Callable[[Value], Value]) -> None:
        """Follows a pass that has put nodes elsewhere."""
        self.graph.checks = [moved(node.view()).node for node in self.graph.checks]
        self.draws = {at: list(map(moved, views)) for at, views in self.draws.items()}
        self.float_reads = [(moved(view), seen) for view, seen in self.float_reads]

    def live(self) -> list[Node]:
        """The nodes that have to be computed, each after its operands."""
        return live_nodes([*self.graph.checks, *self.inspected, *self.results])


def lower(tape: Tape, feeds: frozenset[Hashable] = frozenset()) -> Lowered:
    """Lowers a tape. ``feeds`` names the inputs that are given anew for each step."""
    for device in {storage.device.type for storage in tape.storages} - {"cpu"}:
        raise CompileError(f"it has tensors on {device}, and native code runs only on the CPU")
    lowered = Lowered()
    with lowered.graph.building():
        lowering = _Lowering(tape, feeds, lowered)
        token = CONTEXT.set(lowering)
        try:
            for position, entry in enumerate(tape.entries):
                lowering.add(position, entry)
        finally:
            CONTEXT.reset(token)
        lowering.finish()
    return lowered


def _filling(value: Value) -> Node:
    """A node of its own that writes ``value`` out, row-major."""
    source = value.squeeze()
    return Node("copy", value.dtype, source.shape, [source])


def _is_chained(entry: Operation) -> bool:
    """Whether a turn of a ``_foreach_`` operator may see what an earlier turn has written."""
    assert entry.op is not None
    uses = Counter(collect(entry.args, Ref))
    return traits(entry.op).is_foreach and any(uses[ref] > 1 for ref in entry.written)


class _Lowering:
    """Tracks what each storage holds, as a value whose row-major order is the memory's."""

    result: Ref
    entry: Operation
    recorded: Any
    is_in_place: bool

    def __init__(self, tape: Tape, feeds: frozenset[Hashable], lowered: Lowered) -> None:
        self.tape, self.lowered = tape, lowered
        self.contents: dict[int, Value] = {}
        self.views: dict[int, tuple[Layout, Value]] = {}  # The last write, to skip restriding it.
        self.random_words = 0
        for index, storage in enumerate(tape.storages):
            if storage.data is not None:
                self.contents[index] = self._constant(from_bytes(storage.data, storage.dtype))
            elif storage.source is not None:
                is_float = isinstance(storage.source, tuple) and storage.source[0] == "float"
                varies = storage.written or storage.trainable or is_float or storage.source in feeds
                node = Node("input", storage.dtype, (storage.size,), varies=STATE * varies)
                self.lowered.inputs[storage.source] = node
                self.contents[index] = node.view()

    def random_bits(self, shape: Shape) -> Value:
        if KEY not in self.lowered.inputs:
            self.lowered.inputs[KEY] = Node("input", torch.int64, (1,), varies=RANDOM)
        counters = iota(shape, start=self.random_words)
        self.random_words += counters.size
        return elementwise("random_bits", self.lowered.inputs[KEY].view(()), counters)

    def add(self, position: int, entry: Operation) -> None:
        if entry.op is None:
            (ref,) = entry.args
            seen = from_bytes(entry.result, ref.dtype)
            self._guard(position, entry.line, self._read(ref), seen)
            return
        if (
            type(entry.result) is Ref
            and not (entry.written or entry.kwargs)
            and self._add_plain(entry)
        ):
            return
        is_random, self.entry = traits(entry.op).is_random, entry
        made = [ref for ref in collect(entry.result, Ref) if ref not in entry.written]
        targets = [*entry.written, *made]
        if len(entry.written) > 1 and _is_chained(entry):
            raise CompileError(f"{entry.op} writes to a tensor that it is given twice")
        values = self._by_rule(entry, targets)
        if values is None:
            values = self._by_torch(position, entry, targets, is_random)
        elif isinstance(entry.result, bool):
            self._guard(position, entry.line, values.pop(), torch.tensor(entry.result))
        for ref, value in zip(targets, values, strict=True):
            self._write(ref, value.cast(ref.dtype).expand(ref.layout.shape))
        if is_random:
            self.lowered.draws[position] = [
                self._read(ref).in_memory() for ref in collect(entry.result, Ref)
            ]

    def _add_plain(self, entry: Operation) -> bool:
        """A short cut for arithmetic on a few tensors, which is nearly all of a long tape."""
        assert entry.op is not None
        ref, rule = entry.result, find_rule(entry.op)
        shape = ref.layout.shape
        if rule is None or len(shape) > 1 or 0 in shape or not traits(entry.op).is_pointwise:
            return False
        args = [self._read(arg) if type(arg) is Ref else arg for arg in entry.args]
        for arg in (ref, *args):
            if type(arg) is list or (type(arg) in (Ref, Value) and arg.dtype not in NATIVE_DTYPES):
                return False
        self.result, self.is_in_place = ref, False
        try:
            value = rule(*args)
        except TypeError:
            return False
        if value is not NotImplemented:
            self.contents[ref.storage] = value = value.cast(ref.dtype).expand(shape)
            self.views[ref.storage] = ref.layout, value
        return value is not NotImplemented

    def finish(self) -> None:
        for index, storage in enumerate(self.tape.storages):
            if storage.written and storage.size:
                self.lowered.updates[storage.source] = _filling(self.contents[index])
        for ref in collect(self.tape.outputs, Ref):
            shape, strides, _ = ref.layout
            order = ref.layout.memory_order()
            if order is None:
                order, strides = list(range(len(shape))), dense_strides(shape)
            node = _filling(self._read(ref).pick(order))
            self.lowered.outputs.append(Output(node, Layout(shape, strides, 0)))

    def _constant(self, flat: Tensor, inline: bool = True) -> Value:
        if inline and flat.dtype in NATIVE_DTYPES and len(flat) == 1:
            return constant(flat.item(), flat.dtype).expand((1,))
        node = Node("input", flat.dtype, (len(flat),))
        self.lowered.constants[node] = flat
        return node.view()

    def _read(self, ref: Ref) -> Value:
        layout, value = self.views.get(ref.storage, (None, None))
        if value is not None and layout == ref.layout:
            return value
        return self._content(ref).restride(ref.layout)

    def _content(self, ref: Ref) -> Value:
        content = self.contents.get(ref.storage)
        if content is None:
            return constant(0, ref.dtype).expand((self.tape.storages[ref.storage].size,))
        return content

    def _write(self, ref: Ref, value: Value) -> None:
        order = ref.layout.memory_order()
        # An out= argument may have grown, hence not just equality.
        if order is not None and value.size >= self._content(ref).size:
            self.contents[ref.storage] = value.pick(order)
        else:
            self.contents[ref.storage] = scatter(self._content(ref), ref.layout, value)
        self.views[ref.storage] = ref.layout, value

    def _by_rule(self, entry: Operation, targets: list[Ref]) -> list[Value] | None:
        assert entry.op is not None
        if (
            targets
            and all(0 in ref.layout.shape for ref in targets)
            and not entry.has_dynamic_shape
        ):
            return [constant(0, ref.dtype) for ref in targets]
        rule = find_rule(entry.op)
        used = collect([entry.args, entry.kwargs, targets], Ref)
        if rule is None or any(ref.dtype not in NATIVE_DTYPES for ref in used):
            return None
        outs = written_arguments(entry.op, entry.args, entry.kwargs)
        kwargs = {name: arg for name, arg in entry.kwargs.items() if arg is None or arg not in outs}
        args, kwargs = substitute([entry.args, kwargs], Ref, self._read)
        if not traits(entry.op).is_foreach:
            calls = [(args, targets[:1])]
        elif any(isinstance(arg, Value) and arg.ndim for arg in args):
            return None
        else:
            calls = [
                ([arg[i] if isinstance(arg, list) else arg for arg in args], [ref])
                for i, ref in enumerate(targets)
            ]
        values, self.recorded, self.is_in_place = [], entry.result, bool(entry.written)
        for call_args, first in calls:
            if first:
                self.result = first[0]
            try:
                answer = rule(*call_args, **kwargs)
            except TypeError:  # Arguments of a kind that the rule does not foresee.
                return None
            if answer is NotImplemented:
                return None
            if first and isinstance(answer, int | float):  # Under vmap, torch casts bare numbers.
                answer = constant(answer, first[0].dtype)
            values += collect(answer, Value)
        return values

    def _by_torch(
        self, position: int, entry: Operation, targets: list[Ref], is_random: bool
    ) -> list[Value]:
        """Leaves an operator to torch, which sees the strides that it saw eagerly."""
        assert entry.op is not None
        args = []
        for ref in collect([entry.args, entry.kwargs], Ref):
            value = self._read(ref)
            wanted = Value(value.node, *ref.layout).squeeze().strides
            if value.size and (value.node.op in VIRTUAL or value.squeeze().strides != wanted):
                value = self._content(ref).dense().restride(ref.layout)
            args.append(Value(value.node, value.shape, ref.layout.strides, value.offset))
        if is_random:
            args.append(self.random_bits(()))
        results: list[Value] = []
        call = Node("call", torch.uint8, (), args, Delegation(entry, results))
        if entry.has_dynamic_shape and call.varies:
            raise CompileError(
                f"the shape that {entry.op} gives depends on parameters or random draws "
                f"(at {entry.line}); use torch.where or a mask to keep shapes fixed"
            )
        if call.varies & RANDOM:
            self.lowered.random_reads.add(position)
        if not targets or entry.has_dynamic_shape:
            keep(call)
        for ref in targets:
            shape, strides, _ = ref.layout
            if ref.layout.memory_order() is None:
                strides = dense_strides(shape)
            order = Layout(shape, strides, 0).memory_order() or []
            held = tuple(shape[axis] for axis in order if shape[axis] != 1)
            results.append(Value(Node("result", ref.dtype, held, [call.view()]), shape, strides))
        return list(results)

    def _guard(self, position: int, line: str, value: Value, seen: Tensor) -> None:
        """Requires ``value`` to stay what Python saw."""
        if value.dtype not in NATIVE_DTYPES or (value.node.varies and value.dtype != torch.bool):
            raise changing_read(line)
        if value.node.varies & RANDOM:
            self.lowered.random_reads.add(position)
        if not value.size:
            return
        flat, is_float = seen.reshape(-1), value.dtype.is_floating_point
        expected: Any = self._constant(flat, inline=not is_float).reshape(value.shape)
        if is_float:
            self.lowered.float_reads.append((value.in_memory(), flat.view(value.shape)))
            require(value.eq(expected) | (value.isnan() & expected.isnan()))
        elif value.dtype == torch.bool and expected.constant is not None:
            require(value if expected.constant else ~value)
        else:
            require(value.eq(expected))
