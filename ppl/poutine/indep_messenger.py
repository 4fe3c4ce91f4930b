"""Declaring conditional independence, along a tensor dim or across the steps of a loop."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.ambient import HANDLER_STACK
from ppl.poutine.messenger import Messenger, Muted
from ppl.poutine.runtime import Message

__all__ = ["CondIndepStackFrame", "IndepMessenger"]


class CondIndepStackFrame(NamedTuple):
    """One plate, as a site inside it sees it."""

    name: str
    dim: int | None  # None in a sequential plate.
    size: int  # Of the minibatch; -1 if the plate has no size.
    counter: int  # The step of a sequential plate, from 1.
    full_size: int | None = None

    @property
    def vectorized(self) -> bool:
        """Whether the plate is a tensor dim rather than a loop."""
        return self.dim is not None

    def __str__(self) -> str:
        return self.name


class StepFrame(CondIndepStackFrame):
    """The time of a ``ppl.scan``. It has a dim as a plate does, but its entries are dependent."""

    __slots__ = ()


class IndepMessenger(Messenger):
    """Adds its frame to the ``cond_indep_stack`` of each site. Use ``ppl.plate`` in models."""

    def __init__(
        self, name: str, size: int, dim: int | None = None, device: torch.device | str | None = None
    ) -> None:
        if dim is not None and not (hasattr(dim, "__index__") and dim < 0):
            raise ValueError(
                f"Plate {name!r} got dim={dim!r}. Plate dims are negative integers: they count "
                "from the right of the batch shape, starting at -1."
            )
        self.name = name
        self.size = size
        self.subsample_size = size
        self.dim = None if dim is None else int(dim)
        self.device = device
        self.counter = 0
        self._indices: Tensor | None = None

    @property
    def indices(self) -> Tensor:
        """The positions, out of ``size``, that this plate covers."""
        if self._indices is None:
            self._indices = torch.arange(self.size, device=self.device)
        return self._indices

    def __enter__(self) -> Any:
        taken = {}
        for handler in HANDLER_STACK.get():
            plate = handler.original if isinstance(handler, Muted) else handler
            if isinstance(plate, IndepMessenger) and plate.dim is not None:
                taken[plate.dim] = plate.name
        if self.name in taken.values():
            raise ValueError(f"Plate {self.name!r} is nested in itself. Rename the inner plate.")
        if self.dim is None:  # Once chosen, it stays, so that a reused plate keeps its dim.
            self.dim = next(dim for dim in range(-1, -len(taken) - 2, -1) if dim not in taken)
        elif self.dim in taken:
            raise ValueError(
                f"Plates {self.name!r} and {taken[self.dim]!r} collide at dim={self.dim}. Move one "
                f"of them to the left, as with dim={min(taken) - 1}."
            )
        return super().__enter__()

    def _positions(self) -> Iterable[int]:
        return range(self.size)

    def __iter__(self) -> Iterator[int]:
        if self.size < 0:
            raise ValueError(f"Plate {self.name!r} needs a size to be used in a for loop.")
        # Python closes an abandoned loop whenever it likes, so each loop has its own handler and
        # removes only that.
        loop = copy.copy(self)
        loop.dim = None
        try:
            for counter, position in enumerate(self._positions(), 1):
                loop.counter = counter
                if loop not in (stack := HANDLER_STACK.get()):
                    HANDLER_STACK.set((loop, *stack))
                yield position
        finally:
            HANDLER_STACK.set(tuple(h for h in HANDLER_STACK.get() if h is not loop))

    def _process_message(self, msg: Message) -> None:
        frame = CondIndepStackFrame(
            self.name, self.dim, self.subsample_size, self.counter, self.size
        )
        msg["cond_indep_stack"] = (frame, *msg["cond_indep_stack"])
