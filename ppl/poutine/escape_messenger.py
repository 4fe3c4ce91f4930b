"""Leaving a program at a site."""

from collections.abc import Callable

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message, NonlocalExit


def _exit_at(site: Message) -> None:
    raise NonlocalExit(site)


class EscapeMessenger(Messenger):
    """Raises :class:`NonlocalExit` at the first sample site for which ``escape_fn`` is true."""

    def __init__(self, escape_fn: Callable[[Message], bool]) -> None:
        self.escape_fn = escape_fn

    def _pyro_sample(self, msg: Message) -> None:
        if self.escape_fn(msg):
            msg.update(done=True, stop=True, continuation=_exit_at)
