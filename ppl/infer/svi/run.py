"""One call of ``run`` or ``run_epochs``: its options, its requests and its checkpoints."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ppl.common.messages import check_count
from ppl.common.progress import Progress
from ppl.compiler.run.policy import Request
from ppl.settings import check_compile


@dataclass(frozen=True)
class RunOptions:
    compile: bool | str
    progress_bar: bool
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        check_compile(self.compile)
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every, 1)
            if self.checkpoint is None:
                raise ValueError(
                    "checkpoint_every needs a file to save to: pass checkpoint=path too."
                )


class Training(Progress):
    """Progress that writes checkpoints as they fall due.

    :param request: what the steps ask of the compiler; None keeps them eager.
    :param save: writes a checkpoint; None on a rank that neither saves nor shows progress.
    """

    def __init__(
        self,
        options: RunOptions,
        total: int | None,
        request: Request | None,
        save: Callable[[Path], None] | None,
    ) -> None:
        self._request = request
        self._every, self._save, self._saved = options.checkpoint_every, save, 0
        self._path = None if options.checkpoint is None else Path(options.checkpoint)
        if save and self._path and (self._path.is_dir() or not self._path.parent.is_dir()):
            raise FileNotFoundError(  # Now, rather than after the last step.
                f"Cannot save {str(self._path)!r}: pass a file in a directory that exists."
            )
        super().__init__(total, options.progress_bar and save is not None)

    def request(self) -> Request | None:
        """The request for the next step, which tells how many are to come."""
        if self._request is None or self.total is None:
            return self._request
        return self._request._replace(foreseen=self.total - self.done)

    def next_stride(self) -> int:
        """How many steps to take before the next :meth:`add`; 0 at the end."""
        assert self.total is not None
        stop = self.total if self._every is None else min(self._saved + self._every, self.total)
        return min(self.stride, stop - self.done)

    def add(self, losses: Tensor) -> None:
        super().add(losses)
        if self.done - self._saved == self._every:
            self.save()

    def save(self) -> None:
        """Writes the checkpoint, if there is one and it lacks some steps."""
        if self._save and self._path and self.done > self._saved:
            self._save(self._path)
        self._saved = self.done
