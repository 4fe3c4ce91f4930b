"""Runs a function once for each posterior draw, in a loop or all at once."""

import random
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ppl.ops.sampling import SAMPLE_INDICES
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message

Values = dict[str, Any]


class Given(Messenger):
    """Gives each site that has no value yet its entry of ``values``, as that stands."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None:
            msg["value"] = self._values.get(msg["name"])


def map_draws(
    run: Callable[[Values], Values], draws: Mapping[str, Tensor], count: int, parallel: bool
) -> Values:
    """Stacks the results of ``run`` for each of ``count`` rows of ``draws``.

    With ``parallel`` it runs under ``torch.vmap``, so ``run`` still sees the shapes of one draw.
    What cannot run so, such as a branch that draws take differently, runs in the loop instead.
    """

    def row(index: int) -> Values:  # On copies, as a model may change a value in place.
        return run({name: values[index].clone() for name, values in draws.items()})

    # One plain run comes first in any case, to create parameters and to report errors plainly.
    before = _foreign_random_state()
    first = row(0)
    if parallel and count > 1 and before == _foreign_random_state():
        try:
            return _all_at_once(run, draws, count)
        except Exception:  # If the fault is the program's, the loop will meet it again.
            pass
    return _stack([first, *map(row, range(1, count))])


def _foreign_random_state() -> tuple[Any, ...]:
    """The state of the generators that would give all draws one number under ``vmap``."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


def _all_at_once(
    run: Callable[[Values], Values], draws: Mapping[str, Tensor], count: int
) -> Values:
    def one(position: Tensor, draw: Values) -> Values:
        with _PerDraw(position, count):
            result = run({name: value.clone() for name, value in draw.items()})
        if not all(isinstance(value, Tensor) for value in result.values()):
            raise TypeError("Only tensors can be stacked.")
        return result

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        positions = torch.arange(count, device="cpu")  # A CPU scalar combines with any device.
        result = torch.vmap(one, randomness="different")(positions, dict(draws))
    return {name: value.contiguous() for name, value in result.items()}


class _PerDraw(TorchFunctionMode):
    """Lets samplers and validation run under ``vmap``; ``position`` numbers its draws."""

    def __init__(self, position: Tensor, count: int) -> None:
        super().__init__()
        self._position, self._count = position, count

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__bool__" and args[0].numel() == 1:
            answers = torch.func.debug_unwrap(args[0].bool())
            if answers.all() or not answers.any():
                return bool(answers.all())
        if func is SAMPLE_INDICES:  # Vmap would take it for a constant, as it has no tensor input.
            return torch.stack([func(*args) for _ in range(self._count)])[self._position]
        if name == "new" and len(args) == 2 and isinstance(args[1], torch.Size):
            func, name = Tensor.new_empty, "new_empty"
        if name == "binomial" and args:  # Its result takes the shape of the counts alone.
            args = (args[0] + 0 * self._position, *args[1:])
        result = func(*args, **(kwargs or {}))
        if name in ("empty", "empty_like", "new_empty"):
            # Samplers fill these in place, so each draw needs its own.
            return self._position.new_empty(result.shape, dtype=result.dtype, device=result.device)
        return result


def _stack(rows: list[Values]) -> Values:
    for row in rows:
        if differing := sorted(row.keys() ^ rows[0].keys()):
            raise ValueError(
                f"The sites {differing} occur in some draws only, so they cannot be stacked. Name "
                "the sites that always occur in return_sites."
            )
    stacked: Values = {}
    for name in rows[0]:
        values = [row[name] for row in rows]
        if not all(isinstance(value, Tensor) for value in values):
            stacked[name] = values
        elif len(shapes := {tuple(value.shape) for value in values}) == 1:
            stacked[name] = torch.stack(values)
        else:
            raise ValueError(
                f"Site {name!r} has different shapes in different draws, {sorted(shapes)}, so it "
                "cannot be stacked. Leave it out of return_sites."
            )
    return stacked
