"""Steps torch's own optimizers, one per parameter, all of them or none.

Each holds an alias of its parameter, which lets the parameter be freed and leaves its ``.grad``
alone.
"""

import copy
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ppl.optim.gradients import grad_or_zeros


def alias(param: Tensor) -> Tensor:
    """A new leaf that shares the memory of ``param``."""
    return param.detach().requires_grad_(param.requires_grad)


def step_all(
    optimizers: Sequence[Optimizer],
    params: Sequence[Tensor],
    grads: Sequence[Tensor],
    *args: Any,
    **kwargs: Any,
) -> None:
    """Steps each optimizer with the given arguments. If one raises, every step is undone."""
    undo = []
    try:
        for optimizer, param, grad in zip(optimizers, params, grads, strict=True):
            (leaf,) = optimizer.param_groups[0]["params"]
            leaf.data = param.data  # The parameter's memory may have been replaced.
            state = {name: _copy(value) for name, value in optimizer.state[leaf].items()}
            undo.append((optimizer, leaf, param.detach().clone(), state))
            leaf.grad = grad.clone()  # Some optimizers write to it.
            optimizer.step(
                *(_with_grad(arg, leaf, param) for arg in args),
                **{name: _with_grad(arg, leaf, param) for name, arg in kwargs.items()},
            )
            if leaf.data_ptr() != param.data_ptr():  # The optimizer assigned to .data.
                param.detach().copy_(leaf.detach())
    except BaseException:
        for (optimizer, leaf, value, state), param in zip(undo, params, strict=False):
            param.detach().copy_(value)
            optimizer.state[leaf] = state
        raise
    finally:
        for _, leaf, _, _ in undo:
            leaf.grad = None


def load_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """Loads one parameter's state. Scalars keep their dtype, which decides how steps round."""
    (param,), saved = optimizer.param_groups[0]["params"], state["state"].get(0, {})
    tensors = {name: value for name, value in saved.items() if isinstance(value, Tensor)}
    if tensors and param.is_floating_point():  # torch would cast them too, and from 2.16 warn.
        cast = {name: value.to(param.dtype) for name, value in tensors.items() if name != "step"}
        state = {**state, "state": {0: saved | cast}}
    optimizer.load_state_dict(state)
    for name, value in tensors.items():
        if value.dim() == 0:
            loaded = optimizer.state[param]
            loaded[name] = value.to(loaded[name].device, copy=True)


def _copy(value: object) -> object:
    return value.clone() if isinstance(value, Tensor) else copy.copy(value)


def _with_grad(arg: object, leaf: Tensor, param: Tensor) -> Any:
    """Makes a closure pass the gradient that it computes on to the alias."""
    if not callable(arg):
        return arg

    def closure() -> Any:
        param.grad = None
        loss = arg()
        leaf.grad = grad_or_zeros(param)
        return loss

    return closure
