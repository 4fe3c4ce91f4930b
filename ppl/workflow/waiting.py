"""A progress bar for work of unknown length, which appears only if that takes long."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter

from ppl.common.progress import Bar
from ppl.workflow.approximation import Approximation

_PATIENCE = 1.0  # In seconds.


@contextmanager
def waiting(fitted: Approximation, label: str, shows: bool) -> Iterator[None]:
    """Counts the gradients that are taken meanwhile."""
    began, done, bars, silent = perf_counter(), 0, list[Bar](), fitted.on_work

    def tick(gradients: int) -> None:
        nonlocal done
        done += gradients
        if not bars and perf_counter() - began > _PATIENCE:
            bars.append(stack.enter_context(Bar(None, shows, label)))
        for bar in bars:
            bar.show(done, label)

    with ExitStack() as stack:
        fitted.on_work = tick
        try:
            yield
        finally:
            fitted.on_work = silent
