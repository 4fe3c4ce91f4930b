"""Sequential enumeration: a program runs once for each combination of its sites' values."""

import math
from collections import deque
from collections.abc import Iterator

from torch import Tensor

from ppl.infer.tracing.sites import plates_of
from ppl.ops.factors import PlateDim
from ppl.poutine.enum_messenger import DRAWS, enumeration_strategy, support_of
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.subsample_messenger import share_index
from ppl.poutine.util import site_is_subsample

#: The sequential sites that a site may depend on, each with the position of its value.
Branch = tuple[tuple[str, int], ...]

BRANCH = "_enumerate_branch"  # The key of a site's Branch in its ``infer``.
UNSEEN = "_enumerate_unseen"  # The key of the earlier sequential sites, inside other plates.
MAX_BRANCHES = 2**14


class SharedMinibatches(Messenger):
    """Gives each plate the same minibatch in every run."""

    def __init__(self) -> None:
        self._drawn: dict[str, Message] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self._drawn and msg["value"] is None and site_is_subsample(msg):
            share_index(self._drawn[msg["name"]], msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            self._drawn.setdefault(msg["name"], msg)


class Brancher(Messenger):
    """Steers the runs of a program through all branches. Runs share their draws until they part.

    All entries of a plate take the same value in one run, so a site in a plate costs no more runs
    than one outside.
    """

    def __init__(self, nesting: int) -> None:
        self._nesting = nesting
        self._pending: deque[tuple[int, ...]] = deque([()])
        self._draws: dict[tuple[str, Branch], Tensor] = {}
        self._path: tuple[int, ...] = ()
        self._sizes: list[int] = []
        #: The sequential sites of this run so far, with their plates and value numbers.
        self.choices: dict[str, tuple[frozenset[PlateDim], int]] = {}

    def runs(self) -> Iterator[None]:
        """Yields once for each branch. Run the program under this handler each time."""
        count, fewest = 0, math.inf
        while self._pending:
            self._path, self._sizes, self.choices = self._pending.popleft(), [], {}
            yield
            # Two unlike runs that both pass many choices show a tree that is deep everywhere.
            count, fewest = count + 1, min(fewest, math.prod(self._sizes))
            if count + len(self._pending) > MAX_BRANCHES or (count > 1 and fewest > MAX_BRANCHES):
                names = ", ".join(map(repr, list(self.choices)[:8]))
                raise ValueError(
                    f"Enumerating {len(self.choices)} sites ({names}, ...) sequentially takes more "
                    f"than {MAX_BRANCHES} runs. Enumerate them in parallel, with ppl.markov for a "
                    "chain."
                )

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        branch: Branch = ()
        if self.choices:
            plates = plates_of(msg)
            branch = tuple((name, i) for name, (own, i) in self.choices.items() if own <= plates)
            unseen = [name for name, (own, _) in self.choices.items() if not own <= plates]
            msg["infer"] = {**msg["infer"], BRANCH: branch, UNSEEN: unseen}
        strategy = enumeration_strategy(msg)
        if strategy == "sequential":
            msg["value"] = self._choose(msg)
        elif strategy is None and msg["value"] is None:
            msg["value"] = self._draws.get((msg["name"], branch))
        elif strategy == "parallel" and msg["infer"].get("num_samples"):
            msg["infer"] = {**msg["infer"], DRAWS: self._draws.get((msg["name"], branch))}

    def _pyro_post_sample(self, msg: Message) -> None:
        if not msg["is_observed"]:
            self._draws.setdefault((msg["name"], msg["infer"].get(BRANCH, ())), msg["value"])

    def _choose(self, msg: Message) -> Tensor:
        support, depth = support_of(msg), len(self.choices)
        if depth == len(self._path):
            self._pending.extend((*self._path, index) for index in range(1, len(support)))
            self._path += (0,)
        self.choices[msg["name"]] = plates_of(msg), self._path[depth]
        self._sizes.append(len(support))
        batch_shape = tuple(getattr(msg["fn"], "batch_shape", ()))
        plates = batch_shape[max(len(batch_shape) - self._nesting, 0) :]
        shape = plates if msg["infer"].get("expand") else (1,) * len(plates)
        return support[self._path[depth]].expand(shape + support.shape[1:])
