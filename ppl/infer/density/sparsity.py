"""Which latents meet in the density, and how to measure and factorise its sparse Hessian.

All of it comes from gradients alone, so it does not matter how the model is written.
"""

from typing import NamedTuple

import numpy as np

from ppl.infer.density.surface import Array, Surface

MAX_DENSE = 600
_MAX_EDGES = 400_000
_MAX_UPDATES = 6_000_000  # Of one factorisation.
_HASHES = 4
_SMALL_CORE = 8
_MAX_LEVELS = 24


def find_edges(surface: Surface, point: Array, steps: Array) -> Array | None:
    """The pairs ``i > j`` at which moving one entry changes the other's gradient, in two rows.

    Many entries move at once if there are too many to move in turn. An entry that feels the
    class of ``j`` in several random partitions is then taken to feel ``j``. None if too many do.
    """
    size, budget = len(point), surface.affordable(1.0, 1024, 4096)
    count, hashes = (size, 1) if size <= budget else (budget // _HASHES, _HASHES)
    random, base = np.random.default_rng(0), surface.at(point[None])[1][0, :size]
    classes = [random.permutation(size) % count for _ in range(hashes)]
    feels = np.zeros((hashes, size, count), bool)
    for table, members in zip(feels, classes, strict=True):
        for part in surface.batches(count):
            slopes = surface.at(point + steps * (members == part[:, None]))[1][:, :size]
            table[:, part] = (np.abs((slopes - base) * steps) > 1e-6).T
    is_hub = feels.mean((0, 2)) > 0.5
    if is_hub.sum() > MAX_DENSE + _SMALL_CORE or feels[0].sum() > 2 * _MAX_EDGES:
        return None
    # An entry that feels almost every class cannot tell its neighbours, but they can tell it.
    hubs, others = np.flatnonzero(is_hub), np.flatnonzero(~is_hub)
    pairs = [hubs[np.stack(np.tril_indices(len(hubs), -1))]]
    for part in surface.batches(len(others)):
        rows, columns = np.nonzero(feels[0][others[part]][:, classes[0]])
        rows = others[part][rows]
        for table, members in zip(feels, classes, strict=True):
            kept = table[rows, members[columns]] & (rows != columns)
            if hashes > 1:
                kept &= table[columns, members[rows]] | is_hub[columns]
            rows, columns = rows[kept], columns[kept]
        pairs.append(np.stack([rows, columns]))
    joined = np.concatenate(pairs, 1)
    keys = np.unique(joined.max(0) * size + joined.min(0))
    return np.stack(np.divmod(keys, size)) if len(keys) <= _MAX_EDGES else None


class Factor(NamedTuple):
    """A normal in which each entry is a regression on earlier ones, plus noise."""

    log_scale: Array  # Of each entry's noise.
    weights: Array  # Of each edge of the levels.
    core: Array  # The unit lower triangle that maps the core's noise to its values.


class Elimination:
    """An order in which to draw ``nodes``: a dense *core*, and then *levels*.

    The entries of a level are independent given what comes before, so a level is one vector
    operation. Groups make one level, and a chain halves at each. A matrix is an array of its
    diagonal, followed by its entries at ``child`` and ``parent``, which are places in ``order``.
    """

    def __init__(self, nodes: Array, edges: Array) -> None:
        edges = edges[:, np.isin(edges, nodes).all(0)]
        found = _eliminate(nodes, edges, True) or _eliminate(nodes, edges, False)
        self.is_possible = found is not None
        core, levels = found or ({}, [])
        parts = [core, *reversed(levels)]
        self.order = np.array([node for part in parts for node in part], int)
        self.bounds = np.cumsum([len(part) for part in parts]).tolist()
        if not self.is_possible:
            return
        size, place = len(nodes), np.zeros(nodes.max() + 1, int)
        place[self.order] = np.arange(size)
        links = [(a, b) for part in parts for a, others in part.items() for b in others]
        self._keys = np.unique(self._key(*place[np.array(links, int).reshape(-1, 2).T]))
        self.child, self.parent = np.divmod(self._keys, size)
        #: Where each level's edges begin. Those of the core come before.
        self.edge_bounds = np.searchsorted(self.child, self.bounds).tolist()
        self._updates = [self._pairs(*x) for x in zip(self.edge_bounds, self.edge_bounds[1:])]  # noqa: B905
        self._choose_probes(place[edges])

    def _key(self, first: Array, second: Array) -> Array:
        return np.maximum(first, second) * len(self.order) + np.minimum(first, second)

    def _slots(self, first: Array, second: Array) -> Array:
        """Where a matrix holds these entries; -1 for those that it drops."""
        keys = self._key(first, second)
        found = np.searchsorted(self._keys, keys)
        slots = np.where(np.append(self._keys, -1)[found] == keys, len(self.order) + found, -1)
        return np.where(first == second, first, slots)

    def _pairs(self, start: int, stop: int) -> tuple[Array, Array, Array]:
        """The pairs of a level's edges that share a child, and the slot that each pair updates."""
        edges = np.arange(start, stop)
        counts = edges - np.searchsorted(self.child, self.child[edges]) + 1
        first = np.repeat(edges, counts)
        second = first - (np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts))
        slots = self._slots(self.parent[first], self.parent[second])
        return first[slots >= 0] - start, second[slots >= 0] - start, slots[slots >= 0]

    def _choose_probes(self, edges: Array) -> None:
        """Colours the entries so that all of one colour can be moved in the same gradient.

        Each entry of the Hessian is read at its end with fewer neighbours. Among those
        neighbours, the other end has to be the only one of its colour.
        """
        size = len(self.order)
        neighbours = _neighbours(np.arange(size), edges)
        ranked = sorted(range(size), key=lambda node: -len(neighbours[node]))
        self.colours, taken = np.full(size, -1), [0] * size
        for node in ranked:
            around, forbidden = [node, *neighbours[node]], 0
            for other in around:
                forbidden |= taken[other]
            colour = (~forbidden & (forbidden + 1)).bit_length() - 1
            for other in around:
                if self.colours[other] < 0:
                    taken[other] |= 1 << colour
            self.colours[node] = colour
        rank = np.argsort(ranked)
        ends = np.where(rank[edges[0]] > rank[edges[1]], edges, edges[::-1])
        self._read, self._moved = np.concatenate([np.tile(np.arange(size), (2, 1)), ends], 1)
        self._measured = self._slots(self._read, self._moved)

    def diagonal(self, values: Array) -> Array:
        return np.concatenate([values, np.zeros(len(self.child))])

    def precision(self, changes: Array, steps: Array) -> Array:
        """Minus the Hessian, from the change in the gradient as each colour moves by ``steps``."""
        matrix = self.diagonal(np.zeros(len(steps)))
        matrix[self._measured] = (
            -changes[self.colours[self._moved], self._read] / steps[self._moved]
        )
        return matrix

    def factorise(self, matrix: Array) -> Factor:
        """The normal of this precision. Curvature that is negative is taken to be positive."""
        size, rest, weights = len(self.order), matrix.copy(), [np.zeros(0)]
        floor = 1e-9 * np.abs(matrix[:size]) + 1e-100
        for level in reversed(range(len(self._updates))):
            (first, second, slots), (start, stop) = (
                self._updates[level],
                self.bounds[level : level + 2],
            )
            edges = slice(*self.edge_bounds[level : level + 2])
            rest[start:stop] = np.maximum(np.abs(rest[start:stop]), floor[start:stop])
            entries = rest[size:][edges]
            weights.append(-entries / rest[self.child[edges]])
            rest += np.bincount(slots, weights[-1][first] * entries[second], len(rest))
        count, edges = self.bounds[0], slice(self.edge_bounds[0])
        dense, unit = np.diag(rest[:count]), np.sqrt(1e9 * floor[:count])
        dense[self.child[edges], self.parent[edges]] = rest[size:][edges]
        root = (
            _covariance_root((dense + np.tril(dense, -1).T) / np.outer(unit, unit)) / unit[:, None]
        )
        log_scale = np.concatenate([np.log(root.diagonal()), -np.log(rest[count:size]) / 2])
        return Factor(log_scale, np.concatenate(weights[::-1]), root / root.diagonal())


def _covariance_root(precision: Array) -> Array:
    """The lower Cholesky factor of the inverse, by way of the precision's own in reverse order."""
    try:
        root = np.linalg.cholesky(precision[::-1, ::-1])
    except np.linalg.LinAlgError:
        values, axes = np.linalg.eigh(precision[::-1, ::-1])
        root = np.linalg.cholesky((axes * np.abs(values).clip(1e-6)) @ axes.T)
    return np.tril(np.linalg.inv(root[::-1, ::-1].T))


Graph = dict[int, set[int]]


def _neighbours(nodes: Array, edges: Array) -> Graph:
    graph: Graph = {node: set() for node in nodes.tolist()}
    for a, b in edges.T.tolist():
        graph[a].add(b)
        graph[b].add(a)
    return graph


def _eliminate(nodes: Array, edges: Array, fills: bool) -> tuple[Graph, list[Graph]] | None:
    """The core and the levels, last first, with each entry's parents; None if they are too large.

    Each level takes entries with few neighbours, no two of them adjacent. With ``fills`` their
    neighbours become adjacent, which is exact. Without, the factorisation is incomplete.
    """
    graph, updates = _neighbours(nodes, edges), 0
    levels: list[Graph] = []
    while len(graph) > _SMALL_CORE and len(levels) < _MAX_LEVELS:
        ranked = sorted(graph, key=lambda node: len(graph[node]))
        limit = 2 * len(graph[ranked[len(ranked) // 2]])
        level: Graph = {}
        blocked: set[int] = set()
        for node in ranked:
            if node not in blocked and len(graph[node]) <= limit:
                level[node] = graph[node]
                blocked |= graph[node]
        if len(graph) <= MAX_DENSE and len(level) < len(graph) / 6:
            break
        updates += sum(len(parents) ** 2 for parents in level.values()) // 2
        if updates > _MAX_UPDATES:
            return None
        for node, parents in level.items():
            del graph[node]
            for parent in parents:
                graph[parent] |= parents if fills else set()
                graph[parent] -= {node, parent}
        levels.append(level)
    core = {node: graph[node] for node in sorted(graph, key=lambda node: -len(graph[node]))}
    return (core, levels) if len(core) <= MAX_DENSE else None
