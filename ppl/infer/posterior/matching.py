"""Gives sites their values in a posterior draw, matched to the rows that the model asks for."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ppl.distributions import ImproperUniform
from ppl.infer.posterior.structure import row_labels
from ppl.infer.tracing.draws import Values
from ppl.infer.tracing.sites import split_mask, unwrap
from ppl.poutine.indep_messenger import CondIndepStackFrame, StepFrame
from ppl.poutine.labels import Labels, SavedLabel, rows_among
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_factor, site_is_subsample

FittedLabels = Mapping[str, Labels | None]


def is_computed(site: Message) -> bool:
    return bool(site["infer"].get("_deterministic")) or site_is_factor(site)


def is_reparameterized(site: Message) -> bool:
    return bool(site["infer"].get("_reparameterized"))


class UseDraw(Messenger):
    """A known label keeps its row of ``draw``, and a new one is drawn from its prior.

    :param labels: those for which the draw was made, by plate. A missing plate's are unknown.
    :param doubts: collects what the user should be warned of.
    :param agreed: the plates that already have the rows of the draw.
    :param keep_data: makes observed sites ignore the draw.
    """

    #: The number of dims for plates, if enumeration may add others to their left.
    nesting: int | None = None

    def __init__(
        self,
        draw: Values,
        labels: FittedLabels,
        doubts: set[str],
        agreed: Collection[str] = (),
        keep_data: bool = False,
    ) -> None:
        self._draw, self._labels, self._doubts = draw, labels, doubts
        self._agreed, self._keep_data = set(agreed), keep_data
        self._indices: dict[str, Message] = {}
        self._latest_was_given = False
        #: The sites that have had rows for which the draw held nothing.
        self.extended: set[str] = set()

    def _pyro_sample(self, msg: Message) -> None:
        name, given = msg["name"], msg["name"] in self._draw
        if site_is_subsample(msg):
            if given and msg["value"] is None:
                msg["value"] = self._draw[name]
                self._agreed.add(name)
            return
        if not msg["is_observed"]:
            self._latest_was_given = given
        elif is_reparameterized(msg):  # It follows the auxiliary site that it is computed from.
            given = given and not self._latest_was_given
        else:
            given = given and not (self._keep_data or is_computed(msg))
        if given:
            value = self._draw[name]
            msg["value"] = self._matched(value, msg) if hasattr(msg["fn"], "batch_shape") else value

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self._indices[msg["name"]] = msg

    def _matched(self, value: Tensor, msg: Message) -> Tensor:
        value, is_known = self._rows_of(value, msg)
        if is_known is None:
            return value
        self.extended.add(msg["name"])
        if any(type(frame) is StepFrame for frame in msg["cond_indep_stack"]):
            msg["known"] = is_known  # The scan draws the rest, each given the steps before it.
            return value
        return torch.where(is_known, value, _prior_draw(msg))

    def _rows_of(self, value: Tensor, msg: Message) -> tuple[Tensor, Tensor | None]:
        """``value`` for the present rows, and which entries are known unless all are."""
        fn, is_known = msg["fn"], None
        for frame in (frame for frame in msg["cond_indep_stack"] if frame.vectorized):
            dim = frame.dim - len(fn.event_shape)
            value = value.reshape((1,) * (-dim - value.dim()) + value.shape)
            rows: list[int] | Tensor | None
            if type(frame) is StepFrame:  # Later steps than the fitted ones are a forecast.
                held = value.shape[dim]
                rows = (
                    None
                    if held == frame.size
                    else [t if t < held else -1 for t in range(frame.size)]
                )
            elif (rows := self._rows_by_label(msg, frame, value.shape[dim])) is None:
                rows = self._rows_by_position(msg, frame, value.shape[dim])
            if isinstance(rows, list):  # Unlike a minibatch's, these are the same in each draw.
                has_new, rows = (
                    -1 in rows,
                    torch.tensor(rows, dtype=torch.long, device=value.device),
                )
                if has_new:
                    found = (rows >= 0).reshape(-1, *[1] * (-dim - 1))
                    is_known, rows = found if is_known is None else is_known & found, rows.relu()
            if rows is not None:
                value = value.index_select(dim, rows.to(value.device))
        enumerated = 0 if self.nesting is None else max(len(fn.batch_shape) - self.nesting, 0)
        shape = fn.batch_shape[enumerated:] + fn.event_shape
        if _without_leading_ones(value.shape) == _without_leading_ones(shape):
            value = value.reshape(shape)
        elif not (msg["is_observed"] and value.shape == msg["value"].shape):
            raise ValueError(self._explain_shape(msg["name"], tuple(shape)))
        return value, is_known

    def _rows_by_label(
        self, msg: Message, frame: CondIndepStackFrame, held: int
    ) -> list[int] | Tensor | None:
        """For each present row of a plate, its row among the ``held`` of the draw, or -1."""
        name, index = frame.name, self._indices.get(frame.name)
        labels, fitted = index and index["fn"].labels, self._labels.get(name)
        if name not in self._labels:
            if labels and not msg["is_observed"]:
                self._doubts.add(
                    f"Nothing tells for which labels of plate {name!r} the draws of site "
                    f"{msg['name']!r} were made, so they are taken to be the present ones, in the "
                    "present order. To have labels matched, predict from the result of ppl.fit, "
                    "svi.posterior() or mcmc.posterior()."
                )
        elif (labels is None) != (fitted is None):
            raise ValueError(
                f"Plate {name!r} has labels in only one of the fit and the prediction, so the rows "
                f"of site {msg['name']!r} cannot be matched. Give it labels= in both."
            )
        elif labels is not None and fitted is not None and labels != fitted and held == len(fitted):
            rows = rows_among(row_labels(index) or (), fitted)
            if labels and fitted and max(rows) < 0 and _kinds(labels).isdisjoint(_kinds(fitted)):
                self._doubts.add(
                    f"Plate {name!r} was fitted with labels like {fitted[0]!r}, but now has "
                    f"labels of another type, like {labels[0]!r}. Convert any that are the same."
                )
            return rows
        return None

    def _rows_by_position(
        self, msg: Message, frame: CondIndepStackFrame, held: int
    ) -> list[int] | Tensor | None:
        """The same where labels do not decide. None keeps the rows as they are."""
        index, is_agreed = self._indices.get(frame.name), frame.name in self._agreed
        if index is None or index["value"] is index["fn"].whole_range:
            return None
        if held == frame.full_size and not (is_agreed and held == frame.size):
            return index["value"]
        if not (is_agreed or index["fn"].explicit):
            raise ValueError(
                f"The draws of site {msg['name']!r} cover {held} of the {frame.full_size} rows of "
                f"plate {frame.name!r}, which picks its rows at random. Give draws for all "
                f"rows, or add the rows that were used under the key {frame.name!r}."
            )
        return None

    def _explain_shape(self, name: str, shape: tuple[int, ...]) -> str:
        return (
            f"Site {name!r} has shape {shape}, but each of its posterior draws has shape "
            f"{tuple(self._draw[name].shape)}. Draws must be stacked along one leading dim, and a "
            "latent for each row holds only for the rows that it was fitted to: to draw it afresh, "
            "leave it out of the posterior samples, or hide it in the guide with poutine.block."
        )


def _kinds(labels: Labels) -> set[str]:
    return {x.kind if isinstance(x, SavedLabel) else type(x).__name__ for x in labels}


def _without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return _without_leading_ones(shape[1:]) if shape and shape[0] == 1 else tuple(shape)


def _prior_draw(msg: Message) -> Tensor:
    is_flat = split_mask(msg | {"mask": None})[1] is False
    if is_flat or isinstance(unwrap(msg["fn"]), ImproperUniform):
        raise ValueError(
            f"Site {msg['name']!r} has a flat prior, from which a new entry cannot be drawn. Give "
            "it a proper prior, or predict for the fitted entries only."
        )
    return msg["fn"].sample()
