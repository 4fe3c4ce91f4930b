"""The ways in which a tensor's contents reach Python or C++ without an operator running."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl.compiler.ir.tape import Tape, collect
from ppl.compiler.record.floats import VaryingFloat
from ppl.compiler.torch_internals import (
    past_overrides,
    without_dispatch_modes,
    without_function_modes,
)

_SHARES_MEMORY = frozenset({"numpy", "__array__", "__dlpack__"})
_READS = _SHARES_MEMORY | {"tolist", "data_ptr", "__repr__", "__format__"}
_SCALAR_READS = frozenset({"item", "__bool__", "__int__", "__float__", "__index__"})
_WRITES = frozenset({"apply_", "map_", "map2_"})
# These copy the numbers out of tensors that they find inside a sequence.
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXERS = frozenset({"__getitem__", "__setitem__"})
# These take sizes from integer tensors.
_SPLITTERS = frozenset(
    {"tensor_split", "lstm", "gru", "rnn_tanh", "rnn_relu"}
    | {"_pack_padded_sequence", "_pad_packed_sequence"}
)
_NOTHING = nullcontext()
_RUNS_USER_CODE = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


class Listener(Protocol):
    tape: Tape

    def note_read(self, tensor: Tensor, shares_memory: bool = False) -> None: ...

    def refuse(self, reason: str) -> None: ...


class EscapeWatch(TorchFunctionMode):
    """Tells a recorder of each of them."""

    def __init__(self, recorder: Listener) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name, recorder, kwargs = getattr(function, "__name__", ""), self.recorder, kwargs or {}
        if function in _RUNS_USER_CODE:
            with self:  # Torch sets a mode aside while it runs, which would hide hooks from it.
                return past_overrides(function)(*args, **kwargs)
        if name in ("tensor", "as_tensor") and args and isinstance(args[0], VaryingFloat):
            return args[0].double_value().to(kwargs.get("dtype") or torch.get_default_dtype())
        if name in _WRITES:
            recorder.refuse(f"{name} computes in Python")
            args[0].copy_(args[0].clone())  # Makes the recorder keep a copy to go back to.
        for tensor in _read_by(name, [*args, *kwargs.values()]):
            recorder.note_read(tensor, shares_memory=name in _SHARES_MEMORY)
        taped = len(recorder.tape.entries)
        # Torch's fused LSTM keeps its state in an opaque buffer. Without it, the steps are plain.
        with torch.backends.mkldnn.flags(False, None, None, None) if name == "lstm" else _NOTHING:
            result = function(*args, **kwargs)
        if name in _SCALAR_READS and len(recorder.tape.entries) == taped:
            recorder.note_read(args[0])
        if name == "_pad_packed_sequence":  # Its lengths follow from the sizes that it read.
            with without_function_modes(), without_dispatch_modes():
                lengths = result[1].tolist()
            return result[0], torch.tensor(lengths, device="cpu")
        return result


def _read_by(name: str, args: list[Any]) -> list[Tensor]:
    if name in _READS:
        return args[:1]
    if name in _CONSTRUCTORS:
        return collect([arg for arg in args if type(arg) in (list, tuple)], Tensor)
    if name in _INDEXERS:
        indices = args[1] if type(args[1]) is tuple else args[1:2]
        return collect([index for index in indices if type(index) in (list, tuple)], Tensor)
    if name in _SPLITTERS:
        return [arg for arg in args[1:] if isinstance(arg, Tensor) and arg.dtype == torch.int64]
    return []
