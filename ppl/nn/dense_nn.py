"""Feed-forward networks whose output is split into several parameters."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from ppl.distributions.util import broadcast_shape


class _SplitNetwork(nn.Module):
    def __init__(
        self,
        widths: Sequence[int],
        param_dims: Sequence[int],
        nonlinearity: nn.Module | None,
    ) -> None:
        super().__init__()
        self.hidden_dims = list(widths[1:])
        self.param_dims = [int(dim) for dim in param_dims]
        sizes = [*widths, sum(self.param_dims)]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(sizes))
        self.f = nn.ReLU() if nonlinearity is None else nonlinearity

    def _forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        first, *rest = self.layers
        x = first(x)
        for layer in rest:
            x = layer(self.f(x))
        return x if len(self.param_dims) == 1 else x.split(self.param_dims, dim=-1)


class DenseNN(_SplitNetwork):
    """Maps its input to one tensor for each width in ``param_dims``: a tuple, if there are several.

    The layers of ``hidden_dims`` are followed by ``nonlinearity``, which is ReLU by default.
    """

    def __init__(
        self,
        input_dim: int,
        hidden_dims: Sequence[int],
        param_dims: Sequence[int] = (1, 1),
        nonlinearity: nn.Module | None = None,
    ) -> None:
        super().__init__([input_dim, *hidden_dims], param_dims, nonlinearity)
        self.input_dim = input_dim

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self._forward(x)


class ConditionalDenseNN(_SplitNetwork):
    """A :class:`DenseNN` of an input and a context, whose batch shapes broadcast."""

    def __init__(
        self,
        input_dim: int,
        context_dim: int,
        hidden_dims: Sequence[int],
        param_dims: Sequence[int] = (1, 1),
        nonlinearity: nn.Module | None = None,
    ) -> None:
        super().__init__([context_dim + input_dim, *hidden_dims], param_dims, nonlinearity)
        self.input_dim = input_dim
        self.context_dim = context_dim

    def forward(self, x: Tensor, context: Tensor) -> Tensor | tuple[Tensor, ...]:
        batch = broadcast_shape(x.shape[:-1], context.shape[:-1])
        return self._forward(torch.cat([context.expand(*batch, -1), x.expand(*batch, -1)], dim=-1))
