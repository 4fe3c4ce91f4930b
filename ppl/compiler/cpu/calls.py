"""Operators that stay with torch, run on the program's own buffers."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.ir.graph import Delegation, Node, Value
from ppl.compiler.ir.layout import Layout
from ppl.compiler.ir.tape import Ref, collect, substitute
from ppl.compiler.torch_internals import traits, written_arguments

aten = torch.ops.aten

# Their results are large enough that writing them in place matters.
_WITH_OUT = {op.default: op.out for op in (aten.mm, aten.bmm)}


def tensor_at(address: int, view: Value) -> Tensor:
    """A tensor over memory that it does not own, with its first element at ``address``."""
    extent = Layout(view.shape, view.strides, 0).extent
    if not extent:
        return torch.empty(view.shape, dtype=view.dtype, device="cpu")
    memory = (ctypes.c_char * (extent * view.dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=view.dtype).as_strided(view.shape, view.strides)


class TorchCall:
    """One operator. Its table holds the addresses of ``views``: arguments, then results."""

    def __init__(self, node: Node) -> None:
        self.entry, results = node.of(Delegation)
        self.views: list[Value] = [*node.args, *results]
        self._arguments = len(node.args)
        self._bound: dict[tuple[int, ...], tuple[Any, Any, list[Tensor]]] = {}
        assert self.entry.op is not None
        self.op = self.entry.op
        self._is_random = traits(self.op).is_random

    def __call__(self, addresses: Sequence[int]) -> bool:
        """Runs the operator, and says whether it behaved as it did when it was recorded."""
        args, kwargs, tensors = self._bind(tuple(addresses))
        targets = tensors[self._arguments :]
        try:
            if self.op in _WITH_OUT:
                _WITH_OUT[self.op](*args, **kwargs, out=targets[0])
                return True
            if self._is_random:
                with torch.random.fork_rng(devices=[]):
                    torch.default_generator.manual_seed(int(tensors[self._arguments - 1]))
                    return self._run(args, kwargs, targets)
            return self._run(args, kwargs, targets)
        except (RuntimeError, IndexError, ValueError):
            return False  # The step runs again eagerly, and raises this where the user can see.

    def _run(self, args: Any, kwargs: Any, targets: list[Tensor]) -> bool:
        written: list[Tensor] = []
        if self.entry.written:  # Arguments are shared with other nodes.
            args, kwargs = substitute([args, kwargs], Tensor, Tensor.clone)
            written = collect(written_arguments(self.op, args, kwargs), Tensor)
        answer = self.op(*args, **kwargs)
        made = [t for t in collect(answer, Tensor) if not any(t is other for other in written)]
        for target, tensor in zip(targets, written + made, strict=True):
            if target.shape != tensor.shape:
                return False
            target.copy_(tensor)
        return bool(targets) or answer == self.entry.result

    def _bind(self, addresses: tuple[int, ...]) -> tuple[Any, Any, list[Tensor]]:
        if addresses not in self._bound:
            if len(self._bound) == 2:  # State alternates between two addresses.
                self._bound.clear()
            tensors = [tensor_at(*pair) for pair in zip(addresses, self.views, strict=True)]
            supply = iter(tensors)
            args, kwargs = substitute(
                [self.entry.args, self.entry.kwargs], Ref, lambda _: next(supply)
            )
            self._bound[addresses] = args, kwargs, tensors
        return self._bound[addresses]
