"""A recording that runs as machine code."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.cpu.program import Program
from ppl.compiler.lower import KEY, lower
from ppl.compiler.record.recorder import Recorder
from ppl.compiler.run.variant import Variant
from ppl.compiler.state.snapshot import Snapshot


class NativeVariant(Variant):
    """Runs machine code on the CPU. It keeps no argument alive."""

    key: Tensor

    def __init__(
        self, recorder: Recorder, snapshot: Snapshot, feeds: Sequence[Tensor], hoist: bool
    ) -> None:
        super().__init__(recorder, snapshot, feeds)
        lowered = lower(self.tape, frozenset(self.feeds))
        self.random_reads, self.is_random = lowered.random_reads, KEY in lowered.inputs
        self.program = Program(lowered, [KEY, *self.feeds], hoist)
        if hoist:  # That is a fit or a sampler, whose moments and chances dwindle towards 0.
            self.program.flush_subnormals()
        self.torch_operators = self.program.torch_operators
        self._outputs = [(out.node.dtype, out.layout) for out in lowered.outputs]
        self._reused: Tensor | None = None
        self.key = torch.zeros((), dtype=torch.int64, device="cpu")
        self._bind_key(self.key)
        self._bind(self._addresses)

    def _bind(self, addresses: Mapping[Hashable, int]) -> None:
        for source, address in addresses.items():
            self.program.bind(source, address)

    def _bind_key(self, keys: Tensor) -> None:
        if self.is_random:
            self.program.bind(KEY, keys.data_ptr())

    @property
    def fails_for_any_draws(self) -> bool:
        return self.program.fails_for_any_draws

    def draws(self) -> dict[int, list[Tensor]]:
        return self.program.draws()

    def calibrate(self) -> None:
        """Takes the floats that Python read from native arithmetic instead of torch's.

        The two round differently, and a guard can only compare like with like.
        """
        if self.program.reads_floats:
            outputs = self._new_outputs()  # noqa: F841 (the program writes to them)
            self.program.calibrate()

    def reuse_output(self) -> None:
        if self._returns_tensor:
            (self._reused,) = self._new_outputs()

    def _new_outputs(self) -> list[Tensor]:
        outputs = []
        for position, (dtype, (shape, strides, _)) in enumerate(self._outputs):
            outputs.append(torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
            self.program.bind(("output", position), outputs[-1].data_ptr())
        return outputs

    def call(self, snapshot: Snapshot, key: Tensor | None = None) -> tuple[bool, Any]:
        program = self.program
        if key is not None:
            self.key.copy_(key)
        elif self.is_random:
            self.key.random_()
        outputs = self._new_outputs() if self._reused is None else [self._reused]
        if not program.run(1):
            return False, None
        self._note_commit(snapshot)
        return True, self._result(outputs, snapshot)

    def run(self, steps: int, snapshot: Snapshot, feeds: Sequence[Tensor]) -> Tensor:
        """Each step takes one number from torch's generator, however steps are split among calls.

        A rejected step's number is left to be drawn again.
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
            if program.committed:
                self._note_commit(snapshot)
            self._bind_key(self.key)
            if self._reused is not None:
                program.bind(("output", 0), self._reused.data_ptr())
            for source in rows:
                program.bind(source, self._addresses[source])
            if program.committed < steps:
                torch.set_rng_state(state)
                keys[: program.committed].random_()
