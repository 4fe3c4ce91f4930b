"""A posterior as plain data, and as the ``fit`` section of a checkpoint file."""

import datetime
import os
from collections.abc import Collection
from dataclasses import KW_ONLY, asdict, astuple, dataclass, field, fields, is_dataclass
from decimal import Decimal
from typing import Any

import torch
from torch import Tensor

from ppl.infer.posterior.structure import PlateInfo, SiteInfo, Structure
from ppl.infer.posterior.workspace import Workspace
from ppl.params import encoding
from ppl.params.checkpoint import read_checkpoint, write_checkpoint
from ppl.params.state import pack_state, unpack_state
from ppl.poutine.labels import SavedLabel

VERSION = 2

_DECODERS: dict[str, Any] = {
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "timedelta": lambda parts: datetime.timedelta(*parts),
    "decimal": Decimal,
    "set": frozenset,
    "dims": dict,
    "other": lambda parts: SavedLabel(*parts),
}


@dataclass
class PosteriorRecord:
    """All that is known of a posterior without its model and data."""

    structure: Structure
    params: dict[str, Tensor]  # The model's own, constrained.
    description: str
    fingerprints: list[str]  # Of the training data.
    seed: int  # For the draws and the diagnosis, so that neither depends on when it is asked for.
    _: KW_ONLY
    draws: dict[str, Tensor] | None = None  # Chains lie end to end.
    num_chains: int = 0  # 0 if the draws are independent.
    sample_stats: dict[str, Tensor] = field(default_factory=dict)  # Shaped (chains, draws).
    is_prior: bool = False


def write(path: str | os.PathLike[str], record: PosteriorRecord, workspace: Workspace) -> None:
    sites, plates = record.structure
    data = {x.name: getattr(record, x.name) for x in fields(record)}
    data = {key: asdict(x) if is_dataclass(x) else x for key, x in data.items()}  # type: ignore[arg-type]
    data["structure"] = {
        "sites": {name: (*x[:3], *_encode(x[3:5]), *x[5:]) for name, x in sites.items()},
        "plates": {n: (x.size, _encode(x.labels), x.holds_data) for n, x in plates.items()},
    }
    data["workspace"] = workspace.seed, workspace.uses, workspace.module_values
    tensors, packed = pack_state(workspace.values)
    content = encoding.split(data, "fit", tensors)
    write_checkpoint(path, tensors, {"store": packed, "fit": content, "fit_version": VERSION})


def read(path: str | os.PathLike[str]) -> tuple[dict[str, Any], Workspace]:
    """The fields of the record that was written, and its workspace."""
    tensors, metadata = read_checkpoint(path)
    if "fit" not in metadata:
        raise ValueError(
            f"Cannot load {os.fspath(path)!r}: it was not written by fit.save(). Read it with the "
            "load() of the SVI object, parameter store or optimizer that saved it."
        )
    if metadata["fit_version"] > VERSION:
        raise ValueError(
            f"Cannot load {os.fspath(path)!r}: its fit has version {metadata['fit_version']}, "
            f"and this release of ppl reads versions up to {VERSION}. Upgrade ppl."
        )
    tensors = {name: tensor.to(torch.get_default_device()) for name, tensor in tensors.items()}
    data = encoding.join(metadata["fit"], tensors)
    if metadata["fit_version"] == 1:  # It held only what ppl.fit had trained.
        data["workspace"] = (*data["training"].pop("seeds"), data["training"].pop("modules"))
    sites, plates = data["structure"]["sites"], data["structure"]["plates"]
    data["structure"] = Structure(
        {name: _site(name, x, sites) for name, x in sites.items()},
        {name: PlateInfo(x[0], _decode(x[1]), x[2]) for name, x in plates.items()},
    )
    workspace = Workspace(None)
    workspace.seed, workspace.uses, workspace.module_values = data.pop("workspace")
    workspace.values = unpack_state(tensors, metadata["store"])
    return data, workspace


def _site(name: str, saved: tuple, names: Collection[str]) -> SiteInfo:
    site = SiteInfo(*saved[:3], *_decode(saved[3:5]), *saved[5:])
    whole, _, part = name.rpartition("_")
    if len(saved) == 4 and part in ("observed", "unobserved") and whole in names:
        return site._replace(part_of=whole)  # Older files tell that by the name alone.
    return site


def _encode(label: Any) -> Any:
    """A label must come back equal to itself, or it would be taken for a new one."""
    if isinstance(label, tuple):
        return tuple(map(_encode, label))
    if label is None or isinstance(label, str | int | float):
        return label
    if isinstance(label, datetime.date):
        return {"datetime" if isinstance(label, datetime.datetime) else "date": label.isoformat()}
    if isinstance(label, datetime.timedelta):
        return {"timedelta": (label.days, label.seconds, label.microseconds)}
    if isinstance(label, Decimal):
        return {"decimal": str(label)}
    if isinstance(label, frozenset):
        return {"set": _encode(tuple(label))}
    if isinstance(label, dict):
        return {"dims": _encode(tuple(label.items()))}
    if type(label).__repr__ is object.__repr__:
        raise TypeError(
            f"Cannot save the label {label!r}, as only its address tells it from others. Give its "
            "class a __repr__ that spells out its value."
        )
    return {"other": astuple(SavedLabel.of(label))}


def _decode(label: Any) -> Any:
    if isinstance(label, dict):
        ((kind, content),) = label.items()
        return _DECODERS[kind](_decode(content))
    return tuple(map(_decode, label)) if isinstance(label, tuple) else label
