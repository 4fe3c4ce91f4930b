"""The losses of a run so far, its progress bar, and the pace that keeps both responsive."""

from time import perf_counter
from typing import Self

import torch
from torch import Tensor

_SECONDS_BETWEEN_UPDATES = 0.1
_MAX_GROWTH = 16
_LOSSES_SHOWN = 200


class Progress:
    """Collects losses, ``total`` of them if that is known.

    ``stride`` is how many steps to take before reporting again, and ``label`` heads the bar.
    """

    def __init__(self, total: int | None, show: bool) -> None:
        self.total, self.done, self.stride, self.label = total, 0, 1, ""
        self._losses = torch.empty(0, device="cpu")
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

    @property
    def losses(self) -> Tensor:
        return self._losses[: self.done]

    def add(self, losses: Tensor) -> None:
        """Takes the losses of the latest steps."""
        done = self.done + len(losses)
        if done > len(self._losses):
            room = self.total if self.total and self.total >= done else 2 * done
            grown = losses.new_empty((room, *losses.shape[1:]))
            if self.done:
                grown[: self.done] = self.losses
            self._losses = grown
        self._losses[self.done : done] = losses
        self.done, now = done, perf_counter()
        growth = min(_SECONDS_BETWEEN_UPDATES / max(now - self._added, 1e-9), _MAX_GROWTH)
        self.stride, self._added = max(int(len(losses) * growth), 1), now
        if now - self._shown >= _SECONDS_BETWEEN_UPDATES / 2:
            self._show()
            self._shown = now

    def _show(self) -> None:
        if self._bar is not None and self.done:
            recent = self.losses[-_LOSSES_SHOWN:]
            self._bar.set_description(self.label, refresh=False)
            self._bar.set_postfix_str(f"loss {recent.mean().item():.6g}", refresh=False)
            self._bar.update(self.done - self._bar.n)
