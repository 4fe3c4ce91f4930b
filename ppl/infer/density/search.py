"""Finds where the posterior lies, and its scale in each direction, before stochastic steps begin.

Both stages maximise the ELBO of a normal distribution over a fixed set of draws. Unlike the
density, which is unbounded in the neck of a hierarchical model, that has a useful maximum.
"""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ppl.infer.density.initialization import InitFn, init_to_sample
from ppl.infer.density.surface import Array, Surface, normals

MAX_FULL_RANK = 200
_MOST_STARTS, _MORE_STARTS = 25, 5
_MEMORY = 20
_PATIENCE = 10
_HALVINGS = 20


class Mode(NamedTuple):
    """A normal approximation. ``scale`` is a vector, or a square root of the covariance."""

    elbo: float  # Up to a constant.
    loc: Array
    scale: Array
    params: Array


def find_modes(
    surface: Surface,
    count: int | None = None,
    among_data: InitFn | None = None,
    seconds: float = 0.25,
) -> list[Mode]:
    """Mean-field approximations from ``count`` starts, the best first.

    By default there are as many as take about ``seconds``, and more if they disagree. A mixture
    passes ``among_data``, a strategy for its locations, and always gets more.
    """
    size, limit = len(surface.origin), surface.spent + seconds
    usual = surface.affordable(4 * seconds, 1000 if size > 10 else 3000, 5000) // 1000
    usual, most = (usual, _MOST_STARTS) if size else (1, _MORE_STARTS)

    def starts(modes: list[Mode]) -> Iterator[Array]:
        fresh = _starts(surface, among_data)
        for number in range(count or most):
            if count is None and number >= usual and (surface.spent > limit or not size):
                is_settled = among_data is None and _agree(surface, modes)
                if is_settled or number >= _MORE_STARTS * usual:
                    return
            yield _hop(modes) if modes and number > 5 and number % 3 == 1 else next(fresh)

    return descend(surface, starts)


def descend(surface: Surface, starts: Callable[[list[Mode]], Iterable[Array]]) -> list[Mode]:
    """The distinct ends of searches, the best first. ``starts`` sees those found so far."""
    size, params = len(surface.origin), surface.get_params()
    half = normals(surface.affordable(1.0, 2000, 4000) // 1000, size)
    noise = np.concatenate([half, -half]) / np.sqrt(np.mean(half**2, 0)) if size else half[:1]
    iterations = surface.affordable(2.0, 600, 8000) // len(noise)
    if size <= MAX_FULL_RANK and not len(params):  # Newton steps are quicker along a ridge.
        iterations = min(iterations, 200)
    modes: list[Mode] = []
    with np.errstate(all="ignore"):
        for number, start in enumerate(starts(modes)):
            jitter = normals(len(params)) if number and not size else 0
            mode = _mean_field(surface, start, params + jitter, noise, iterations, modes)
            if mode.elbo > -math.inf and not _is_known(mode, modes):
                modes.append(mode)
    surface.set_params(params)
    return sorted(modes, key=lambda mode: -mode.elbo)


def are_apart(surface: Surface, first: Array, second: Array) -> bool:
    """Whether a valley lies between two points. Searches that stall along a ridge have none."""
    values = surface.at(np.linspace(first, second, 12))[0]
    return bool(values[1:-1].min() < min(values[0], values[-1]) - 1)


def _agree(surface: Surface, modes: list[Mode]) -> bool:
    return bool(modes) and not any(are_apart(surface, modes[0].loc, x.loc) for x in modes[1:])


def _is_known(mode: Mode, modes: list[Mode]) -> bool:
    return any(
        mode.elbo < other.elbo + 0.1 and (np.abs(mode.loc - other.loc) < 3 * other.scale).all()
        for other in modes
        if not len(mode.params)
    )


def _starts(surface: Surface, among_data: InitFn | None) -> Iterator[Array]:
    """Mirrored pairs find both modes of a symmetric posterior, and draws those of a prior."""

    def by(*strategies: InitFn) -> Iterator[Array]:
        return (x for x in map(surface.position_by, strategies) if x is not None)

    yield surface.origin
    for reach in itertools.cycle([1.2, 2.5]):
        nearby = reach * normals(len(surface.origin))
        yield from (nearby, -nearby)
        yield from by(init_to_sample, *[among_data or init_to_sample] * 3)


def _hop(modes: list[Mode]) -> Array:
    """A start near the best mode. The modes so far show the scale of the data, as no prior need."""
    best, locs = max(modes, key=lambda mode: mode.elbo), np.stack([mode.loc for mode in modes])
    reach = np.maximum(locs.std(0), np.maximum(np.abs(best.loc) / 2, 1))
    is_moved = normals(len(reach)) > -0.3
    return best.loc + is_moved * reach * normals(len(reach))


def _mean_field(
    surface: Surface, start: Array, params: Array, noise: Array, iterations: int, known: list[Mode]
) -> Mode:
    size = len(start)
    loc, log_scale, rest = slice(size), slice(size, 2 * size), slice(2 * size, None)

    def objective(x: Array) -> tuple[float, Array]:
        surface.set_params(x[rest])
        offsets = noise * np.exp(x[log_scale])
        values, slopes = surface.at(x[loc] + offsets)
        mean = slopes.mean(0)
        by_scale = (slopes[:, loc] * offsets).mean(0) + 1
        return -values.mean() - x[log_scale].sum(), -np.concatenate(
            [mean[loc], by_scale, mean[size:]]
        )

    def metric(x: Array) -> Array:
        return np.concatenate([np.exp(2 * x[log_scale]), np.full(size, 0.5), np.ones(len(params))])

    for initial, reach in ((-2, 1), (-6, 1), (-8, 0.03), (-12, 0.001), (-20, 0)):
        near = surface.origin + reach * (start - surface.origin)  # The model is defined there.
        x = np.concatenate([near, np.full(size, initial), params])
        if objective(x)[0] < math.inf:
            break
    mode = Mode(-math.inf, start, np.ones(size), params)
    recent: deque[float] = deque(maxlen=_PATIENCE)
    for loss, point in itertools.islice(_lbfgs(objective, metric, x, log_scale), iterations):
        mode = Mode(-loss, point[loc], np.exp(point[log_scale]), point[rest])
        recent.append(loss)
        has_stalled = recent[0] - loss < (1e-6 if len(params) else 0.02)
        if (has_stalled and len(recent) == _PATIENCE) or _is_known(mode, known):
            break
    return mode


def _lbfgs(
    objective: Callable[[Array], tuple[float, Array]],
    metric: Callable[[Array], Array],
    x: Array,
    limited: slice,
) -> Iterator[tuple[float, Array]]:
    """Yields the iterates of L-BFGS, with ``metric(x)`` as the first guess of the inverse Hessian.

    The entries in ``limited`` move by at most 2 in a step. Torch's optimizer has neither feature,
    and is slow to import.
    """
    loss, slope = objective(x)
    pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    while loss < math.inf:
        yield loss, x
        direction = -_inverse_hessian_times(slope, pairs, metric(x))
        rate = min(1.0, 2 / np.abs(direction[limited]).max(initial=1e-9))
        for _ in range(_HALVINGS):
            new_loss, new_slope = objective(x + rate * direction)
            if new_loss < loss + 1e-4 * rate * (slope @ direction):
                break
            rate /= 3
        else:
            if not pairs:
                break
            pairs.clear()
            continue
        move, change = rate * direction, new_slope - slope
        if (curvature := move @ change) > 0:
            pairs.append((move, change, curvature))
        else:
            pairs.clear()
        x, loss, slope = x + move, new_loss, new_slope


def _inverse_hessian_times(
    slope: Array, pairs: deque[tuple[Array, Array, float]], metric: Array
) -> Array:
    if not pairs:
        return metric * slope / max(math.sqrt(slope @ (metric * slope)) / 10, 1.0)
    result, weights = slope.copy(), []
    for move, change, curvature in reversed(pairs):
        weights.append(move @ result / curvature)
        result -= weights[-1] * change
    _, change, curvature = pairs[-1]
    result *= metric * (curvature / (change @ (metric * change)))
    for (move, change, curvature), weight in zip(pairs, reversed(weights), strict=True):
        result += (weight - change @ result / curvature) * move
    return result


def add_correlations(surface: Surface, mode: Mode) -> Mode:
    """Goes on to a full covariance, by Newton steps with the Hessian averaged over the draws.

    Regressing gradients on draws gives that average, exactly so for a normal posterior.
    """
    size = len(mode.loc)
    count = max(surface.affordable(0.02, 8, 3 * size + 100), size + 4)
    noise = np.linalg.qr(normals(count, size))[0] * math.sqrt(count)
    noise = np.concatenate([noise, -noise])

    def evaluate(loc: Array, root: Array) -> tuple[float, Array]:
        values, slopes = surface.at(loc + noise @ root.T)
        return values.mean() + np.linalg.slogdet(root)[1], slopes[:, :size] @ root

    with np.errstate(all="ignore"):
        for shrinkage in (1.0, 0.3, 0.03):  # These draws reach further than the earlier ones.
            loc, root = mode.loc, np.diag(mode.scale * shrinkage)
            elbo, slopes = evaluate(loc, root)
            if elbo > -math.inf:
                break
        for _ in range(40 if elbo > -math.inf else 0):
            hessian = -noise.T @ slopes / len(noise)
            curvatures, axes = np.linalg.eigh((hessian + hessian.T) / 2)
            curvatures = np.abs(curvatures).clip(1e-3)
            for rate in (1.0, 0.5, 0.15, 0.03):
                precision = curvatures**rate
                new_loc = loc + rate * root @ (axes @ (slopes.mean(0) @ axes / precision))
                new_root = root @ (axes / np.sqrt(precision)) @ axes.T
                new_elbo, new_slopes = evaluate(new_loc, new_root)
                if new_elbo > elbo:
                    break
            else:
                break
            gain, elbo, loc, root, slopes = new_elbo - elbo, new_elbo, new_loc, new_root, new_slopes
            if gain < 0.05:
                break
    return Mode(elbo, loc, root, mode.params)
