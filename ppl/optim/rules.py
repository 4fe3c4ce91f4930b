"""Update rules, each written once for Python numbers (eager) and scalar tensors (recorded).

A rule is an immutable set of options. It acts on a :class:`Batch` of parameters that share their
step count and learning rate.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

Scalar = float | Tensor
Tensors = list[Tensor] | tuple[Tensor, ...]

# These choose among torch's kernels for one formula, and we have a single kernel.
_KERNEL_HINTS = ("foreach", "fused", "capturable")


class Batch(NamedTuple):
    params: list[Tensor]
    grads: list[Tensor]  # Read only.
    buffers: Mapping[str, list[Tensor]]
    scalars: Mapping[str, Scalar]  # "step" (1 at the first update), and options that vary.


@dataclass(frozen=True, kw_only=True)
class Rule(ABC):
    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        """Builds the rule from an optimizer's keyword arguments, and checks them."""
        known = [field.name for field in fields(cls)]
        values = {}
        for name, value in options.items():
            if name in _KERNEL_HINTS or (name == "differentiable" and not value):
                continue
            if name not in known:
                raise TypeError(f"{cls.__name__} has no option {name!r}. Its options are {known}.")
            values[name] = cls._checked(name, value)
        return cls(**values)

    @classmethod
    def _checked(cls, name: str, value: Any) -> object:
        if isinstance(getattr(cls, name), bool):
            return bool(value)
        wanted = "two numbers in [0, 1)" if name == "betas" else "a number that is 0 or more"
        message = f"{cls.__name__} needs {name} to be {wanted}, but got {value!r}."
        try:
            if name == "betas":
                first, second = map(float, value)
                if 0 <= first < 1 and 0 <= second < 1:
                    return first, second
            elif value >= 0 and (math.isfinite(value) or name == "clip_norm"):
                return float(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(message) from error
        raise ValueError(message)

    @property
    def lr_factor(self) -> float:
        """What the learning rate is multiplied by before each update."""
        return 1.0

    @abstractmethod
    def initial_buffers(self) -> dict[str, float]:
        """The name and starting value of each tensor kept per parameter."""

    @abstractmethod
    def apply(self, batch: Batch) -> None:
        """Updates the parameters and buffers in place."""


@dataclass(frozen=True, kw_only=True)
class _TorchRule(Rule):
    """The options that torch's optimizers have in common."""

    lr: float = 1e-3
    weight_decay: float = 0.0
    maximize: bool = False

    def _descent_grads(self, batch: Batch, penalize: bool = True) -> Tensors:
        grads = torch._foreach_neg(batch.grads) if self.maximize else batch.grads
        return _penalized(grads, batch.params, self.weight_decay if penalize else 0.0)


@dataclass(frozen=True, kw_only=True)
class SGD(_TorchRule):
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> Self:
        rule = super().from_options(options)
        if rule.nesterov and (rule.dampening or not rule.momentum):
            raise ValueError("SGD with nesterov=True needs a positive momentum and no dampening.")
        return rule

    def initial_buffers(self) -> dict[str, float]:
        return {"momentum_buffer": 0.0} if self.momentum else {}

    def apply(self, batch: Batch) -> None:
        grads, lr = self._descent_grads(batch), batch.scalars["lr"]
        if velocity := batch.buffers.get("momentum_buffer"):
            momentum = batch.scalars.get("momentum", self.momentum)
            _scale(velocity, momentum)
            _add(velocity, grads, 1 - _after_first_step(self.dampening, batch))
            if self.nesterov:
                _add(batch.params, velocity, -lr * momentum)
            else:
                grads = velocity
        _add(batch.params, grads, -lr)


@dataclass(frozen=True, kw_only=True)
class Adam(_TorchRule):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    amsgrad: bool = False
    decoupled_weight_decay: bool = False

    def initial_buffers(self) -> dict[str, float]:
        peak = {"max_exp_avg_sq": 0.0} if self.amsgrad else {}
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0, **peak}

    def apply(self, batch: Batch) -> None:
        grads = self._descent_grads(batch, penalize=not self.decoupled_weight_decay)
        step, lr = batch.scalars["step"], batch.scalars["lr"]
        beta1, beta2 = _betas(self.betas, batch)
        if self.decoupled_weight_decay and self.weight_decay:
            _scale(batch.params, 1 - lr * self.weight_decay)
        mean, square = batch.buffers["exp_avg"], batch.buffers["exp_avg_sq"]
        _average(mean, grads, 1 - beta1)
        _average_square(square, grads, 1 - beta2)
        if self.amsgrad:
            torch._foreach_maximum_(batch.buffers["max_exp_avg_sq"], square)
            square = batch.buffers["max_exp_avg_sq"]
        # The second moment's bias correction goes into the scalars, which saves a pass.
        correction = _sqrt(1 - _power(beta2, step))
        rate = lr * correction / (1 - _power(beta1, step))
        _add_ratio(batch.params, mean, _root_plus(square, self.eps * correction), -rate)


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    weight_decay: float = 0.01
    decoupled_weight_decay: bool = True


@dataclass(frozen=True, kw_only=True)
class RMSprop(_TorchRule):
    lr: float = 0.01
    alpha: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def initial_buffers(self) -> dict[str, float]:
        needed = {"square_avg": True, "grad_avg": self.centered, "momentum_buffer": self.momentum}
        return {name: 0.0 for name, wanted in needed.items() if wanted}

    def apply(self, batch: Batch) -> None:
        grads, lr = self._descent_grads(batch), batch.scalars["lr"]
        square = batch.buffers["square_avg"]
        _average_square(square, grads, 1 - self.alpha)
        if self.centered:
            mean = batch.buffers["grad_avg"]
            _average(mean, grads, 1 - self.alpha)
            square = list(torch._foreach_addcmul(square, mean, mean, -1))
            torch._foreach_clamp_min_(square, 0)  # Rounding must not lead to a NaN root.
        spread = _root_plus(square, self.eps)
        if velocity := batch.buffers.get("momentum_buffer"):
            _scale(velocity, batch.scalars.get("momentum", self.momentum))
            _add_ratio(velocity, grads, spread, 1.0)
            _add(batch.params, velocity, -lr)
        else:
            _add_ratio(batch.params, grads, spread, -lr)


@dataclass(frozen=True, kw_only=True)
class Adagrad(_TorchRule):
    lr: float = 0.01
    lr_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10

    def initial_buffers(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def apply(self, batch: Batch) -> None:
        grads, total = self._descent_grads(batch), batch.buffers["sum"]
        torch._foreach_addcmul_(total, grads, grads)
        rate = batch.scalars["lr"] / (1 + (batch.scalars["step"] - 1) * self.lr_decay)
        _add_ratio(batch.params, grads, _root_plus(total, self.eps), -rate)


@dataclass(frozen=True, kw_only=True)
class ClippedAdam(Rule):
    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float = 10.0
    lrd: float = 1.0
    centered_variance: bool = False

    @property
    def lr_factor(self) -> float:
        return self.lrd

    def initial_buffers(self) -> dict[str, float]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0}

    def apply(self, batch: Batch) -> None:
        clipped = torch._foreach_clamp_min(batch.grads, -self.clip_norm)
        torch._foreach_clamp_max_(clipped, self.clip_norm)
        grads = _penalized(clipped, batch.params, self.weight_decay)
        step, lr = batch.scalars["step"], batch.scalars["lr"]
        beta1, beta2 = _betas(self.betas, batch)
        mean, square = batch.buffers["exp_avg"], batch.buffers["exp_avg_sq"]
        _average(mean, grads, 1 - beta1)
        if self.centered_variance:
            grads = torch._foreach_sub(grads, mean)
        _average_square(square, grads, 1 - beta2)
        rate = lr * _sqrt(1 - _power(beta2, step)) / (1 - _power(beta1, step))
        _add_ratio(batch.params, mean, _root_plus(square, self.eps), -rate)


@dataclass(frozen=True, kw_only=True)
class AdagradRMSProp(Rule):
    eta: float = 1.0
    delta: float = 1e-16
    t: float = 0.1

    def initial_buffers(self) -> dict[str, float]:
        return {"sum": 0.0}

    def apply(self, batch: Batch) -> None:
        square = batch.buffers["sum"]
        _average_square(square, batch.grads, 1 - _after_first_step(1 - self.t, batch))
        rate = self.eta * _power(batch.scalars["step"], self.delta - 0.5)
        _add_ratio(batch.params, batch.grads, _root_plus(square, 1.0), -rate)


def real_dense(tensor: Tensor) -> Tensor:
    """The form in which rules take tensors: a complex entry is a pair of reals, as in torch."""
    if tensor.is_sparse:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _betas(constant: tuple[float, float], batch: Batch) -> tuple[Scalar, Scalar]:
    return batch.scalars.get("beta1", constant[0]), batch.scalars.get("beta2", constant[1])


def _after_first_step(value: float, batch: Batch) -> Scalar:
    """Zero at the first step and ``value`` from then on."""
    if not value:
        return 0.0
    earlier = batch.scalars["step"] - 1
    return value * (earlier.clamp(max=1) if isinstance(earlier, Tensor) else min(earlier, 1))


def _sqrt(x: Scalar) -> Scalar:
    return x.sqrt() if isinstance(x, Tensor) else math.sqrt(x)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    if isinstance(base, Tensor):
        return (exponent * base.log()).exp()
    if isinstance(exponent, Tensor):
        return (exponent * math.log(base)).exp() if base else 0.0
    return math.pow(base, exponent)


def _penalized(grads: Tensors, params: list[Tensor], weight_decay: float) -> Tensors:
    return torch._foreach_add(grads, params, alpha=weight_decay) if weight_decay else grads


def _scale(targets: list[Tensor], factor: Scalar) -> None:
    torch._foreach_mul_(targets, factor)


def _add(targets: list[Tensor], values: Tensors, factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        if not values[0].is_cpu:  # A scalar parameter would be widened, which some devices refuse.
            factor = factor.to(values[0].dtype)
        torch._foreach_add_(targets, torch._foreach_mul(values, factor))
    else:
        torch._foreach_add_(targets, values, alpha=factor)


def _add_ratio(targets: list[Tensor], top: Tensors, bottom: Tensors, factor: Scalar) -> None:
    if isinstance(factor, Tensor):
        _add(targets, torch._foreach_div(top, bottom), factor)
    else:
        torch._foreach_addcdiv_(targets, top, bottom, factor)


def _average(averages: list[Tensor], values: Tensors, weight: Scalar) -> None:
    if isinstance(weight, Tensor):
        _add(averages, torch._foreach_sub(values, averages), weight)
    else:
        torch._foreach_lerp_(averages, values, weight)


def _average_square(averages: list[Tensor], values: Tensors, weight: Scalar) -> None:
    _scale(averages, 1 - weight)
    if isinstance(weight, Tensor):
        _add(averages, torch._foreach_mul(values, values), weight)
    else:
        torch._foreach_addcmul_(averages, values, values, weight)


def _root_plus(squares: list[Tensor], offset: Scalar) -> Tensors:
    roots = torch._foreach_sqrt(squares)
    if isinstance(offset, Tensor):
        torch._foreach_add_(roots, [offset] * len(roots))
    else:
        torch._foreach_add_(roots, offset)
    return roots
