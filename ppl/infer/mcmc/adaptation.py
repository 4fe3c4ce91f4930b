"""The windows of warm-up, and the metric that each one estimates.

For a normal posterior, the covariance of the gradients is the inverse of that of the draws. The
metric is their geometric mean, which minimises the Fisher divergence from a standard normal, as
in nutpie. Unlike the covariance of the draws alone, it is right long before a chain has mixed.
"""

from collections.abc import Sequence

import numpy as np

from ppl.infer.mcmc.native.metric import Metric

FIRST_WINDOW = 5
_GROWTH = 1.4
_FINAL_SHARE = 0.15
_MIN_WARMUP = 20
_LONG_WINDOW = 100
_RIDGE = 1e-6
# A direction is stretched unasked only where draws that did not suggest it confirm this factor.
_CLEAR_STRETCH = 1.5
_MIN_DRAWS_FOR_DIRECTIONS = 20
_MAX_DRAWS_FOR_DIRECTIONS = 200
# Each direction adds to the cost of every step, which must not dwarf that of the gradient.
_MIN_RANK_LIMIT, _MAX_DIRECTION_ENTRIES = 4, 2**15


def metric_windows(warmup_steps: int, first: int = FIRST_WINDOW) -> list[int]:
    """The lengths of the windows that end in a new metric. The rest tunes the step size alone."""
    if warmup_steps < _MIN_WARMUP:
        return []
    left = warmup_steps - max(int(warmup_steps * _FINAL_SHARE), _MIN_WARMUP // 2)
    windows, length = [], float(first)
    while left >= length * (1 + _GROWTH):
        windows.append(int(length))
        left, length = left - int(length), length * _GROWTH
    return [*windows, left]


def starting_metric(gradient: np.ndarray) -> Metric:
    """Shrinks the coordinates in which the density is steep."""
    return Metric.diagonal(np.maximum(np.abs(gradient), 1) ** -0.5)


def estimate_metric(
    old: Metric,
    positions: np.ndarray,
    gradients: np.ndarray,
    blocks: Sequence[np.ndarray],
    searches: bool,
) -> Metric:
    """The metric for a window's draws, which is dense within each of ``blocks`` of coordinates.

    With ``searches``, it stretches any directions in which a diagonal metric is clearly wrong.
    """
    if (positions[1:] != positions[:-1]).any(1).sum() < 2:
        return old
    with np.errstate(all="ignore"):
        scale, spread = _scales(positions, gradients), positions.std(0)
        # A constant gradient, as in an exponential tail, says nothing of the scale.
        scale = np.where(scale < 1e6 * spread, scale, spread)
        if len(positions) >= _LONG_WINDOW:  # The spread is known by now, and favours slow entries.
            scale = np.sqrt(scale * spread)
        scale = np.where((scale > 1e-100) & (scale < 1e100), scale, old.scale)
    metric = Metric.diagonal(scale)
    if len(positions) < _MIN_DRAWS_FOR_DIRECTIONS:
        return metric
    for block in [np.arange(len(scale))] if searches else blocks:
        x, g = positions[:, block] / scale[block], gradients[:, block] * scale[block]
        try:
            with np.errstate(all="raise", under="ignore"):
                is_determined = not searches and len(x) > 3 * len(block)
                rows, stretches = _fit(x, g) if is_determined else _confirmed_fit(x, g)
        except (np.linalg.LinAlgError, FloatingPointError):
            continue
        if searches:
            limit = max(_MIN_RANK_LIMIT, _MAX_DIRECTION_ENTRIES // len(scale))
            strongest = np.argsort(-np.abs(np.log(stretches)))[:limit]
            rows, stretches = rows[strongest], stretches[strongest]
        directions = np.zeros((len(rows), len(scale)))
        directions[:, block] = rows
        metric = metric._replace(
            directions=np.concatenate([metric.directions, directions]),
            stretches=np.concatenate([metric.stretches, stretches]),
        )
    return metric


def _scales(x: np.ndarray, g: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    return ((x.var(0) + ridge) / (g.var(0) + ridge)) ** 0.25


def _fit(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The eigenvectors, and roots of the eigenvalues, of the S with ``S cov(g) S = cov(x)``."""
    x, g = x - x.mean(0), g - g.mean(0)
    count, size = x.shape
    basis = np.linalg.qr(np.concatenate([x, g]).T)[0] if size > 2 * count else np.eye(size)
    x, g = x @ basis, g @ basis
    ridge = _RIDGE * np.eye(basis.shape[1])
    root = np.linalg.cholesky(g.T @ g / count + ridge)
    # Singular values keep twice the digits that the eigenvalues of the product would.
    _, values, vectors = np.linalg.svd(np.linalg.cholesky(x.T @ x / count + ridge).T @ root)
    directions, stretches, _ = np.linalg.svd(np.linalg.solve(root.T, vectors.T * values**0.5))
    return (basis @ directions).T, stretches


def _confirmed_fit(x: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds directions in the earlier draws, and measures them on the later ones."""
    split = 2 * len(x) // 3
    earlier = slice(0, split, -(-split // _MAX_DRAWS_FOR_DIRECTIONS))
    rows, proposed = _fit(x[earlier], g[earlier])
    stretches = _scales(x[split:] @ rows.T, g[split:] @ rows.T, _RIDGE)
    clear = np.minimum(proposed, stretches) > _CLEAR_STRETCH
    clear |= np.maximum(proposed, stretches) < 1 / _CLEAR_STRETCH
    return rows[clear], stretches[clear]
