"""Finds out which parameters and sample sites one evaluation of a loss uses."""

from torch import Tensor

from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message


class Capture(Messenger):
    """Collects trainable leaves, in order of first use, and sample sites.

    :param clear_grads: drops a leaf's ``grad`` at its first use, so no earlier one is added to.
    """

    def __init__(self, clear_grads: bool = False) -> None:
        self.clear_grads = clear_grads
        self.names: dict[Tensor, str] = {}
        self.sites: list[Message] = []

    def _process_message(self, msg: Message) -> None:
        """Skips the base's search for hooks, since every site of every step comes through here."""

    def _postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "sample":
            self.sites.append(msg)
        elif msg["type"] == "param":
            find = getattr(msg["value"], "unconstrained", None)
            # A value that a handler substituted has no leaf behind it, and is not trained.
            leaf = find() if callable(find) else None
            if leaf is not None and leaf.requires_grad and leaf not in self.names:
                self.names[leaf] = msg["name"]
                if self.clear_grads:
                    leaf.grad = None
