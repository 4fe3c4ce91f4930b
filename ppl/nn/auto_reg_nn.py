"""Networks in which each output depends only on earlier inputs (Germain and others, 2015)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppl.distributions.util import broadcast_shape

__all__ = ["AutoRegressiveNN", "ConditionalAutoRegressiveNN", "MaskedLinear"]


class MaskedLinear(nn.Linear):
    """A linear layer whose weights are multiplied by ``mask``, which has a row for each output."""

    mask: Tensor

    def __init__(
        self, in_features: int, out_features: int, mask: Tensor, bias: bool = True
    ) -> None:
        super().__init__(in_features, out_features, bias)
        if mask.shape != self.weight.shape:
            raise ValueError(
                f"The mask needs shape {tuple(self.weight.shape)}, but has {tuple(mask.shape)}."
            )
        self.register_buffer("mask", mask.detach().to(self.weight))

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.weight * self.mask, self.bias)


class ConditionalAutoRegressiveNN(nn.Module):
    """An :class:`AutoRegressiveNN` in which every output also depends on a context."""

    permutation: Tensor

    def __init__(
        self,
        input_dim: int,
        context_dim: int,
        hidden_dims: Sequence[int],
        param_dims: Sequence[int] = (1, 1),
        permutation: Tensor | None = None,
        skip_connections: bool = False,
        nonlinearity: nn.Module | None = None,
    ) -> None:
        super().__init__()
        order = torch.randperm(input_dim) if permutation is None else torch.as_tensor(permutation)
        if sorted(order.tolist()) != list(range(input_dim)):
            raise ValueError(f"permutation must order range({input_dim}), but is {order.tolist()}.")
        if min(hidden_dims, default=input_dim) < input_dim:
            raise ValueError(
                f"Each hidden layer needs at least input_dim={input_dim} units, to pass every "
                f"input on, but got {list(hidden_dims)}."
            )
        self.input_dim, self.context_dim = input_dim, context_dim
        self.hidden_dims, self.param_dims = list(hidden_dims), [int(dim) for dim in param_dims]
        self.register_buffer("permutation", order.long())
        # A unit of degree k may depend on the context and on the first k inputs in the order.
        places, lowest = order.argsort(), int(input_dim > 1 and not context_dim)
        inputs = torch.cat([places.new_zeros(context_dim), places + 1])
        outputs = places.repeat(sum(self.param_dims))
        hidden = [
            torch.arange(size).to(places) % (input_dim - lowest) + lowest for size in hidden_dims
        ]
        self.layers = nn.ModuleList(_link(*pair) for pair in pairwise([inputs, *hidden, outputs]))
        self.skip_layer = _link(inputs, outputs, bias=False) if skip_connections else None
        self.f = nn.ReLU() if nonlinearity is None else nonlinearity

    def get_permutation(self) -> Tensor:
        """The positions of the inputs, from the first in the order to the last."""
        return self.permutation

    def forward(self, x: Tensor, context: Tensor) -> Tensor | tuple[Tensor, ...]:
        batch = broadcast_shape(x.shape[:-1], context.shape[:-1])
        return self._forward(torch.cat([context.expand(*batch, -1), x.expand(*batch, -1)], -1))

    def _forward(self, inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        first, *rest = self.layers
        x = first(inputs)
        for layer in rest:
            x = layer(self.f(x))
        if self.skip_layer is not None:
            x = x + self.skip_layer(inputs)
        x = x.unflatten(-1, (-1, self.input_dim))
        parts = x.unbind(-2) if max(self.param_dims) == 1 else x.split(self.param_dims, -2)
        return parts[0] if len(parts) == 1 else parts


class AutoRegressiveNN(ConditionalAutoRegressiveNN):
    """Gives parameters for each entry of its input, from the entries before it in ``permutation``.

    For each ``p`` in ``param_dims`` it returns a tensor of shape ``(..., p, input_dim)``, or of
    shape ``(..., input_dim)`` if every ``p`` is 1. The order is random by default.

    >>> shift, log_scale = ppl.nn.AutoRegressiveNN(3, [10])(torch.randn(5, 3))
    >>> shift.shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dims: Sequence[int],
        param_dims: Sequence[int] = (1, 1),
        permutation: Tensor | None = None,
        skip_connections: bool = False,
        nonlinearity: nn.Module | None = None,
    ) -> None:
        options = param_dims, permutation, skip_connections, nonlinearity
        super().__init__(input_dim, 0, hidden_dims, *options)

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:  # type: ignore[override]
        return self._forward(x)


def _link(sources: Tensor, targets: Tensor, bias: bool = True) -> MaskedLinear:
    return MaskedLinear(len(sources), len(targets), targets[:, None] >= sources, bias)
