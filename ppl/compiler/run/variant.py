"""A program for one signature of a function, connected to the tensors of a call."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from operator import itemgetter
from typing import Any

from torch import Tensor

from ppl.compiler.cpu.repeat import LOOP, LoopBody
from ppl.compiler.errors import CompileError
from ppl.compiler.ir.tape import Reachable, Ref, substitute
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


class Variant(ABC):
    """A compiled recording, on any back end.

    Each of ``feeds`` is a tensor that the function reads and that ``run`` can set for each step.
    """

    #: The positions on the tape of the reads by Python that depend on random draws.
    random_reads: set[int]
    is_random: bool
    #: The operators that native code leaves to torch.
    torch_operators: Sequence[str] = ()
    #: What chose the latest call's draws, for another program to choose the same.
    key: Tensor | None = None

    def __init__(self, recorder: Recorder, snapshot: Snapshot, feeds: Sequence[Tensor]) -> None:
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
        self._bytes = {name: s.size * s.dtype.itemsize for name, s in used.items()}
        self._written = {source for source, storage in used.items() if storage.written}
        changed = [at for at, source in enumerate(snapshot.sources) if source in self._written]
        self._changes = changed and itemgetter(changed[0], *changed)  # So always a tuple.
        self._arguments: list[tuple[Hashable, int]] = [
            (source, source[1])
            for source in used
            if isinstance(source, tuple) and source[0] != "state"
        ]
        self._returns_tensor = self._structure.is_leaf() and isinstance(tape.outputs[0], Ref)
        self._addresses = {region.source: region.address for region in recorder.unlisted}
        self._snapshot_id: object = None
        self._spans: list[tuple[int, int, Hashable]] = []  # Of what is written, by address.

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
            self._bind(moved)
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

    def _bind(self, addresses: Mapping[Hashable, int]) -> None:  # noqa: B027
        """Is told where memory has moved."""

    def reuse_output(self) -> None:  # noqa: B027
        """Allows ``call`` to return one and the same tensor, if the result is a single tensor."""

    @abstractmethod
    def calibrate(self) -> None:
        """Gets ready for the first call. The connected tensors must be the recorded ones."""

    @abstractmethod
    def call(self, snapshot: Snapshot, key: Tensor | None = None) -> tuple[bool, Any]:
        """Runs one step; gives whether it was committed, and its result.

        ``key`` is that of another program which has just rejected this call.
        """

    @abstractmethod
    def run(self, steps: int, snapshot: Snapshot, feeds: Sequence[Tensor]) -> Tensor:
        """Runs a function whose result is one scalar; gives the results of the committed steps."""

    @property
    @abstractmethod
    def fails_for_any_draws(self) -> bool:
        """Whether a check that depends on no draw rejected the last step."""

    @abstractmethod
    def draws(self) -> dict[int, list[Tensor]]:
        """What each random operator gave on the last step, by its position on the tape."""

    def _note_commit(self, snapshot: Snapshot) -> None:
        if self._changes:
            bump_versions(self._changes(snapshot.tensors))
        for value in self._kept:
            value.publish()

    def _result(self, outputs: list[Tensor], snapshot: Snapshot) -> Any:
        if self._returns_tensor:
            return outputs[0]
        supply = iter(outputs)
        leaves = substitute(self.tape.outputs, Ref, lambda _: next(supply))
        leaves = substitute(leaves, Reachable, lambda known: snapshot.tensors[known.position])
        return tree_unflatten(leaves, self._structure)
