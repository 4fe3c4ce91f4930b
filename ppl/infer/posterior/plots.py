"""Pictures of a fit. Each function returns a matplotlib figure, and shows nothing itself."""

import math
from collections.abc import Mapping
from datetime import date
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.common.columns import entries_of, is_missing
from ppl.common.optional import import_extra
from ppl.infer.posterior.structure import Structure
from ppl.infer.posterior.summary import entry_names
from ppl.poutine.labels import as_texts, index_labels

_MAX_PANELS = 24
_MAX_INTERVALS = 20
_BINS, _MAX_COUNTS = 30, 60
_BANDS = ((90, 0.25), (50, 0.45))  # The mass of each, and its opacity.

Observed = Mapping[str, tuple[Tensor, Tensor]]  # The data, and which entries count.


def _panels(count: int, width: float = 4.0, height: float = 3.0) -> tuple[Any, list[Any]]:
    pyplot = import_extra("matplotlib.pyplot", "plots")
    columns = count if count <= 3 else 2 if count == 4 else 3
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(width * columns, height * rows), layout="constrained")
    if "inline" in pyplot.get_backend():
        # A notebook shows a cell's value, and then every figure that is still open.
        figure._repr_mimebundle_ = partial(_close, figure)
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _close(figure: Any, **_: object) -> dict[str, Any]:
    import_extra("matplotlib.pyplot", "plots").close(figure)
    return {}


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # Or matplotlib would read it as mathematics.


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().double().numpy()


def loss_curve(losses: Tensor, converged: bool) -> Any:
    figure, (panel,) = _panels(1, 7, 3.5)
    values = _array(losses)
    panel.plot(values, color="0.75", linewidth=0.5, label="each step")
    width = max(len(values) // 50, 1)
    blocks = losses[: len(losses) // width * width].reshape(-1, width)
    means = _array(blocks.where(blocks.isfinite(), torch.nan).nanmean(1))
    panel.plot((np.arange(len(means)) + 0.5) * width, means, label=f"mean of {width}")
    if len(finite := values[np.isfinite(values)]) > 20:  # The first steps may dwarf the rest.
        low, high = np.quantile(finite, [0.001, 0.97])
        if high > low:
            panel.set_ylim(low - 0.1 * (high - low), high + 0.5 * (high - low))
    panel.ticklabel_format(useOffset=False)
    panel.set(xlabel="step", ylabel="loss", title="Converged" if converged else "Not converged")
    panel.legend(frameon=False, ncols=2, loc="upper right")
    return figure


def marginals(draws: Mapping[str, Tensor], structure: Structure) -> Any:
    if not 0 < len(draws) <= _MAX_PANELS:
        raise ValueError(
            f"A picture holds from 1 to {_MAX_PANELS} sites, but there are {len(draws)}. Choose "
            "some with sites=."
        )
    figure, axes = _panels(len(draws))
    for panel, (name, tensor) in zip(axes, draws.items(), strict=True):
        values = _array(tensor).reshape(len(tensor), -1)
        size = values.shape[1]
        panel.set_title(_plain(name))
        panel.locator_params("x", nbins=5)
        if size == 1:
            low, high = np.quantile(values, [0.001, 0.999])
            panel.hist(
                values[:, 0], bins=40, range=(low, high), density=True, color="C0", alpha=0.7
            )
            panel.set_yticks([])
            panel.spines["left"].set_visible(False)
            continue
        shown = np.arange(size)
        if size > _MAX_INTERVALS:
            ranks = np.linspace(0, size - 1, _MAX_INTERVALS).round().astype(int)
            shown = values.mean(0).argsort()[ranks]
            panel.set_title(_plain(f"{name} ({_MAX_INTERVALS} of {size:,}, by mean)"))
        ends, rows = (
            np.quantile(values[:, shown], [0.05, 0.25, 0.5, 0.75, 0.95], 0),
            range(len(shown)),
        )
        panel.hlines(rows, ends[0], ends[4], linewidth=1)
        panel.hlines(rows, ends[1], ends[3], linewidth=3)
        panel.plot(ends[2], rows, "o", color="white", markeredgecolor="C0", markersize=4)
        names = entry_names(name, structure)
        panel.set_yticks(rows, [_plain(names[i][len(name) + 1 : -1]) for i in shown], fontsize=7)
        panel.set(ylim=(len(shown) - 0.5, -0.5), xlabel="median, 50% and 90% intervals")
    return figure


def _largest(predicted: Mapping[str, Tensor]) -> list[str]:
    names = sorted(predicted, key=lambda name: -predicted[name].numel())[:_MAX_PANELS]
    if not names or not predicted[names[0]].numel():
        raise ValueError("The model has no site to show with these arguments.")
    return [name for name in names if predicted[name].numel()]


def _data(observed: Observed, name: str, draws: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """The entries of a site's data in a row, and which count: none, if it has no data."""
    data, counted = observed.get(name, (draws[0], draws.new_zeros((), dtype=torch.bool)))
    flat = [_array(x.expand_as(draws[0])).ravel() for x in (data, counted)]
    return flat[0], flat[1] > 0


def predictive_check(observed: Observed, predicted: Mapping[str, Tensor]) -> Any:
    names = _largest(predicted)
    figure, axes = _panels(len(names), 6, 3.5)
    for panel, name in zip(axes, names, strict=True):
        values, counted = _data(observed, name, predicted[name])
        replicas = _array(predicted[name]).reshape(len(predicted[name]), -1)
        values, replicas = values[counted], replicas[:, counted] if counted.any() else replicas
        is_count = all((np.rint(x) == x).all() for x in (values, replicas))
        edges, linear_width = _bin_edges([x for x in (values, replicas) if x.size], is_count)
        widths = np.diff(edges) if is_count else 1
        heights = [
            np.histogram(x.clip(*edges[[0, -1]]), edges)[0] / widths for x in (values, *replicas)
        ]
        for mass, alpha in _BANDS:
            lower, upper = np.percentile(heights[1:], [50 - mass / 2, 50 + mass / 2], 0)
            style = {"fill": True, "color": "C0", "alpha": alpha, "linewidth": 0}
            panel.stairs(upper, edges, baseline=lower, label=f"{mass}% of predictions", **style)
        if len(values):
            panel.stairs(heights[0], edges, color="black", label="data")
        shown = values if len(values) else replicas
        is_cut = ((shown < edges[0]) | (shown > edges[-1])).any()
        note = " (an end bin holds all beyond it)" if is_cut else ""
        panel.set(xlabel=_plain(name) + note, ylabel="count", xlim=edges[[0, -1]])
        if linear_width:
            panel.set_xscale("symlog", linthresh=linear_width, linscale=0.4)
        elif is_count:
            panel.xaxis.get_major_locator().set_params(integer=True)
        if is_count:  # On this scale a count's noise is the same at any height.
            panel.set(ylabel="count of each value", ylim=(0, None))
            panel.set_yscale("function", functions=(lambda x: np.sqrt(np.maximum(x, 0)), np.square))
        panel.legend(frameon=False, fontsize=8)
    return figure


def _bin_edges(samples: list[np.ndarray], is_count: bool) -> tuple[np.ndarray, float]:
    """Bins for the bulk of each sample, and where a logarithmic axis starts if one is needed."""
    finite = [x[np.isfinite(x)] for x in samples if np.isfinite(x).any()] or [np.zeros(1)]
    least, tenth, lower, upper, most = np.quantile(finite[0], [0, 0.1, 0.25, 0.75, 1])
    ends = np.array([np.quantile(x, [0.002, 0.25, 0.75, 0.998]) for x in finite])
    spreads = np.maximum(ends[:, 2] - ends[:, 1], is_count)
    low, high = min(least, ends[:, 0].min()), max(most, ends[:, 3].max())
    is_long = high - upper > 8 * max(upper - lower, is_count) and high > 20 * tenth
    if low >= 0 and is_long and not (is_count and high < _MAX_COUNTS):
        start = 1.0 if is_count else 10 ** np.floor(np.log10(tenth or high / 1000))
        edges = np.append(0, np.geomspace(start, high + is_count, _BINS))
        if is_count:
            edges = np.unique([*range(10), *edges.round()]) - 0.5
        return edges, start
    if spreads.min() > 0 and not (is_count and high - low < _MAX_COUNTS):
        low = max(low, (ends[:, 1] - 5 * spreads).min())
        high = min(high, (ends[:, 2] + 5 * spreads).max())
    if not is_count:
        return np.linspace(low, high + (low == high), _BINS + 1), 0
    low, width = math.floor(low), math.ceil((high - low + 1) / _MAX_COUNTS)
    zero = [0, 1] if low <= 0 <= high else []  # It has a bin to itself, to show an excess.
    return np.unique([*zero, *np.arange(low, high + width + 1, width, dtype=float)]) - 0.5, 0


def predictive_band(
    observed: Observed, predicted: Mapping[str, Tensor], against: Any, structure: Structure
) -> Any:
    """The predictions along a covariate or a plate. Rows at the same place are pooled."""
    names = _largest(predicted)
    places = {name: _places(name, predicted[name].shape[1:], against, structure) for name in names}
    names = [name for name in names if places[name] is not None]
    if not names:
        given = repr(against) if isinstance(against, str) else f"{len(against)} values"
        shapes = {name: tuple(x.shape[1:]) for name, x in predicted.items()}
        raise ValueError(
            f"against= needs a value for each row, or the name of a plate, but got {given}. The "
            f"sites have shapes {shapes}, and the plates are {list(structure.plates)}."
        )
    figure, axes = _panels(len(names), 6, 3.5)
    for panel, name in zip(axes, names, strict=True):
        index, labels = places[name]
        is_scale = all(isinstance(x, int | float | date) for x in labels)
        x = np.array(labels) if is_scale else np.arange(len(labels))
        draws = _array(predicted[name]).reshape(len(predicted[name]), -1)
        order = np.argsort(index, kind="stable")
        pools = np.split(order, np.searchsorted(index[order], np.arange(len(x) + 1)))[1:-1]
        levels = [50, *(50 + side * mass / 2 for mass, _ in _BANDS for side in (-1, 1))]
        found = [np.percentile(draws[:, at], levels) if len(at) else [np.nan] * 5 for at in pools]
        median, *bounds = np.array(found)[x.argsort()].T
        is_line = len(x) > (1 if is_scale else _MAX_INTERVALS)
        for (mass, alpha), lower, upper in zip(_BANDS, bounds[::2], bounds[1::2], strict=True):
            style = {"color": "C0", "alpha": alpha, "label": f"{mass}% of predictions"}
            if is_line:
                panel.fill_between(np.sort(x), lower, upper, linewidth=0, **style)
            else:
                panel.bar(np.sort(x), upper - lower, 0.6, lower, **style)
        panel.plot(np.sort(x), median, "-" if is_line else "_", color="C0", markersize=20)
        values, counted = _data(observed, name, predicted[name])
        if (counted := counted & (index >= 0)).any():
            panel.plot(x[index[counted]], values[counted], "k.", markersize=3, label="data")
        if not is_scale:
            step = math.ceil(len(x) / 12)
            panel.set_xticks(x[::step], [*map(_plain, as_texts(labels))][::step])
        if not is_scale or isinstance(labels[0], date):
            for label in panel.get_xticklabels():
                label.set(rotation=30, horizontalalignment="right")
        title = against if isinstance(against, str) else getattr(against, "name", None) or ""
        panel.set(xlabel=_plain(str(title)), ylabel=_plain(name))
        panel.use_sticky_edges = False
        panel.legend(frameon=False, fontsize=8)
    return figure


def _places(name: str, shape: torch.Size, against: Any, structure: Structure) -> Any:
    """For each entry of a site, its place among the labels that come second; -1 for none."""
    if isinstance(against, str):
        axes = structure.axes(name, shape).items()
        found = [(axis, labels) for axis, (plate, labels) in axes if plate == against]
        if not found:
            return None
        axis, labels = found[0][0], list(found[0][1])
        index = np.arange(len(labels))
    else:
        values = list(entries_of(against))
        if len(values) not in shape:
            return None
        axis, index = shape.index(len(values)), np.full(len(values), -1)
        known = [at for at, value in enumerate(values) if not is_missing(value)]
        is_whole = len(known) == len(values)  # If so, a categorical column gives its order.
        index[known], labels = index_labels(against if is_whole else [values[at] for at in known])
    index = np.broadcast_to(index.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
    return index.ravel(), labels
