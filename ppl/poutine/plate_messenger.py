"""The handler behind ``ppl.plate``."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ppl.poutine.broadcast_messenger import BroadcastMessenger
from ppl.poutine.messenger import Messenger, block_messengers
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import SubsampleMessenger

__all__ = ["PlateMessenger", "block_plate"]


class PlateMessenger(SubsampleMessenger):
    """Declares independence, draws a minibatch, and broadcasts the distributions inside it."""

    def __enter__(self) -> Any:
        super().__enter__()
        return self._indices

    def _process_message(self, msg: Message) -> None:
        super()._process_message(msg)
        if msg["type"] == "sample":
            BroadcastMessenger._pyro_sample(msg)


@contextmanager
def block_plate(
    name: str | None = None, dim: int | None = None, strict: bool = True
) -> Iterator[None]:
    """Steps outside one enclosing plate, chosen by ``name`` or by ``dim``.

    With ``strict`` it is an error unless exactly one plate matches.
    """
    if (name is None) == (dim is None):
        raise ValueError("block_plate needs exactly one of name= and dim=.")

    def matches(handler: Messenger) -> bool:
        return isinstance(handler, PlateMessenger) and (
            handler.dim == dim if name is None else handler.name == name
        )

    with block_messengers(matches) as blocked:
        if strict and len(blocked) != 1:
            raise ValueError(
                f"block_plate(name={name!r}, dim={dim}) matched {len(blocked)} enclosing plates. "
                "Pass strict=False if that is expected."
            )
        yield
