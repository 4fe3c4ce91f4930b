"""What keeps fits apart: each has its own parameters and its own random numbers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ppl.ambient import HANDLER_STACK
from ppl.params import get_param_store
from ppl.params.state import State
from ppl.util import get_rng_state, set_rng_seed, set_rng_state

# Samplers take no generator but the process's own, so fits in different threads take turns.
_TURN = threading.RLock()


class Workspace:
    """A private store, and a private stream of seeds if ``seed`` is given.

    Modules hold their own tensors, and two fits may share one. So each fit keeps a copy of its
    values, and puts them back whenever it is used. One that ``borrows`` modules which the user is
    still training leaves them as it found them.
    """

    def __init__(self, seed: int | None, borrows: bool = False) -> None:
        self.seed, self.uses, self.borrows = seed, 0, borrows
        self.modules: dict[str, nn.Module] = {}
        self.values: State = {"params": {}, "constraints": {}}
        self.module_values: dict[str, dict[str, Tensor]] = {}
        self._live: State = {"params": {}, "constraints": {}}

    def next_seed(self) -> int:
        with _TURN:
            if self.seed is None:
                return int(torch.randint(2**62, (), device="cpu"))
            self.uses += 1
            return (self.seed * 1_000_003 + self.uses) % 2**62

    @contextmanager
    def active(self, seed: int | None = None) -> Iterator[None]:
        """Runs a block with this fit's parameters, and without the handlers around it."""
        with _TURN:
            seed = self.next_seed() if seed is None else seed
            lender = Workspace(None)
            if self.borrows:
                lender.modules = self.modules
                lender.keep()
            outer, token = get_rng_state(), HANDLER_STACK.set(())
            try:
                set_rng_seed(seed)
                with get_param_store().scope(self._live):
                    self.restore()
                    yield
            finally:
                HANDLER_STACK.reset(token)
                set_rng_state(outer)
                if self.borrows:
                    lender.restore()

    def restore(self) -> None:
        get_param_store().set_state(self.values)
        for name, module in self.modules.items():
            module.load_state_dict(self.module_values.get(name, {}), strict=False)

    def keep(self) -> None:
        """Takes the present values as this fit's."""
        self.values = get_param_store().get_state()
        self.module_values = {
            name: {
                key: value.detach().clone()
                for key, value in module.state_dict().items()
                if isinstance(value, Tensor)
            }
            for name, module in self.modules.items()
        }
