"""Questions and changes that reach through all the parts of a distribution."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from ppl.distributions.numerics import widen

# The attributes that hold the distributions from which a wrapper or a mixture takes its values.
_SOURCES = ("base_dist", "component_distribution", "component0", "component1", "first_step")


def has_point_mass(fn: object) -> bool:
    """Whether ``fn`` gives some single value a positive chance, though its support is continuous.

    Gradients cannot lead a sampler or a guide to such a value. A class says that it adds one by
    ``adds_point_mass = True``.
    """
    if _is_discrete(fn):
        return False
    sources = [getattr(fn, name) for name in _SOURCES if hasattr(fn, name)]
    return getattr(fn, "adds_point_mass", False) or any(
        _is_discrete(source) or has_point_mass(source) for source in sources
    )


def _is_discrete(fn: Any) -> bool:
    try:
        return bool(fn.support.is_discrete)
    except (AttributeError, NotImplementedError):
        return False


def map_tensors(part: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A distribution, transform or constraint with ``change`` applied to each tensor in it.

    Only what changes is copied. Modules, which hold their own tensors, are left as they are.
    """
    if isinstance(part, Tensor):
        return change(part)
    if type(part) in (list, tuple):
        items = [map_tensors(item, change) for item in part]
        return part if all(a is b for a, b in zip(items, part, strict=True)) else type(part)(items)
    if isinstance(part, nn.Module) or not isinstance(part, Distribution | Transform | Constraint):
        return part
    # A transform's link to its inverse leads back to the original.
    is_forward = isinstance(part, Transform) and type(part)._call is not Transform._call
    held = {name: x for name, x in vars(part).items() if not (is_forward and name == "_inv")}
    fields = {name: map_tensors(field, change) for name, field in held.items()}
    if all(field is vars(part)[name] for name, field in fields.items()):
        return part
    changed = copy.copy(part)
    vars(changed).update(fields | ({"_inv": None} if is_forward else {}))
    return changed


def widened(fn: Any) -> Any:
    """A copy of a distribution that computes in float64, and checks nothing."""
    if not isinstance(fn, Distribution) or isinstance(fn, nn.Module):
        return map_tensors(fn, lambda x: widen(x) if x.is_floating_point() else x)
    new = copy.copy(fn)
    given = getattr(fn, "_parameter_names", None)
    for name, field in vars(fn).items():
        if given and name not in given and name in ("probs", "logits") and "_param" in vars(fn):
            del vars(new)[name]  # It was derived from the other one, and rounded.
        else:
            vars(new)[name] = widened(field)
    new._validate_args = False
    return new
