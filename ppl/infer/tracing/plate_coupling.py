"""Finds the plates whose entries a guide ties together again.

A draw outside a plate may read all the draws inside it, and so carry one entry's influence to
every other. A score-function term must then answer for the costs of the whole plate.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from ppl.infer.tracing.sites import plates_of
from ppl.ops.factors import PlateDim
from ppl.ops.provenance import ProvenanceTracker
from ppl.poutine.indep_messenger import StepFrame
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

_SPILLED = "_spilled_plates"


def independent_plates(site: Message) -> frozenset[PlateDim]:
    """The plates in which an entry of ``site`` has no influence on the other entries."""
    times = {(x.name, x.dim) for x in site["cond_indep_stack"] if type(x) is StepFrame}
    return plates_of(site) - times - site["infer"].get(_SPILLED, frozenset())


def spill_through_prior_draws(
    guide: Mapping[str, Message], model: Mapping[str, Message], unguided: Collection[str]
) -> None:
    """Allows for the latents that the model draws itself: each may read any latent before it."""
    common: frozenset[PlateDim] | None = None  # The plates around all the later ones.
    for name, site in reversed(list(model.items())):
        if common is not None and not site["is_observed"]:
            _spill(guide.get(name, site), plates_of(site) - common)
        if name in unguided:
            common = plates_of(site) if common is None else common & plates_of(site)


def _spill(site: Message, plates: frozenset[PlateDim]) -> None:
    if plates:
        site["infer"][_SPILLED] = plates | site["infer"].get(_SPILLED, plates)


class SpilloverWatch(Messenger):
    """Follows a guide's non-reparameterised draws, from the first one that is in a plate.

    :param outermost: A plate that holds every site, and so cannot be left.
    """

    def __init__(self, outermost: PlateDim | None) -> None:
        self._outermost = {outermost}
        self._tracker: ProvenanceTracker | None = None
        self._draws: list[Message] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._tracker is not None:
            self._tracker.__exit__(*exception)

    def _process_message(self, msg: Message) -> None:
        """Skips the base's search for hooks, since every guide site of every step comes here."""

    def _postprocess_message(self, msg: Message) -> None:
        if msg["type"] != "sample":
            return
        is_pathwise = getattr(msg["fn"], "has_rsample", False)
        if (is_pathwise and self._tracker is None) or msg["is_observed"] or site_is_subsample(msg):
            return
        value, plates, infer = msg["value"], plates_of(msg), msg["infer"]
        if not isinstance(value, Tensor):
            return
        sources = self._tracker.sources(value) if self._tracker else 0
        read = sources | self._tracker.escaped if self._tracker else 0
        for index, draw in enumerate(self._draws if read else ()):
            if read >> index & 1:
                _spill(draw, plates_of(draw) - plates)
        is_exhaustive = "_enumerate_dim" in infer and not infer.get("num_samples")
        if not (is_pathwise or is_exhaustive or plates <= self._outermost):
            self._tracker = self._tracker or ProvenanceTracker().__enter__()
            self._tracker.mark(value, sources | 1 << len(self._draws))
            self._draws.append(msg)
