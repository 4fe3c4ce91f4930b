"""Carries posterior draws over to a run of the model on other rows."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.posterior.arguments import fingerprints
from ppl.infer.posterior.matching import UseDraw
from ppl.infer.posterior.storage import PosteriorRecord
from ppl.infer.posterior.structure import (
    Model,
    Redraw,
    Structure,
    WholePlates,
    kind_of,
    step_labels,
    trace_at,
    value_sites,
)
from ppl.infer.tracing.draws import Values, map_draws
from ppl.infer.tracing.sites import split_mask
from ppl.poutine.indep_messenger import CondIndepStackFrame
from ppl.poutine.labels import Labels
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.util import user_stacklevel


class _Carry(UseDraw):
    """Knows the fit too, and so which unlabelled rows are new, and how to order parameters."""

    def __init__(
        self, draw: Values, record: PosteriorRecord, same_rows: bool, doubts: set[str]
    ) -> None:
        labels = {name: plate.labels for name, plate in record.structure.plates.items()}
        super().__init__(draw, labels, doubts, keep_data=True)
        self._fitted, self._params, self._same_rows = record.structure, record.params, same_rows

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

    def _matched(self, value: Tensor, msg: Message) -> Tensor:
        name, site = msg["name"], self._fitted.sites[msg["name"]]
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
        for frame in (frame for frame in msg["cond_indep_stack"] if not frame.vectorized):
            self._check_loop(frame.name)
        return super()._matched(value, msg)

    def _explain_shape(self, name: str, shape: tuple[int, ...]) -> str:
        return (
            f"Site {name!r} was fitted with shape {self._fitted.sites[name].shape}, but now has "
            f"shape {shape}. Only the dims of plates may change."
        )

    def _check_loop(self, name: str) -> None:
        plate = self._fitted.plates.get(name)
        if plate and plate.holds_data and plate.labels is None and not self._same_rows:
            self._doubts.add(
                f"The arguments are not the training data, but the sites of the loop over plate "
                f"{name!r} keep the posteriors that were fitted under their names. To tell new "
                "rows from known ones, give the plate labels=, and name its sites after them."
            )

    def _rows_by_position(
        self, msg: Message, frame: CondIndepStackFrame, held: int
    ) -> list[int] | Tensor | None:
        site, name = msg["name"], frame.name
        if name not in self._fitted.sites[site].plates:
            return None
        plate, index = self._fitted.plates[name], self._indices.get(name)
        size = frame.size if frame.size >= 0 else msg["fn"].batch_shape[frame.dim]
        if index is not None and index["fn"].explicit and index["fn"].size == plate.size:
            return index["value"]
        if size == plate.size and (self._same_rows or plate.labels or not plate.holds_data):
            return None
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
        return [-1] * size


def _rows_of_parameter(name: str, labels: Labels, fitted: Labels) -> list[int]:
    row = {label: position for position, label in enumerate(fitted)}
    if new := [label for label in labels if label not in row]:
        raise ValueError(
            f"Parameter {name!r} has no value for the new label {new[0]!r}, and no prior to draw "
            "one from. Declare it with ppl.sample, or predict for the fitted labels only."
        )
    return [row[label] for label in labels]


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
    return map_draws(run, latents, count, label="predicting")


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
