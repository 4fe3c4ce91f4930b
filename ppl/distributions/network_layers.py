"""Flow layers whose shifts, scales or splines come from a network that the user supplies."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Transform
from torch.nn.functional import logsigmoid

from ppl.distributions.conditional import ConditionalTransformModule
from ppl.distributions.flow_layers import FlowLayer, Spline, spline_options
from ppl.distributions.shapes import broadcast_shape, sum_rightmost

Network = Callable[..., Any]


class _Affine:
    """Shifts and scales each entry, with the two methods of zuko's transforms that layers use."""

    def __init__(self, shift: Tensor, log_scale: Tensor) -> None:
        self.shift, self.log_scale = shift, log_scale

    def call_and_ladj(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y = self.shift + self.log_scale.exp() * x
        return y, self.log_scale.expand(y.shape)

    def inv(self, y: Tensor) -> Tensor:
        return (y - self.shift) * (-self.log_scale).exp()


def _clip(x: Tensor, low: float, high: float) -> Tensor:
    """Clamps the value and not the gradient, so that training can bring it back."""
    return x.detach().clamp(low, high) + (x - x.detach())


def _spline(outputs: Any, arrange: Network, size: int, options: dict[str, Any]) -> Any:
    """Zuko's splines for ``size`` entries. A fourth output serves only Pyro's linear splines."""
    expected = [(size, *shape) for shape in options["shapes"]]
    knots = [arrange(each) for each in outputs[:3]] if isinstance(outputs, tuple | list) else []
    if [each.shape[-2:] for each in knots] != expected:
        raise ValueError(
            f"The network of a spline must give widths, heights and slopes for {size} entries, "
            f"with {[shape[1] for shape in expected]} numbers for each. Check its param_dims."
        )
    return options["univariate"](*knots)


def _by_entry(size: int) -> Network:
    return lambda flat: flat if flat.shape[-1] % size else flat.unflatten(-1, (size, -1))


class _Autoregressive(FlowLayer):
    autoregressive = True

    def __init__(self, network: Network) -> None:
        super().__init__(1)
        self.arn = network

    def _entrywise(self, x: Tensor) -> Any:
        raise NotImplementedError

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, log_slopes = self._entrywise(x).call_and_ladj(x)
        return y, log_slopes.sum(-1)

    def _solve(self, y: Tensor) -> Tensor:
        x = torch.zeros_like(y)
        for _ in range(y.shape[-1]):  # Each pass makes one more entry right.
            x = self._entrywise(x).inv(y)
        return x


class AffineAutoregressive(_Autoregressive):
    """An inverse autoregressive flow: ``shift + exp(log_scale) * x``.

    ``autoregressive_nn``, such as a ``ppl.nn.AutoRegressiveNN``, gives both from ``x``, and the
    second is clipped. With ``stable``, the map is ``gate * x + (1 - gate) * shift`` instead, where
    ``gate`` is the sigmoid of the second output plus ``sigmoid_bias``.
    """

    def __init__(
        self,
        autoregressive_nn: Network,
        log_scale_min_clip: float = -5.0,
        log_scale_max_clip: float = 3.0,
        sigmoid_bias: float = 2.0,
        stable: bool = False,
    ) -> None:
        super().__init__(autoregressive_nn)
        self._limits = log_scale_min_clip, log_scale_max_clip
        self.sigmoid_bias, self.stable = sigmoid_bias, stable

    def _entrywise(self, x: Tensor) -> _Affine:
        shift, free = self.arn(x)
        if not self.stable:
            return _Affine(shift, _clip(free, *self._limits))
        logit = free + self.sigmoid_bias
        return _Affine(shift * (-logit).sigmoid(), logsigmoid(logit))


class SplineAutoregressive(_Autoregressive):
    """A spline for each entry, whose knots ``autoregressive_nn`` gives from those before it.

    The network's ``param_dims`` are ``[count_bins, count_bins, count_bins - 1]``.
    """

    def __init__(
        self,
        input_dim: int,
        autoregressive_nn: Network,
        count_bins: int = 8,
        bound: float = 3.0,
        order: str = "linear",
    ) -> None:
        super().__init__(autoregressive_nn)
        self.input_dim, self._options = input_dim, spline_options(count_bins, bound, order)

    def _entrywise(self, x: Tensor) -> Any:
        return _spline(self.arn(x), lambda knots: knots.mT, self.input_dim, self._options)


class _Coupling(FlowLayer):
    def __init__(self, split_dim: int, hypernet: Network, dim: int) -> None:
        if dim >= 0:
            raise ValueError(f"A coupling layer counts dim from the right, but got dim={dim}.")
        super().__init__(-dim)
        self.split_dim, self.nn, self.dim = split_dim, hypernet, dim

    def _entrywise(self, kept: Tensor, rest: Tensor) -> Any:
        raise NotImplementedError

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        if not 0 < self.split_dim < x.shape[self.dim]:
            raise ValueError(
                f"A coupling layer with split_dim={self.split_dim} needs more entries than that "
                f"at dim {self.dim}, but got shape {tuple(x.shape)}."
            )
        return x.split([self.split_dim, x.shape[self.dim] - self.split_dim], self.dim)

    def _join(self, kept: Tensor, rest: Tensor) -> Tensor:
        return torch.cat(
            [kept.expand(rest.shape[: self.dim] + kept.shape[self.dim :]), rest], self.dim
        )

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        kept, rest = self._split(x)
        rest, log_slopes = self._entrywise(kept, rest).call_and_ladj(rest)
        return self._join(kept, rest), sum_rightmost(log_slopes, -self.dim)

    def _solve(self, y: Tensor) -> Tensor:
        kept, rest = self._split(y)
        return self._join(kept, self._entrywise(kept, rest).inv(rest))


class AffineCoupling(_Coupling):
    """Keeps the first ``split_dim`` entries along ``dim``, and shifts and scales the rest.

    ``hypernet``, such as a ``ppl.nn.DenseNN``, maps the kept entries, flattened, to the shifts and
    the logs of the scales, which are clipped.
    """

    def __init__(
        self,
        split_dim: int,
        hypernet: Network,
        *,
        dim: int = -1,
        log_scale_min_clip: float = -5.0,
        log_scale_max_clip: float = 3.0,
    ) -> None:
        super().__init__(split_dim, hypernet, dim)
        self._limits = log_scale_min_clip, log_scale_max_clip

    def _entrywise(self, kept: Tensor, rest: Tensor) -> _Affine:
        outputs, shape = self.nn(kept.flatten(self.dim)), rest.shape[self.dim :]
        shift, free = (
            each.expand(*each.shape[:-1], shape.numel()).unflatten(-1, shape) for each in outputs
        )
        return _Affine(shift, _clip(free, *self._limits))


class SplineCoupling(_Coupling):
    """Sends the entries after ``split_dim`` through splines that depend on those before.

    The first entries get splines of their own, unless ``identity`` is set. For ``n`` later entries,
    the ``param_dims`` of ``hypernet`` are ``n`` times ``[count_bins, count_bins, count_bins - 1]``.
    """

    def __init__(
        self,
        input_dim: int,
        split_dim: int,
        hypernet: Network,
        count_bins: int = 8,
        bound: float = 3.0,
        order: str = "linear",
        identity: bool = False,
    ) -> None:
        super().__init__(split_dim, hypernet, -1)
        self._size, self._options = input_dim - split_dim, spline_options(count_bins, bound, order)
        self.lower_spline = None if identity else Spline(split_dim, count_bins, bound)

    def _entrywise(self, kept: Tensor, rest: Tensor) -> Any:
        return _spline(self.nn(kept), _by_entry(self._size), self._size, self._options)

    def _forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        y, log_jacobian = super()._forward(x)
        if self.lower_spline is None:
            return y, log_jacobian
        kept, rest = self._split(y)
        kept, log_slopes = self.lower_spline._forward(kept)
        return self._join(kept, rest), log_jacobian + log_slopes.sum(-1)

    def _solve(self, y: Tensor) -> Tensor:
        if self.lower_spline is not None:
            kept, rest = self._split(y)
            y = self._join(self.lower_spline._solve(kept), rest)
        return super()._solve(y)


class _WithContext(nn.Module):
    def __init__(self, network: Network, context: Tensor) -> None:
        super().__init__()
        self.network, self.context = network, context

    def forward(self, x: Tensor) -> Any:
        return self.network(x, context=self.context)


class _ConditionalNetwork(ConditionalTransformModule):
    def __init__(self, kind: Network, first: tuple, network: Network, options: dict) -> None:
        super().__init__()
        kind(*first, network, **options)  # Wrong options are reported here, and not at first use.
        self.nn, self._recipe = network, (kind, first, options)

    def condition(self, context: Tensor) -> Transform:
        kind, first, options = self._recipe
        return kind(*first, _WithContext(self.nn, context), **options)


class ConditionalAffineAutoregressive(_ConditionalNetwork):
    """An :class:`AffineAutoregressive` with a network like ``ConditionalAutoRegressiveNN``."""

    def __init__(self, autoregressive_nn: Network, **kwargs: Any) -> None:
        super().__init__(AffineAutoregressive, (), autoregressive_nn, kwargs)


class ConditionalSplineAutoregressive(_ConditionalNetwork):
    """A :class:`SplineAutoregressive` with a network like ``ConditionalAutoRegressiveNN``."""

    def __init__(self, input_dim: int, autoregressive_nn: Network, **kwargs: Any) -> None:
        super().__init__(SplineAutoregressive, (input_dim,), autoregressive_nn, kwargs)


class ConditionalAffineCoupling(_ConditionalNetwork):
    """An :class:`AffineCoupling` with a network like ``ConditionalDenseNN``."""

    def __init__(self, split_dim: int, hypernet: Network, **kwargs: Any) -> None:
        super().__init__(AffineCoupling, (split_dim,), hypernet, kwargs)


class _ConditionedSpline(FlowLayer):
    def __init__(self, family: "ConditionalSpline", context: Tensor) -> None:
        super().__init__(0)
        self.family, self.context = family, context

    def _build(self) -> Any:
        size, options = self.family.input_dim, self.family._options
        return _spline(self.family.nn(self.context), _by_entry(size), size, options)

    def forward_shape(self, shape: Any) -> torch.Size:
        return broadcast_shape(shape, (self.family.input_dim,))

    inverse_shape = forward_shape


class ConditionalSpline(ConditionalTransformModule):
    """A spline for each entry, whose knots ``nn`` gives from the context.

    Its ``param_dims`` are ``input_dim`` times ``[count_bins, count_bins, count_bins - 1]``.
    """

    def __init__(
        self,
        nn: Network,
        input_dim: int,
        count_bins: int,
        bound: float = 3.0,
        order: str = "linear",
    ) -> None:
        super().__init__()
        self.nn, self.input_dim = nn, input_dim
        self._options = spline_options(count_bins, bound, order)

    def condition(self, context: Tensor) -> Transform:
        return _ConditionedSpline(self, context)
