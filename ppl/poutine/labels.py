"""Names for the entries of a plate, and the way from a column of such names to indices."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.common.columns import declared_categories, entries_of, is_missing

__all__ = ["index_labels"]

Labels = tuple[Hashable, ...]


def index_labels(column: Iterable[Any], known: Iterable[Any] = ()) -> tuple[Tensor, list[Any]]:
    """Returns ``(index, labels)``, such that ``labels[index[i]]`` is entry ``i`` of ``column``.

    ``labels`` starts with ``known``, and goes on with the column's other labels: in the declared
    order of a categorical column, and else sorted if they can be. An ordered one keeps its unused
    categories too. Pass it to ``ppl.plate(name, labels=labels)``. A missing entry is an error.
    """
    return index_column(column, known, "The column")


def index_column(column: Any, known: Iterable[Any], owner: str) -> tuple[Tensor, list[Any]]:
    values, labels = _entries(column, owner), list(as_labels(known, "known"))
    present: dict[Any, None] = dict.fromkeys(values)
    if declared := declared_categories(column):
        found = [x for x in map(_plain, declared.labels) if declared.is_ordered or x in present]
    else:
        found = list(present)
        with suppress(TypeError):
            found = sorted(found)
    labels = list(dict.fromkeys([*labels, *found]))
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
    items = entries_of(column)
    is_sequence = isinstance(items, Iterable) and getattr(column, "ndim", 1) == 1
    if not is_sequence or isinstance(column, str | bytes | set | frozenset):
        raise TypeError(
            f"{owner} needs labels in order, such as a list of names, but got a "
            f"{type(column).__name__} that is not such a sequence."
        )
    values = [_plain(item) for item in items]
    if gaps := [index for index, value in enumerate(values) if is_missing(value)]:
        raise ValueError(
            f"{owner} has {len(gaps)} missing labels, the first at position {gaps[0]}. Drop those "
            "rows, or give them a label such as 'unknown'."
        )
    return values


def _plain(item: Any) -> Any:
    if isinstance(item, np.datetime64 | np.timedelta64):
        return item.astype(f"{item.dtype.kind}8[us]").item()
    if hasattr(item, "to_pydatetime"):
        return item.to_pydatetime()
    if hasattr(item, "to_pytimedelta"):
        return item.to_pytimedelta()
    return item.item() if isinstance(item, np.generic | Tensor) else item


@dataclass(frozen=True, eq=False)
class SavedLabel:
    """Stands for a label of any type that a file cannot hold, and equals those that look alike."""

    kind: str
    code: str  # Its repr.
    text: str

    @classmethod
    def of(cls, label: object) -> "SavedLabel":
        if isinstance(label, cls):
            return label
        return cls(type(label).__name__, repr(label), str(label))

    def __eq__(self, other: object) -> bool:
        return (self.kind, self.code) == astuple(SavedLabel.of(other))[:2]

    def __hash__(self) -> int:
        return hash(self.code)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.code


def rows_among(labels: Labels, fitted: Labels) -> list[int]:
    """The position in ``fitted`` of each of ``labels``, or -1."""
    row = {label: position for position, label in enumerate(fitted)}
    rows = [row.get(label, -1) for label in labels]
    if -1 in rows:  # A saved label cannot have the hash of what it stands for.
        alike = {repr(label): position for position, label in enumerate(fitted)}
        for position, label in enumerate(labels):
            if (found := alike.get(repr(label))) is not None and fitted[found] == label:
                rows[position] = found
    return rows


def as_texts(labels: Iterable[Any]) -> list[str]:
    """The labels as they print, or as they are written in code if some would print alike."""
    texts = list(map(str, labels := list(labels)))
    return texts if len(set(texts)) == len(texts) else list(map(repr, labels))


def event_labels(name: str, labels: Any, shape: Sequence[int]) -> dict[int, Labels]:
    """The labels of some of the dims in ``shape``, by negative dim. A sequence is for the last."""
    found = {}
    for dim, given in labels.items() if isinstance(labels, Mapping) else [(-1, labels)]:
        values = as_labels(given, f"Site {name!r}")
        if dim not in range(-len(shape), len(shape)) or shape[dim] != len(values):
            raise ValueError(
                f"Site {name!r} got {len(values)} labels for dim {dim!r} of its event, which has "
                f"shape {tuple(shape)}. Give one for each entry, and a plate's to the plate."
            )
        found[dim % len(shape) - len(shape)] = values
    return found
