"""From data frames to tensors, and what goes wrong without that step."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl.common.columns import as_series, declared_categories, spells_number
from ppl.common.messages import did_you_mean, listing
from ppl.poutine.labels import index_column
from ppl.poutine.messenger import unwrap
from ppl.poutine.observations import UNORDERED_CODES, as_tensor, is_dtype_error

__all__ = ["Columns", "as_tensors"]


class Columns(dict[str, Tensor]):
    """A tensor for each column of a frame. It comes from :func:`as_tensors`."""

    labels: dict[str, list[Any]]
    """For each column that is not numeric, the labels that its entries are indices of."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.labels = {}

    def __missing__(self, name: str) -> Tensor:
        raise KeyError(
            f"There is no column {name!r}.{did_you_mean(str(name), map(str, self))} The columns "
            f"are {listing(map(repr, self), 30)}."
        )

    def matrix(self, names: Iterable[str] | None = None) -> Tensor:
        """These numeric columns, by default all, side by side as floats."""
        names = list(self if names is None else names)
        if coded := [name for name in names if name in self.labels]:
            raise TypeError(
                f"Column {coded[0]!r} holds labels, whose indices are not quantities. Index a "
                "latent with it, or make indicator columns first."
            )
        return torch.stack([self[name].to(torch.get_default_dtype()) for name in names], -1)


def as_tensors(data: Any, known: Columns | Mapping[str, Iterable[Any]] | None = None) -> Any:
    """Turns a frame of pandas, polars or Arrow, or a dict of columns, into :class:`Columns`.

    Floats get torch's default dtype, integers and bools stay such, and a gap makes a column floats
    with NaN. Text, categories and dates become indices into ``labels``. A single column or array
    gives a single tensor.

    >>> data = ppl.as_tensors({"town": ["Ely", "Ada", "Ely"], "rain": [0.5, 1.5, None]})
    >>> data["town"], data.labels["town"], data["rain"]
    (tensor([1, 0, 1]), ['Ada', 'Ely'], tensor([0.5000, 1.5000,    nan]))

    :param known: an earlier result, or labels by column. Those keep their indices, and new labels
        follow them. It also gives text its order, and makes a column of numbers one of labels.
    """
    import narwhals.stable.v2 as nw

    labels = known.labels if isinstance(known, Columns) else known or {}
    frame = nw.from_native(data, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if isinstance(frame, nw.DataFrame):
        data = {column.name: column.to_native() for column in frame.iter_columns()}
    if not isinstance(data, Mapping):
        name = getattr(data, "name", None) or "column"
        if labels and name not in labels:
            raise ValueError(f"known= has no labels for {name!r}. Pass a frame, or a named column.")
        return _convert(name, data, labels.get(name), known)[0]
    columns = Columns()
    for name, column in data.items():
        columns[name], found = _convert(name, column, labels.get(name), known)
        if found is not None:
            columns.labels[name] = found
        if isinstance(known, Columns) and name in known:
            if found is not None and name not in labels:
                raise TypeError(f"Column {name!r} held numbers, but now holds {found[:3]}.")
            if known[name].is_floating_point():  # As when a grid of whole numbers is given.
                columns[name] = columns[name].to(known[name].dtype)
    if not isinstance(known, Columns) and (unknown := [x for x in labels if x not in columns]):
        columns.__missing__(unknown[0])
    return columns


def _convert(
    name: str, column: Any, labels: Iterable[Any] | None, known: object
) -> tuple[Tensor, list[Any] | None]:
    import narwhals.stable.v2 as nw

    series, device = as_series(column), torch.get_default_device()
    is_category = series is not None and series.dtype in (nw.Categorical, nw.Enum)
    is_time = series is not None and series.dtype.is_temporal()
    if labels is None and not (is_category or is_time):
        try:
            tensor = as_tensor(name, column).to(device)
        except TypeError:
            pass
        else:
            is_float = tensor.is_floating_point()
            return tensor.to(torch.get_default_dtype()) if is_float else tensor, None
    index, found = index_column(column, () if labels is None else labels, f"Column {name!r}")
    numbers = [x for x in found if spells_number(x) or isinstance(x, float)]
    if labels is None and not is_category and 2 * len(numbers) > len(found):
        example = next((x for x in found if x not in numbers), numbers[0])
        raise TypeError(
            f"Column {name!r} is mostly numbers, but holds text such as {example!r}. Convert it to "
            "numbers, or to a categorical column if it holds labels."
        )
    index, declared = index.to(device), declared_categories(column)
    if isinstance(known, Columns) and name in known:
        is_ordered = known[name] not in UNORDERED_CODES and found == known.labels[name]
    elif labels is not None:
        is_ordered = len(found) == len(list(labels))
    else:
        is_ordered = is_time or bool(declared and declared.is_ordered)
    if not is_ordered:
        UNORDERED_CODES[index] = name
    return index, found


class _ReadByFrames(TorchFunctionMode):
    """Polars takes a tensor of one entry for a number, which loses its gradient without a word."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in (Tensor.__float__, Tensor.__int__) and args[0].requires_grad:
            frame: Any = sys._getframe(1)
            while frame.f_code.co_name == "__torch_function__":
                frame = frame.f_back
            if frame.f_globals.get("__package__", "").partition(".")[0] == "polars":
                raise TypeError("A polars Series met a latent, and would lose its gradient.")
        return func(*args, **(kwargs or {}))


@contextmanager
def naming_unconverted(
    model: Any, args: tuple, kwargs: Mapping[str, Any], watches: bool = True
) -> Iterator[None]:
    """For first runs of ``model``: if data that are no tensors meet a latent, it says which.

    Unless it ``watches``, which is slow, it only explains the errors that arise anyway.
    """
    try:
        with _ReadByFrames() if watches and "polars" in sys.modules else nullcontext():
            yield
    except (TypeError, RuntimeError, ValueError) as error:
        is_of_dtype = is_dtype_error(error)
        suspects = [
            f"{name} ({type(x).__module__.partition('.')[0]} {type(x).__name__}, {dtype})"
            for name, x in _by_name(model, args, kwargs)
            if (dtype := _foreign_dtype(x, is_of_dtype))
        ]
        is_ours = isinstance(error, ValueError) and "Python scalars" not in str(error)
        if suspects and not is_ours and error.args and isinstance(error.args[0], str):
            advice = (
                f"\nThe model was given {listing(suspects)}. Such data serve as obs= and labels=, "
                "but arithmetic with a latent needs a tensor of its dtype: convert them with "
                "ppl.as_tensors."
            )
            error.args = (error.args[0].removesuffix(advice) + advice, *error.args[1:])
        raise


def _by_name(model: Any, args: tuple, kwargs: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    try:
        signature = inspect.signature(getattr(unwrap(model), "forward", unwrap(model)))
        given = signature.bind_partial(*args, **kwargs).arguments
    except (TypeError, ValueError):
        given = {f"argument {position + 1}": x for position, x in enumerate(args)} | dict(kwargs)
    for name, value in given.items():
        yield name, value
        if isinstance(value, dict | tuple):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", member) for key, member in members)


def _foreign_dtype(value: object, counts_tensors: bool) -> str | None:
    """What numbers ``value`` holds, if torch cannot combine them with a latent."""
    if isinstance(value, Tensor):
        return str(value.dtype) if counts_tensors and value.dtype == torch.float64 else None
    if isinstance(value, np.ndarray):
        return str(value.dtype) if value.ndim and value.dtype.kind in "fiub" else None
    if (series := as_series(value)) is not None:
        return str(series.dtype) if series.dtype.is_numeric() else None
    import narwhals.stable.v2 as nw

    return "whole" if nw.dependencies.is_into_dataframe(value) else None
