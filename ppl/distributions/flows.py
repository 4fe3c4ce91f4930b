"""Normalising flows from the optional package ``zuko``, as distributions for ``ppl.sample``."""

import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch.distributions as td
from torch import Size, Tensor

from ppl.common.optional import import_extra
from ppl.distributions import constraints
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution

__all__ = ["FlowDistribution", "import_zuko"]


@cache
def import_zuko() -> ModuleType:
    """Imports zuko, and undoes its switching off of torch's validation for the whole process."""
    # If zuko came first, the earlier setting is lost, and torch's default stands in for it.
    validate = __debug__ if "zuko" in sys.modules else td.Distribution._validate_args
    arg_constraints = vars(td.Distribution)["arg_constraints"]
    zuko = import_extra("zuko", "flows")
    td.Distribution.set_default_validate_args(validate)
    td.Distribution.arg_constraints = arg_constraints  # type: ignore[method-assign]
    for member in vars(zuko.distributions).values():
        if isinstance(member, type) and member.__module__ == zuko.distributions.__name__:
            own: Any = member  # Zuko's classes are written for the settings just undone.
            own._validate_args = False
            if isinstance(own.arg_constraints, property):
                own.arg_constraints = {}
    return zuko


class FlowDistribution(TorchDistribution):
    """The distribution that a zuko flow returns when called, as in ``FlowDistribution(flow(c))``.

    A draw is scored from the pass that made it, so the flow is inverted only for other values.
    """

    def __init__(self, flow: td.Distribution) -> None:
        import_zuko()
        if not isinstance(flow, td.Distribution):
            raise TypeError(
                f"FlowDistribution needs a distribution, but got a {type(flow).__name__}. Call the "
                "flow first, with its context if it has one: FlowDistribution(flow())."
            )
        self.flow = flow
        self.has_rsample = flow.has_rsample
        self._last_draw: tuple[Tensor, Tensor] | None = None
        super().__init__(flow.batch_shape, flow.event_shape)

    @property
    def support(self) -> constraints.Constraint:
        return constraints.independent(constraints.real, len(self.event_shape))

    def expand(self, batch_shape: Shape, _instance: Any = None) -> "FlowDistribution":
        return FlowDistribution(self.flow.expand(Size(batch_shape)))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.flow.sample(Size(sample_shape))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        if not hasattr(self.flow, "rsample_and_log_prob"):
            return self.flow.rsample(Size(sample_shape))
        value, log_prob = self.flow.rsample_and_log_prob(Size(sample_shape))
        self._last_draw = value, log_prob
        return value

    def log_prob(self, value: Tensor) -> Tensor:
        if self._last_draw is not None and value is self._last_draw[0]:
            return self._last_draw[1]
        if self._validate_args:
            self._validate_sample(value)
        return self.flow.log_prob(value)
