"""A loss and its gradient as native code, inside the autograd graph of a user's own loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ppl.compiler.errors import CompileError
from ppl.compiler.run.function import Args, CompiledFunction, Kwargs
from ppl.compiler.run.policy import Request
from ppl.compiler.torch_internals import GRADIENT_HOOKS
from ppl.ops.dependence import graph_leaves


class CompiledLoss(CompiledFunction):
    """Computes the gradient along with the loss, and hands it over when ``backward`` asks."""

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        super().__init__(grace=2)
        self._loss = loss

    def evaluate(self, args: Args, kwargs: Kwargs, request: Request) -> Tensor:
        result = self(args, kwargs, request)
        if isinstance(result, Tensor):
            return result
        loss, leaves, grads = result
        attached: Tensor = _Precomputed.apply(
            loss, grads, partial(self.eager, args, kwargs), *leaves
        )
        return attached

    def context(self) -> list[object]:
        return [self._loss]

    def function(self, /, *args: Any, **kwargs: Any) -> Any:
        loss = self._loss(*args, **kwargs)
        leaves = graph_leaves(loss)
        if any(getattr(leaf, GRADIENT_HOOKS) for leaf in leaves):
            raise CompileError("a parameter has a gradient hook, which would run twice")
        if not leaves:
            return loss
        return loss.detach(), leaves, torch.autograd.grad(loss, leaves, materialize_grads=True)

    def eager(self, args: Args, kwargs: Kwargs) -> Tensor:
        return self._loss(*args, **kwargs)

    start = eager

    def check(self, tensors: list[Tensor]) -> None:
        if any(tensor.grad_fn is not None for tensor in tensors):
            raise CompileError("it is given a tensor that autograd has computed outside it")

    def can_restart(self, has_set_up: bool, has_written: bool) -> bool:
        return not (has_set_up and has_written)


class _Precomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, grads: list[Tensor], again: Callable[[], Tensor], *leaves: Tensor
    ) -> Tensor:
        ctx.grads, ctx.again, ctx.leaves = grads, again, leaves
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> Any:
        grads = ctx.grads
        if torch.is_grad_enabled():  # Second derivatives need the graph of a new, eager estimate.
            grads = torch.autograd.grad(
                ctx.again(), ctx.leaves, create_graph=True, materialize_grads=True
            )
        return None, None, None, *(grad * weight for grad in grads)
