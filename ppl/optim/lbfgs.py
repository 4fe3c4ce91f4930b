"""L-BFGS, which unlike the other optimizers must see all parameters as one vector."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.optim.gradients import grad_or_zeros
from ppl.optim.optimizers import NamedOptim


class LBFGS(NamedOptim):
    """Follows ``torch.optim.LBFGS``. It suits losses without noise, such as ``AutoDelta``'s.

    One step evaluates the loss up to ``max_eval`` times. Outside SVI, call
    ``optim(params, closure)`` with a closure as for torch.
    """

    _constructor = torch.optim.LBFGS
    needs_closure = True
    _vector: Tensor | None = None

    def prepare(self, params: Iterable[Tensor]) -> None:
        super().prepare(param for param in params if param is self._vector)

    def update(
        self, params: Sequence[Tensor], grads: Sequence[Tensor], *args: Any, **kwargs: Any
    ) -> None:
        if not (isinstance(self.pt_optim_args, Mapping) and self.pt_clip_args == {}):
            raise ValueError(
                "LBFGS takes one dict of options for all parameters, and no clip_args."
            )
        if params:
            self._minimise(params, *args, **kwargs)

    def _minimise(self, params: Sequence[Tensor], closure: Callable[[], Any]) -> None:
        start = _concatenate(params)
        if self._vector is None or self._vector.shape != start.shape:
            self._vector, self._unnamed = torch.empty_like(start).requires_grad_(), 0
        vector = self._vector
        vector.detach().copy_(start)

        def evaluate() -> Any:
            _distribute(vector, params)
            for param in params:
                param.grad = None
            loss = closure()
            vector.grad = _concatenate([grad_or_zeros(param) for param in params])
            if not (torch.as_tensor(loss).isfinite() and vector.grad.isfinite().all()):
                raise FloatingPointError(
                    "LBFGS reached a non-finite loss or gradient, and its step was undone. Lower "
                    "lr, or pass line_search_fn='strong_wolfe'."
                )
            return loss

        try:
            super().update([vector], [torch.zeros_like(vector)], evaluate)
        finally:
            _distribute(vector, params)  # After an error, the vector is back at the start.


def _concatenate(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().to_dense().reshape(-1) for tensor in tensors])


def _distribute(vector: Tensor, params: Sequence[Tensor]) -> None:
    parts = vector.detach().split([param.numel() for param in params])
    for param, part in zip(params, parts, strict=True):
        param.detach().copy_(part.view(param.shape))
