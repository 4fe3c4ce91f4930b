"""Carries posterior draws over to a run of the model on other rows."""

import hashlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.draws import Values
from ppl.infer.sites import split_mask, unwrap
from ppl.infer.structure import (
    Model,
    Redraw,
    SiteInfo,
    Structure,
    WholePlates,
    for_each_draw,
    kind_of,
    row_labels,
    step_labels,
    trace_at,
    value_sites,
)
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample
from ppl.util import user_stacklevel


def fingerprints(value: Any) -> Iterator[str]:
    """A digest of each array among the arguments, by which to know the training rows again."""
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        for item in value:
            yield from fingerprints(item)
    elif isinstance(value, list | tuple) or hasattr(value, "__array__"):
        if isinstance(value, Tensor):
            value = value.detach().to_dense().cpu()
            value = value.float() if value.dtype == torch.bfloat16 else value
        array = np.asarray(value)
        data = repr(array.tolist()).encode() if array.dtype.kind == "O" else array.tobytes()
        if array.size:
            yield hashlib.blake2b(data, digest_size=12).hexdigest()


class _Carry(Messenger):
    """Gives each row of a latent site its posterior draw, or if it is new, one from the prior."""

    def __init__(self, draw: Values, fitted: Structure, same_rows: bool, doubts: set[str]) -> None:
        self._draw, self._fitted, self._same_rows, self._doubts = draw, fitted, same_rows, doubts
        self._indices: dict[str, Message] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self._indices[msg["name"]] = msg

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if name not in self._draw or msg["value"] is not None:
            return
        site, value = self._fitted.sites[name], self._draw[name]
        if (steps := step_labels(msg, self._indices)) != site.steps:
            raise ValueError(
                f"Site {name!r} was fitted for the label {site.steps} of a sequential plate, but "
                f"now stands for {steps}. Name such a site after its label, not its position."
            )
        is_known = torch.ones((), dtype=torch.bool, device=value.device)
        for frame in msg["cond_indep_stack"]:
            if frame.name in site.plates:
                axis = site.plates.index(frame.name)
                size = frame.size if frame.size >= 0 else fn.batch_shape[frame.dim]
                rows = self._fitted_rows(name, frame.name, size).to(value.device)
                value = value.index_select(axis, rows.clamp(min=0))
                is_known = is_known & (rows >= 0).reshape(-1, *[1] * (len(site.shape) - axis - 1))
        _check_shape(msg, site, value)
        if not is_known.all():
            value = torch.where(is_known, value, _prior_draw(msg))
        msg["value"] = value

    def _fitted_rows(self, site: str, name: str, size: int) -> Tensor:
        """For each present row of a plate, its row in the fit, or -1."""
        plate, index = self._fitted.plates[name], self._indices.get(name)
        labels = row_labels(index)
        if labels is not None and plate.labels is not None:
            row = {label: position for position, label in enumerate(plate.labels)}
            if labels and plate.labels and not {*map(type, labels)} & {*map(type, plate.labels)}:
                self._doubts.add(
                    f"Plate {name!r} was fitted with labels like {plate.labels[0]!r}, but now has "
                    f"labels of another type, like {labels[0]!r}. Convert any that are the same."
                )
            return torch.tensor([row.get(label, -1) for label in labels], dtype=torch.long)
        if labels is not None or plate.labels is not None:
            raise ValueError(
                f"Plate {name!r} has labels in only one of the fit and the prediction, so the rows "
                f"of site {site!r} cannot be matched. Give it labels= in both."
            )
        if index is not None and index["fn"].explicit and index["fn"].size == plate.size:
            return index["value"]
        if size == plate.size and (self._same_rows or not plate.holds_data):
            return torch.arange(size)
        if not plate.holds_data:
            raise ValueError(
                f"Site {site!r} was fitted for {plate.size} entries of plate {name!r}, which now "
                f"has {size}. Give the plate labels=, so that known entries can be told from new."
            )
        if size == plate.size:
            self._doubts.add(
                f"Plate {name!r} has as many rows as in the fit, but other arguments. They are "
                f"taken as new rows, and site {site!r} is drawn from its prior. If they are the "
                "same units, give the plate labels=."
            )
        return torch.full((size,), -1)


def _check_shape(msg: Message, site: SiteInfo, value: Tensor) -> None:
    fn = msg["fn"]
    if hasattr(fn, "batch_shape") and value.shape != fn.batch_shape + fn.event_shape:
        raise ValueError(
            f"Site {msg['name']!r} was fitted with shape {site.shape}, but now has shape "
            f"{tuple(fn.batch_shape + fn.event_shape)}. Only the dims of plates may change."
        )


def _prior_draw(msg: Message) -> Tensor:
    if (
        split_mask(msg | {"mask": None})[1] is False
        or "Improper" in type(unwrap(msg["fn"])).__name__
    ):
        raise ValueError(
            f"Site {msg['name']!r} has a flat prior, from which a new entry cannot be drawn. Give "
            "it a proper prior, or predict for the fitted entries only."
        )
    return msg["fn"].sample()


def predict(
    model: Model,
    draws: Values,
    count: int,
    fitted: Structure,
    same_rows: bool,
    args: tuple,
    kwargs: dict[str, Any],
) -> Values:
    """Every site of the model under each of ``draws``, with observed ones drawn afresh."""
    latents = {name: draws[name] for name in fitted.names("latent", "discrete") if name in draws}
    doubts: set[str] = set()
    redrawn = Redraw()(WholePlates()(model))

    def run(draw: Values) -> Values:
        carried = _Carry(draw, fitted, same_rows, doubts)(redrawn)
        sites = value_sites(poutine.trace(carried).get_trace(*args, **kwargs))
        return {name: site["value"] for name, site in sites.items() if kind_of(site) != "factor"}

    with torch.no_grad():
        first = run({name: values[0] for name, values in latents.items()})
    for doubt in sorted(doubts):
        warnings.warn(doubt, stacklevel=user_stacklevel())
    return for_each_draw(run, latents, count, sum(value.numel() for value in first.values()))


def observations(
    model: Model, predicted: Values, args: tuple, kwargs: dict[str, Any]
) -> dict[str, tuple[Tensor, Tensor]]:
    """The data at each observed site, and which of its entries count."""
    first = {name: values[0] for name, values in predicted.items()}
    found = {}
    for name, site in value_sites(trace_at(WholePlates()(model), first, args, kwargs)).items():
        if kind_of(site) == "observed":
            data = site["value"].detach().expand_as(first[name])
            mask = torch.as_tensor(split_mask(site)[1], device=data.device)
            mask = mask.reshape(mask.shape + (1,) * len(getattr(site["fn"], "event_shape", ())))
            found[name] = data, mask & ~data.isnan()
    return found
