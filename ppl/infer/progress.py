"""The losses of a run so far, its progress bar, and the pace that keeps both responsive."""

from time import perf_counter
from typing import Self

import torch
from torch import Tensor

_SECONDS_BETWEEN_UPDATES = 0.1
_MAX_GROWTH = 16
_LOSSES_SHOWN = 200


class Progress:
    """Collects ``total`` losses. ``stride`` is how many steps to take before reporting again."""

    def __init__(self, total: int, show: bool) -> None:
        self.total, self.done, self.stride = total, 0, 1
        self.losses = torch.empty(0)
        self._bar = None
        if show:
            from tqdm.auto import tqdm  # In a notebook this imports the widgets, which is slow.

            self._bar = tqdm(total=total, unit="step")
        self._added = self._shown = perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._show()
            self._bar.close()

    def add(self, losses: Tensor) -> None:
        """Takes the losses of the latest steps."""
        if not self.done:
            self.losses = losses.new_empty((self.total, *losses.shape[1:]))
        self.losses[self.done : self.done + len(losses)] = losses
        self.done += len(losses)
        now = perf_counter()
        growth = min(_SECONDS_BETWEEN_UPDATES / max(now - self._added, 1e-9), _MAX_GROWTH)
        self.stride, self._added = max(int(len(losses) * growth), 1), now
        if now - self._shown >= _SECONDS_BETWEEN_UPDATES / 2:
            self._show()
            self._shown = now

    def _show(self) -> None:
        if self._bar is not None and self.done:
            recent = self.losses[max(self.done - _LOSSES_SHOWN, 0) : self.done]
            self._bar.set_postfix_str(f"loss {recent.mean().item():.6g}", refresh=False)
            self._bar.update(self.done - self._bar.n)
