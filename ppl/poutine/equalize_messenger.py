"""Tying sites to one value."""

import re
from collections.abc import Sequence
from typing import Any

from ppl.distributions import Delta
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import _Subsample


class EqualizeMessenger(Messenger):
    """Gives all matching sites the value of the first.

    :param sites: one or more regular expressions, each to match a whole name.
    :param type: ``"sample"`` or ``"param"``.
    :param keep_dist: whether later sites observe that value under their own distribution, which
        conditions the model on their equality. Otherwise they are deterministic.
    """

    _copy_per_call = True

    def __init__(
        self,
        sites: str | Sequence[str],
        type: str | None = "sample",
        keep_dist: bool | None = False,
    ) -> None:
        self.sites = [sites] if isinstance(sites, str) else sites
        self.type = type or "sample"
        self.keep_dist = keep_dist

    def __enter__(self) -> Any:
        self._reset()
        return super().__enter__()

    def _reset(self) -> None:
        self.value = None

    def _matches(self, msg: Message) -> bool:
        if msg["type"] != self.type or isinstance(msg["fn"], _Subsample):
            return False
        return any(re.fullmatch(pattern, msg["name"]) for pattern in self.sites)

    def _process_message(self, msg: Message) -> None:
        if self.value is None or not self._matches(msg):
            return
        msg["value"] = self.value
        if self.type == "sample":
            msg["is_observed"] = True
            if not self.keep_dist:
                msg["fn"] = Delta(self.value, event_dim=len(msg["fn"].event_shape)).mask(False)
                msg["infer"] = {"_deterministic": True}

    def _postprocess_message(self, msg: Message) -> None:
        if self.value is None and self._matches(msg):
            self.value = msg["value"]
