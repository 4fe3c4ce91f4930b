"""Reads the parameters that Pyro has saved, without Pyro and without running a pickle's code."""

import os
import pickle
import zipfile
from typing import Any

import torch
from torch.distributions.constraints import Constraint

from ppl.distributions import constraints

# Pyro's own constraints that a parameter can have. Each has the same transform in ppl.
_TWINS: dict[str, type] = {
    f"pyro.distributions.constraints.{type(x).__name__}": type(x)
    for x in (
        constraints.corr_matrix,
        constraints.ordered_vector,
        constraints.positive_ordered_vector,
        constraints.softplus_lower_cholesky,
        constraints.softplus_positive,
        constraints.sphere,
        constraints.unit_lower_cholesky,
    )
}


def twin_of(class_name: str) -> type | None:
    """Our constraint for the class of Pyro's that has this full name."""
    return _TWINS.get(class_name)


def read_pyro_state(path: str | os.PathLike[str]) -> Any:
    """What Pyro's ``get_param_store().save()`` wrote; None if ``torch.save`` did not write it."""
    with open(path, "rb") as stream:  # The end of any file may happen to look like a zip's.
        if stream.read(2) != b"PK" or not zipfile.is_zipfile(stream):
            return None
    own = vars(torch.distributions.constraints).values()
    allowed: list[Any] = [x for x in own if isinstance(x, type) and issubclass(x, Constraint)]
    allowed += [(kind, name) for name, kind in _TWINS.items()]
    try:
        with torch.serialization.safe_globals(allowed):
            return torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise ValueError(
            f"Cannot load {os.fspath(path)!r}: it comes from torch.save() or Pyro, but is damaged "
            "or holds more than tensors and standard constraints, and ppl never runs a pickle's "
            "code. If you trust it, pass torch.load(path, weights_only=False) to set_state()."
        ) from error
