"""One call of ``run`` or ``run_epochs``: its options, whether it compiles, and when it saves."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ppl.common.messages import check_count
from ppl.common.progress import Progress

# Compiling costs about as much as this many eager steps. The choice is not made by the clock,
# because the two paths draw different numbers from one seed.
_STEPS_WORTH_COMPILING = 200


@dataclass(frozen=True)
class RunOptions:
    compile: bool | str
    progress_bar: bool
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        if not (isinstance(self.compile, bool) or self.compile == "auto"):
            raise ValueError(f"compile must be True, False or 'auto', but got {self.compile!r}.")
        if self.checkpoint_every is not None:
            check_count("checkpoint_every", self.checkpoint_every, 1)
            if self.checkpoint is None:
                raise ValueError(
                    "checkpoint_every needs a file to save to: pass checkpoint=path too."
                )

    def reason_to_stay_eager(self, steps: int | None, earlier: int, is_cheap: bool) -> str | None:
        """Why not to try the compiler on ``steps`` steps, which follow ``earlier`` ones."""
        if self.compile is False:
            return "compile=False"
        if steps == 0:
            return "there were no steps to take"
        is_short = steps is not None and earlier + steps < _STEPS_WORTH_COMPILING
        if is_short and not (is_cheap or self.compile is True):
            return f"compiling does not pay for fewer than {_STEPS_WORTH_COMPILING} steps"
        return None


class Training(Progress):
    """Progress that writes checkpoints as they fall due.

    :param reason: why the steps are eager, or None if they try the compiler.
    :param save: writes a checkpoint; None on a rank that neither saves nor shows progress.
    """

    def __init__(
        self,
        options: RunOptions,
        total: int | None,
        reason: str | None,
        save: Callable[[Path], None] | None,
    ) -> None:
        self.reason, self.is_strict = reason, options.compile is True
        self._every, self._save, self._saved = options.checkpoint_every, save, 0
        self._path = None if options.checkpoint is None else Path(options.checkpoint)
        if save and self._path and (self._path.is_dir() or not self._path.parent.is_dir()):
            raise FileNotFoundError(  # Now, rather than after the last step.
                f"Cannot save {str(self._path)!r}: pass a file in a directory that exists."
            )
        super().__init__(total, options.progress_bar and save is not None)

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
