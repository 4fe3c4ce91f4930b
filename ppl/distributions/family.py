"""Bases for distributions of scalars whose parameters broadcast against each other."""

import math
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ppl.distributions.masking import check_mask_fits, point_inside
from ppl.distributions.numerics import widen
from ppl.distributions.shapes import broadcast_shape
from ppl.distributions.torch_distribution import SCALAR, Shape, TorchDistribution
from ppl.distributions.validation import POSTPONED, check_parameter, holds, may_be_padding

Real = Tensor | float


_EXACT_COUNTS = 2**24  # Beyond this, float32 skips whole numbers.


class Precise:
    """Evaluates torch's closed forms in float64, and replaces its cdf by that from ``_tails``.

    List it before torch's class among the bases.
    """

    cdf: Any = TorchDistribution.cdf
    icdf: Any = TorchDistribution.icdf

    def entropy(self: Any) -> Tensor:
        try:
            return cast(
                Tensor, self._narrowed(cast(Any, super(Precise, self._widened())).entropy())
            )
        except NotImplementedError:
            raise self._lacks("entropy") from None


class WideMoments(Precise):
    """For a family whose mean and variance cancel or overflow on the way in float32."""

    @property
    def mean(self: Any) -> Any:
        return self._narrowed(cast(Any, super(WideMoments, self._widened())).mean)

    @property
    def variance(self: Any) -> Any:
        return self._narrowed(cast(Any, super(WideMoments, self._widened())).variance)


def exact_count(count: Any) -> Any:
    """``count`` as it is, or in float64 if float32 would round it."""
    if isinstance(count, Tensor) and count.is_floating_point():
        return count
    given: Any = (
        count if isinstance(count, Tensor | int | float) else torch.as_tensor(np.asarray(count))
    )
    return (
        count if holds(abs(given) <= _EXACT_COUNTS) else torch.as_tensor(given, dtype=torch.float64)
    )


def exact_bounds(low: Any, high: Any, scale: Any = math.inf) -> tuple[Any, Any]:
    """Bounds that are plain numbers, in float64 if rounding would matter beside the spread."""
    if not all(isinstance(x, int | float) for x in (low, high)):
        return low, high
    spread = min(high - low, scale if isinstance(scale, int | float) else math.inf)
    if any(
        abs(x) < 1e38 and abs(float(np.float32(x)) - x) > 1e-4 * spread > 0 for x in (low, high)
    ):
        return torch.tensor(low, dtype=torch.float64), torch.tensor(high, dtype=torch.float64)
    return low, high


def at_bound(value: Tensor, bound: Tensor) -> Tensor:
    """A value that is finer than ``bound``, and rounds to it, is taken to be at that bound."""
    if not isinstance(value, Tensor) or value.dtype != torch.float64 or bound.dtype == value.dtype:
        return value
    return value + torch.where(value.to(bound.dtype) == bound, bound - value, 0.0).detach()


class ScalarFamily(TorchDistribution):
    """Prepares, checks and expands scalar parameters with few calls into torch."""

    _parameter_names: tuple[str, ...]

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        new = super()._get_checked_instance(cls, _instance)
        new._parameter_names = self._parameter_names  # Torch's expand would leave them behind.
        return new

    def _prepare(self, validate_args: bool | None, **parameters: Any) -> list[Tensor]:
        """Sets the shapes, and returns the parameters as floating tensors of the batch shape.

        Checks come first, so a number is checked without torch and a broadcast tensor only once.
        """
        if validate_args is not None:
            self._validate_args = validate_args
        rules = self.arg_constraints if self._validate_args else {}
        dtype, device, shape = None, None, SCALAR
        for name, value in parameters.items():
            if not isinstance(value, Tensor | float | int):
                parameters[name] = value = as_parameter(self, name, value)
            if isinstance(value, Tensor):
                if dtype is None and value.is_floating_point():
                    dtype = value.dtype
                if value.dim() and value.shape != shape:
                    shape = broadcast_shape(shape, value.shape) if shape else value.shape
                if device is None or value.dim():
                    device = value.device
            if name in rules and not holds(valid := rules[name].check(value)):
                if not (self._has_own_constructor() and may_be_padding(value, valid)):
                    check_parameter(self, name, value, rules[name])
                self._validate_args = POSTPONED
        dtype = dtype or torch.get_default_dtype()
        tensors = []
        for value in parameters.values():
            if not isinstance(value, Tensor):
                value = torch.scalar_tensor(value, dtype=dtype, device=device)
            elif not value.is_floating_point():
                value = value.to(dtype)
            tensors.append(value if value.shape == shape else value.expand(shape))
        self._batch_shape, self._event_shape = shape, SCALAR
        self._parameter_names = tuple(parameters)
        return tensors

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        return self._expand_parameters(batch_shape, _instance)

    def _expand_parameters(self, batch_shape: Shape, _instance: Any, **parts: Any) -> Self:
        for name in self._parameter_names:
            parts[name] = getattr(self, name).expand(batch_shape)
        return self._rebuilt(batch_shape, _instance, **parts)

    def _without_padding(self, mask: Tensor, data: Tensor) -> Self:
        """This distribution, with a valid number for each invalid parameter that ``mask`` hides."""
        is_postponed = self._validate_args is POSTPONED
        if (self._validate_args and not is_postponed) or not self._has_own_constructor():
            return self  # Valid parameters give finite gradients, which the mask turns to 0.
        parameters: dict[str, Any] = {name: getattr(self, name) for name in self._parameter_names}
        if not (is_postponed or torch.is_grad_enabled()):
            return self
        check_mask_fits(mask, data, 0)
        for name, value in parameters.items():
            rule = self.arg_constraints[name]
            keep = mask | rule.check(value)
            parameters[name] = torch.where(keep, value, point_inside(rule, SCALAR, value))
            if is_postponed:
                check_parameter(self, name, parameters[name], rule)
        new = type(self)(**parameters, validate_args=False)
        new._validate_args = is_postponed
        return new.has_rsample_(self.has_rsample)

    def _uniform_noise(self, sample_shape: Shape, like: Tensor) -> Tensor:
        """Draws from the open unit interval."""
        noise = torch.rand(self.shape(sample_shape), dtype=like.dtype, device=like.device)
        return noise.clamp(min=torch.finfo(like.dtype).eps / 4)


def as_parameter(owner: object, name: str, value: Any, like: Tensor | None = None) -> Tensor:
    """Converts a number, list, array or integer tensor to floats, of the kind in ``like``."""
    if isinstance(value, Tensor) and value.is_floating_point():
        return value
    dtype, device = (torch.get_default_dtype(), None) if like is None else (like.dtype, like.device)
    if isinstance(value, Tensor):
        return value.to(dtype)
    try:
        return torch.as_tensor(value, dtype=dtype, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(
            f"Parameter {name} of {type(owner).__name__} must be a tensor or a number, but got "
            f"{type(value).__name__}."
        ) from error


def require_one(owner: object, **choices: object) -> str:
    """Returns the name of the only one of ``choices`` that is not None."""
    given = [name for name, value in choices.items() if value is not None]
    if len(given) != 1:
        raise ValueError(
            f"{type(owner).__name__} needs exactly one of {', '.join(choices)}, "
            f"but got {len(given)}."
        )
    return given[0]


def log_chances(parameter: Tensor, is_logits: bool) -> tuple[Tensor, Tensor]:
    """Returns the logs of a probability and of its complement.

    A sigmoid rounds to 1 from a logit of 17 on, and a fit must be able to go on from there. So
    given a probability of 0 or 1, the other outcome gets the smallest float, and no gradient.
    """
    if is_logits:
        return logsigmoid(parameter), logsigmoid(-parameter)
    tiny, certain = torch.finfo(parameter.dtype).tiny, parameter == 1
    log_complement = torch.where(certain, 0.0, -parameter).log1p()
    return parameter.clamp(min=tiny).log(), torch.where(certain, math.log(tiny), log_complement)


class BinaryFamily(ScalarFamily):
    """A family with a chance of success, given as ``probs`` or as ``logits``.

    Densities use the form that was given, since the conversion rounds. List this class before
    torch's among the bases, and :class:`ScalarFamily` after.
    """

    def _prepare_chance(
        self, validate_args: bool | None, probs: Real | None, logits: Real | None, **others: Real
    ) -> None:
        name = require_one(self, probs=probs, logits=logits)
        given = {**others, name: logits if probs is None else probs}
        prepared = self._prepare(validate_args, **given)
        if isinstance(probs, int | float) and probs in (0, 1):  # A plain number was not rounded.
            self._prepare_chance(validate_args, None, math.inf if probs else -math.inf, **others)
            return
        self.__dict__.update(zip(given, prepared, strict=True))
        self._param = self.__dict__[name]

    @property
    def _is_logits(self) -> bool:
        return self._parameter_names[-1] == "logits"

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = self._expand_parameters(batch_shape, _instance)
        new._param = new.__dict__[self._parameter_names[-1]]
        return new

    def _wide_log_chances(self) -> tuple[Tensor, Tensor]:
        return log_chances(widen(self._param), self._is_logits)
