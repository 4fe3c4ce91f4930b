"""Decentres location-scale families."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ppl import primitives
from ppl.distributions import constraints
from ppl.infer.reparam.reparam import (
    Reparam,
    ReparamMessage,
    ReparamResult,
    derived,
    sample_auxiliary,
    unchanged,
    unwrap,
)


def is_loc_scale(fn: Any) -> bool:
    """Whether ``loc`` shifts and ``scale`` stretches ``fn``. They do not in a log-normal."""
    return {"loc", "scale"} <= fn.arg_constraints.keys() and fn.support is constraints.real


def check_centered(centered: float | Tensor | None) -> None:
    if centered is not None:
        valid = (centered >= 0) & (centered <= 1)
        if not (valid.all() if isinstance(valid, Tensor) else valid):
            raise ValueError(f"centered must be None or lie in [0, 1], but got {centered}.")


class LocScaleReparam(Reparam):
    """Draws ``<site>_decentered`` with location ``c * loc`` and scale ``scale ** c``.

    ``centered`` is c: 0 decentres fully, 1 changes nothing, and None learns it as the parameter
    ``<site>_centered``. ``shape_params`` names the distribution's other parameters; by default
    they are those in its ``arg_constraints``. Observed sites are left as they are.
    """

    def __init__(
        self, centered: float | Tensor | None = None, shape_params: Sequence[str] | None = None
    ) -> None:
        check_centered(centered)
        self.centered, self.shape_params = centered, shape_params

    def apply(self, msg: ReparamMessage) -> ReparamResult:
        name, start, fn, centered = msg["name"], msg["value"], unwrap(msg["fn"]), self.centered
        if msg["is_observed"] or (isinstance(centered, int | float) and centered == 1):
            return unchanged(msg)
        if not is_loc_scale(fn):
            raise TypeError(
                f"LocScaleReparam needs a location-scale family on the real line, but site "
                f"{name!r} is a {type(fn).__name__}. For a transformed one, use TransformReparam."
            )
        event_shape = msg["fn"].event_shape
        if centered is None:
            centered = primitives.param(
                f"{name}_centered",
                lambda: fn.loc.new_full(event_shape, 0.5),
                constraint=constraints.unit_interval,
            )
        keys = fn.arg_constraints if self.shape_params is None else self.shape_params
        parameters = {key: getattr(fn, key) for key in keys}
        if isinstance(centered, int | float) and centered == 0:
            # No arithmetic, so that the new site does not depend on the old one's parents.
            shift, stretch = fn.loc, fn.scale
            parameters.update(loc=fn.loc.new_zeros(()), scale=fn.scale.new_ones(()))
        else:
            parameters.update(loc=fn.loc * centered, scale=fn.scale**centered)
            stretch = fn.scale ** (1 - centered)
            shift = fn.loc - stretch * parameters["loc"]
        noise = sample_auxiliary(
            f"{name}_decentered",
            type(fn)(**parameters),
            msg["fn"].batch_shape + event_shape,
            len(event_shape),
            None if start is None else (start - shift) / stretch,
        )
        return derived(shift + stretch * noise, len(event_shape))
