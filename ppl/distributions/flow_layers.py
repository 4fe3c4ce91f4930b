"""Zuko's flow layers as transforms, under the names of the functions that build Pyro's."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Transform
from torch.utils.weak import WeakIdKeyDictionary

from ppl.distributions import constraints
from ppl.distributions.conditional import ConditionalTransformModule
from ppl.distributions.flows import import_zuko
from ppl.distributions.torch_transform import ComposeTransformModule, TransformModule

Widths = Sequence[int] | None


class _Pass(NamedTuple):
    """How a draw came about, which spares inverting the layer to score it."""

    layer: "FlowLayer"
    versions: list[int]
    x: Tensor
    log_jacobian: Tensor


_PASSES = WeakIdKeyDictionary()  # By draw, for as long as that lives.


class FlowLayer(TransformModule):
    """A layer that scores its own draws without inverting itself.

    A subclass builds a zuko transform in ``_build``, or defines ``_forward`` and ``_solve``.
    """

    bijective = True
    _keeps_every_draw = False  # Set where the inverse is slow or inexact.

    def __init__(self, event_dim: int) -> None:
        super().__init__()
        real = constraints.real
        self.domain = self.codomain = (
            constraints.independent(real, event_dim) if event_dim else real
        )

    def _build(self) -> Any:
        raise NotImplementedError

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The image of ``x``, and the log Jacobian there."""
        return self._build().call_and_ladj(x)

    def _solve(self, y: Tensor) -> Tensor:
        return self._build().inv(y)

    def _log_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._forward(x)[1]

    def _versions(self) -> list[int]:
        return [parameter._version for parameter in self.parameters()]

    def _remembers(self, y: Tensor) -> bool:
        known = _PASSES.get(y)
        if known is None or known.layer is not self or known.versions != self._versions():
            return False
        if y.grad_fn is not None:
            return True
        # A pass without gradients cannot give any, and may be old, so it is tried again.
        again = self._forward(known.x)[0]
        return not again.requires_grad and torch.equal(again, y)

    def _call(self, x: Tensor) -> Tensor:
        y, log_jacobian = self._forward(x)
        # Draws without gradients tend to be kept, and scored after more training.
        if y.requires_grad or self._keeps_every_draw:
            # The Jacobian's graph must not hold the key, or the entry would never go.
            y = y.view_as(y) if y.requires_grad else y
            _PASSES[y] = _Pass(self, self._versions(), x, log_jacobian)
        return y

    def _inverse(self, y: Tensor) -> Tensor:
        return _PASSES[y].x if self._remembers(y) else self._solve(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        if self._remembers(y) and _PASSES[y].x is x:
            return _PASSES[y].log_jacobian
        return self._log_jacobian(x, y)

    def with_cache(self, cache_size: int = 1) -> Transform:
        return self


class _Layer(FlowLayer):
    def __init__(self, lazy: nn.Module, event_dim: int, context: Tensor | None = None) -> None:
        super().__init__(event_dim)
        self.lazy, self._context = lazy, context

    def _build(self) -> Any:
        built = self.lazy(self._context)
        return built if self.domain.event_dim else built.base


class _ConditionalLayer(ConditionalTransformModule):
    def __init__(self, lazy: nn.Module, event_dim: int) -> None:
        super().__init__()
        self.lazy, self._event_dim = lazy, event_dim

    def condition(self, context: Tensor) -> Transform:
        return _Layer(self.lazy, self._event_dim, context)


def spline_options(count_bins: int, bound: float, order: str = "quadratic") -> dict[str, Any]:
    if order not in ("linear", "quadratic"):
        raise ValueError(f"The order of a spline is 'linear' or 'quadratic', but got {order!r}.")
    return {
        "univariate": partial(import_zuko().transforms.MonotonicRQSTransform, bound=bound),
        "shapes": [(count_bins,), (count_bins,), (count_bins - 1,)],
    }


def _network(input_dim: int, hidden_dims: Widths) -> dict[str, Any]:
    return {"hidden_features": [10 * input_dim] if hidden_dims is None else hidden_dims}


def _autoregressive(size: int, context: int, hidden_dims: Widths, **options: Any) -> nn.Module:
    return import_zuko().flows.MaskedAutoregressiveTransform(
        size, context, order=torch.randperm(size), **_network(size, hidden_dims), **options
    )


def _coupling(
    size: int, context: int, hidden_dims: Widths, split_dim: int | None, **options: Any
) -> nn.Module:
    split_dim = size // 2 if split_dim is None else split_dim
    if not 0 < split_dim < size:
        raise ValueError(
            f"A coupling layer needs 0 < split_dim < input_dim, but got {split_dim} and {size}."
        )
    return import_zuko().flows.GeneralCouplingTransform(
        size, context, torch.arange(size) < split_dim, **_network(size, hidden_dims), **options
    )


class Spline(_Layer):
    """A learnable rational quadratic spline for each entry, which is the identity beyond ``bound``.

    Either ``order`` gives this one kind of spline.
    """

    def __init__(
        self, input_dim: int, count_bins: int = 8, bound: float = 3.0, order: str = "linear"
    ) -> None:
        options = spline_options(count_bins, bound, order)
        super().__init__(import_zuko().flows.ElementWiseTransform(input_dim, **options), 0)


def spline(input_dim: int, **kwargs: Any) -> Spline:
    """Builds a :class:`Spline`."""
    return Spline(input_dim, **kwargs)


def affine_autoregressive(input_dim: int, hidden_dims: Widths = None) -> TransformModule:
    """Shifts and scales each entry by a network of those before it, in a random order."""
    return _Layer(_autoregressive(input_dim, 0, hidden_dims), 1)


def affine_coupling(
    input_dim: int, hidden_dims: Widths = None, split_dim: int | None = None
) -> TransformModule:
    """Keeps the first ``split_dim`` entries, and shifts and scales the rest by their network."""
    return _Layer(_coupling(input_dim, 0, hidden_dims, split_dim), 1)


def spline_autoregressive(
    input_dim: int,
    hidden_dims: Widths = None,
    count_bins: int = 8,
    bound: float = 3.0,
    order: str = "linear",
) -> TransformModule:
    """Like :func:`affine_autoregressive`, with splines."""
    options = spline_options(count_bins, bound, order)
    return _Layer(_autoregressive(input_dim, 0, hidden_dims, **options), 1)


def spline_coupling(
    input_dim: int,
    split_dim: int | None = None,
    hidden_dims: Widths = None,
    count_bins: int = 8,
    bound: float = 3.0,
) -> ComposeTransformModule:
    """A spline for each entry, and then a coupling layer of splines."""
    coupling = _coupling(input_dim, 0, hidden_dims, split_dim, **spline_options(count_bins, bound))
    return ComposeTransformModule([Spline(input_dim, count_bins, bound), _Layer(coupling, 1)])


def conditional_affine_autoregressive(
    input_dim: int, context_dim: int, hidden_dims: Widths = None
) -> ConditionalTransformModule:
    """An :func:`affine_autoregressive` whose network also reads a context."""
    return _ConditionalLayer(_autoregressive(input_dim, context_dim, hidden_dims), 1)


def conditional_affine_coupling(
    input_dim: int, context_dim: int, hidden_dims: Widths = None, split_dim: int | None = None
) -> ConditionalTransformModule:
    """An :func:`affine_coupling` whose network also reads a context."""
    return _ConditionalLayer(_coupling(input_dim, context_dim, hidden_dims, split_dim), 1)


def conditional_spline(
    input_dim: int,
    context_dim: int,
    hidden_dims: Widths = None,
    count_bins: int = 8,
    bound: float = 3.0,
    order: str = "linear",
) -> ConditionalTransformModule:
    """A :class:`Spline` whose knots come from a network of the context."""
    options = _network(input_dim, hidden_dims) | spline_options(count_bins, bound, order)
    lazy = import_zuko().flows.ElementWiseTransform(input_dim, context_dim, **options)
    return _ConditionalLayer(lazy, 0)


def conditional_spline_autoregressive(
    input_dim: int,
    context_dim: int,
    hidden_dims: Widths = None,
    count_bins: int = 8,
    bound: float = 3.0,
    order: str = "linear",
) -> ConditionalTransformModule:
    """A :func:`spline_autoregressive` whose network also reads a context."""
    options = spline_options(count_bins, bound, order)
    return _ConditionalLayer(_autoregressive(input_dim, context_dim, hidden_dims, **options), 1)


def iterated(
    repeats: int, base_fn: Callable[..., Transform], *args: Any, **kwargs: Any
) -> ComposeTransformModule:
    """Chains ``repeats`` transforms, each built by ``base_fn(*args, **kwargs)``."""
    if not isinstance(repeats, int) or repeats < 1:
        raise ValueError(f"repeats must be a positive integer, but got {repeats!r}.")
    return ComposeTransformModule([base_fn(*args, **kwargs) for _ in range(repeats)])
