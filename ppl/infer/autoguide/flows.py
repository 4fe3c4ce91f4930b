"""Autoguides whose posterior is a normalising flow."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ppl.distributions import TorchDistribution
from ppl.distributions.flows import FlowDistribution, import_zuko
from ppl.distributions.transforms import AffineTransform, Transform
from ppl.infer.autoguide.joint import AutoContinuous
from ppl.infer.density.initialization import InitFn, init_to_feasible


class AutoNormalizingFlow(AutoContinuous):
    """Standard normal noise, sent through the map that ``init_transform_fn(latent_dim)`` builds.

    That may be a torch transform (also a module, if it has parameters), a lazy zuko transform,
    or a whole zuko flow such as ``zuko.flows.NSF``, which brings its own noise.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        init_transform_fn: Callable[[int], Any],
        *,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(model, init_to_feasible, create_plates=create_plates)
        self._init_transform_fn = init_transform_fn

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        transform = self._init_transform_fn(self.latent_dim)
        self._is_whole_flow = False
        if not isinstance(transform, Transform):
            lazy = import_zuko().lazy
            self._is_whole_flow = isinstance(transform, lazy.Flow)
            if not isinstance(transform, lazy.Flow | lazy.LazyTransform):
                raise TypeError(
                    "init_transform_fn must return a torch transform, a zuko transform or a zuko "
                    f"flow, but it returned a {type(transform).__name__}."
                )
        if isinstance(transform, nn.Module):
            transform.to(self._init_loc())
        self.transform: Any = transform

    def get_base_dist(self) -> TorchDistribution:
        if self._is_whole_flow:
            return FlowDistribution(self.transform.base())
        return super().get_base_dist()

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        if self._is_whole_flow:
            return self.transform.transform().inv  # A zuko flow maps values to noise.
        return self.transform if isinstance(self.transform, Transform) else self.transform()

    def get_posterior(self, *args: Any, **kwargs: Any) -> TorchDistribution:
        if isinstance(self.transform, Transform):
            return super().get_posterior(*args, **kwargs)
        flow = import_zuko().distributions.NormalizingFlow
        return FlowDistribution(flow(self.get_transform(*args, **kwargs).inv, self.get_base_dist()))


class AutoIAFNormal(AutoNormalizingFlow):
    """An inverse autoregressive flow of ``num_transforms`` affine layers, then a shift ``loc``.

    ``hidden_dim`` gives the widths of each layer's network, and ``init_loc_fn`` the starting shift.
    Other keywords go to ``zuko.flows.MaskedAutoregressiveTransform``.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        hidden_dim: int | Sequence[int] | None = None,
        init_loc_fn: InitFn | None = None,
        num_transforms: int = 1,
        *,
        create_plates: Callable[..., Any] | None = None,
        **init_transform_kwargs: Any,
    ) -> None:
        import_zuko()
        if not isinstance(num_transforms, int) or num_transforms < 1:
            raise ValueError(f"num_transforms must be a positive integer, not {num_transforms!r}.")
        super().__init__(model, self._build_layers, create_plates=create_plates)
        self.init_loc_fn = init_loc_fn or init_to_feasible
        self._widths = [hidden_dim] if isinstance(hidden_dim, int) else hidden_dim
        self._num_transforms, self._layer_options = num_transforms, init_transform_kwargs

    def _build_layers(self, size: int) -> nn.Module:
        zuko, order = import_zuko(), torch.arange(size)
        options = {"hidden_features": self._widths or [3 * size + 1], **self._layer_options}
        layers = (
            zuko.flows.MaskedAutoregressiveTransform(
                size, **{"order": order.flip(0) if layer % 2 else order, **options}
            )
            for layer in range(self._num_transforms)
        )
        return zuko.lazy.LazyComposedTransform(*layers)

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        super()._setup_prototype(*args, **kwargs)
        self.loc = nn.Parameter(self._init_loc())

    def get_transform(self, *args: Any, **kwargs: Any) -> Transform:
        shift = AffineTransform(self.loc, 1.0, event_dim=1)
        return import_zuko().transforms.ComposedTransform(super().get_transform(), shift)
