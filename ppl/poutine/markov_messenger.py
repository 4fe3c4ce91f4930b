"""Declaring that each step of a program depends only on the last few steps."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, cast

from ppl.ambient import HANDLER_STACK
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message

__all__ = ["MarkovMessenger", "markov"]


class MarkovStep(Messenger):
    """Marks one step of a ``markov`` context on the handler stack, for ``enum`` to find.

    ``window`` identifies the steps that this one may depend on, ending with itself. ``reach``
    also has the later steps that are kept, and so may be seen together with this one.
    """

    window: tuple[Hashable, ...]

    def __init__(self, owner: "MarkovMessenger", previous: "MarkovStep | None") -> None:
        self.owner = owner
        self.position: int = previous.position + 1 if previous else 0
        key = (owner, self.position) if owner.keep else object()
        earlier = previous.window if previous else ()
        self.window = (*earlier, key)[-owner.history - 1 :]
        ahead = range(1, owner.history + 1) if owner.keep else ()
        self.reach = self.window + tuple((owner, self.position + gap) for gap in ahead)

    def _process_message(self, msg: Message) -> None:
        pass

    _postprocess_message = _process_message


def active_steps() -> dict["MarkovMessenger", MarkovStep]:
    """The current step of each active ``markov`` context, innermost first."""
    steps: dict[MarkovMessenger, MarkovStep] = {}
    for handler in HANDLER_STACK.get():
        if type(handler) is MarkovStep:
            steps.setdefault(handler.owner, handler)
    return steps


class MarkovMessenger(Messenger):
    """Declares that sites depend only on the last ``history`` steps, and on sites outside.

    Enumeration can then reuse tensor dims, so a chain may have any length. A step is one turn of
    a loop, one level of nested ``with`` blocks, or one level of a recursive function.

    :param keep: Whether a step that is entered again still sees its earlier sites, as where
        neighbouring branches of a tree, or the rows of a grid, depend on each other.
    """

    def __init__(
        self, history: int = 1, keep: bool = False, dim: int | None = None, name: str | None = None
    ) -> None:
        if history < 0:
            raise ValueError(f"markov needs history >= 0, not {history}.")
        if dim is not None or name is not None:
            raise NotImplementedError("markov has no vectorized form. Leave out dim= and name=.")
        self.history = history
        self.keep = keep
        self._iterable: Iterable[Any] | None = None

    def generator(self, iterable: Iterable[Any]) -> "MarkovMessenger":
        """Makes this context iterable, with one step for each item."""
        self._iterable = iterable
        return self

    def __enter__(self) -> Any:
        MarkovStep(self, active_steps().get(self)).__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        if step := active_steps().get(self):
            step.__exit__(*exception)

    def __iter__(self) -> Iterator[Any]:
        if self._iterable is None:
            raise TypeError("To loop over markov, give it the items: ppl.markov(range(n)).")
        # Python closes an abandoned loop whenever it likes, so it removes its own step only.
        step = None
        try:
            for item in self._iterable:
                others = tuple(handler for handler in HANDLER_STACK.get() if handler is not step)
                step = MarkovStep(self, step or active_steps().get(self))
                HANDLER_STACK.set((step, *others))
                yield item
        finally:
            HANDLER_STACK.set(tuple(h for h in HANDLER_STACK.get() if h is not step))


def markov(
    fn: Iterable[Any] | Callable[..., Any] | None = None,
    history: int = 1,
    keep: bool = False,
    dim: int | None = None,
    name: str | None = None,
) -> Any:
    """Declares Markov structure: around an iterable, as a decorator, or in a ``with`` statement.

    See :class:`MarkovMessenger` for the arguments.
    """
    context = MarkovMessenger(history, keep, dim, name)
    if fn is None:
        return context
    # A plate is callable too, and so is a module that holds a sequence of layers.
    if isinstance(fn, Iterable) and (isinstance(fn, Messenger) or not callable(fn)):
        return context.generator(fn)
    return context(cast(Callable[..., Any], fn))
