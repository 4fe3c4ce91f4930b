"""The handler stack, and how a site's message travels through it."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ppl.ambient import HANDLER_STACK
from ppl.poutine.devices import DATA_DEVICE, moved_to
from ppl.poutine.observations import skip_missing

if TYPE_CHECKING:
    from ppl.poutine.indep_messenger import CondIndepStackFrame

__all__ = [
    "InferDict",
    "Message",
    "NonlocalExit",
    "active_handlers",
    "am_i_wrapped",
    "apply_stack",
    "default_process_message",
    "effectful",
    "get_mask",
    "get_plates",
]

Message = dict[str, Any]
"""A site. :func:`new_message` lists its keys, and handlers may add their own."""

InferDict = dict[str, Any]
"""A site's options for inference, such as ``{"enumerate": "parallel"}``."""


def new_message(
    type: str,
    name: str | None,
    fn: Any,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
    value: Any = None,
    is_observed: bool = False,
    infer: InferDict | None = None,
) -> Message:
    """Returns a site that no handler has seen yet."""
    return {
        "type": type,
        "name": name,
        "fn": fn,
        "is_observed": is_observed,
        "args": args,
        "kwargs": {} if kwargs is None else kwargs,
        "value": value,
        "infer": {} if infer is None else infer.copy(),  # Handlers write to it.
        "scale": 1.0,
        "mask": None,
        "cond_indep_stack": (),
        "done": False,
        "stop": False,
        "continuation": None,
    }


def evaluate(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a site's function, or draws from one of torch's own distributions."""
    if not callable(fn):
        fn = fn.rsample if getattr(fn, "has_rsample", False) else fn.sample
    return fn(*args, **kwargs)


def default_process_message(msg: Message) -> None:
    """Calls the site's function, unless the site already has its value."""
    if msg["value"] is None and not (msg["done"] or msg["is_observed"]):
        msg["value"] = evaluate(msg["fn"], msg["args"], msg["kwargs"])
    elif msg["is_observed"] and "missing" in msg:
        skip_missing(msg)  # Only now is it settled which data the site observes.
    msg["done"] = True


def apply_stack(initial_msg: Message) -> None:
    """Sends a message outwards through the handlers, gives it a value, and brings it back."""
    if (device := DATA_DEVICE.get()) is not None:
        initial_msg["fn"] = moved_to(initial_msg["fn"], device)
    reached = send_outwards(initial_msg)
    if isinstance(value := initial_msg["value"], Tensor) and not value.is_cpu:
        initial_msg["fn"] = moved_to(initial_msg["fn"], value.device)
    default_process_message(initial_msg)
    send_back(initial_msg, reached)


def send_outwards(msg: Message) -> tuple[Any, ...]:
    """The first half of :func:`apply_stack`. It returns the handlers that have seen ``msg``."""
    stack = HANDLER_STACK.get()
    for handler in stack:
        handler._process_message(msg)
        if msg["stop"]:
            return stack[: stack.index(handler) + 1]
    return stack


def send_back(msg: Message, reached: tuple[Any, ...]) -> None:
    """The second half, for a message that has its value."""
    for handler in reversed(reached):
        handler._postprocess_message(msg)
    if msg["continuation"] is not None:
        msg["continuation"](msg)


def active_handlers() -> tuple[Any, ...]:
    """The messengers that a site would now meet in this thread, innermost first."""
    return HANDLER_STACK.get()


def am_i_wrapped() -> bool:
    """Whether any handler is active in this thread."""
    return bool(HANDLER_STACK.get())


def effectful(fn: Callable[..., Any] | None = None, type: str | None = None) -> Callable[..., Any]:
    """Turns calls of ``fn`` into messages, which handlers meet in ``_pyro_<type>``.

    The result also takes the keywords ``name``, ``infer`` and ``obs``.
    """
    if fn is None:
        return functools.partial(effectful, type=type)
    if getattr(fn, "_is_effectful", False):
        return fn
    if type is None or type == "message":
        raise ValueError(f"effectful needs a type other than 'message', but got type={type!r}.")

    @functools.wraps(fn)
    def send(
        *args: Any,
        name: str | None = None,
        infer: InferDict | None = None,
        obs: Any = None,
        **kwargs: Any,
    ) -> Any:
        if not am_i_wrapped():
            return fn(*args, **kwargs)
        msg = new_message(type, name, fn, args, kwargs, obs, obs is not None, infer)
        apply_stack(msg)
        return msg["value"]

    vars(send)["_is_effectful"] = True
    return send


def _inspect() -> Message:
    msg = new_message("inspect", "_inspect", None, value=True, infer={"_do_not_trace": True})
    apply_stack(msg)
    return msg


def get_mask() -> bool | Tensor | None:
    """The combined mask of the enclosing ``poutine.mask`` handlers, or None."""
    return _inspect()["mask"]


def get_plates() -> tuple["CondIndepStackFrame", ...]:
    """The frames of the enclosing plates."""
    return _inspect()["cond_indep_stack"]


class NonlocalExit(Exception):
    """Raised by ``poutine.escape`` to leave a program at ``site``."""

    def __init__(self, site: Message, *args: object) -> None:
        super().__init__(*args)
        self.site = site

    def reset_stack(self) -> None:
        """Makes the enclosing handlers forget the abandoned run, up to one that hides the site."""
        probe = self.site | {"stop": False}
        for handler in HANDLER_STACK.get():
            handler._reset()
            if handler._hides(probe):
                break
