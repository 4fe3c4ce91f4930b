"""Replacing sample sites by auxiliary sites and deterministic maps."""

from collections.abc import Callable, Iterator, Mapping
from itertools import takewhile
from typing import Any

from ppl.ambient import HANDLER_STACK
from ppl.poutine.condition_messenger import ConditionMessenger
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample

__all__ = ["ReparamMessenger"]


class ReparamMessenger(Messenger):
    """Changes the variables in which a model is written, and not its distribution.

    :param config: a dict from site names to reparameterisers of ``ppl.infer.reparam``, or a
        function from a site to a reparameteriser or None.
    """

    def __init__(self, config: Mapping[str, Any] | Callable[[Message], Any]) -> None:
        if not (isinstance(config, Mapping) or callable(config)):
            raise TypeError(
                "poutine.reparam needs a dict from site names to reparameterisers, or a function "
                f"of a site, but got config={config!r}."
            )
        self.config = config

    def _pyro_sample(self, msg: Message) -> None:
        if isinstance(msg["fn"], _Subsample) or (
            msg["value"] is not None and not msg["is_observed"]
        ):
            return
        name, config = msg["name"], self.config
        reparam = config.get(name) if isinstance(config, Mapping) else config(msg)
        if reparam is None or self._will_be_observed(msg):
            return
        if isinstance(reparam, type) or not hasattr(reparam, "apply"):
            raise TypeError(
                f"Site {name!r} needs a reparameteriser, like LocScaleReparam(), not {reparam!r}."
            )
        value = msg["value"] if msg["is_observed"] else self._initial_value(msg)
        result = reparam.apply(
            {"name": name, "fn": msg["fn"], "value": value, "is_observed": msg["is_observed"]}
        )
        if result["is_observed"] and not msg["is_observed"]:
            msg["infer"]["_reparameterized"] = True  # Observed in form, but not data.
        msg["fn"], msg["is_observed"] = result["fn"], result["is_observed"]
        if result["is_observed"] or result["value"] is not value:
            msg["value"] = result["value"]

    def _outer_handlers(self, msg: Message) -> Iterator[Messenger]:
        stack = HANDLER_STACK.get()
        return takewhile(lambda handler: not handler._hides(msg), stack[stack.index(self) + 1 :])

    def _will_be_observed(self, msg: Message) -> bool:
        """If so the site must keep its density, which a replaced site has handed on."""
        return any(
            isinstance(handler, ConditionMessenger) and msg["name"] in handler.data
            for handler in self._outer_handlers(msg)
        )

    def _initial_value(self, msg: Message) -> Any:
        """Where an outer ``InitMessenger`` would start the site, so that it can be carried over."""
        for handler in self._outer_handlers(msg):
            if hasattr(handler, "initial_value"):
                return handler.initial_value(
                    {**msg, "infer": msg["infer"] | {"_is_replaced": True}}
                )
        return None
