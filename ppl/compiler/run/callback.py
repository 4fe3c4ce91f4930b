"""A compiled function of one vector that other native code can call."""

import ctypes
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from ppl.compiler.cpu.driver import Plan, driver
from ppl.compiler.errors import CompileError
from ppl.compiler.llvm.builder import I64, Function, Module
from ppl.compiler.llvm.engine import MachineCode
from ppl.compiler.record.arguments import Arguments
from ppl.compiler.record.dry_run import record_twice
from ppl.compiler.run.native_variant import NativeVariant
from ppl.compiler.run.self_check import require_working_compiler
from ppl.compiler.state.snapshot import Snapshot

_NO_ARGUMENTS = Arguments((), {}, {})


@cache
def _trampoline() -> tuple[int, MachineCode]:
    """The address of ``evaluate(handle, argument, result)``, and the code that it lies in."""
    module = Module()
    function = Function(module, [(I64, 1)] * 3)
    handle, argument, result = function.parameters
    advance, plan, feed, feed_bytes, output, output_bytes = (
        function.load(handle, word) for word in range(6)
    )
    function.call("memmove", [feed, argument, feed_bytes], I64, 1)
    function.store(function.load(plan, Plan.BODY), plan, Plan.RESUME)
    for word in (Plan.DONE, Plan.FAILED):
        function.store(function.constant(0), plan, word)
    function.call_address(advance, [plan])
    function.call("memmove", [result, output, output_bytes], I64, 1)
    name = module.define(function, function.load(plan, Plan.DONE))
    code = MachineCode(str(module))
    return code.address(name), code


class Recording:
    """A function from a vector to a vector, recorded at ``example``.

    It must have been called before, so that whatever it builds lazily exists.
    """

    def __init__(self, function: Callable[[Tensor], Tensor], example: Tensor) -> None:
        require_working_compiler()
        self.argument = argument = example.clone()
        self.snapshot = Snapshot([function, argument])
        self.recorder = record_twice(lambda: function(argument), _NO_ARGUMENTS, self.snapshot)
        if any(storage.written for storage in self.recorder.tape.storages):
            raise CompileError("it changes a tensor that outlives the call")


class Callback:
    """A recording as a program with memory of its own, for one thread at a time.

    Native code calls ``address`` as ``evaluate(handle, argument, result)``, with the addresses
    of the two vectors. It gets 0 if a guard failed: only the eager function then has the answer.
    ``address`` is 0 if each call needs torch, and can be called from Python alone.
    With ``hoist``, the work that depends only on other tensors is done once, so they must not
    change afterwards.
    """

    def __init__(self, recording: Recording, hoist: bool = True) -> None:
        self._recording = recording  # It keeps the data alive.
        snapshot = recording.snapshot
        variant = NativeVariant(recording.recorder, snapshot, [recording.argument], hoist)
        variant.connect((), snapshot)
        variant.calibrate()
        self._variant, self._program = variant, variant.program
        program = variant.program
        (output,) = recording.recorder.tape.outputs
        self._feed = recording.argument.clone()
        self._output = torch.empty(output.layout.shape, dtype=output.dtype, device="cpu")
        program.bind(variant.feeds[0], self._feed.data_ptr())
        program.bind(("output", 0), self._output.data_ptr())
        if not program.run(1):  # This also does the work that is done once.
            raise CompileError("its compiled checks fail where the eager ones passed")
        self.torch_operators = tuple(program.torch_operators)
        words = [driver().advance_address, program.plan_address]
        for tensor in (self._feed, self._output):
            words += tensor.data_ptr(), tensor.nbytes
        self._words = (ctypes.c_int64 * len(words))(*words)
        self.handle = ctypes.addressof(self._words)
        self.address = _trampoline()[0] if program.steps_natively else 0

    def __call__(self, argument: int, result: int) -> bool:
        """Does from Python what ``evaluate`` does."""
        ctypes.memmove(self._feed.data_ptr(), argument, self._feed.nbytes)
        committed = self._program.run_again()
        ctypes.memmove(result, self._output.data_ptr(), self._output.nbytes)
        return bool(committed)

    def stay_on_one_thread(self) -> None:
        """Keeps large loops off torch's thread pool, for callers that have threads of their own."""
        self._program.stay_on_one_thread()
