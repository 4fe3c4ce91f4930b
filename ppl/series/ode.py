"""Ordinary differential equations, solved in fixed steps of a scan."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ppl.common.messages import check_count
from ppl.compiler.run.recurrence import Nest, recur
from ppl.poutine.runtime import apply_stack, new_message
from ppl.settings import validation_enabled
from ppl.util import user_stacklevel

# Dormand and Prince's pair (1980). The last stage is at the result, and so starts the next step.
_STAGES = (
    (1 / 5, (1 / 5,)),
    (3 / 10, (3 / 40, 9 / 40)),
    (4 / 5, (44 / 45, -56 / 15, 32 / 9)),
    (8 / 9, (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729)),
    (1, (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656)),
    (1, (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)),
)
_ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)


def odeint(
    f: Callable[..., Any],
    y0: Any,
    times: Any,
    *args: Any,
    steps: int = 4,
    rtol: float = 1e-3,
    atol: float = 1e-6,
) -> Any:
    """Solves ``dy/dt = f(y, t, *args)`` from ``y0`` at ``times[0]``; gives ``y`` at all ``times``.

    ``y0`` is a tensor, or tensors in tuples, lists or dicts. Time is the first dim of the result.
    The method is of fifth order, and is not meant for stiff equations.

    >>> ppl.odeint(lambda y, t, rate: -rate * y, 1.0, [0.0, 1.0], 2.0)
    tensor([1.0000, 0.1353])

    :param steps: how many equal steps to take from each time to the next.
    :param rtol: with validation on, it warns if the estimated error of a step is above ``atol``
        plus this share of the size of ``y``.
    """
    check_count("steps", steps, 1)
    start = Nest(y0)
    first = [x if x.is_floating_point() else x.to(torch.get_default_dtype()) for x in start.tensors]
    grid = torch.as_tensor(
        times, device=first[0].device, dtype=None if torch.is_tensor(times) else first[0].dtype
    )
    if grid.dim() != 1 or len(grid) < 2:
        raise ValueError(
            f"ppl.odeint needs a vector of at least two times, of which the first is that of y0, "
            f"but got the shape {tuple(grid.shape)}."
        )
    if validation_enabled() and not grid.isfinite().all():
        raise ValueError("ppl.odeint got times that are NaN or infinite. Leave those rows out.")
    # Differences come before any rounding, as times may be large.
    widths = (grid.diff() / steps).to(first[0].dtype)[:, None].expand(-1, steps)
    begins = grid[:-1, None].to(first[0].dtype) + widths * torch.arange(steps, device=grid.device)

    def slope(y: list[Tensor], t: Tensor) -> list[Tensor]:
        found = Nest(f(start.holding(y), t, *args))
        if len(found.tensors) != len(y):
            raise ValueError(
                "The function of ppl.odeint must return a slope for each tensor in y0."
            )
        return found.tensors

    def step(carry: Any, row: tuple[Tensor, Tensor]) -> tuple[Any, list[Tensor]]:
        (y, latest), (t, width) = carry, row
        slopes = [latest]
        for node, weights in _STAGES:
            point = [
                x + width * change for x, change in zip(y, _combine(weights, slopes), strict=True)
            ]
            slopes.append(slope(point, t + node * width))
        errors = [(width * x).detach() for x in _combine(_ERROR, slopes)]
        return (point, slopes[-1]), errors

    rows = begins.flatten(), widths.flatten()
    (last, _), errors, (before, _) = recur(
        step, (first, slope(first, rows[0][0])), rows, len(rows[0])
    )
    paths = [torch.cat([x[::steps], end[None]]) for x, end in zip(before, last, strict=True)]

    def check() -> None:
        sizes = [x.detach().abs().amax(0) for x in paths]
        if any((x.abs() > atol + rtol * size).any() for x, size in zip(errors, sizes, strict=True)):
            warnings.warn(
                f"ppl.odeint's steps={steps} from each time to the next are too few for "
                f"rtol={rtol} at some parameters, so its solution may be wrong there. Raise steps.",
                RuntimeWarning,
                stacklevel=user_stacklevel(),
            )

    if validation_enabled():  # As a message, so that a search can leave it out at wild points.
        apply_stack(new_message("accuracy", None, check))
    return start.holding(paths)


def _combine(weights: Sequence[float], slopes: list[list[Tensor]]) -> list[Tensor]:
    terms = [[w * x for x in slope] for w, slope in zip(weights, slopes, strict=True) if w]
    return [sum(each[1:], each[0]) for each in zip(*terms, strict=True)]
