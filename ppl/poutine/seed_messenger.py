"""Running with a fixed seed."""

from typing import Any

from ppl.poutine.messenger import Messenger
from ppl.util import get_rng_state, set_rng_seed, set_rng_state


class SeedMessenger(Messenger):
    """Seeds the global generators on entry, and puts back their earlier state on exit."""

    _copy_per_call = True

    def __init__(self, rng_seed: int) -> None:
        self.rng_seed = rng_seed

    def __enter__(self) -> Any:
        self._outer_state = get_rng_state()
        set_rng_seed(self.rng_seed)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        set_rng_state(self._outer_state)
