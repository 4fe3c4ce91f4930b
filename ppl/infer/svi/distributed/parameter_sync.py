"""Gives every rank the same parameters: when they appear, are loaded, or have drifted apart."""

import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.common.messages import listing
from ppl.compiler.run.function import Args, Kwargs
from ppl.infer import ranks
from ppl.infer.ranks import RankError
from ppl.infer.svi.distributed import shards
from ppl.infer.svi.distributed.coordinator import Team
from ppl.infer.svi.distributed.flat_gradient import FlatGradient, batch_plate
from ppl.infer.svi.stepper import Evaluation, Stepper
from ppl.params import get_param_store

_T = TypeVar("_T")
_ROUNDING = 1000  # In units of the last place of a parameter's largest entry.


class _Terms(NamedTuple):
    """What must be equal on all ranks."""

    params: dict[str, list[str]]  # Module-local parameters can share a name.
    setup: str


def settle(
    stepper: Stepper, team: Team, found: Evaluation | None, args: Args, kwargs: Kwargs
) -> None:
    """Adds the parameters of ``found``, at rank 0's values. It is None on a rank with none."""
    names = {} if team.flat is None else team.flat.names
    if found is not None:
        declared = found.capture.names
        replaced = set(declared.values())
        names = {leaf: name for leaf, name in names.items() if name not in replaced} | declared
        names = dict(sorted(names.items(), key=lambda pair: pair[1]))
    with DeferInterrupt():
        _compare(team.share("comparing parameters", _terms(stepper, names, found)))
        assert found is not None  # Some rank has, and the terms tell.
        leaves = list(names)
        _overwrite(leaves, team.from_first(leaves))
    share = partial(team.share, "comparing shards")
    shards.inspect_shards(stepper.fit(), leaves, args, kwargs, share)
    with DeferInterrupt():
        # If a rank has stopped, it talks to the others without the new vector.
        plate, *others = share(batch_plate(found))
        plate = plate if all(other == plate for other in others) else None
        team.flat = FlatGradient(names, found.loss.detach(), plate, team.size)


def _terms(stepper: Stepper, names: dict[Tensor, str], found: Evaluation | None) -> _Terms:
    constraints = get_param_store().get_state()["constraints"]
    params: dict[str, list[str]] = {}
    for leaf, name in names.items():
        bounds = constraints.get(name, {}).get("fields") or ""
        facts = f"shape {tuple(leaf.shape)}, {leaf.dtype}, {leaf.device.type} {bounds}"
        params.setdefault(name, []).append(facts.strip())
    if found is None:
        return _Terms(params, "has no batch, or did not make its parameters anew")
    loss = "a function" if stepper.elbo is None else type(stepper.elbo).__name__
    return _Terms(
        params,
        f"is at step {stepper.step_count}, with {stepper.optim.kind()} and "
        f"{found.loss.numel()} loss from {loss}",
    )


def _compare(terms: list[_Terms]) -> None:
    first = terms[0]
    for rank, other in enumerate(terms):
        if other == first:
            continue
        problems = [
            f"{name!r} ({' and '.join(first.params.get(name, ['absent']))} on rank 0; "
            f"{' and '.join(other.params.get(name, ['absent']))} on rank {rank})"
            for name in first.params | other.params
            if first.params.get(name) != other.params.get(name)
        ]
        report = []
        if other.setup != first.setup:
            report.append(f"Rank 0 {first.setup}, but rank {rank} {other.setup}.")
        if problems:
            report.append(
                f"The ranks disagree on parameter {listing(problems)}. Every rank must declare "
                f"the same parameters. If one belongs to a latent of a shard's rows: "
                f"{shards.AMORTISE}"
            )
        raise RankError(" ".join(report))


def _overwrite(leaves: list[Tensor], values: list[Tensor]) -> None:
    with torch.no_grad():
        for leaf, value in zip(leaves, values, strict=True):
            leaf.copy_(value)


def reconcile(team: Team) -> None:
    """Mends differences of rounding, which unlike processors cause, and raises for larger ones."""
    leaves = team.agreed.leaves
    values = team.from_first(leaves)
    far = [
        repr(team.agreed.names[leaf])
        for leaf, value in zip(leaves, values, strict=True)
        if not _is_close(leaf.detach(), value)
    ]
    if names := listing(name for found in team.share("comparing values", far) for name in found):
        raise RankError(
            f"The ranks hold different values of parameter {names}. Give them the same optimizer "
            "options, and step schedulers and change parameters on all of them alike."
        )
    _overwrite(leaves, values)


def _is_close(own: Tensor, first: Tensor) -> bool:
    size = first.nan_to_num(0, 0, 0).abs().max().item() if first.numel() else 0.0
    slack = min(_ROUNDING * torch.finfo(own.dtype).eps, 0.01) * size
    return torch.allclose(own, first, rtol=0, atol=slack, equal_nan=True)


def stage_from_first(
    team: Team, path: str | os.PathLike[str], stage: Callable[[str | os.PathLike[str]], _T]
) -> _T:
    """Calls ``stage`` on rank 0's file, which other ranks need not see. All succeed or all fail."""
    staged, contents = (None, b"") if team.rank else (stage(path), Path(path).read_bytes())
    with DeferInterrupt():
        team.share("loading a checkpoint")
        contents = ranks.broadcast(contents)
    if staged is None:
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, Path(path).name)
            copy.write_bytes(contents)
            staged = stage(copy)
    team.share("checking a checkpoint")
    return staged
