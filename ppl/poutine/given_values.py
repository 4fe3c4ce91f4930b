"""Handlers that are given values for sample sites by name."""

import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from ppl import settings
from ppl.common.messages import nearest
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.util import user_stacklevel


class BySiteNameMessenger(Messenger):
    """Reports a name in ``data`` that it never meets, if that looks like a latent site's.

    Other unused names pass, because one mapping often serves several programs.
    """

    def __init__(self, data: Mapping[str, Any] | Trace) -> None:
        self.data = data
        self._met: dict[str, bool] = {}  # Whether each site was left latent.

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        met, self._met = self._met, {}
        if exception[0] is None and isinstance(self.data, dict) and settings.validation_enabled():
            unused = tuple(name for name in self.data if name not in met)
            latents = tuple(name for name, latent in met.copy().items() if latent) if unused else ()
            if latents and (pair := _misspelling(unused, latents)):
                warnings.warn(
                    f"{type(self).__name__} met no site named {pair[0]!r}. Did you mean "
                    f"{pair[1]!r}, which stays latent?",
                    stacklevel=user_stacklevel(),
                )

    def _is_given(self, msg: Message) -> bool:
        given = msg["name"] in self.data
        self._met[msg["name"]] = not given and msg["value"] is None
        return given


@lru_cache(maxsize=32)
def _misspelling(unused: tuple[str, ...], latents: tuple[str, ...]) -> tuple[str, str] | None:
    stems = {_stem(name): name for name in latents}
    cased = {re.sub(r"\d+", "", name) for name in latents}
    for name in unused[:32]:
        # Sites that differ in a number are steps of one loop, of any length.
        is_sibling = re.sub(r"\d+", "", str(name)) in cased
        if not is_sibling and (match := nearest(_stem(str(name)), stems, 0.87)):
            return name, stems[match]
    return None


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name).lower()
