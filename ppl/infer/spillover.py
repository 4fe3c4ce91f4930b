"""Finds the plates whose entries a guide ties together again.

A draw outside a plate may read all the draws inside it, and so carry one entry's influence to
every other. A score-function term must then answer for the costs of the whole plate.
"""

from typing import Any

from torch import Tensor

from ppl.infer.sites import plates_of
from ppl.ops.factors import Plate
from ppl.ops.provenance import ProvenanceTracker
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

_SPILLED = "_spilled_plates"


def independent_plates(site: Message) -> frozenset[Plate]:
    """The plates in which an entry of ``site`` has no influence on the other entries."""
    return plates_of(site) - site["infer"].get(_SPILLED, frozenset())


class SpilloverWatch(Messenger):
    """Follows a guide's non-reparameterised draws, from the first one that is in a plate.

    :param outermost: A plate that holds every site, and so cannot be left.
    """

    def __init__(self, outermost: Plate | None) -> None:
        self._outermost = {outermost}
        self._tracker: ProvenanceTracker | None = None
        self._draws: list[Message] = []

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        if self._tracker is not None:
            self._tracker.__exit__(*exception)

    def _pyro_post_sample(self, msg: Message) -> None:
        is_pathwise = getattr(msg["fn"], "has_rsample", False)
        if (is_pathwise and self._tracker is None) or msg["is_observed"] or site_is_subsample(msg):
            return
        value, plates, infer = msg["value"], plates_of(msg), msg["infer"]
        if not isinstance(value, Tensor):
            return
        sources = self._tracker.sources(value) if self._tracker else 0
        read = sources | self._tracker.escaped if self._tracker else 0
        for index, draw in enumerate(self._draws if read else ()):
            if read >> index & 1 and (left := plates_of(draw) - plates):
                draw["infer"][_SPILLED] = left | draw["infer"].get(_SPILLED, left)
        is_exhaustive = "_enumerate_dim" in infer and not infer.get("num_samples")
        if not (is_pathwise or is_exhaustive or plates <= self._outermost):
            self._tracker = self._tracker or ProvenanceTracker().__enter__()
            self._tracker.mark(value, sources | 1 << len(self._draws))
            self._draws.append(msg)
