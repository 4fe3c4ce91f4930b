"""A recording that runs as an FX graph, on whatever device its tensors are."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.errors import CompileError
from ppl.compiler.fx import Status, TapeGraph
from ppl.compiler.record.recorder import Recorder
from ppl.compiler.run.variant import Variant
from ppl.compiler.state.regions import Region
from ppl.compiler.state.snapshot import Snapshot
from ppl.compiler.torch_internals import mark_static_address
from ppl.util import get_torch_rng_state, set_torch_rng_state


class GraphVariant(Variant):
    """With ``optimises``, torch's compiler takes the graph, and on CUDA captures it too."""

    def __init__(
        self, recorder: Recorder, snapshot: Snapshot, feeds: Sequence[Tensor], optimises: bool
    ) -> None:
        super().__init__(recorder, snapshot, feeds)
        self._graph = graph = TapeGraph(self.tape, frozenset(self.feeds))
        self.random_reads, self.is_random = graph.random_reads, bool(graph.random_operators)
        self._storages = {
            self.tape.storages[at].source: self.tape.storages[at] for at in graph.sources
        }
        self._memory: dict[Hashable, Tensor] = {}
        self._function: Callable[..., Any] = graph.module
        self._status, self._draws = Status(0), list[list[Tensor]]()
        self._is_pending = False  # Whether ``run`` has left a rejected step to the next call.
        self._hold(recorder.unlisted)
        self._optimises = optimises
        if optimises:
            mode = "reduce-overhead" if graph.device.type == "cuda" else None
            self._function = torch.compile(graph.module, fullgraph=True, dynamic=False, mode=mode)

    def _hold(self, regions: Sequence[Region]) -> None:
        for source, memory, start, _ in regions:
            if (storage := self._storages.get(source)) is not None:
                flat = torch.empty(0, dtype=storage.dtype, device=storage.device)
                offset = start // storage.dtype.itemsize
                self._memory[source] = flat.set_(memory, offset, (storage.size,), (1,))

    def connect(self, tensors: Sequence[Tensor], snapshot: Snapshot) -> None:
        if self._snapshot_id is not snapshot.token:
            self._hold(snapshot.regions)
            for source in self._memory.keys() - dict(self._arguments) if self._optimises else ():
                mark_static_address(self._memory[source])  # So CUDA graphs need not copy it.
        super().connect(tensors, snapshot)
        for source, position in self._arguments:
            size = self._storages[source].size
            self._memory[source] = tensors[position].as_strided((size,), (1,))

    def calibrate(self) -> None:
        """Has torch's compiler do its work now, while a failure can still mean eager steps."""
        if not self._optimises:
            return
        state = get_torch_rng_state()
        saved = {source: self._memory[source].clone() for source in self._written}
        try:
            self._execute()
        except Exception as error:
            raise CompileError(f"torch's compiler failed on its graph: {error}") from None
        finally:
            for source, contents in saved.items():
                self._memory[source].copy_(contents)
            set_torch_rng_state(state)

    def _execute(self) -> Any:
        # The tape has the casts that autocast made.
        with torch.no_grad(), torch.autocast(self._graph.device.type, enabled=False):
            return self._function(*map(self._memory.__getitem__, self._storages))

    @property
    def fails_for_any_draws(self) -> bool:
        return Status.FOR_ANY_DRAWS in self._status

    def draws(self) -> dict[int, list[Tensor]]:
        return dict(zip(self._graph.random_operators, self._draws, strict=True))

    def call(self, snapshot: Snapshot, key: Tensor | None = None) -> tuple[bool, Any]:
        if self._is_pending:
            self._is_pending = False
            return False, None
        try:
            status, outputs, self._draws, deferred = self._execute()
        except (RuntimeError, IndexError):  # Before any commit. The eager path will explain it.
            self._status = Status.FOR_ANY_DRAWS
            return False, None
        self._status = Status(int(status))
        if self._status:
            return False, None
        for index, contents in zip(self._graph.deferred, deferred, strict=True):
            self._memory[self.tape.storages[index].source].copy_(contents)
        self._note_commit(snapshot)
        # A CUDA graph writes each step's outputs to the same memory.
        return True, self._result(
            [x.clone() for x in outputs] if self._optimises else outputs, snapshot
        )

    def run(self, steps: int, snapshot: Snapshot, feeds: Sequence[Tensor]) -> Tensor:
        rows = {name: x for name, x in zip(self.feeds, feeds, strict=False) if name in self._memory}
        results: list[Tensor] = []
        for step in range(steps):
            for source, values in rows.items():
                self._memory[source].copy_(values[step])
            is_committed, result = self.call(snapshot)
            if not is_committed:
                self._is_pending = True
                break
            results.append(result)
        return torch.stack(results).cpu() if results else torch.zeros(0, device="cpu")
