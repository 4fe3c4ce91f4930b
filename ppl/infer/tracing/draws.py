"""Runs a function once for each posterior draw, compiled, in batches or in a loop."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl import settings
from ppl.common.progress import LateBar
from ppl.compiler.run.rows import Census, RowFunction, call_watched
from ppl.ops.batching import all_at_once
from ppl.poutine.mask_messenger import MaskMessenger
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message

Values = dict[str, Any]

_DRAWS_WORTH_CHECKING, _DRAWS_WORTH_COMPILING = 20, 200
# A chunk is large enough to hide the cost of calling an operator, and mostly stays in the cache.
_ENTRIES_PER_OPERATOR, _ENTRIES_AT_ONCE = 50_000, 50_000_000


class Given(Messenger):
    """Gives each site that has no value yet its entry of ``values``, as that stands."""

    def __init__(self, values: Values) -> None:
        self._values = values

    def _pyro_sample(self, msg: Message) -> None:
        if msg["value"] is None:
            msg["value"] = self._values.get(msg["name"])


class Unscored(MaskMessenger):
    """Tells a model that its densities are not needed. Inference inside it must look past this."""

    def __init__(self) -> None:
        super().__init__(False)


def map_draws(
    run: Callable[[Values], Values],
    draws: Mapping[str, Tensor],
    count: int,
    *,
    parallel: bool = True,
    label: str | None = None,
    differentiable: bool = False,
) -> Values:
    """Stacks the results of ``run`` for each of ``count`` rows of ``draws``, in the quickest way.

    That is native code where a draw is large, and else chunks of draws under ``torch.vmap``, so
    that ``run`` still sees the shapes of one. What neither can run goes through a plain loop.

    :param parallel: vouches that one call of ``run`` may stand for many. Else that is checked.
    :param label: heads a progress bar, which appears if the work takes long.
    """

    def on_copies(draw: Values) -> Values:  # A model may change a value in place.
        return run({name: value.clone() for name, value in draw.items()})

    def rows(index: int | slice) -> Values:
        return {name: values[index] for name, values in draws.items()}

    grad = torch.set_grad_enabled(differentiable and torch.is_grad_enabled())
    with grad, LateBar(count, label, "draw") as bar:
        stack, before = _Stack(count, bar), _foreign_random_state()
        # One plain run comes first in any case, to create parameters and to report errors plainly.
        with Census() as census:
            first = on_copies(rows(0))
        stack.add(first)
        is_plain = before != _foreign_random_state() or not _are_tensors(first)
        may_compile = not (is_plain or differentiable) and settings.compile_choice() is not False
        if may_compile and not parallel and count >= _DRAWS_WORTH_CHECKING:
            second, parallel = call_watched(on_copies, rows(1))
            stack.add(second)
        native = RowFunction(on_copies, list(draws))
        if may_compile and census.favours_compiling(count):
            while stack.done < count:
                stack.add(native.of(rows(stack.done)))
                if not native.report.compiled:
                    break
        entries = min(_ENTRIES_PER_OPERATOR * census.operators, _ENTRIES_AT_ONCE)
        while parallel and not is_plain and (size := entries // census.entries) > 1:
            if not (size := min(size, count - stack.done)):
                break
            try:
                chunk = all_at_once(on_copies, rows(slice(stack.done, stack.done + size)), size)
            except Exception:  # If the fault is the program's, the loop will meet it again.
                break
            stack.extend(chunk, size)
        is_long = may_compile and count - stack.done >= _DRAWS_WORTH_COMPILING
        while stack.done < count:
            stack.add((native.of if is_long else on_copies)(rows(stack.done)))
    return stack.values


def _are_tensors(values: Values) -> bool:
    return all(isinstance(value, Tensor) for value in values.values())


def _foreign_random_state() -> tuple[Any, ...]:
    """The state of the generators that would give all draws one number under ``vmap``."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2:]


class _Stack:
    """Writes results into their places, so that no draw is held twice."""

    def __init__(self, count: int, bar: LateBar) -> None:
        self.values: Values = {}
        self.done, self._count, self._bar = 0, count, bar

    def add(self, row: Values) -> None:
        self.extend({n: x[None] if isinstance(x, Tensor) else [x] for n, x in row.items()}, 1)

    def extend(self, chunk: Values, size: int) -> None:
        if not self.done:
            self.values = {
                name: x.new_empty((self._count, *x.shape[1:])) if isinstance(x, Tensor) else []
                for name, x in chunk.items()
            }
        if differing := sorted(chunk.keys() ^ self.values.keys()):
            raise ValueError(
                f"The sites {differing} occur in some draws only, so they cannot be stacked. Name "
                "the sites that always occur in return_sites."
            )
        for name, part in chunk.items():
            whole = self.values[name]
            if not (isinstance(whole, Tensor) and isinstance(part, Tensor)):
                self.values[name] = whole if isinstance(whole, list) else [*whole[: self.done]]
                self.values[name].extend(part)
                continue
            if whole.shape[1:] != part.shape[1:]:
                shapes = sorted(tuple(x.shape[1:]) for x in (whole, part))
                raise ValueError(
                    f"Site {name!r} has different shapes in different draws, {shapes}, so it "
                    "cannot be stacked. Leave it out of return_sites."
                )
            if whole.dtype != part.dtype:
                whole = self.values[name] = whole.to(torch.promote_types(whole.dtype, part.dtype))
            whole[self.done : self.done + size] = part
        self.done += size
        self._bar.show(self.done)
