"""The handlers that carry a posterior draw over to a run of the model on other arguments."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from ppl.distributions import DirichletMultinomial, Multinomial
from ppl.distributions.categorical import _draw_counts
from ppl.infer.posterior.matching import UseDraw
from ppl.infer.posterior.storage import PosteriorRecord
from ppl.infer.posterior.structure import kind_of, step_labels
from ppl.infer.tracing.draws import Values
from ppl.infer.tracing.scoring import log_density
from ppl.infer.tracing.sites import unwrap
from ppl.ops.provenance import ProvenanceTracker
from ppl.poutine.indep_messenger import CondIndepStackFrame
from ppl.poutine.labels import Labels, rows_among
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.uncondition_messenger import UnconditionMessenger
from ppl.poutine.util import site_is_subsample


class Carry(UseDraw):
    """Knows the fit too, and so which unlabelled rows are new, and how to order parameters.

    :param settled: the sites whose draws already have the present rows.
    """

    def __init__(
        self,
        draw: Values,
        record: PosteriorRecord,
        same_rows: bool,
        doubts: set[str],
        settled: Collection[str] = (),
    ) -> None:
        labels = {name: plate.labels for name, plate in record.structure.plates.items()}
        super().__init__(draw, labels, doubts, keep_data=True)
        self._fitted, self._params, self._same_rows = record.structure, record.params, same_rows
        self._settled = settled
        #: The sites whose draws were of no use, each with the plate whose rows are new.
        self.dropped: dict[str, str] = {}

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

    def _rows_of(self, value: Tensor, msg: Message) -> tuple[Tensor, Tensor | None]:
        name, site = msg["name"], self._fitted.sites[msg["name"]]
        if name in self._settled:
            return value, None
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
        value, is_known = super()._rows_of(value, msg)
        for dim, labels in (msg["infer"].get("_labels") or {}).items():
            if labels != (fitted := (site.labels or {}).get(dim, labels)):
                if -1 in (rows := rows_among(labels, fitted)):
                    raise ValueError(
                        f"Site {name!r} was not fitted for the label {labels[rows.index(-1)]!r}. "
                        "Only a plate can have new labels."
                    )
                value = value.index_select(dim, torch.tensor(rows, device=value.device))
        if site.gaps is not None and not self._same_rows:  # The data may have gaps elsewhere now.
            was_gap = super()._rows_of(site.gaps.expand(site.shape), msg)[0]
            is_known = was_gap if is_known is None else is_known & was_gap
        return value, is_known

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
        self.dropped[site] = name
        return [-1] * size


def _rows_of_parameter(name: str, labels: Labels, fitted: Labels) -> list[int]:
    rows = rows_among(labels, fitted)
    if new := [label for label, row in zip(labels, rows, strict=True) if row < 0]:
        raise ValueError(
            f"Parameter {name!r} has no value for the new label {new[0]!r}, and no prior to draw "
            "one from. Declare it with ppl.sample, or predict for the fitted labels only."
        )
    return rows


class Redraw(UnconditionMessenger):
    """Draws the observed sites afresh at the shape of their data, but for those to ``keep``.

    The ``unscored`` sites get no density, so that a sum over discrete sites does not heed them.
    """

    def __init__(self, keep: Collection[str], unscored: Collection[str] = ()) -> None:
        self._keep, self._unscored = keep, unscored

    def _pyro_sample(self, msg: Message) -> None:
        fn, data = msg["fn"], msg["value"]
        if msg["name"] in self._unscored:
            msg["mask"] = False
        if site_is_subsample(msg) or kind_of(msg) != "observed" or msg["name"] in self._keep:
            return
        super()._pyro_sample(msg)
        if isinstance(fn, torch.distributions.Distribution) and isinstance(data, Tensor):
            msg["value"] = replica(fn, data)


def replica(fn: Any, data: Tensor) -> Tensor:
    """A draw in place of ``data``. Counts over categories keep the total of each row."""
    batch_shape = data.shape[: data.dim() - len(fn.event_shape)]
    if batch_shape.numel() > 1:
        fn = fn.expand(torch.broadcast_shapes(batch_shape, fn.batch_shape))
    if not isinstance(base := unwrap(fn), Multinomial | DirichletMultinomial):
        return fn.sample()
    totals = data.sum(-1).to(base.mean.dtype)
    totals = totals.where(totals.isfinite(), base.total_count)  # A gap tells no total.
    shape = fn.batch_shape + fn.event_shape
    if isinstance(base, Multinomial):
        return _draw_counts(totals, base.probs.expand(shape))
    return DirichletMultinomial(base.concentration.expand(shape), totals).sample()


class Parents(Messenger):
    """Finds the random sites whose values reach each density, in a run under ``tracker``."""

    def __init__(self) -> None:
        self.tracker = ProvenanceTracker()
        self.of: dict[str, list[str]] = {}

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) or kind_of(msg) == "deterministic":
            return
        if isinstance(msg["value"], Tensor) and hasattr(msg["fn"], "log_prob"):
            msg["value"] = value = msg["value"].clone()
            self.tracker.mark(value, 0)
            sources = self.tracker.sources(log_density(msg)) | self.tracker.escaped
            self.of[msg["name"]] = [name for bit, name in enumerate(self.of) if sources >> bit & 1]
            self.tracker.mark(value, 1 << (len(self.of) - 1))
