"""The base class of handlers, and the way from a class to a handler function."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import MethodType, TracebackType
from typing import Any, ClassVar

from ppl.ambient import HANDLER_STACK
from ppl.poutine.runtime import Message

__all__ = ["Messenger", "block_messengers", "make_handler", "unwrap"]

_BEFORE = {"sample": "_pyro_sample", "param": "_pyro_param"}
_AFTER = {"sample": "_pyro_post_sample", "param": "_pyro_post_param"}


class Messenger:
    """An effect handler: a context manager, a decorator and a wrapper of functions.

    A message of type ``t`` meets ``_pyro_t`` on its way out, innermost handler first, and
    ``_pyro_post_t`` on its way back, with its value. To see every type, override
    ``_process_message`` or ``_postprocess_message``.
    """

    # Set by a class that keeps state during a run. Each call of a wrapped function then enters a
    # shallow copy, so that threads and recursive calls can share the function.
    _copy_per_call: ClassVar[bool] = False

    def __call__(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return Handled(self, fn)

    def __enter__(self) -> Any:
        stack = HANDLER_STACK.get()
        if self in stack:
            raise ValueError(f"This {type(self).__name__} is already active. Create another one.")
        HANDLER_STACK.set((self, *stack))
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        exc_value: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        stack = HANDLER_STACK.get()
        if self in stack:  # Anything inside it was stranded, as by an unfinished generator.
            HANDLER_STACK.set(stack[stack.index(self) + 1 :])

    def _process_message(self, msg: Message) -> None:
        hook = getattr(self, _BEFORE.get(msg["type"]) or f"_pyro_{msg['type']}", None)
        if hook is not None:
            hook(msg)

    def _postprocess_message(self, msg: Message) -> None:
        hook = getattr(self, _AFTER.get(msg["type"]) or f"_pyro_post_{msg['type']}", None)
        if hook is not None:
            hook(msg)

    def _reset(self) -> None:
        """Forgets a run that was abandoned by a ``NonlocalExit`` and is about to restart."""

    def _hides(self, msg: Message) -> bool:
        """Whether the handlers outside this one never see ``msg``."""
        return False

    @classmethod
    def register(
        cls, fn: Callable[..., Any] | None = None, type: str | None = None, post: bool | None = None
    ) -> Callable[..., Any]:
        """Makes ``fn(msg)`` this class's hook for messages of a type. Also a decorator."""
        if fn is None:
            return functools.partial(cls.register, type=type, post=post)
        if type is None:
            raise ValueError("register needs the type of message to handle, such as type='sample'.")
        setattr(cls, f"_pyro_post_{type}" if post else f"_pyro_{type}", staticmethod(fn))
        return fn

    @classmethod
    def unregister(
        cls, fn: Callable[..., Any] | None = None, type: str | None = None
    ) -> Callable[..., Any] | None:
        """Removes this class's hooks for messages of a type, and returns ``fn``."""
        if type is None:
            raise ValueError("unregister needs the type of message, such as type='sample'.")
        for hook in (f"_pyro_{type}", f"_pyro_post_{type}"):
            if hook in vars(cls):
                delattr(cls, hook)
        return fn


class Handled:
    """The function ``fn``, run inside the handler ``msngr``."""

    def __init__(self, msngr: Messenger, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise ValueError(
                f"{type(msngr).__name__} wraps a function, but got a {type(fn).__name__}. To use "
                "a handler in a `with` statement, pass its arguments by keyword."
            )
        functools.update_wrapper(self, fn, updated=())
        self.msngr = msngr
        self.fn = fn

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        stack = HANDLER_STACK.get()
        try:
            with copy.copy(self.msngr) if self.msngr._copy_per_call else self.msngr:
                return self.fn(*args, **kwargs)
        except BaseException:
            HANDLER_STACK.set(stack)  # Ctrl-C can also land inside __enter__ or __exit__.
            raise


def make_handler(messenger_class: Callable[..., Messenger]) -> Callable[..., Any]:
    """Returns ``handler(fn=None, *args, **kwargs)`` for a subclass of :class:`Messenger`.

    With ``fn`` it gives the wrapped function. Without, it gives the messenger, to be used as a
    decorator or in a ``with`` statement.
    """

    def handler(fn: Callable[..., Any] | None = None, *args: Any, **kwargs: Any) -> Any:
        if fn is not None and not callable(fn):
            raise ValueError(
                f"The first argument of poutine.{handler.__name__} is the function to wrap, but "
                f"got a {type(fn).__name__}. Pass the handler's own arguments by keyword."
            )
        messenger = messenger_class(*args, **kwargs)
        return messenger if fn is None else messenger(fn)

    stem = messenger_class.__name__.removesuffix("Messenger")
    snake_case = "".join(f"_{c.lower()}" if c.isupper() else c for c in stem).lstrip("_")
    handler.__name__ = handler.__qualname__ = snake_case
    handler.__doc__ = messenger_class.__doc__
    # For help() alone: a required argument cannot follow `fn=None`, so it is shown as `...`.
    own = inspect.signature(messenger_class).parameters.values()
    first = inspect.Parameter("fn", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    shown = [
        p.replace(default=...) if p.default is p.empty and p.kind is first.kind else p for p in own
    ]
    vars(handler)["__signature__"] = inspect.Signature([first, *shown])
    return handler


def unwrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Returns ``fn`` without the handlers and ``functools.partial`` calls around it."""
    while isinstance(fn, Handled | functools.partial):
        fn = fn.fn if isinstance(fn, Handled) else fn.func
    return fn


class Muted(Messenger):
    """Holds the place of a handler that :func:`block_messengers` has switched off."""

    def __init__(self, original: Messenger) -> None:
        self.original = original


@contextmanager
def block_messengers(predicate: Callable[[Messenger], bool]) -> Iterator[list[Messenger]]:
    """Switches off, without exiting them, the active handlers that satisfy ``predicate``."""
    stack = HANDLER_STACK.get()
    blocked = [handler for handler in reversed(stack) if predicate(handler)]
    try:
        HANDLER_STACK.set(tuple(Muted(h) if h in blocked else h for h in stack))
        yield blocked
    finally:
        HANDLER_STACK.set(stack)
