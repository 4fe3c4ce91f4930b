"""A program for one signature of a function, connected to the tensors of a call."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.cpu.program import Program
from ppl.compiler.cpu.repeat import LOOP, LoopBody
from ppl.compiler.errors import CompileError
from ppl.compiler.ir.tape import Reachable, Ref, substitute
from ppl.compiler.lower import KEY, lower
from ppl.compiler.record.recorder import Recorder
from ppl.compiler.state.origins import Doubt
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import bump_versions, tree_unflatten

_FIRST_INTERVAL, _LONGEST_INTERVAL = 16, 10_000
_ENTRIES_PER_OPERATOR, _RUNS_OF_A_BODY = 5000, 3


class Audits:
    """When a program is next compared with a new recording. It counts single calls."""

    def __init__(self) -> None:
        self.due = self.interval = _FIRST_INTERVAL
        self.is_for_entry = False  # Whether a run has called for the next one.
        self.operators = 0  # How many have been recorded for runs.

    def passed(self) -> None:
        if not self.is_for_entry:
            self.interval = min(2 * self.interval, _LONGEST_INTERVAL)
        self.due, self.is_for_entry = self.interval, False


class Variant:
    """A compiled recording. It keeps no argument alive.

    Each of ``feeds`` is a tensor that the function reads and that ``run`` can set for each step.
    """

    def __init__(
        self, recorder: Recorder, snapshot: Snapshot, feeds: Sequence[Tensor], hoist: bool
    ) -> None:
        self.tape = tape = recorder.tape
        self._structure, self._kept = recorder.structure, recorder.kept
        #: Why a snapshot might miss a change that this program depends on.
        self.doubt: Doubt | None = None
        self.audits = Audits()
        #: What a recording costs, in small operators.
        self.effort = (
            len(tape.entries) + sum(x.size for x in tape.storages) // _ENTRIES_PER_OPERATOR
        )
        loops = (LoopBody.known[x.args[1]] for x in tape.entries if x.op is LOOP)
        self.effort += _RUNS_OF_A_BODY * sum(len(body.tape.entries) for body in loops)
        self._anchors = snapshot.anchors, recorder.unlisted
        sources = {id(region.storage): region.source for region in snapshot.regions}
        self.feeds = [sources.get(id(feed.untyped_storage())) for feed in feeds]
        used = {storage.source: storage for storage in tape.storages if storage.source is not None}
        lowered = lower(tape, frozenset(self.feeds))
        self.random_reads, self.is_random = lowered.random_reads, KEY in lowered.inputs
        self.program = Program(lowered, [KEY, *self.feeds], hoist)
        if hoist:  # That is a fit or a sampler, whose moments and chances dwindle towards 0.
            self.program.flush_subnormals()
        self._bytes = {name: s.size * s.dtype.itemsize for name, s in used.items()}
        self._written = {source for source, storage in used.items() if storage.written}
        changed = [at for at, source in enumerate(snapshot.sources) if source in self._written]
        self._changes = changed and itemgetter(changed[0], *changed)  # So always a tuple.
        self._arguments: list[tuple[Hashable, int]] = [
            (source, source[1])
            for source in used
            if isinstance(source, tuple) and source[0] != "state"
        ]
        self._outputs = [(out.node.dtype, out.layout) for out in lowered.outputs]
        self._reused: Tensor | None = None
        self._returns_tensor = len(self._outputs) == 1 and self._structure.is_leaf()
        self._addresses = {region.source: region.address for region in recorder.unlisted}
        self._snapshot_id: object = None
        self._spans: list[tuple[int, int, Hashable]] = []  # Of what is written, by address.
        self.key = torch.zeros((), dtype=torch.int64, device="cpu")
        self._bind_key(self.key)
        for source, address in self._addresses.items():
            self.program.bind(source, address)

    def _bind_key(self, keys: Tensor) -> None:
        if self.is_random:
            self.program.bind(KEY, keys.data_ptr())

    def connect(self, tensors: Sequence[Tensor], snapshot: Snapshot) -> None:
        """Points the program at a call's tensor arguments, and at the snapshot's tensors."""
        moved: dict[Hashable, int] = {}
        if self._snapshot_id is not snapshot.token:
            moved = {r.source: r.address for r in snapshot.regions if r.source in self._bytes}
        for source, position in self._arguments:
            address = tensors[position].data_ptr()
            if source in self._written:
                bump_versions([tensors[position]])
            if address != self._addresses.get(source):
                moved[source] = address
        if moved:
            self._check_overlap(moved)
            self._addresses.update(moved)
            for source, address in moved.items():
                self.program.bind(source, address)
        self._snapshot_id = snapshot.token

    def _check_overlap(self, moved: Mapping[Hashable, int]) -> None:
        """State moves between two copies, so a second view of it would see stale numbers."""
        # A new batch need only miss the state.
        if self._spans and self._written.isdisjoint(moved):
            spans, candidates = self._spans, moved
        else:
            candidates = {**self._addresses, **moved}
            spans = [(candidates[s], candidates[s] + self._bytes[s], s) for s in self._written]
            spans = sorted((span for span in spans if span[0] < span[1]), key=itemgetter(0))
        for source, start in candidates.items():
            stop = start + self._bytes[source]
            after = bisect_left(spans, stop, key=itemgetter(0))
            # If any span overlaps this one, so does the last before it ends, itself aside.
            for _, end, other in spans[max(after - 2, 0) : after]:
                if start < min(end, stop) and other != source:
                    raise CompileError("it writes to a tensor that shares memory with an argument")
        self._spans = spans

    def calibrate(self) -> None:
        """Takes the floats that Python read from native arithmetic instead of torch's.

        The two round differently, and a guard can only compare like with like. The connected
        tensors must be the recorded ones.
        """
        if self.program.reads_floats:
            outputs = self._new_outputs()  # noqa: F841 (the program writes to them)
            self.program.calibrate()

    def reuse_output(self) -> None:
        """Makes ``call`` return one and the same tensor, if the result is a single tensor."""
        if self._returns_tensor:
            (self._reused,) = self._new_outputs()

    def _new_outputs(self) -> list[Tensor]:
        outputs = []
        for position, (dtype, (shape, strides, _)) in enumerate(self._outputs):
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
            self.program.bind(("output", position), outputs[-1].data_ptr())
        return outputs

    def call(self, snapshot: Snapshot, key: Tensor | None = None) -> tuple[bool, Any]:
        """Runs one step; gives whether it was committed, and its result.

        ``key`` is that of another program which has just rejected this call.
        """
        program = self.program
        if key is not None:
            self.key.copy_(key)
        elif self.is_random:
            self.key.random_()
        outputs = self._new_outputs() if self._reused is None else [self._reused]
        if not program.run(1):
            return False, None
        if self._changes:
            bump_versions(self._changes(snapshot.tensors))
        for value in self._kept:
            value.publish()
        if self._returns_tensor:
            return True, outputs[0]
        supply = iter(outputs)
        leaves = substitute(self.tape.outputs, Ref, lambda _: next(supply))
        leaves = substitute(leaves, Reachable, lambda known: snapshot.tensors[known.position])
        return True, tree_unflatten(leaves, self._structure)

    def run(self, steps: int, snapshot: Snapshot, feeds: Sequence[Tensor]) -> Tensor:
        """Runs a function whose result is one scalar; gives the results of the committed steps.

        Each step takes one number from torch's generator, so the stream does not depend on how
        steps are split among calls. A rejected step's number is left to be drawn again.
        """
        program, ((dtype, _),) = self.program, self._outputs
        results = torch.empty(steps, dtype=dtype, device="cpu")
        program.bind(("output", 0), results.data_ptr())
        state = torch.get_rng_state()
        keys = torch.empty(steps * self.is_random, dtype=torch.int64, device="cpu").random_()
        self._bind_key(keys)
        rows = {name: x for name, x in zip(self.feeds, feeds, strict=False) if name in self._bytes}
        for source, values in rows.items():
            program.bind(source, values.data_ptr())
        try:
            return results[: program.run(steps)]
        finally:
            if self._changes:
                bump_versions(self._changes(snapshot.tensors))
            for value in self._kept if program.committed else ():
                value.publish()
            self._bind_key(self.key)
            if self._reused is not None:
                program.bind(("output", 0), self._reused.data_ptr())
            for source in rows:
                program.bind(source, self._addresses[source])
            if program.committed < steps:
                torch.set_rng_state(state)
                keys[: program.committed].random_()
