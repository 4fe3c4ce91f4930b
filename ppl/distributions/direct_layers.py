"""Flow layers that hold their own weights: planar, radial, block autoregressive and batch norm."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import elu, leaky_relu, linear, logsigmoid, softplus

from ppl.distributions.flow_layers import FlowLayer
from ppl.distributions.flows import import_zuko


def _uniform(width: int, *shape: int) -> nn.Parameter:
    return nn.Parameter((2 * torch.rand(shape) - 1) / math.sqrt(width))


def _root(f: Callable[[Tensor], Tensor], y: Tensor, reach: Any, *parameters: Tensor) -> Tensor:
    """Solves an increasing ``f(x) = y`` for ``x`` within ``reach`` of 0, with gradients."""
    halvings = 8 - round(math.log2(torch.finfo(y.dtype).eps))
    reach, trained = torch.zeros_like(y) + reach, [x for x in parameters if x.requires_grad]
    return import_zuko().utils.bisection(f, y, -reach, reach, halvings, trained)


class Planar(FlowLayer):
    """``x + u * tanh(w @ x + bias)``, with ``u`` adjusted so that the map can be inverted.

    From Rezende and Mohamed (2015). The inverse is found by bisection.
    """

    _keeps_every_draw = True

    def __init__(self, input_dim: int) -> None:
        super().__init__(1)
        self.input_dim, self.bias = input_dim, nn.Parameter(torch.zeros(1))
        self.u, self.w = _uniform(input_dim, input_dim), _uniform(input_dim, input_dim)

    def _push(self) -> tuple[Tensor, Tensor]:
        """The adjusted ``u``, and its product with ``w``, which exceeds -1."""
        given = self.u @ self.w
        gain = softplus(given) - 1
        return self.u + (gain - given) * self.w / (self.w @ self.w), gain

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        (push, gain), level = self._push(), (x @ self.w.unsqueeze(-1) + self.bias).tanh()
        return x + push * level, (gain * (1 - level.square())).log1p().squeeze(-1)

    def _solve(self, y: Tensor) -> Tensor:
        # The unknown is the value of the tanh, which lies between -1 and 1.
        (push, gain), height = self._push(), y @ self.w.unsqueeze(-1) + self.bias

        def excess(level: Tensor) -> Tensor:
            return level - (height - gain * level).tanh()

        return y - push * _root(excess, torch.zeros_like(height), 1.0, height, gain)


class Radial(FlowLayer):
    """``x + beta * (x - x0) / (alpha + |x - x0|)``, from Rezende and Mohamed (2015)."""

    def __init__(self, input_dim: int) -> None:
        super().__init__(1)
        self.input_dim, self.x0 = input_dim, _uniform(input_dim, input_dim)
        self.alpha_prime, self.beta_prime = _uniform(input_dim, 1), _uniform(input_dim, 1)

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        alpha, total = softplus(self.alpha_prime), softplus(self.beta_prime)  # alpha + beta > 0
        radius = torch.linalg.vector_norm(x - self.x0, dim=-1, keepdim=True)
        stretch = (total - alpha) / (alpha + radius)
        outwards = (stretch * alpha / (alpha + radius)).log1p()
        log_jacobian = outwards + (self.input_dim - 1) * stretch.log1p()
        return x + stretch * (x - self.x0), log_jacobian.squeeze(-1)

    def _solve(self, y: Tensor) -> Tensor:
        alpha, total = softplus(self.alpha_prime), softplus(self.beta_prime)
        image = torch.linalg.vector_norm(y - self.x0, dim=-1, keepdim=True)
        half = (image - total) / 2
        radius = half + (half.square() + alpha * image).sqrt()
        return self.x0 + (y - self.x0) * (alpha + radius) / (total + radius)


class BatchNorm(FlowLayer):
    """The transform whose inverse is batch normalisation (Dinh and others, 2017).

    In training mode, data are scored with their own mean and variance, of which it keeps moving
    averages. Draws, and all values after ``eval()``, use those averages.
    """

    _keeps_every_draw = True
    moving_mean: Tensor
    moving_variance: Tensor

    def __init__(self, input_dim: int, momentum: float = 0.1, epsilon: float = 1e-5) -> None:
        super().__init__(0)
        self.input_dim, self.momentum, self.epsilon = input_dim, momentum, epsilon
        self.gamma, self.beta = (
            nn.Parameter(torch.ones(input_dim)),
            nn.Parameter(torch.zeros(input_dim)),
        )
        self.register_buffer("moving_mean", torch.zeros(input_dim))
        self.register_buffer("moving_variance", torch.ones(input_dim))

    @property
    def constrained_gamma(self) -> Tensor:
        """``gamma``, kept positive."""
        return self.gamma.relu() + 1e-6

    def _slope(self, variance: Tensor) -> Tensor:
        return (variance + self.epsilon).sqrt() / self.constrained_gamma

    def _moments(self, y: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training:
            return self.moving_mean, self.moving_variance
        if len(rows := y.reshape(-1, self.input_dim)) < 2:
            raise ValueError(
                "In training mode, BatchNorm scores two or more rows at a time. Call .eval() on it."
            )
        return rows.mean(0), rows.var(0)

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        slope = self._slope(self.moving_variance)
        y = self.moving_mean + (x - self.beta) * slope
        return y, slope.log().expand(y.shape)

    def _solve(self, y: Tensor) -> Tensor:
        mean, variance = self._moments(y)
        if self.training:
            self.moving_mean.lerp_(mean.detach(), self.momentum)
            self.moving_variance.lerp_(variance.detach(), self.momentum)
        return self.beta + (y - mean) / self._slope(variance)

    def _log_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._slope(self._moments(y)[1]).log().expand(y.shape)


# Each activation, and the logarithm of its slope.
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "ELU": (elu, lambda x: x.clamp(max=0)),
    "LeakyReLU": (leaky_relu, lambda x: (x < 0).to(x.dtype) * math.log(0.01)),
    "sigmoid": (torch.sigmoid, lambda x: logsigmoid(x) + logsigmoid(-x)),
    "tanh": (torch.tanh, lambda x: logsigmoid(2 * x) + logsigmoid(-2 * x) + math.log(4)),
}


class _BlockLinear(nn.Module):
    """A block triangular layer, with positive diagonal blocks and rows of a learnt length."""

    def __init__(self, blocks: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = _uniform(inputs * blocks, blocks, outputs, blocks, inputs)
        self.log_length = nn.Parameter(torch.zeros(blocks, outputs, 1))
        self.bias = _uniform(outputs * blocks, blocks * outputs)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the logarithms of the diagonal blocks."""
        index = torch.arange(len(self.weight), device=x.device)
        lag, logs = (index[:, None] - index)[:, None, :, None], self.weight.diagonal(0, 0, 2)
        logs = logs.movedim(-1, 0)
        rows = torch.where(lag == 0, logs.exp().unsqueeze(2), self.weight * (lag > 0)).flatten(2)
        log_gain = self.log_length - rows.square().sum(-1, keepdim=True).log() / 2
        return linear(x, (rows * log_gain.exp()).flatten(0, 1), self.bias), logs + log_gain


class BlockAutoregressive(FlowLayer):
    """A block neural autoregressive flow (De Cao and others, 2019), inverted by bisection.

    :param hidden_factors: for each hidden layer, its units for each entry of the input.
    :param activation: ``"tanh"``, ``"sigmoid"``, ``"ELU"`` or ``"LeakyReLU"``.
    :param residual: ``"normal"`` adds the input to the output, and ``"gated"`` mixes the two.
        Without either, only ``"LeakyReLU"`` reaches every real vector.
    """

    autoregressive = _keeps_every_draw = True

    def __init__(
        self,
        input_dim: int,
        hidden_factors: Sequence[int] = (8, 8),
        activation: str = "tanh",
        residual: str | None = None,
    ) -> None:
        if activation not in _ACTIVATIONS or residual not in (None, "normal", "gated"):
            raise ValueError(
                f"The activation is one of {list(_ACTIVATIONS)} and residual is None, 'normal' or "
                f"'gated', but got {activation!r} and {residual!r}."
            )
        super().__init__(1)
        self.input_dim, self.activation, self.residual = input_dim, activation, residual
        widths = pairwise([1, *hidden_factors, 1])
        self.layers = nn.ModuleList(_BlockLinear(input_dim, *pair) for pair in widths)
        if residual == "gated":
            self.gate = nn.Parameter(torch.zeros(1))

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        activate, log_slope = _ACTIVATIONS[self.activation]
        first, *rest = self.layers
        y, logs = first(x)
        log_slopes = logs.squeeze(-1)  # Of each unit, with respect to its own entry of x.
        for layer in rest:
            log_slopes = log_slopes + log_slope(y).unflatten(-1, (self.input_dim, -1))
            y, logs = layer(activate(y))
            log_slopes = (logs + log_slopes.unsqueeze(-2)).logsumexp(-1)
        log_slopes = log_slopes.squeeze(-1).expand(y.shape)
        if self.residual == "normal":
            y, log_slopes = x + y, softplus(log_slopes)
        elif self.residual == "gated":
            y = y.lerp(x, self.gate.sigmoid())
            log_slopes = logsigmoid(self.gate) + softplus(log_slopes - self.gate)
        return y, log_slopes.sum(-1)

    def _solve(self, y: Tensor) -> Tensor:
        x = torch.zeros_like(y)
        for entry, unit in enumerate(torch.eye(self.input_dim).to(y)):

            def image(spread: Tensor, known: Tensor = x, unit: Tensor = unit) -> Tensor:
                return (self._forward(known + spread.sinh() * unit)[0] * unit).sum(-1, True)

            x = x + _root(image, y[..., entry, None], 16.0, x, *self.parameters()).sinh() * unit
        return x


def planar(input_dim: int) -> Planar:
    """Builds a :class:`Planar`."""
    return Planar(input_dim)


def radial(input_dim: int) -> Radial:
    """Builds a :class:`Radial`."""
    return Radial(input_dim)


def batchnorm(input_dim: int, **kwargs: Any) -> BatchNorm:
    """Builds a :class:`BatchNorm`."""
    return BatchNorm(input_dim, **kwargs)


def block_autoregressive(input_dim: int, **kwargs: Any) -> BlockAutoregressive:
    """Builds a :class:`BlockAutoregressive`."""
    return BlockAutoregressive(input_dim, **kwargs)
