"""Carries posterior draws over to a run of the model on other rows."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.posterior.arguments import fingerprints
from ppl.infer.posterior.storage import PosteriorRecord
from ppl.infer.posterior.structure import (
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
from ppl.infer.tracing.draws import Values
from ppl.infer.tracing.sites import split_mask, unwrap
from ppl.poutine.labels import Labels
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_subsample
from ppl.util import user_stacklevel


class _Carry(Messenger):
    """Gives each row of a latent site its posterior draw, or if it is new, one from the prior."""

    def __init__(
        self, draw: Values, record: PosteriorRecord, same_rows: bool, doubts: set[str]
    ) -> None:
        self._draw, self._same_rows, self._doubts = draw, same_rows, doubts
        self._fitted, self._params = record.structure, record.params
        self._indices: dict[str, Message] = {}

    def _pyro_param(self, msg: Message) -> None:
        is_per_row = msg["cond_indep_stack"] and msg["kwargs"].get("event_dim") is not None
        if is_per_row and msg["name"] in self._params:
            msg["args"] = msg["args"][:1]  # Its start has the present number of rows.

    def _pyro_post_param(self, msg: Message) -> None:
        """Puts a parameter's rows in the order of the present labels, before plates select any."""
        name, event_dim = msg["name"], msg["kwargs"].get("event_dim")
        if name not in self._params:
            self._doubts.add(f"The fit has no parameter {name!r}, which keeps its initial value.")
            return
        for frame in msg["cond_indep_stack"]:
            plate, index = self._fitted.plates.get(frame.name), self._indices.get(frame.name)
            if not (frame.vectorized and plate and plate.labels and index):
                continue
            labels, value = index["fn"].labels, msg["value"]
            if labels in (None, plate.labels) or plate.size not in value.shape:
                continue
            if event_dim is None:
                self._doubts.add(
                    f"Plate {frame.name!r} has other labels than in the fit, but parameter "
                    f"{name!r} keeps its order. If it has a row for each, give it event_dim=."
                )
            elif value.dim() >= event_dim - frame.dim:
                dim = frame.dim - event_dim
                if value.shape[dim] == plate.size:
                    rows = _rows_of_parameter(name, labels, plate.labels)
                    msg["value"] = value.index_select(dim, torch.tensor(rows, device=value.device))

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
        if gone := {*site.plates} - {None, *(frame.name for frame in msg["cond_indep_stack"])}:
            raise ValueError(
                f"Site {name!r} was fitted in plate {gone.pop()!r}, but is no longer in it, so its "
                "rows cannot be matched. Keep the names of the fitted model's plates."
            )
        is_known = torch.ones((), dtype=torch.bool, device=value.device)
        for frame in msg["cond_indep_stack"]:
            if not frame.vectorized:
                self._check_loop(frame.name)
            elif frame.name in site.plates:
                axis = site.plates.index(frame.name)
                size = frame.size if frame.size >= 0 else fn.batch_shape[frame.dim]
                rows = self._fitted_rows(name, frame.name, size).to(value.device)
                value = value.index_select(axis, rows.clamp(min=0))
                is_known = is_known & (rows >= 0).reshape(-1, *[1] * (len(site.shape) - axis - 1))
        _check_shape(msg, site, value)
        if not is_known.all():
            value = torch.where(is_known, value, _prior_draw(msg))
        msg["value"] = value

    def _check_loop(self, name: str) -> None:
        plate = self._fitted.plates.get(name)
        if plate and plate.holds_data and plate.labels is None and not self._same_rows:
            self._doubts.add(
                f"The arguments are not the training data, but the sites of the loop over plate "
                f"{name!r} keep the posteriors that were fitted under their names. To tell new "
                "rows from known ones, give the plate labels=, and name its sites after them."
            )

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


def _rows_of_parameter(name: str, labels: Labels, fitted: Labels) -> list[int]:
    row = {label: position for position, label in enumerate(fitted)}
    if new := [label for label in labels if label not in row]:
        raise ValueError(
            f"Parameter {name!r} has no value for the new label {new[0]!r}, and no prior to draw "
            "one from. Declare it with ppl.sample, or predict for the fitted labels only."
        )
    return [row[label] for label in labels]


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
    record: PosteriorRecord,
    args: tuple,
    kwargs: dict[str, Any],
) -> Values:
    """Every site of the model under each of ``draws``, with observed ones drawn afresh."""
    fitted, same_rows = record.structure, {*fingerprints(args, kwargs)} <= {*record.fingerprints}
    latents = {name: draws[name] for name in fitted.names("latent", "discrete") if name in draws}
    doubts: set[str] = set()
    redrawn = Redraw()(WholePlates()(model))

    def trace(draw: Values) -> Trace:
        carried = _Carry(draw, record, same_rows, doubts)(redrawn)
        return poutine.trace(carried).get_trace(*args, **kwargs)

    def run(draw: Values) -> Values:
        sites = value_sites(trace(draw))
        return {name: site["value"] for name, site in sites.items() if kind_of(site) != "factor"}

    with torch.no_grad():
        present = Structure.of(trace({name: values[0] for name, values in latents.items()}))
    lost, new = _latents_only_in(fitted, present), _latents_only_in(present, fitted)
    if lost and new:
        doubts.add(
            f"The model now lacks the fitted site {lost[0]!r}, and has a site {new[0]!r} that was "
            "not fitted, which is drawn from its prior. Is it the model that was fitted?"
        )
    for doubt in sorted(doubts):
        warnings.warn(doubt, stacklevel=user_stacklevel())
    return for_each_draw(run, latents, count, present.size())


def _latents_only_in(one: Structure, other: Structure) -> list[str]:
    """A labelled loop is left out, as its sites come and go with its labels."""
    return [n for n in one.names("latent") if n not in other.sites and not one.sites[n].steps]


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
