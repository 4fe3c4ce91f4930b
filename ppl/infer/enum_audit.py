"""Catches a site that depends on an enumerated value without having that value's dim.

Enumeration reads dependencies from shapes. A sum over the dim, or a value kept past markov's
history, hides the dependency, and the result would be wrong with every shape in order.
"""

from collections.abc import Iterator
from typing import Any

import torch.distributions as td
from torch import Tensor

from ppl.infer.sites import batch_shape_of, declares_shape
from ppl.ops.provenance import ProvenanceTracker
from ppl.poutine.enum_messenger import LAYOUT
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message


class EnumAudit(Messenger):
    """Follows enumerated values through torch calls. Enter it outside the ``enum`` handler."""

    def __init__(self) -> None:
        self._tracker = ProvenanceTracker()
        self._bits: dict[str, int] = {}

    def __enter__(self) -> Any:
        self._tracker.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._tracker.__exit__(*exception)

    def _pyro_post_sample(self, msg: Message) -> None:
        name, layout = msg["name"], msg["infer"].get(LAYOUT)
        if layout is None or msg["infer"].get("_deterministic"):
            return
        if declares_shape(msg["fn"]):
            lost = 0
            for tensor in _tensors_in([msg[key] for key in ("fn", "value", "mask", "scale")]):
                lost |= self._tracker.sources(tensor)
            shape = batch_shape_of(msg) if lost else ()
            for dim, owner in layout.visible.items():
                if -dim <= len(shape) and shape[dim] > 1:
                    lost &= ~self._bits.get(owner, 0)
            if lost:
                names = [owner for owner, bit in self._bits.items() if bit & lost]
                raise ValueError(
                    f"Site {name!r} depends on enumerated sites {names}, but does not have their "
                    "dims. Do not sum over, index or reshape a dim of enumeration; keep the site "
                    "inside their plates, and within markov's history of them."
                )
        if layout.own_dim is not None and batch_shape_of(msg)[layout.own_dim] > 1:
            self._tracker.mark(msg["value"], self._bits.setdefault(name, 1 << len(self._bits)))


def _tensors_in(holder: object) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, list | td.Distribution):
        for part in holder if isinstance(holder, list) else vars(holder).values():
            yield from _tensors_in(part)
