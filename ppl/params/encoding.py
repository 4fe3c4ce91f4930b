"""Splits nested state into JSON and tensors, as a checkpoint stores it, and joins it again."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def split(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Returns ``value`` as JSON data, having moved its tensors to ``tensors`` under ``path``."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor):
        while path in tensors:  # Keys that contain slashes can spell one path in two ways.
            path += "'"
        tensors[path] = value.to_dense()
        return {"tensor": path}
    if isinstance(value, np.ndarray):
        return {"array": [value.tolist(), value.dtype.name]}
    if isinstance(value, list | tuple):
        items = [split(item, f"{path}/{index}", tensors) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):  # Pairs, because JSON would turn integer keys into strings.
        pairs = [split([key], path, tensors) for key in value]
        for pair, (key, item) in zip(pairs, value.items(), strict=True):
            pair.append(split(item, f"{path}/{key}", tensors))
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    raise TypeError(
        f"Cannot save {path!r}, a {type(value).__name__}: a checkpoint holds only tensors, "
        "numbers, strings and containers of them. Leave it out of the state_dict()."
    )


def join(data: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of :func:`split`."""
    if isinstance(data, list):
        return [join(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    ((kind, content),) = data.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "array":
        return np.array(*content)
    items = join(content, tensors)
    if kind == "tuple":
        return tuple(items)
    return Counter(dict(items)) if kind == "counter" else dict(items)
