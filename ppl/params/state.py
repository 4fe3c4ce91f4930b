"""The store's state as plain data: what ``torch.load`` accepts by default, and a file holds."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import biject_to, constraints, transform_to
from torch.distributions.constraints import Constraint

from ppl.params.from_pyro import twin_of

State = dict[str, dict[str, Any]]


class Described(dict[str, Any], Constraint):
    """An encoded constraint that serves as the constraint itself, and is saved as plain data."""

    is_discrete = property(lambda self: decode_constraint(self).is_discrete)
    event_dim = property(lambda self: decode_constraint(self).event_dim)

    def check(self, value: Tensor) -> Tensor:
        return decode_constraint(self).check(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[int, Any]) -> "Described":
        return Described(encode_constraint(self))


transform_to.register(Described, lambda x: transform_to(decode_constraint(x)))
biject_to.register(Described, lambda x: biject_to(decode_constraint(x)))


def encode_constraint(value: Any, device: torch.device | str | None = None) -> Any:
    """Describes a constraint by its class name and fields: dicts, lists, numbers and tensors."""
    if isinstance(value, Described):
        value = decode_constraint(value)
    if isinstance(value, Constraint):
        fields = {key: encode_constraint(field, device) for key, field in vars(value).items()}
        kind = twin_of(_class_name(type(value))) or type(value)
        return {"class": _class_name(kind), "fields": fields}
    if isinstance(value, list | tuple):
        return [encode_constraint(item, device) for item in value]
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    return value.item() if isinstance(value, np.generic) else value


def decode_constraint(value: Any) -> Any:
    """Inverts :func:`encode_constraint`. It imports nothing and calls no constructor."""
    if isinstance(value, list):
        return [decode_constraint(item) for item in value]
    if not (isinstance(value, dict) and "class" in value):
        return value
    classes = {_class_name(cls): cls for cls in _subclasses(Constraint)}
    if value["class"] not in classes:
        raise ValueError(f"its constraint {value['class']} is unknown; import or define it first")
    constraint: Constraint = object.__new__(classes[value["class"]])
    vars(constraint).update({key: decode_constraint(x) for key, x in value["fields"].items()})
    if any(isinstance(field, Tensor) for field in vars(constraint).values()):
        return constraint
    # Programs test for the named constraints by identity.
    named = (c for c in vars(constraints).values() if isinstance(c, Constraint))
    return next((c for c in named if same_constraint(c, constraint)), constraint)


def same_constraint(a: Any, b: Any) -> bool:
    """Whether two constraints are of one kind and have equal bounds."""
    if a is b:
        return True
    if isinstance(a, Constraint):
        return type(a) is type(b) and all(
            same_constraint(field, vars(b).get(key)) for key, field in vars(a).items()
        )
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_constraint, a, b))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.shape == b.shape and bool((a == b.to(a)).all())
    equal = a == b
    return bool(equal.all() if isinstance(equal, Tensor) else equal)


def pack_state(state: State) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Splits a state into the named tensors and the JSON record of a checkpoint."""
    tensors: dict[str, Tensor] = {}

    def extract(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value
            return {"$tensor": path}
        if value is None or isinstance(value, str | int | float):
            return value
        raise TypeError(
            f"Cannot save {path!r}: it is a {type(value).__name__}, and a checkpoint holds only "
            "tensors, numbers and strings. Keep only those in a constraint's attributes."
        )

    return tensors, _map_leaves(extract, state, "store")


def unpack_state(tensors: Mapping[str, Tensor], record: Mapping[str, Any]) -> State:
    """Inverts :func:`pack_state`."""
    return _map_leaves(
        lambda value, _: tensors[value["$tensor"]] if isinstance(value, dict) else value, record, ""
    )


def _map_leaves(fn: Callable[[Any, str], Any], value: Any, path: str) -> Any:
    if isinstance(value, dict) and not isinstance(value.get("$tensor"), str):
        return {key: _map_leaves(fn, item, f"{path}/{key}") for key, item in value.items()}
    if isinstance(value, list):
        return [_map_leaves(fn, item, f"{path}/{i}") for i, item in enumerate(value)]
    return fn(value, path)


def _class_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _subclasses(cls: type[Constraint]) -> Iterator[type[Constraint]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)
