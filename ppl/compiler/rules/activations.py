"""Activations, normalisations and losses, with their backward operators."""

import math
from collections.abc import Sequence

import torch

from ppl.compiler.ir.graph import Value, require
from ppl.compiler.ir.primitives import reduce
from ppl.compiler.rules.reductions import mean
from ppl.compiler.rules.table import aten, axes_of, lowers, pointwise

_NO_REDUCTION, _MEAN = 0, 1


@pointwise(aten.sigmoid)
def sigmoid(x: Value) -> Value:
    # This exponential cannot overflow, and softplus and log-sigmoid of x share it.
    tail = (-abs(x)).exp()
    return (x < 0).where(tail, 1) / (1 + tail)


@pointwise(aten.sigmoid_backward)
def sigmoid_backward(grad: Value, output: Value) -> Value:
    return grad * (1 - output) * output


@pointwise(aten.tanh_backward)
def tanh_backward(grad: Value, output: Value) -> Value:
    return grad * (1 - output * output)


def _softening(x: Value) -> Value:
    """By how much softplus exceeds ReLU."""
    return (-abs(x)).exp().map("log1p_of_fraction")


def _log_sigmoid(x: Value) -> Value:
    return x.min(0) - _softening(x)


@pointwise(aten.log_sigmoid_forward)
def log_sigmoid_forward(x: Value) -> tuple[Value, Value]:
    return _log_sigmoid(x), (-abs(x)).exp()


@pointwise(aten.log_sigmoid_backward)
def log_sigmoid_backward(grad: Value, x: Value, buffer: Value) -> Value:
    tail = (-abs(x)).exp()
    return grad * ((x < 0).where(1, tail) / (1 + tail))


@pointwise(aten.softplus)
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    z = x * beta
    return (z > threshold).where(x, (z.max(0) + _softening(z)) / beta)


@pointwise(aten.softplus_backward)
def softplus_backward(grad: Value, x: Value, beta: float, threshold: float) -> Value:
    z = x * beta
    return (z > threshold).where(grad, grad * sigmoid(z))


@pointwise(aten.silu)
def silu(x: Value) -> Value:
    return x * sigmoid(x)


@pointwise(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@pointwise(aten.mish)
def mish(x: Value) -> Value:
    return x * softplus(x).map("tanh")


@pointwise(aten.mish_backward)
def mish_backward(grad: Value, x: Value) -> Value:
    gate = softplus(x).map("tanh")
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


@pointwise(aten.relu)
def relu(x: Value) -> Value:
    return x.max(0)


@pointwise(aten.threshold)
def threshold(x: Value, limit: float, value: float) -> Value:
    return (x <= limit).where(value, x)


@pointwise(aten.threshold_backward)
def threshold_backward(grad: Value, x: Value, limit: float) -> Value:
    return (x <= limit).where(0, grad)


@pointwise(aten.leaky_relu)
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return (x > 0).where(x, x * slope)


@pointwise(aten.leaky_relu_backward)
def leaky_relu_backward(grad: Value, x: Value, slope: float, is_result: bool) -> Value:
    return (x > 0).where(grad, grad * slope)


@pointwise(aten.hardtanh)
def hardtanh(x: Value, low: float = -1, high: float = 1) -> Value:
    return x.max(low).min(high)


@pointwise(aten.hardtanh_backward)
def hardtanh_backward(grad: Value, x: Value, low: float, high: float) -> Value:
    return ((x <= low) | (x >= high)).where(0, grad)


@pointwise(aten.elu)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x > 0).where(x * scale, (x * input_scale).map("expm1") * (alpha * scale))


@pointwise(aten.elu_backward)
def elu_backward(
    grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value
) -> Value:
    slope = x + alpha * scale if is_result else (x * input_scale).exp() * (alpha * scale)
    return grad * (x > 0).where(scale, slope * input_scale)


def _gelu_gate(x: Value, approximate: str) -> tuple[Value, Value]:
    """The factor by which GELU multiplies ``x``, and its derivative."""
    if approximate == "tanh":
        slope, cubic = math.sqrt(2 / math.pi), 0.044715
        inner = (slope * (x + cubic * x * x * x)).map("tanh")
        return 0.5 * (1 + inner), 0.5 * slope * (1 - inner * inner) * (1 + 3 * cubic * x * x)
    density = (-0.5 * x * x).exp() * (1 / math.sqrt(2 * math.pi))
    return 0.5 * (1 + (x * math.sqrt(0.5)).map("erf")), density


@pointwise(aten.gelu)
def gelu(x: Value, approximate: str = "none") -> Value:
    return x * _gelu_gate(x, approximate)[0]


@pointwise(aten.gelu_backward)
def gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    gate, slope = _gelu_gate(x, approximate)
    return grad * (gate + x * slope)


def _total(x: Value, axes: Sequence[int]) -> Value:
    return reduce("add", x, axes, keepdim=True)


def _below_peak(x: Value, axes: Sequence[int]) -> Value:
    return x - reduce("max", x, axes, keepdim=True)


@pointwise(aten._softmax)
def softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    weights = _below_peak(x, axes_of(x, dim)).exp()
    return weights / _total(weights, axes_of(x, dim))


@pointwise(aten._safe_softmax)
def safe_softmax(x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    is_empty = reduce("and", x.eq(-math.inf), axes_of(x, dim), keepdim=True)
    return is_empty.where(0, softmax(x, dim, False))


@pointwise(aten._log_softmax)
def log_softmax(x: Value, dim: int, half_to_float: bool) -> Value:
    shifted = _below_peak(x, axes_of(x, dim))
    return shifted - _total(shifted.exp(), axes_of(x, dim)).log()


@pointwise(aten._softmax_backward_data)
def softmax_backward(grad: Value, output: Value, dim: int, dtype: torch.dtype) -> Value:
    return output * (grad - _total(grad * output, axes_of(grad, dim)))


@pointwise(aten._log_softmax_backward_data)
def log_softmax_backward(grad: Value, output: Value, dim: int, dtype: torch.dtype) -> Value:
    return grad - output.exp() * _total(grad, axes_of(grad, dim))


@pointwise(aten.native_layer_norm)
def layer_norm(
    x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> tuple[Value, Value, Value]:
    dims = range(-len(shape), 0)
    centre = mean(x, dims, keepdim=True)
    precision = 1 / (mean((x - centre) * (x - centre), dims, keepdim=True) + eps).sqrt()
    output = (x - centre) * precision
    output = output if weight is None else output * weight
    return (output if bias is None else output + bias), centre, precision


@pointwise(aten.native_layer_norm_backward)
def layer_norm_backward(
    grad: Value,
    x: Value,
    shape: Sequence[int],
    centre: Value,
    precision: Value,
    weight: Value | None,
    bias: Value | None,
    wanted: Sequence[bool],
) -> list[Value]:
    dims, batch = range(-len(shape), 0), range(x.ndim - len(shape))
    standard = (x - centre) * precision
    inner = grad if weight is None else grad * weight
    along = standard * mean(inner * standard, dims, keepdim=True)
    grads = (
        precision * (inner - mean(inner, dims, keepdim=True) - along),
        reduce("add", grad * standard, batch),
        reduce("add", grad, batch),
    )
    return [value for value, is_wanted in zip(grads, wanted, strict=True) if is_wanted]


def _reduced(loss: Value, weight: Value | None, reduction: int) -> Value:
    loss = loss if weight is None else loss * weight
    if reduction == _NO_REDUCTION:
        return loss
    return mean(loss) if reduction == _MEAN else reduce("add", loss, range(loss.ndim))


@pointwise(aten.binary_cross_entropy_with_logits)
def logistic_loss(
    logits: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    reduction: int = _MEAN,
) -> Value:
    log_p = _log_sigmoid(logits)
    if pos_weight is not None:
        log_p = log_p * ((pos_weight - 1) * target + 1)
    return _reduced((1 - target) * logits - log_p, weight, reduction)


@pointwise(aten.binary_cross_entropy)
def cross_entropy(
    p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    require((p >= 0) & (p <= 1) & (target >= 0) & (target <= 1))
    loss = (target - 1) * (-p).log1p().max(-100) - target * p.log().max(-100)
    return _reduced(loss, weight, reduction)


@pointwise(aten.binary_cross_entropy_backward)
def cross_entropy_backward(
    grad: Value, p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    slope = _reduced(grad * (p - target) / ((1 - p) * p).max(1e-12), weight, _NO_REDUCTION)
    return slope / p.size if reduction == _MEAN else slope


@pointwise(aten.mse_loss)
def mse_loss(x: Value, target: Value, reduction: int = _MEAN) -> Value:
    return _reduced((x - target) * (x - target), None, reduction)


@lowers(aten.mse_loss_backward)
def mse_loss_backward(grad: Value, x: Value, target: Value, reduction: int) -> Value:
    norm = 2 / max(x.size, 1) if reduction == _MEAN else 2
    return norm * (x - target.cast(x.dtype)) * grad.cast(x.dtype)
