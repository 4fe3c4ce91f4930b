"""Pictures of a fit. Each function returns a matplotlib figure, and shows nothing itself."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl.common.optional import import_extra
from ppl.infer.posterior.structure import Structure
from ppl.infer.posterior.summary import entry_names

_MAX_PANELS = 24
_MAX_INTERVALS = 20
_MAX_LEVELS = 30


def _panels(count: int, width: float = 4.0, height: float = 3.0) -> tuple[Any, list[Any]]:
    pyplot = import_extra("matplotlib.pyplot", "plots")
    columns = count if count <= 3 else 2 if count == 4 else 3
    rows = math.ceil(count / columns)
    figure = pyplot.figure(figsize=(width * columns, height * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
    for panel in axes:
        panel.spines[["top", "right"]].set_visible(False)
    return figure, axes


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


def predictive_check(
    observed: Mapping[str, tuple[Tensor, Tensor]], predicted: Mapping[str, Tensor]
) -> Any:
    if not observed:
        raise ValueError("The model observes nothing with these arguments. Pass the data too.")
    names = sorted(observed, key=lambda name: -observed[name][0].numel())[:_MAX_PANELS]
    figure, axes = _panels(len(names), 6, 3.5)
    for panel, name in zip(axes, names, strict=True):
        data, counted = observed[name]
        values, replicas = _array(data[counted]), _array(predicted[name][:, counted])
        low, high = np.quantile(replicas, [0.002, 0.998])
        low, high = min(low, values.min()), max(high, values.max())
        edges = np.linspace(low, high + (low == high), _MAX_LEVELS + 1)
        if (replicas % 1 == 0).all():  # Each bin must hold equally many integers.
            width = math.ceil((high - low + 1) / _MAX_LEVELS)
            edges = np.arange(low - 0.5, high + width, width)
            panel.xaxis.get_major_locator().set_params(integer=True)
        counts = np.stack([np.histogram(replica, edges)[0] for replica in replicas])
        for mass, alpha in ((90, 0.25), (50, 0.45)):
            lower, upper = np.percentile(counts, [50 - mass / 2, 50 + mass / 2], 0)
            style = {"fill": True, "color": "C0", "alpha": alpha, "linewidth": 0}
            panel.stairs(upper, edges, baseline=lower, label=f"{mass}% of predictions", **style)
        panel.stairs(np.histogram(values, edges)[0], edges, color="black", label="data")
        panel.set(xlabel=_plain(name), ylabel="count")
        panel.legend(frameon=False, fontsize=8)
    return figure
