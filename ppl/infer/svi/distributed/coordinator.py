"""Keeps the ranks of one fit in step, so that a disagreement is an error and never a hang.

Whatever a rank is about to do, its next collective is the all-reduce of a step. One that has more
to say sets the alarm in it, and then all ranks gather each other's notes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.common.interrupts import DeferInterrupt
from ppl.infer import ranks
from ppl.infer.ranks import RankError
from ppl.infer.svi.distributed.flat_gradient import FlatGradient, Totals

STEP = "taking a step"
_FAILED = "failing"


class Note(NamedTuple):
    activity: str
    detail: Any = None


class Team:
    """This rank's end of the conversation."""

    def __init__(self) -> None:
        self.rank, self.size = ranks.rank(), ranks.size()
        self.flat: FlatGradient | None = None  # None until the ranks have agreed on parameters.
        self._all_know = False

    @property
    def agreed(self) -> FlatGradient:
        """``flat``, for callers that know it to exist."""
        assert self.flat is not None
        return self.flat

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """Makes an exception on this rank an exception on all, at their next exchange."""
        self._all_know = False
        try:
            yield
        except BaseException as error:
            if not self._all_know:
                try:
                    with DeferInterrupt():
                        self._announce(Note(_FAILED, ranks.describe(error)))
                except RankError as second:
                    error.add_note(str(second))
            raise

    def share(self, activity: str, detail: Any = None) -> list[Any]:
        """Every rank's ``detail``. Raises if one of them is doing something else."""
        with DeferInterrupt():
            return self._check(self._announce(Note(activity, detail)))

    def step(self, detail: Any, checksum: int) -> tuple[Totals | None, list[Any]]:
        """Sums what was posted, and gives each rank's ``detail`` if any has one.

        The caller holds back Ctrl-C.
        """
        totals, notes = self._exchange(Note(STEP, detail), detail is not None, checksum)
        return totals, self._check(notes) if notes else []

    def from_first(self, tensors: list[Tensor]) -> list[Tensor]:
        """Copies of rank 0's tensors. Ctrl-C must be held back since the last exchange."""
        copies = [
            tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors
        ]
        try:
            for copy in copies:
                torch.distributed.broadcast(copy, src=0)
        except RuntimeError as error:
            self._all_know = True
            raise ranks.lost_contact(error) from error
        return copies

    def _announce(self, note: Note) -> list[Note]:
        if self.flat is not None:
            self.flat.posted.zero_()
        return self._exchange(note, True, 0)[1]

    def _exchange(self, note: Note, alarm: bool, checksum: int) -> tuple[Totals | None, list[Note]]:
        try:
            totals = None if self.flat is None else self.flat.exchange(alarm, checksum)
            return totals, ranks.all_gather(note) if totals is None or totals.alarm else []
        except RuntimeError as error:
            self._all_know = True
            if isinstance(error, RankError):
                raise
            raise ranks.lost_contact(error) from error

    def _check(self, notes: list[Note]) -> list[Any]:
        self._all_know = True
        ranks.raise_failures([note.detail if note.activity == _FAILED else None for note in notes])
        for rank, note in enumerate(notes):
            if note.activity != notes[0].activity:
                raise RankError(
                    f"Rank 0 is {notes[0].activity}, but rank {rank} is {note.activity}. Every "
                    "rank must make the same calls of step, run, run_epochs and load."
                )
        self._all_know = False
        return [note.detail for note in notes]
