"""Names for the entries of a plate, and the way from a column of such names to indices."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

__all__ = ["index_labels"]

Labels = tuple[Hashable, ...]


def index_labels(column: Iterable[Any], known: Iterable[Any] = ()) -> tuple[Tensor, list[Any]]:
    """Returns ``(index, labels)``, such that ``labels[index[i]]`` is entry ``i`` of ``column``.

    ``labels`` starts with ``known``, and goes on with the column's other labels, sorted if they
    can be. Pass it to ``ppl.plate(name, labels=labels)``. A missing entry is an error.
    """
    values, labels = _entries(column, "The column"), list(as_labels(known, "known"))
    taken = set(labels)
    new: list[Any] = [value for value in dict.fromkeys(values) if value not in taken]
    try:
        labels += sorted(new)
    except TypeError:
        labels += new
    return positions(values, tuple(labels), "The list"), labels


def as_labels(labels: Iterable[Any], owner: str) -> Labels:
    """Returns distinct labels as plain Python values. ``owner`` is for error messages."""
    values = _entries(labels, owner)
    if len(set(values)) < len(values):
        repeated = [value for value, count in Counter(values).items() if count > 1]
        raise ValueError(
            f"{owner} has the repeated labels {repeated[:5]}. Give each entry one label of its "
            "own; ppl.index_labels(column) returns such a list, and each row's index in it."
        )
    return tuple(values)


def positions(column: Iterable[Any], labels: Labels, owner: str) -> Tensor:
    """The position in ``labels`` of each entry of ``column``."""
    position = {label: index for index, label in enumerate(labels)}
    values = _entries(column, "The column")
    if unknown := [value for value in dict.fromkeys(values) if value not in position]:
        raise ValueError(
            f"{owner} has no label {', '.join(map(repr, unknown[:5]))}. To add new labels, use "
            "index, labels = ppl.index_labels(column, known=labels)."
        )
    return torch.tensor([position[value] for value in values], dtype=torch.long)


def _entries(column: Any, owner: str) -> list[Hashable]:
    is_sequence = isinstance(column, Iterable) and getattr(column, "ndim", 1) == 1
    if not is_sequence or isinstance(column, str | bytes | set | frozenset):
        raise TypeError(
            f"{owner} needs labels in order, such as a list of names, but got a "
            f"{type(column).__name__} that is not such a sequence."
        )
    # An array's own tolist() would turn dates into integers.
    items = column.tolist() if isinstance(column, Tensor) else column
    values = [_plain(item) for item in items]
    if gaps := [index for index, value in enumerate(values) if _is_missing(value)]:
        raise ValueError(
            f"{owner} has {len(gaps)} missing labels, the first at position {gaps[0]}. Drop those "
            "rows, or give them a label such as 'unknown'."
        )
    return values


def _plain(item: Any) -> Any:
    if isinstance(item, np.datetime64):
        return item.astype("datetime64[us]").item()
    if hasattr(item, "to_pydatetime"):
        return item.to_pydatetime()
    return item.item() if isinstance(item, np.generic | Tensor) else item


def _is_missing(value: object) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value
