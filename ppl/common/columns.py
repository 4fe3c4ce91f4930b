"""Reads the columns of pandas, polars and Arrow alike, through narwhals."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor


class Categories(NamedTuple):
    labels: list[Any]
    is_ordered: bool


def as_series(data: object) -> Any:
    """``data`` as a narwhals series, or None if it is no data frame's column."""
    if isinstance(data, Tensor | np.ndarray | list | tuple | range | int | float | str):
        return None
    import narwhals.stable.v2 as nw  # It takes a while, and most programs never get here.

    pandas, arrow = nw.dependencies.get_pandas(), nw.dependencies.get_pyarrow()
    if pandas and isinstance(data, pandas.Categorical | pandas.Index):
        data = pandas.Series(data)
    elif arrow and isinstance(data, arrow.Array):
        data = arrow.chunked_array([data])
    series = nw.from_native(data, allow_series=True, pass_through=True)
    return series if isinstance(series, nw.Series) else None


def declared_categories(data: object) -> Categories | None:
    """The categories that a column's type lists, in their order."""
    # Each step of a fit asks this of its data, so the common cases do without narwhals.
    kind: Any = getattr(data, "dtype", getattr(data, "type", None))
    if not (hasattr(kind, "categories") or hasattr(kind, "ordered")):
        return None
    if hasattr(kind, "categories") and hasattr(kind, "ordered"):
        return Categories(list(kind.categories), bool(kind.ordered))
    import narwhals.stable.v2 as nw

    # Without an order, polars and Arrow list categories as they happened to meet them.
    series = as_series(data)
    is_ordered = series is not None and nw.is_ordered_categorical(series)
    return Categories(series.cat.get_categories().to_list(), True) if is_ordered else None


def spells_number(label: object) -> bool:
    """Whether a label is a number in text, as a spreadsheet may write it."""
    pattern = r"\s*[-+\u2212(]?[$€£]?\s*[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s*[%$€£)]?\s*"
    return isinstance(label, str) and re.fullmatch(pattern, label) is not None


def is_missing(value: object) -> bool:
    return value is None or type(value).__name__ == "NAType" or value != value


def entries_of(column: Iterable[Any]) -> Iterable[Any]:
    """The entries as Python's values, where a library would give wrappers of its own."""
    if isinstance(column, Tensor):  # NumPy's tolist() would turn dates into integers.
        return column.tolist()
    return column.to_pylist() if hasattr(column, "to_pylist") else column
