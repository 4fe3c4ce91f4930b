"""The back end for devices: a tape as an FX graph, which torch's own compiler can take.

The graph gets one flat tensor for each piece of existing memory, and treats every storage as an
immutable value. Its guards fold into one status on the device, and ``where`` commits the new state
only if they all hold, so the host waits once for a step.
"""

import operator
from collections.abc import Hashable
from enum import IntFlag
from typing import Any

import torch
from torch import Tensor, fx

from ppl.compiler.errors import CompileError, changing_read
from ppl.compiler.ir.layout import Layout
from ppl.compiler.ir.tape import Operation, Ref, Tape, collect, from_bytes, substitute
from ppl.compiler.torch_internals import traits

aten = torch.ops.aten


class Status(IntFlag):
    """Which guards have failed. A step is committed if none has."""

    FOR_ANY_DRAWS = 1
    BY_CHANCE = 2


class _Varies(IntFlag):
    WITH_STATE = 1
    WITH_DRAWS = 2


class TapeGraph:
    """``module`` maps ``sources`` to a status, outputs, draws, and new contents for ``deferred``.

    Those are the counters that a step on a device keeps on the CPU. The caller commits them.
    """

    def __init__(self, tape: Tape, feeds: frozenset[Hashable]) -> None:
        self._tape, self._graph, self._root = tape, fx.Graph(), torch.nn.Module()
        self._flat: dict[int, fx.Node] = {}
        self._latest: dict[int, tuple[Layout, fx.Node]] = {}  # Spares a trip through ``_flat``.
        self._varies = [_Varies(0)] * len(tape.storages)
        self._failures: dict[Status, list[fx.Node]] = {status: [] for status in Status}
        self._draws: list[list[fx.Node]] = []
        #: Positions on the tape: of random operators, and of reads that depend on them.
        self.random_operators: list[int] = []
        self.random_reads: set[int] = set()
        devices = {storage.device for storage in tape.storages} - {torch.device("cpu")}
        if len(devices) > 1:
            raise CompileError(f"it uses several devices, {sorted(map(str, devices))}")
        self.device = devices.pop() if devices else torch.device("cpu")
        #: The indices of the storages that exist before a call.
        self.sources = [at for at, x in enumerate(tape.storages) if x.source is not None]
        for index in self.sources:
            storage = tape.storages[index]
            self._flat[index] = self._graph.placeholder(f"memory_{index}")
            is_float = isinstance(storage.source, tuple) and storage.source[0] == "float"
            if storage.written or storage.trainable or is_float or storage.source in feeds:
                self._varies[index] = _Varies.WITH_STATE
        before = dict(self._flat)
        for position, entry in enumerate(tape.entries):
            self._add(position, entry)
        self.deferred: list[int] = []
        self._finish(before)
        self.module = fx.GraphModule(self._root, self._graph)

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        return self._graph.call_function(op, args, kwargs)

    def _constant(self, value: Tensor, device: torch.device) -> fx.Node:
        name = f"constant_{len(self._root._buffers)}"
        self._root.register_buffer(name, value.to(device))
        return self._graph.get_attr(name)

    def _contents(self, index: int) -> fx.Node:
        if index not in self._flat:
            storage = self._tape.storages[index]
            if index in self._latest:
                layout, value = self._latest[index]
                ordered = self._call(aten.permute, value, layout.memory_order())
                self._flat[index] = self._call(aten.reshape, ordered, [-1])
            elif storage.data is not None:
                value = self._constant(from_bytes(storage.data, storage.dtype), storage.device)
                self._flat[index] = value
            else:
                like = {"dtype": storage.dtype, "device": storage.device}
                self._flat[index] = self._call(aten.zeros, [storage.size], **like)
        return self._flat[index]

    def _read(self, ref: Ref) -> fx.Node:
        if (latest := self._latest.get(ref.storage)) and latest[0] == ref.layout:
            return latest[1]
        flat, (shape, strides, offset) = self._contents(ref.storage), ref.layout
        unexpanded = tuple(
            n if stride else min(n, 1) for n, stride in zip(shape, strides, strict=True)
        )
        compact = Layout(unexpanded, strides, offset)
        if 0 in shape:
            return self._call(aten.new_empty, flat, shape)
        if (order := compact.memory_order()) is None:  # A copy starts at offset 0 of its storage.
            return self._call(aten.as_strided, self._call(aten.clone, flat), *ref.layout)
        part = self._call(aten.narrow, flat, 0, offset, compact.extent)
        ordered = self._call(aten.reshape, part, [unexpanded[axis] for axis in order])
        value = self._call(aten.permute, ordered, [*map(order.index, range(len(order)))])
        return value if unexpanded == shape else self._call(aten.expand, value, shape)

    def _write(self, ref: Ref, value: fx.Node, varies: _Varies) -> None:
        index, layout = ref.storage, ref.layout
        if layout.memory_order() is not None and layout.extent >= self._tape.storages[index].size:
            self._flat.pop(index, None)
        else:
            whole = self._call(aten.clone, self._contents(index))
            self._flat[index] = self._call(aten.as_strided_scatter, whole, value, *layout)
        self._latest[index] = layout, value
        self._varies[index] |= varies

    def _add(self, position: int, entry: Operation) -> None:
        refs, varies = collect([entry.args, entry.kwargs], Ref), _Varies(0)
        for ref in refs:
            varies |= self._varies[ref.storage]
        if entry.op is None or entry.op is aten._linalg_check_errors.default:
            return self._guard_read(position, entry, varies)
        # An operator that writes gets a copy to write to.
        copies = {ref: self._call(aten.clone, self._read(ref)) for ref in entry.written}
        args, kwargs = substitute(
            [entry.args, entry.kwargs], Ref, lambda ref: copies.get(ref) or self._read(ref)
        )
        if entry.op is aten.equal.default:
            is_equal = self._call(aten.all, self._call(aten.eq, *args))
            return self._require(position, self._call(aten.eq, is_equal, entry.result), varies)
        if entry.op is aten.nonzero.default and not varies:
            count = entry.result.layout.shape[0]
            found = self._call(aten.count_nonzero, *args)
            self._require(position, self._call(aten.eq, found, count), varies)
            node = self._call(aten.nonzero_static, *args, size=count)
        elif entry.has_dynamic_shape or not (copies or collect(entry.result, Ref)):
            raise CompileError(f"the host would have to wait for {entry.op} (at {entry.line})")
        else:
            node = self._call(entry.op, *args, **kwargs)
        results = dict(self._unpack(entry.result, node)) | copies
        if traits(entry.op).is_random:
            varies |= _Varies.WITH_DRAWS
            self.random_operators.append(position)
            self._draws.append([results[ref] for ref in collect(entry.result, Ref)])
        for ref, value in results.items():
            self._write(ref, value, varies)

    def _unpack(self, result: Any, node: fx.Node) -> list[tuple[Ref, fx.Node]]:
        if isinstance(result, Ref):
            return [(result, node)]
        parts = enumerate(result) if isinstance(result, list) else ()
        return [
            x
            for at, part in parts
            for x in self._unpack(part, self._call(operator.getitem, node, at))
        ]

    def _guard_read(self, position: int, entry: Operation, varies: _Varies) -> None:
        """Requires a value to stay what Python saw, or a factorisation's error code to stay 0."""
        ref, value = entry.args[0], self._read(entry.args[0])
        if entry.op is not None:
            holds = self._call(aten.eq, value, 0)
        elif varies and ref.dtype != torch.bool:
            raise changing_read(entry.line)
        else:
            seen = from_bytes(entry.result, ref.dtype).view(ref.layout.shape)
            expected = self._constant(seen, self._tape.storages[ref.storage].device)
            holds = self._call(aten.isclose, value, expected, 0.0, 0.0, True)
        self._require(position, self._call(aten.all, holds), varies)

    def _require(self, position: int, holds: fx.Node, varies: _Varies) -> None:
        is_random = _Varies.WITH_DRAWS in varies
        self.random_reads.update([position] * is_random)
        failures = self._failures[Status.BY_CHANCE if is_random else Status.FOR_ANY_DRAWS]
        failures.append(self._call(aten.logical_not, holds))

    def _finish(self, before: dict[int, fx.Node]) -> None:
        status = self._call(aten.zeros, [], dtype=torch.int64, device=self.device)
        for flag, failures in self._failures.items():
            for failure in failures:
                status = self._call(
                    aten.bitwise_or, status, self._call(aten.mul, failure, int(flag))
                )
        outputs = [self._call(aten.clone, self._read(x)) for x in collect(self._tape.outputs, Ref)]
        is_sound, commits, deferred = self._call(aten.eq, status, 0), {}, []
        for index in (at for at in self.sources if self._tape.storages[at].written):
            if self._tape.storages[index].device == self.device:
                new = self._contents(index)
                commits[before[index]] = self._call(aten.where, is_sound, new, before[index])
            else:
                self.deferred.append(index)
                deferred.append(self._call(aten.clone, self._contents(index)))
        for memory, contents in commits.items():  # Last, as new values may be views of old ones.
            self._call(aten.copy_, memory, contents)
        self._graph.output((status, outputs, self._draws, deferred))
