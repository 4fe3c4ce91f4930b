"""How well Markov chains have mixed.

The rank-normalised estimators are those of Vehtari, Gelman, Simpson, Carpenter and Bürkner
(2021). They give NaN for a quantity that is constant or not finite, and for fewer than four
draws a chain.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_MIN_DRAWS = 4
_NUMBERS_AT_ONCE = 2**16  # This keeps the work arrays in the cache.
_TAILS = (0.05, 0.95)


def _by_quantity(
    estimate: Callable[[np.ndarray], np.ndarray], input: Tensor, chain_dim: int, sample_dim: int
) -> Tensor:
    """Applies a function of arrays of shape ``(quantity, chain, draw)`` to each quantity."""
    if input.dim() < 2:
        raise ValueError(
            f"The draws need a dim for chains and one for draws, but have shape "
            f"{tuple(input.shape)}. For a single chain, pass draws[None]."
        )
    moved = input.detach().movedim((chain_dim, sample_dim), (-2, -1))
    *shape, chains, draws = moved.shape
    rows = moved.reshape(math.prod(shape), chains, draws).cpu()
    result = np.full(len(rows), np.nan)
    if draws >= 2 and chains:
        step = max(_NUMBERS_AT_ONCE // (chains * draws), 1)
        for start in range(0, len(rows), step):
            x = rows[start : start + step].double().contiguous().numpy()
            with np.errstate(all="ignore"):
                varies = np.isfinite(x).all((1, 2)) & (x != x[:, :1, :1]).any((1, 2))
                result[start : start + step] = np.where(varies, estimate(x), np.nan)
    dtype = input.dtype if input.is_floating_point() else torch.get_default_dtype()
    return torch.from_numpy(result).to(input.device, dtype).reshape(shape)


def _of_halves(estimate: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
    """Treats the two halves of each chain as chains, which shows a drift."""

    def split(x: np.ndarray) -> np.ndarray:
        half = x.shape[-1] // 2
        if x.shape[-1] < _MIN_DRAWS:
            return np.full(len(x), np.nan)
        return estimate(np.concatenate([x[..., :half], x[..., -half:]], 1))

    return split


def _normal_scores(x: np.ndarray) -> np.ndarray:
    """Replaces each draw by the normal quantile of its rank. Ties share their mean rank."""
    flat = x.reshape(len(x), -1)
    count, order = flat.shape[1], flat.argsort(1)
    order += count * np.arange(len(x))[:, None]
    ordered = flat.ravel()[order]
    is_new = np.ones(flat.shape, dtype=bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    starts = np.flatnonzero(is_new)
    lengths = np.diff(starts, append=flat.size)
    ranks = torch.arange(2, 2 * count + 1, dtype=torch.float64, device="cpu") / 2
    table = torch.special.ndtri((ranks - 0.375) / (count + 0.25)).numpy()
    scores = np.empty(flat.size)
    scores[order.ravel()] = table[2 * (starts % count) + lengths - 1].repeat(lengths)
    return scores.reshape(x.shape)


def _variances(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean variance within a chain, and the estimate that adds the spread between chains."""
    _, chains, draws = x.shape
    within = x.var(-1, ddof=1).mean(-1)
    between = x.mean(-1).var(-1, ddof=1) if chains > 1 else 0
    return within, within * (draws - 1) / draws + between


def _r_hat(x: np.ndarray) -> np.ndarray:
    within, pooled = _variances(x)
    return np.sqrt(pooled / within)


def _lagged_sums(x: np.ndarray) -> np.ndarray:
    """The sum of the centred products at each lag, averaged over chains."""
    draws = x.shape[-1]
    length = 1 << (2 * draws - 1).bit_length()
    spectrum = np.fft.rfft(x - x.mean(-1, keepdims=True), length)
    return np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(1), length)[:, :draws]


def _correlation_pairs(
    covariances: np.ndarray, within: np.ndarray, pooled: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The correlations at even lags, and their sums with the next ones."""
    correlations = 1 - (within[:, None] - covariances) / pooled[:, None]
    correlations[:, 0] = 1
    stop = correlations.shape[1] // 2 * 2
    return correlations[:, :stop:2], correlations[:, :stop:2] + correlations[:, 1:stop:2]


def _size_for(time: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Antithetic chains can seem to have a correlation time near 0, hence the floor."""
    total = x[0].size
    return total / np.maximum(time, 1 / math.log10(total))


def _ess(x: np.ndarray) -> np.ndarray:
    """Geyer's initial monotone sequence, with the even lag that ends it added for accuracy."""
    draws, rows = x.shape[-1], np.arange(len(x))
    even, pairs = _correlation_pairs(_lagged_sums(x) / draws, *_variances(x))
    ends = pairs <= 0
    ends[:, max((draws - 3) // 2, 0)] = True
    end = ends.argmax(1)
    before = np.arange(pairs.shape[1]) < end[:, None]
    total = np.where(before, np.minimum.accumulate(pairs, 1), 0).sum(1)
    last = np.where(pairs[rows, end] < 0, np.maximum(even[rows, end], 0), even[rows, end])
    return np.where(np.isnan(pairs[:, 0]), x[0].size, _size_for(2 * total - 1 + last, x))


def gelman_rubin(input: Tensor, chain_dim: int = 0, sample_dim: int = 1) -> Tensor:
    """The classic R-hat of two or more chains."""
    if input.dim() > 1 and input.shape[chain_dim] < 2:
        raise ValueError("gelman_rubin needs two or more chains. Use split_gelman_rubin for one.")
    return _by_quantity(_r_hat, input, chain_dim, sample_dim)


def split_gelman_rubin(input: Tensor, chain_dim: int = 0, sample_dim: int = 1) -> Tensor:
    """The classic R-hat of the halves of each chain."""
    return _by_quantity(_of_halves(_r_hat), input, chain_dim, sample_dim)


def effective_sample_size(input: Tensor, chain_dim: int = 0, sample_dim: int = 1) -> Tensor:
    """The number of independent draws that would estimate the mean as well, as Pyro counts it."""

    def estimate(x: np.ndarray) -> np.ndarray:
        within, pooled = _variances(x)
        covariances = _lagged_sums(x) / np.arange(x.shape[-1], 0, -1)
        _, pairs = _correlation_pairs(covariances, within if x.shape[1] > 1 else pooled, pooled)
        later = np.minimum.accumulate(np.maximum(pairs[:, 1:], 0), 1)
        return _size_for(2 * (pairs[:, 0] + later.sum(1)) - 1, x)

    return _by_quantity(estimate, input, chain_dim, sample_dim)


def rank_normalized_r_hat(input: Tensor, chain_dim: int = 0, sample_dim: int = 1) -> Tensor:
    """Split R-hat on ranks: the larger of that for location and that for spread."""

    def estimate(x: np.ndarray) -> np.ndarray:
        folded = np.abs(x - np.median(x, (1, 2), keepdims=True))
        return np.fmax(_r_hat(_normal_scores(x)), _r_hat(_normal_scores(folded)))

    return _by_quantity(_of_halves(estimate), input, chain_dim, sample_dim)


def bulk_ess(input: Tensor, chain_dim: int = 0, sample_dim: int = 1) -> Tensor:
    """The effective sample size of the ranks, which governs means and medians."""
    estimate = _of_halves(lambda x: _ess(_normal_scores(x)))
    return _by_quantity(estimate, input, chain_dim, sample_dim)


def tail_ess(input: Tensor, chain_dim: int = 0, sample_dim: int = 1) -> Tensor:
    """The smaller effective sample size of the 5% and the 95% quantile."""

    def estimate(x: np.ndarray) -> np.ndarray:
        edges = np.quantile(np.sort(x.reshape(len(x), -1)), _TAILS, 1)[..., None, None]
        return np.minimum(*(_of_halves(_ess)((x <= edge).astype(float)) for edge in edges))

    return _by_quantity(estimate, input, chain_dim, sample_dim)
