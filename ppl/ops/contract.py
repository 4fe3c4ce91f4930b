"""Plated variable elimination in log space (Obermeyer et al. 2019), and its backward pass."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppl.ops.factors import (
    Factor,
    PlateDim,
    Variable,
    add,
    check_table_size,
    connected,
    eliminate,
    listing,
    plate_entries,
    scope,
    sum_plates,
)
from ppl.ops.indexing import vindex
from ppl.ops.ordering import plan
from ppl.ops.plated_einsum import einsum  # noqa: F401  (Pyro has it here)


class Elimination(NamedTuple):
    """A table as it was just before ``variables`` left it."""

    joint: Factor
    variables: tuple[Variable, ...]


def contract(
    factors: Sequence[Factor],
    summed: Collection[Variable],
    maximize: bool = False,
    tape: list[Elimination] | None = None,
) -> list[Factor]:
    """Removes the ``summed`` variables from a product of factors, each copy on its own.

    Returns one factor for each connected group. It keeps the other variables, and the plates
    that all of the group shares. Each elimination is appended to ``tape``.
    """
    pending: dict[frozenset[PlateDim], list[Factor]] = {}
    for factor in factors:
        pending.setdefault(factor.plates, []).append(factor)
    results = []
    while pending:
        plates = max(pending, key=len)
        members = pending.pop(plates)
        local = {v for v in scope(members) if v.plates == plates and v in summed}
        for group in connected(members, local):
            factor = _contract_group(group, local, maximize, tape)
            outer = [variable for variable in factor.variables if variable in summed]
            if outer:
                factor = _leave_plates(factor, outer)
                pending.setdefault(factor.plates, []).append(factor)
            else:
                results.append(factor)
    return results


def _contract_group(
    group: list[Factor], local: set[Variable], maximize: bool, tape: list[Elimination] | None
) -> Factor:
    variables = scope(group)
    position = {variable: index for index, variable in enumerate(variables)}
    steps = plan(
        tuple(frozenset(position[v] for v in factor.variables) for factor in group),
        tuple(variable.size for variable in variables),
        frozenset(position[v] for v in variables if v in local),
    )
    copies = plate_entries(group)
    for step in steps:
        check_table_size([variables[index] for index in step.joint], copies)
    tables = dict(enumerate(group))
    for number, step in enumerate(steps, len(group)):
        joint = add([tables.pop(operand) for operand in step.operands])
        dropped = tuple(variables[index] for index in sorted(step.dropped))
        if dropped and tape is not None:
            tape.append(Elimination(joint, dropped))
        tables[number] = eliminate(joint, dropped, maximize)
    (result,) = tables.values()
    return result


def _leave_plates(factor: Factor, outer: list[Variable]) -> Factor:
    """Multiplies out the plates that none of the variables still to be summed lives in."""
    left = factor.plates.difference(*(variable.plates for variable in outer))
    if not left:
        raise NotImplementedError(
            f"Sites {listing(outer)} are coupled across plates {listing(factor.plates)}, of which "
            "neither lies inside the other, so summing them out takes exponential time. Sample "
            "one of them in the guide, or make one of the plates sequential."
        )
    if stranded := [variable for variable in factor.variables if variable.plates & left]:
        raise ValueError(
            f"Sites {listing(outer)} are summed out in the model outside plate {listing(left)}, "
            f"but are coupled to {listing(stranded)}, which the guide enumerates inside it. "
            "That takes exponential time: enumerate them all in the model, or all in the guide."
        )
    return sum_plates(factor, left)


def trace_back(tape: Sequence[Elimination], maximize: bool = False) -> dict[Variable, Tensor]:
    """Draws a joint assignment, or finds the best, from the tape of a full contraction.

    Each variable gets a tensor of indices that has the shape of its plates.
    """
    chosen: dict[Variable, Tensor] = {}
    for joint, variables in reversed(tape):
        count = len(joint.variables)
        by_entry = joint.table.detach().movedim(list(range(count)), list(range(-count, 0)))
        keys = [slice(None) if v in variables else chosen[v] for v in joint.variables]
        logits = vindex(by_entry, (..., *keys)).flatten(-len(variables))
        if not logits.amax(-1).isfinite().all():
            raise ValueError(
                f"No value of {listing(variables)} has a positive, finite posterior probability. "
                "Check that the observations are possible under the model."
            )
        if not maximize:  # Gumbel noise turns the maximum into a draw.
            logits = logits.log_softmax(-1) - torch.empty_like(logits).exponential_().log()
        flat = logits.argmax(-1)
        for variable in reversed(variables):
            chosen[variable] = flat % variable.size
            flat = flat // variable.size
    return chosen
