"""Logarithms whose values and gradients stay right at the edges of their domains."""

import math

import torch
from torch import Tensor

from ppl.ops.precision import widest_float


def widen(tensor: Tensor) -> Tensor:
    """Converts to float64, on every device that has it."""
    return tensor.to(widest_float(tensor))


def safe_log(x: Tensor) -> Tensor:
    """``log(x)``, whose gradient at 0 is 0, so that an entry of weight 0 spreads no NaN."""
    zero = x == 0
    return torch.where(zero, -math.inf, torch.where(zero, 1.0, x).log())


def safe_logsumexp(x: Tensor, dim: int) -> Tensor:
    """``logsumexp``, with finite gradients even where every term is -inf."""
    peak = x.detach().amax(dim, keepdim=True)
    peak = torch.where(peak.isinf(), 0.0, peak)
    return safe_log((x - peak).exp().sum(dim)) + peak.squeeze(dim)


def log_add(x: Tensor, y: Tensor) -> Tensor:
    """``logaddexp``, whose second derivative does not overflow for distant terms."""
    return safe_logsumexp(torch.stack(torch.broadcast_tensors(x, y)), 0)


def weigh(count: Tensor, log_x: Tensor) -> Tensor:
    """``count * log_x``, where 0 times -inf is 0."""
    return count * torch.where((count == 0) & (log_x == -math.inf), 0.0, log_x)


def log_power(x: Tensor, exponent: Tensor) -> Tensor:
    """``log(x ** exponent)``, with finite gradients at ``x = 0``."""
    zero = x == 0
    limit = torch.where(exponent == 0, 0.0, exponent.detach() * -math.inf)
    return torch.where(zero, limit, exponent * torch.where(zero, 1.0, x).log())


def log_probability(p: Tensor) -> Tensor:
    """``log(p)``, which is -inf at 0, with a gradient that never overflows."""
    return torch.where(p == 0, -math.inf, p.clamp(min=torch.finfo(p.dtype).tiny).log())


def log1mexp(x: Tensor) -> Tensor:
    """``log(1 - exp(x))`` for ``x <= 0``, with all its digits at both ends."""
    is_far = x < -1
    far = (-torch.where(is_far, x, -1.0).exp()).log1p()
    return torch.where(is_far, far, safe_log(-torch.where(is_far, -1.0, x).expm1()))


def log_rising(x: Tensor, step: Tensor) -> Tensor:
    """``lgamma(x + step) - lgamma(x)``, also where ``x`` is so large that these cancel."""
    is_large = x > 1e6
    large = torch.where(is_large, x, 1e6)
    stirling = (large + step - 0.5) * (step / large).log1p() + step * (large.log() - 1)
    stirling = stirling - step / large / (large + step) / 12
    return torch.where(is_large, stirling, (x + step).lgamma() - x.lgamma())


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """The log of the beta function."""
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def log_multisets(kinds: Tensor, count: Tensor) -> Tensor:
    """The log of ``C(kinds + count - 1, count)``, for real ``kinds``."""
    return (kinds + count).lgamma() - kinds.lgamma() - (count + 1).lgamma()
