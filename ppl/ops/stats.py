"""Summaries of draws, diagnostics of chains, and scores of predictions."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ppl.ops.convergence import (
    bulk_ess,
    effective_sample_size,
    gelman_rubin,
    rank_normalized_r_hat,
    split_gelman_rubin,
    tail_ess,
)
from ppl.ops.precision import in_float64, widest_float

__all__ = [
    "autocorrelation",
    "autocovariance",
    "bulk_ess",
    "crps_empirical",
    "effective_sample_size",
    "energy_score_empirical",
    "fit_generalized_pareto",
    "gelman_rubin",
    "hpdi",
    "pi",
    "quantile",
    "rank_normalized_r_hat",
    "resample",
    "split_gelman_rubin",
    "tail_ess",
    "waic",
    "weighed_quantile",
]

Probs = float | Sequence[float] | Tensor


def _floating(input: Tensor) -> Tensor:
    return input if input.is_floating_point() else input.to(torch.get_default_dtype())


def _as_probs(probs: Probs, like: Tensor) -> Tensor:
    levels = torch.as_tensor(probs, dtype=torch.float64, device="cpu")
    if levels.dim() > 1 or not ((levels >= 0) & (levels <= 1)).all():
        raise ValueError(f"A probability is a number from 0 to 1, but got {probs}.")
    return levels.to(widest_float(like)).to(like.device)


def autocovariance(input: Tensor, dim: int = 0) -> Tensor:
    """The mean centred product at each lag along ``dim``."""
    x = _floating(input).movedim(dim, -1)
    count = x.shape[-1]
    spectrum = torch.fft.rfft(x - x.mean(-1, keepdim=True), 2 * count)
    sums = torch.fft.irfft(spectrum.real**2 + spectrum.imag**2)[..., :count]
    return (sums / torch.arange(count, 0, -1, device=x.device)).movedim(-1, dim)


def autocorrelation(input: Tensor, dim: int = 0) -> Tensor:
    """The autocovariance over the variance; 1 at every lag for a constant."""
    covariance = autocovariance(input, dim)
    variance = covariance.narrow(dim, 0, 1)
    return torch.where(variance == 0, 1.0, covariance / variance)


def resample(input: Tensor, num_samples: int, dim: int = 0, replacement: bool = False) -> Tensor:
    """``num_samples`` random slices of ``input`` along ``dim``."""
    weights = torch.ones(input.shape[dim], device=input.device)
    return input.index_select(dim, torch.multinomial(weights, num_samples, replacement))


def quantile(input: Tensor, probs: Probs, dim: int = 0) -> Tensor:
    """Linearly interpolated quantiles. Several take the place of ``dim``; a number removes it."""
    levels = _as_probs(probs, input)
    ordered = _floating(input).movedim(dim, -1).sort(-1).values
    places = levels.reshape(-1) * (ordered.shape[-1] - 1)
    low, high = ordered[..., places.floor().long()], ordered[..., places.ceil().long()]
    result = torch.where(low == high, low, low.lerp(high, places.frac().to(low)))
    result = torch.where(ordered[..., -1:].isnan(), math.nan, result)
    return result.movedim(-1, dim) if levels.dim() else result[..., 0]


def weighed_quantile(input: Tensor, probs: Probs, log_weights: Tensor, dim: int = 0) -> Tensor:
    """Quantiles of draws with weights. The least draw is at level 0, and the greatest at 1."""
    levels = _as_probs(probs, input).reshape(-1)
    ordered, order = _floating(input).movedim(dim, -1).sort(-1)
    weights = log_weights.to(levels.dtype).softmax(-1)[order]
    reached = (weights.cumsum(-1) - weights[..., :1]).contiguous()
    wanted = (levels * reached[..., -1:]).contiguous()
    above = torch.searchsorted(reached, wanted).clamp(max=ordered.shape[-1] - 1)
    below = (above - 1).clamp(min=0)
    start, stop = reached.gather(-1, below), reached.gather(-1, above)
    share = torch.where(stop > start, (wanted - start) / (stop - start), 1.0).to(ordered)
    return ordered.gather(-1, below).lerp(ordered.gather(-1, above), share).movedim(-1, dim)


def pi(input: Tensor, prob: float, dim: int = 0) -> Tensor:
    """The interval of mass ``prob`` with equal tails; its two ends take the place of ``dim``."""
    _as_probs(prob, input)
    return quantile(input, [(1 - prob) / 2, (1 + prob) / 2], dim)


def hpdi(input: Tensor, prob: float, dim: int = 0) -> Tensor:
    """The narrowest interval of mass ``prob``; its two ends take the place of ``dim``."""
    _as_probs(prob, input)
    ordered, count = input.sort(dim).values, input.shape[dim]
    reach = min(int(prob * count), count - 1)
    lows, highs = (ordered.narrow(dim, start, count - reach) for start in (0, reach))
    best = (highs - lows).argmin(dim, keepdim=True)
    return torch.cat([lows.gather(dim, best), highs.gather(dim, best)], dim)


def waic(
    input: Tensor, log_weights: Tensor | None = None, pointwise: bool = False, dim: int = 0
) -> tuple[Tensor, Tensor]:
    """WAIC on the deviance scale, and the effective number of parameters.

    :param input: the log likelihood of each datum, with the posterior's draws along ``dim``.
    """
    x = input.movedim(dim, -1)
    count = x.shape[-1]
    log_shares = (x.new_zeros(count) if log_weights is None else log_weights).log_softmax(-1)
    mean = (x * log_shares.exp()).sum(-1, keepdim=True)
    penalty = ((x - mean) ** 2 * log_shares.exp()).sum(-1) * count / (count - 1)
    deviance = -2 * ((x + log_shares).logsumexp(-1) - penalty)
    return (deviance, penalty) if pointwise else (deviance.sum(), penalty.sum())


def fit_generalized_pareto(X: Tensor) -> tuple[float, float]:
    """The shape and scale of a generalised Pareto fit to the positive vector ``X``.

    This is the estimator of Zhang and Stephens (2009), with the shape drawn weakly towards 0.5.
    """
    if X.dim() != 1 or len(X) < 2:
        raise ValueError(f"X must be a vector of two or more numbers, not of shape {X.shape}.")
    x, count = in_float64(X.detach()).sort().values, len(X)
    points = 30 + math.isqrt(count)
    steps = torch.arange(points, dtype=x.dtype, device=x.device) + 0.5
    grid = 1 / x[-1] + (1 - (points / steps).sqrt()) / (3 * x[int(count / 4 + 0.5) - 1])
    shapes = torch.log1p(-grid[:, None] * x).mean(1)
    rate = (count * ((-grid / shapes).log() - shapes - 1)).softmax(0) @ grid
    shape = torch.log1p(-rate * x).mean()
    return float((count * shape + 5) / (count + 10)), float(-shape / rate)


def crps_empirical(pred: Tensor, truth: Tensor) -> Tensor:
    """The continuous ranked probability score of each entry; draws lie along the first dim."""
    if pred.shape[1:] != (1,) * (pred.dim() - truth.dim() - 1) + truth.shape:
        raise ValueError(
            f"pred must have a dim of draws and then the shape of truth, but they are "
            f"{tuple(pred.shape)} and {tuple(truth.shape)}."
        )
    ordered, count = _floating(pred).movedim(0, -1).sort(-1).values, len(pred)
    # Each draw is the larger of a pair so many times more often than it is the smaller.
    balance = torch.arange(1 - count, count, 2, device=pred.device)
    errors = ordered - truth[..., None]
    return errors.abs().mean(-1) - (errors * balance).sum(-1) / count**2


def energy_score_empirical(
    pred: Tensor,
    truth: Tensor,
    pred_batch_size: int | None = None,
    cdist: Callable[[Tensor, Tensor], Tensor] = torch.cdist,
) -> Tensor:
    """The energy score of draws of shape ``(..., draws, size)`` for ``truth`` of ``(..., size)``.

    ``pred_batch_size`` limits how many draws are compared with all the others at once.
    """
    if pred.dim() == truth.dim() + 1:
        truth = truth.unsqueeze(-2)
    elif pred.dim() != truth.dim():
        raise ValueError(
            f"pred must have one more dim than truth, but their shapes are {tuple(pred.shape)} and "
            f"{tuple(truth.shape)}."
        )
    count = pred.shape[-2]
    parts = pred.split(pred_batch_size or count, -2)
    spread = torch.stack([cdist(pred, part).sum((-2, -1)) for part in parts]).sum(0)
    return cdist(pred, truth).mean((-2, -1)) - spread / (2 * count**2)
