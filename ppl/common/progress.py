"""The progress bar, and the losses of a run with the pace that keeps its bar responsive."""

import math
from time import perf_counter
from typing import Any, Self

import torch
from torch import Tensor

_SECONDS_BETWEEN_UPDATES = 0.1
_SECONDS_BEFORE_A_LATE_BAR = 1.0
_MAX_GROWTH = 16
_LOSSES_SHOWN = 200


class Bar:
    """A context that shows how many of ``total`` steps are done, if ``show`` is true."""

    def __init__(self, total: int | None, show: bool, label: str = "") -> None:
        self._bar = None
        if show:
            from tqdm.auto import tqdm  # In a notebook this imports the widgets, which is slow.

            self._bar = tqdm(total=total, desc=label, unit="step")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def show(self, done: int, label: str = "", details: str = "") -> None:
        """Moves the bar to ``done`` steps, with ``label`` before it and ``details`` after it."""
        if self._bar is not None:
            self._bar.set_description(label, refresh=False)
            self._bar.set_postfix_str(details, refresh=False)
            self._bar.update(done - self._bar.n)


class LateBar(Bar):
    """Appears once the work has taken a second, and goes when it is done. None shows nothing."""

    def __init__(self, total: int, label: str | None, unit: str) -> None:
        super().__init__(total, False)
        self._options: dict[str, Any] = {"total": total, "desc": label, "unit": unit}
        self._due = math.inf if label is None else perf_counter() + _SECONDS_BEFORE_A_LATE_BAR

    def show(self, done: int, label: str = "", details: str = "") -> None:
        if self._bar is None and perf_counter() >= self._due:
            from tqdm.auto import tqdm

            self._bar = tqdm(initial=done, leave=False, **self._options)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)


class Progress(Bar):
    """Collects losses, ``total`` of them if that is known.

    ``stride`` is how many steps to take before reporting again, and ``label`` heads the bar.
    """

    def __init__(self, total: int | None, show: bool) -> None:
        super().__init__(total, show)
        self.total, self.done, self.stride, self.label = total, 0, 1, ""
        self._losses = torch.empty(0, device="cpu")
        self._added = self._shown = perf_counter()

    def __exit__(self, *error: object) -> None:
        self._show()
        super().__exit__(*error)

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
            recent = self.losses[-_LOSSES_SHOWN:].mean().item()
            self.show(self.done, self.label, f"loss {recent:.6g}")
