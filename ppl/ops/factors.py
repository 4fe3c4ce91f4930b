"""Tables over named discrete variables inside plates, and their arithmetic in log space."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.common import messages

MAX_TABLE_SIZE = 2**28
ALWAYS_ALLOWED_STATES = 2**12  # A table with this few states is large only because its data is.


class PlateDim(NamedTuple):
    """A batch dim, counted from the right, along which variables are independent."""

    name: str
    dim: int


class Variable(NamedTuple):
    """A discrete variable with one copy for each entry of its plates. Sorts by ``order``."""

    order: int
    name: str
    size: int
    plates: frozenset[PlateDim]


class Factor(NamedTuple):
    """A table with one leading dim for each variable, in sorted order, and then the plate dims.

    Factors that are used together have the same number of plate dims, of size 1 where unused;
    only a factor without variables may have fewer.
    """

    table: Tensor
    variables: tuple[Variable, ...]
    plates: frozenset[PlateDim]


def listing(items: Iterable[Variable | PlateDim]) -> str:
    """Names variables or plates in an error message."""
    return messages.listing((repr(item.name) for item in sorted(items)), 8)


def check_table_size(variables: Collection[Variable], copies: int) -> None:
    """Refuses a joint table over ``variables`` that is too large to build ``copies`` times."""
    states = math.prod(variable.size for variable in variables)
    if states > ALWAYS_ALLOWED_STATES and states * copies > MAX_TABLE_SIZE:
        raise ValueError(
            f"Enumerating sites {listing(variables)} together needs a table of "
            f"2**{math.log2(states * copies):.0f} entries, above the limit of "
            f"2**{math.log2(MAX_TABLE_SIZE):.0f}. Sample some of them in the guide, or let fewer "
            "of them depend on one another."
        )


def plate_entries(factors: Iterable[Factor]) -> int:
    """The most plate entries that any of ``factors`` has."""
    return max(math.prod(f.table.shape[len(f.variables) :]) for f in factors)


def logsumexp(table: Tensor, dims: list[int]) -> Tensor:
    """Like torch's, but a slice of only -inf has gradient 0 instead of NaN."""
    limits = torch.finfo(table.dtype)
    peak = table.detach().amax(dims, keepdim=True)
    # The sum is at least 1 unless every entry is -inf, and then the peak restores the -inf.
    total = (table - peak.clamp(limits.min, limits.max)).exp().sum(dims).clamp(min=0.5)
    return total.log() + peak.view(total.shape)


def align(factor: Factor, variables: Sequence[Variable]) -> Tensor:
    """Views the table so that it broadcasts with a table over ``variables``, a sorted superset."""
    table, own = factor.table, factor.variables
    if not own or own == variables[-len(own) :]:
        return table
    sizes = dict(zip(own, table.shape, strict=False))
    return table.view(*(sizes.get(v, 1) for v in variables), *table.shape[len(own) :])


def scope(factors: Iterable[Factor]) -> tuple[Variable, ...]:
    """All the variables of ``factors``, sorted."""
    return tuple(sorted({variable for factor in factors for variable in factor.variables}))


def add(factors: Sequence[Factor]) -> Factor:
    """Adds tables entry by entry, which multiplies the densities that they stand for."""
    if len(factors) == 1:
        return factors[0]
    variables = scope(factors)
    check_table_size(variables, plate_entries(factors))
    first, *others = (align(factor, variables) for factor in factors)
    plates = frozenset[PlateDim]().union(*(factor.plates for factor in factors))
    return Factor(sum(others, first), variables, plates)


def eliminate(factor: Factor, variables: Collection[Variable], maximize: bool = False) -> Factor:
    """Sums out ``variables`` in log space, or takes the maximum over them."""
    dims = [dim for dim, variable in enumerate(factor.variables) if variable in variables]
    if not dims:
        return factor
    table = factor.table.amax(dims) if maximize else logsumexp(factor.table, dims)
    return Factor(table, tuple(v for v in factor.variables if v not in variables), factor.plates)


def sum_plates(factor: Factor, plates: Collection[PlateDim]) -> Factor:
    """Adds up the entries along ``plates``, leaving dims of size 1."""
    dims = sorted(plate.dim for plate in plates if -plate.dim <= factor.table.dim())
    table = factor.table.sum(dims, keepdim=True) if dims else factor.table
    return Factor(table, factor.variables, factor.plates.difference(plates))


def connected(factors: Sequence[Factor], links: Collection[Variable]) -> list[list[Factor]]:
    """Groups the factors that are joined, directly or not, by variables in ``links``."""
    users: dict[Variable, list[int]] = {}
    for index, factor in enumerate(factors):
        for variable in factor.variables:
            if variable in links:
                users.setdefault(variable, []).append(index)
    groups, placed = [], set()
    for start in range(len(factors)):
        if start in placed:
            continue
        placed.add(start)
        group = [start]
        for index in group:  # Grows as it is read: a breadth-first search.
            for variable in factors[index].variables:
                found = [other for other in users.pop(variable, ()) if other not in placed]
                placed.update(found)
                group += found
        groups.append([factors[index] for index in sorted(group)])
    return groups
