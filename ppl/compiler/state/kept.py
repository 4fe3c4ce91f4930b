"""Attributes in which a step leaves a tensor for the user, as in ``self.x = ppl.param(...)``."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.compiler.torch_internals import without_dispatch_modes

Place = tuple[dict[str, Any], str]  # A namespace, and a name in it.


class KeptValue(NamedTuple):
    """Compiled code writes the value to ``buffer``."""

    place: Place
    buffer: Tensor
    attributes: dict[str, Any]

    def publish(self) -> None:
        """Gives the attribute a tensor of its own, as the user may be holding the last one."""
        space, name = self.place
        space[name] = value = self.buffer.clone()
        vars(value).update(self.attributes)


class KeptTensors:
    """The places that a function assigns to without reading them. A snapshot skips those."""

    def __init__(self) -> None:
        self.places: dict[tuple[int, str], Place] = {}
        self._buffers: dict[object, Tensor] = {}

    def add(self, places: Iterable[Place]) -> bool:
        """Says whether any of ``places`` is new."""
        count = len(self.places)
        self.places.update(((id(space), name), (space, name)) for space, name in places)
        return len(self.places) > count

    def present(self) -> list[tuple[Place, Tensor]]:
        places = self.places.values()
        return [((s, name), s[name]) for s, name in places if type(s.get(name)) is Tensor]

    def copy_new(self, before: list[tuple[Place, Tensor]]) -> list[KeptValue]:
        """Copies what has been assigned since ``before``. A recording tapes the copying."""
        earlier, kept = {id(tensor) for _, tensor in before}, []
        for (space, name), value in self.present():
            if id(value) not in earlier:
                key = id(space), name, value.shape, value.dtype
                if key not in self._buffers:
                    with without_dispatch_modes():
                        self._buffers[key] = torch.empty(
                            value.shape, dtype=value.dtype, device="cpu"
                        )
                buffer = self._buffers[key].copy_(value.detach())
                kept.append(KeptValue((space, name), buffer, dict(vars(value))))
        return kept
