"""Data as users hold it: arrays, series, lists and numbers, perhaps with gaps."""

import re
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints
from torch.utils.weak import WeakIdKeyDictionary

from ppl import distributions as dist
from ppl.common.columns import declared_categories, entries_of, is_missing, spells_number
from ppl.distributions.masking import parameter_of

Mask = Tensor | bool | None

#: The indices that ``ppl.as_tensors`` made of labels whose order means nothing.
UNORDERED_CODES = WeakIdKeyDictionary()

ONE_DTYPE = (
    "Give the data and the parameters one dtype: NumPy and pandas hold float64, and torch's "
    "default is float32. Convert the data with ppl.as_tensors or .float(), or call "
    "torch.set_default_dtype() first."
)


def is_dtype_error(error: BaseException) -> bool:
    """Whether torch refused to mix float64 with another dtype."""
    return isinstance(error, RuntimeError) and bool(re.search("(?i)double|float64", str(error)))


def as_observation(name: str, data: Any, fn: object) -> Any:
    """Returns ``data`` as a tensor that ``fn`` can score. A float tensor is never changed."""
    if hasattr(_innermost(fn), "cutpoints"):
        _check_order(name, data)
    if isinstance(data, Tensor):
        if data.is_floating_point() or data.is_complex() or not isinstance(fn, Distribution):
            return data
        if (kind := _kind(fn)) == "other":
            return data
        # Programs may go on to index with their own integer counts.
        if kind == "category" or (kind == "count" and data.dtype != torch.bool):
            return data.long()
        return data.to(parameter_of(fn).dtype)
    if not isinstance(fn, Distribution):
        return data
    if not (isinstance(data, int | float | list | tuple | range) or hasattr(data, "__array__")):
        if type(fn).__module__.startswith(("torch.", "ppl.")):
            raise _not_numeric(name, data)
        return data  # A user's own distribution may be over objects of any kind.
    tensor, like, kind = as_tensor(name, data), parameter_of(fn), _kind(fn)
    if kind in ("count", "float") and any(map(spells_number, _labels_of(data) or ())):
        raise TypeError(
            f"The data for {name!r} are labels that spell numbers, and would be scored by their "
            "position among the categories. Use pandas.to_numeric, or pass .cat.codes."
        )
    if kind in ("category", "other") and not tensor.is_floating_point():
        return tensor.to(like.device, torch.long)
    if kind == "count" and tensor.dtype != torch.bool and (tensor.abs() > 2**24).any():
        return tensor.to(like.device)  # Float32 would round these counts.
    return tensor.to(like.device, like.dtype)


def as_tensor(name: str, data: Any) -> Tensor:
    """Copies array-like data into a tensor. None, ``pd.NA`` and masked entries become NaN."""
    if isinstance(data, Tensor):
        return data
    try:
        if isinstance(data, list | tuple) and any(isinstance(item, Tensor) for item in data):
            return torch.stack([as_tensor(name, item) for item in data])
        array = _as_array(data)
        if array.dtype.kind == "O":
            array = np.vectorize(_as_number, otypes=[float])(array)
        if array.dtype.kind in "iu":
            return torch.from_numpy(array.astype(np.int64, order="C"))
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise _not_numeric(name, data) from error


def _as_array(data: Any) -> np.ndarray:
    if isinstance(data, np.ma.MaskedArray):
        return np.ma.filled(data.astype(float), np.nan)
    if (labels := _labels_of(data)) is not None:  # Labels have no value but their position.
        code = {label: position for position, label in enumerate(labels)}
        return np.array([np.nan if is_missing(x) else code[x] for x in entries_of(data)])
    return np.asarray(data)


def _labels_of(data: Any) -> list[Any] | None:
    """The declared categories of ``data``, if it has some that are not numbers."""
    declared = declared_categories(data)
    is_labels = declared and not all(isinstance(x, Real | np.bool_) for x in declared.labels)
    return declared.labels if declared and is_labels else None


def _check_order(name: str, data: object) -> None:
    if isinstance(data, Tensor):
        is_unordered = data in UNORDERED_CODES
    else:
        declared = declared_categories(data)
        is_unordered = bool(declared and _labels_of(data) and not declared.is_ordered)
    if is_unordered:
        raise ValueError(
            f"Site {name!r} is ordinal, but its data are categories without an order. Declare it, "
            "as in pandas.Categorical(column, levels, ordered=True) or polars.Enum(levels)."
        )


def _as_number(item: Any) -> float:
    if isinstance(item, str | bytes):
        raise TypeError(f"{item!r} is text")
    return np.nan if is_missing(item) else float(item)


def _not_numeric(name: str, data: object) -> TypeError:
    dtype = f" of dtype {data.dtype}" if hasattr(data, "dtype") else ""
    return TypeError(
        f"The data for {name!r} is a {type(data).__name__}{dtype} that is not a rectangular array "
        "of numbers. Pad ragged rows, and turn labels into indices with ppl.as_tensors."
    )


def _innermost(fn: Any) -> Any:
    while isinstance(getattr(fn, "base_dist", None), Distribution):
        fn = fn.base_dist
    return fn


def _kind(fn: Distribution) -> str:
    """What the values of ``fn`` are: "category", "count", "boolean", "float" or "other"."""
    base = _innermost(fn)
    try:
        support: Any = fn.support
        while isinstance(support, constraints.independent):
            support = support.base_constraint
        if support is None or isinstance(base, dist.Delta):
            return "other"
        if support is constraints.boolean:
            return "boolean"
        if not support.is_discrete:
            return "float"
    except NotImplementedError:
        return "other"
    if isinstance(support, constraints.integer_interval) and not hasattr(base, "total_count"):
        return "category"
    return "count"


def as_mask(name: str, mask: Any) -> Tensor | bool:
    """Returns ``mask`` as a bool or a bool tensor."""
    if isinstance(mask, bool):
        return mask
    tensor = None if mask is None else as_tensor(name, mask)
    if tensor is None or tensor.dtype != torch.bool:
        found = "None" if tensor is None else f"dtype {tensor.dtype}"
        raise ValueError(
            f"The mask for {name!r} must be True, False or an array of bools, but got {found}. "
            "Convert it with .bool(), or weight sites with poutine.scale."
        )
    return tensor


def combine_masks(first: Mask, second: Mask) -> Mask:
    """The conjunction of two masks, where None hides nothing."""
    if first is None or second is False:
        return second
    if second is None or second is True or first is False:
        return first
    return second if first is True else first & second


def skip_missing(site: dict[str, Any]) -> None:
    """Masks the NaN entries of an observed site."""
    fn, value = site["fn"], site["value"]
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        return
    if hasattr(fn, "skipping_gaps"):  # It can integrate out a part of its event.
        site["fn"] = fn.skipping_gaps()
        return
    base = fn
    while isinstance(base, Independent | dist.MaskedDistribution):
        base = base.base_dist
    present = ~value.isnan()
    event_dim = len(base.event_shape)
    within_event = event_dim < len(fn.event_shape)
    if event_dim:
        entries = present.flatten(-event_dim)
        present = entries.all(-1)
        partial = entries.any(-1) & ~present
        if not within_event and site["mask"] is not None:
            partial = partial & site["mask"]
        if partial.any():
            raise ValueError(
                f"Site {site['name']!r} has {int(partial.sum())} events that are only partly NaN, "
                f"and missing='skip' cannot leave out a part of a {type(base).__name__} event. "
                "Set those events wholly to NaN, or model their missing entries as latent."
            )
    if within_event:  # Its entries are independent, so each can be left out alone.
        site["fn"] = _mask_innermost(fn, present)
    else:
        site["mask"] = combine_masks(site["mask"], present)


def _mask_innermost(fn: Any, mask: Tensor) -> Any:
    if isinstance(fn, Independent):
        return _mask_innermost(fn.base_dist, mask).to_event(fn.reinterpreted_batch_ndims)
    if isinstance(fn, dist.MaskedDistribution):
        return _mask_innermost(fn.base_dist, mask).mask(fn.counted)
    return dist.MaskedDistribution(fn, mask)


def diagnose_data(site: dict[str, Any]) -> str | None:
    """Explains a site that could not be scored, if NaN in its unmasked data is the cause."""
    value, fn, mask = site["value"], site["fn"], site["mask"]
    if not (site["is_observed"] and isinstance(value, Tensor)) or "missing" in site:
        return None
    gaps = value.isnan()
    try:
        gaps = _hide(gaps, mask, fn)
        while isinstance(fn, Distribution):
            gaps = _hide(gaps, vars(fn).get("_mask"), fn)
            fn = getattr(fn, "base_dist", None)
    except RuntimeError:
        return None  # The mask does not fit the data, which is the fault to report.
    if not gaps.any():
        return None
    return (
        f"Site {site['name']!r} observes {int(gaps.sum())} NaN out of {gaps.numel()} values. To "
        'leave them out, pass missing="skip" to ppl.sample; to impute them, pass obs_mask.'
    )


def _hide(gaps: Tensor, mask: Mask, fn: object) -> Tensor:
    if isinstance(mask, Tensor):
        mask = mask.reshape(mask.shape + (1,) * len(getattr(fn, "event_shape", ())))
    return gaps if mask is None else gaps & mask
