"""A map from standard noise to a posterior with many local latents and a few global ones.

The *leaders* are the global latents that set the shape of the others, such as a volatility. They
get a dense normal. Given them, the rest are a normal with a sparse factor, whose means, scales
and weights are smooth functions of the leaders. Those functions pass through conditional fits at
the leaders' centre, and at one sd either side of it along each axis.
"""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl.distributions import constraints
from ppl.distributions.transforms import Transform
from ppl.infer.density.search import Mode
from ppl.infer.density.sparsity import Elimination, Factor, find_edges
from ppl.infer.density.surface import Array, Surface, normals

MAX_LATENTS = 50_000
_MAX_LEADERS, _MAX_LEADING_SITE, _MIN_FOLLOWERS = 8, 16, 6
_SECONDS = 30.0  # Nominal, for the whole fit.
_MAX_ROUNDS, _MAX_NEWTON_STEPS = 12, 15
_ENTRIES_AT_ONCE = 400_000


class SparseTransport(Transform):
    """Its ``parts`` are all that it is, so that they can be stored.

    ``moments`` has the means and log scales of the followers, and ``weights`` those of the edges,
    with a first dim for the features of the leaders. ``levels`` has the first entry and the first
    edge of each level, and ``order`` says where each entry goes.
    """

    domain = codomain = constraints.real_vector
    bijective = True

    def __init__(self, parts: Mapping[str, Tensor], levels: list[list[int]] | None = None) -> None:
        super().__init__()
        self.parts, self.levels = dict(parts), levels or parts["levels"].tolist()
        self.leaders = len(parts["center"])

    def _coefficients(self, leading: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # The even feature is 1 at one sd, like a square, but grows no faster than the odd one.
        even = ((1 + leading.square()).sqrt() - 1) / (math.sqrt(2) - 1)
        features = torch.cat([leading.new_ones(*leading.shape[:-1], 1), leading, even], -1)
        mean, log_scale = (features @ self.parts["moments"]).chunk(2, -1)
        return mean, log_scale, features @ self.parts["weights"]

    def forward(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """The image of ``noise``, and the log determinant of the Jacobian."""
        parts, leading = self.parts, noise[..., : self.leaders]
        mean, log_scale, weights = self._coefficients(leading)
        scaled = noise[..., self.leaders :] * log_scale.exp()
        rest = mean + _spread(scaled, weights, parts["core"], parts["edges"], self.levels)
        joined = torch.cat([parts["center"] + leading @ parts["root"].mT, rest], -1)
        log_det = log_scale.sum(-1) + parts["root"].diagonal().log().sum()
        return joined.index_select(-1, parts["order"]), log_det

    def _call(self, x: Tensor) -> Tensor:
        rows = max(_ENTRIES_AT_ONCE // (x.shape[-1] + self.parts["weights"].shape[-1]), 1)
        if x.dim() == 1 or len(x) <= rows:
            return self.forward(x)[0]
        return torch.cat([self.forward(part)[0] for part in x.split(rows)])

    def _inverse(self, y: Tensor) -> Tensor:
        def solve(lower: Tensor, x: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(lower, x.unsqueeze(-1), upper=False).squeeze(-1)

        parts, count = self.parts, len(self.parts["core"])
        joined, (child, parent) = y.index_select(-1, parts["order"].argsort()), parts["edges"]
        leading = solve(parts["root"], joined[..., : self.leaders] - parts["center"])
        mean, log_scale, weights = self._coefficients(leading)
        x = joined[..., self.leaders :] - mean
        x = x.index_add(-1, child, -weights * x.index_select(-1, parent))
        x = torch.cat([solve(parts["core"], x[..., :count]), x[..., count:]], -1)
        return torch.cat([leading, x / log_scale.exp()], -1)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        log_scale = self._coefficients(x[..., : self.leaders])[1]
        return log_scale.sum(-1) + self.parts["root"].diagonal().log().sum()


def _spread(
    noise: Tensor, weights: Tensor, core: Tensor, edges: Tensor, levels: list[list[int]]
) -> Tensor:
    """Adds to each entry's noise its regression on the entries before it, a level at a time."""
    x = noise[..., : len(core)] @ core.mT
    for (start, first), (stop, last) in itertools.pairwise(levels):
        level, (child, parent) = noise[..., start:stop], edges[:, first:last]
        if last > first:
            terms = weights[..., first:last] * x.index_select(-1, parent)
            level = level.index_add(-1, child - start, terms)
        x = torch.cat([x, level], -1)
    return x


class _Conditional(NamedTuple):
    """A normal fit to the followers, at one value of the leaders."""

    elbo: float
    mean: Array
    precision: Array
    factor: Factor
    slope: Array  # Of the ELBO, by the mean.


class _Followers:
    """Fits the followers by Newton steps, with a gradient and Hessian averaged over fixed draws."""

    def __init__(self, surface: Surface, leaders: Array, plan: Elimination) -> None:
        self.surface, self.leaders, self.plan = surface, leaders, plan
        skipped = plan.edge_bounds[0]
        self.edges = torch.from_numpy(np.stack([plan.child, plan.parent])[:, skipped:].copy())
        self.levels = [[a, b - skipped] for a, b in zip(plan.bounds, plan.edge_bounds, strict=True)]
        self.places = np.argsort(np.concatenate([leaders, plan.order]))
        half = normals(surface.affordable(0.004, 4, 16), len(plan.order))
        self.noise = np.concatenate([half, -half]) / np.sqrt(np.mean(half**2, 0))
        self.colours = plan.colours == np.arange(plan.colours.max() + 1)[:, None]
        self.pairs = min(max(surface.affordable(0.01, 0, 999) // (2 * len(self.colours)), 1), 4)

    def _at(self, leading: Array, rows: Array) -> tuple[Array, Array]:
        joined = np.concatenate([np.tile(leading, (len(rows), 1)), rows], 1)
        values, slopes = self.surface.at(joined[:, self.places])
        return values, slopes[:, self.plan.order]

    def _offsets(self, factor: Factor, noise: Array) -> Array:
        scaled, weights, core = map(torch.from_numpy, (noise * np.exp(factor[0]), *factor[1:]))
        return _spread(scaled, weights, core, self.edges, self.levels).numpy()

    def _solve(self, factor: Factor, slope: Array) -> Array:
        """The covariance times ``slope``: the transpose of :meth:`_offsets`, and then itself."""
        x, count = slope.copy(), len(factor.core)
        for (_, first), (_, last) in reversed(list(itertools.pairwise(self.levels))):
            child, parent = self.edges[:, first:last].numpy()
            x += np.bincount(parent, factor.weights[first:last] * x[child], len(x))
        x[:count] = x[:count] @ factor.core
        return self._offsets(factor, x * np.exp(factor.log_scale))

    def evaluate(
        self, leading: Array, mean: Array, precision: Array, factor: Factor
    ) -> _Conditional:
        values, slopes = self._at(leading, mean + self._offsets(factor, self.noise))
        elbo = values.mean() + factor.log_scale.sum()
        return _Conditional(elbo, mean, precision, factor, slopes.mean(0))

    def _curvature(self, leading: Array, fit: _Conditional) -> Array:
        share = 1e-3 if self.surface.space.dtype == torch.float64 else 0.1
        steps = share / np.sqrt(np.abs(fit.precision[: len(fit.mean)]))
        changes, count = np.zeros(self.colours.shape), 0
        # Draws of unit size need no luck to average a smooth curvature well.
        for offset in self._offsets(fit.factor, np.sign(self.noise[: self.pairs])):
            for sign in (1, -1):
                moves = np.concatenate([[offset], offset + self.colours * steps])
                values, slopes = self._at(leading, fit.mean + sign * moves)
                if values.min() > -math.inf:
                    changes, count = changes + sign * (slopes[1:] - slopes[0]), count + 1
        if not count:
            return fit.precision
        matrix = self.plan.precision(changes / count, steps)
        diagonal = matrix[: len(steps)]  # Where the density is flat, the spread may only double.
        diagonal[:] = np.where(diagonal > 0, diagonal, np.abs(fit.precision[: len(steps)]) / 4)
        return matrix

    def fit(self, leading: Array, start: _Conditional) -> _Conditional:
        fit = self.evaluate(leading, *start[1:4])
        slack = 0.1 + 1e-3 * len(fit.mean)  # The fixed point is not quite the draws' optimum.
        for _ in range(_MAX_NEWTON_STEPS if fit.elbo > -math.inf else 0):
            curvature = self._curvature(leading, fit)
            for rate in (1.0, 0.5, 0.15, 0.03):
                precision = (1 - rate) * fit.precision + rate * curvature
                factor = self.plan.factorise(precision)
                mean = fit.mean + rate * self._solve(factor, fit.slope)
                if (new := self.evaluate(leading, mean, precision, factor)).elbo > fit.elbo - slack:
                    break
            else:
                break
            change, fit = np.square(factor.log_scale - fit.factor.log_scale).mean(), new
            if change < 0.01 and fit.slope @ self._solve(factor, fit.slope) < 0.02:
                break
        return fit

    def transport(self, center: Array, root: Array, fits: list[_Conditional]) -> SparseTransport:
        """``fits`` are at the centre, then a column of ``root`` above it, and then as far below."""

        def table(rows: list[Array]) -> Array:
            above, below = np.split(np.stack(rows)[1:], 2)
            return np.concatenate([rows[:1], (above - below) / 2, (above + below) / 2 - rows[0]])

        parts = {
            "center": center,
            "root": root,
            "moments": table([np.concatenate([x.mean, x.factor.log_scale]) for x in fits]),
            "weights": table([x.factor.weights for x in fits]),
            "core": fits[0].factor.core,
            "edges": self.edges.numpy(),
            "levels": np.array(self.levels),
            "order": self.places,
        }
        return SparseTransport({name: torch.from_numpy(x.copy()) for name, x in parts.items()})

    def elbo_under(self, transport: SparseTransport, leading: Array) -> float:
        noise = np.concatenate([np.tile(leading, (len(self.noise), 1)), self.noise], 1)
        points, log_det = transport.forward(torch.from_numpy(noise))
        return float(self.surface.at(points.numpy())[0].mean() + log_det.numpy().mean())


def fit_transport(surface: Surface, mode: Mode) -> SparseTransport | None:
    """Goes on from a mean-field fit. None if the latents are too many and too densely linked."""
    size = len(mode.loc)
    if size > MAX_LATENTS:
        return None
    with np.errstate(all="ignore"), torch.no_grad():
        edges = find_edges(surface, mode.loc + mode.scale * normals(size) / 2, mode.scale / 2)
        if edges is None:
            return None
        leaders = _choose_leaders(surface, mode, np.bincount(edges.ravel(), minlength=size))
        plan = Elimination(np.setdiff1d(np.arange(size), leaders), edges)
        if not plan.is_possible:
            return None
        gradients = 6 * (plan.colours.max() + 10) * (2 * len(leaders) + 1)
        if surface.affordable(_SECONDS, 0, gradients) < gradients:
            return None
        try:
            return _fit_leaders(_Followers(surface, leaders, plan), mode)
        except np.linalg.LinAlgError:  # The Hessian has overflowed.
            return None


def _choose_leaders(surface: Surface, mode: Mode, degrees: Array) -> Array:
    """The entries of small sites that most change the curvature of the local latents."""
    size, sizes = len(mode.loc), [shape.numel() for shape in surface.space.shapes.values()]
    is_global = (np.repeat(sizes, sizes) <= _MAX_LEADING_SITE) & (degrees >= _MIN_FOLLOWERS)
    moves = np.sign(normals(8, size)) * mode.scale * ~is_global
    slopes = surface.at(mode.loc + np.concatenate([moves, -moves, 0 * moves[:1]]))[1][:, :size]
    bends = slopes[:8] + slopes[8:16] - 2 * slopes[16]
    effects = np.sqrt(np.square(bends).mean(0)) * mode.scale * is_global
    strongest = np.argsort(-effects)[: min(_MAX_LEADERS, size - 1)]
    return strongest[effects[strongest] > 0.1]


def _fit_leaders(followers: _Followers, mode: Mode) -> SparseTransport | None:
    """Newton steps on the leaders' marginal density, for which the followers' ELBO stands in."""
    surface, leaders, plan = followers.surface, followers.leaders, followers.plan
    center, root, limit = mode.loc[leaders], np.diag(mode.scale[leaders]), surface.spent + _SECONDS
    precision, axes = plan.diagonal(mode.scale[plan.order] ** -2), np.eye(len(leaders))
    start = _Conditional(0, mode.loc[plan.order], precision, plan.factorise(precision), precision)
    middle, best, best_elbo = followers.fit(center, start), None, -math.inf
    pace, last = 1.0, -math.inf
    for _ in range(_MAX_ROUNDS if middle.elbo > -math.inf else 0):
        sides = [followers.fit(center + move, middle) for move in (*root.T, *-root.T)]
        above, below = np.split(np.array([x.elbo for x in sides]) - middle.elbo, 2)
        if not np.isfinite(above + below).all():
            root = root / 3
            continue
        transport = followers.transport(center, root, [middle, *sides])
        elbo = middle.elbo + (above + below).sum() / 2 + np.log(root.diagonal()).sum()
        if elbo > best_elbo:
            best, best_elbo = transport, elbo
        pace, last = pace / 2 if elbo < last else pace, elbo  # A skewed marginal is overshot.
        hessian = np.diag(above + below)
        for i, j in itertools.combinations(range(len(leaders)), 2):
            hessian[i, j] = hessian[j, i] = sum(
                a * b * followers.elbo_under(transport, a * axes[i] + b * axes[j]) / 4
                for a, b in itertools.product((1, -1), repeat=2)
            )
        curvatures, directions = np.linalg.eigh(-np.nan_to_num(hessian, posinf=0, neginf=0))
        widths = curvatures.clip(1 / 9, 9) ** (-pace / 2)
        step = pace * (above - below) / 2 @ directions * widths
        is_settled = (np.abs(step) < 0.3).all() and (np.abs(np.log(widths)) < 0.2).all()
        if is_settled or surface.spent > limit:
            break
        root = root @ directions * widths
        move = root @ step * min(1, 3 / np.linalg.norm(step))
        for rate in (1.0, 0.3):
            if (new := followers.fit(center + rate * move, middle)).elbo > middle.elbo - 0.5:
                center, middle = center + rate * move, new
                break
        root = np.linalg.cholesky(root @ root.T)
    return best
