"""The Python state that compiled code has built in, and whether it has changed."""

import hashlib
from collections.abc import Sequence

from ppl.compiler.state.bytecode import mentions
from ppl.compiler.state.kept import KeptTensors
from ppl.compiler.state.observer import Observation
from ppl.compiler.state.origins import Doubt
from ppl.compiler.state.regions import byte_range, find_regions
from ppl.compiler.state.walk import Walk


class Snapshot:
    """The state reachable from ``roots``, and from the functions that were ``seen`` to run.

    Two snapshots have the same ``key`` if they differ only in the contents and addresses of
    tensors, whose memory ``regions`` lists in matching order. A key speaks of objects by
    identity, so it is valid only while its ``anchors`` are kept.
    """

    def __init__(
        self,
        roots: Sequence[object],
        seen: Observation | None = None,
        kept: KeptTensors | None = None,
    ) -> None:
        self.roots, self._seen, self.kept = (
            list(roots),
            seen or Observation(),
            kept or KeptTensors(),
        )
        self.token = object()  # Identifies this snapshot without keeping its data alive.
        walk = Walk(roots, self._seen, self.kept)
        self.anchors, self.generators, self.obstacle = walk.anchors, walk.generators, walk.obstacle
        self.compares_identity, self.watch = walk.compares_identity, walk.watch
        self._facts, self._tensor_names, self._codes = walk.facts, walk.tensor_names, walk.codes
        self.tensors, self.has_odd_tensors = self.watch.tensors, walk.has_odd_tensors
        self._place_tensors()
        self.key = hashlib.blake2b(repr([fact for _, fact in self._facts]).encode()).digest()
        self.positions = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        self._addresses = [tensor.data_ptr() for tensor in self.tensors]
        self.watch.seal(roots)
        self.leaves = self.watch.leaves
        #: A quick check that a snapshot of given roots would equal this one, addresses included.
        self.holds = self.watch.holds

    def again(self) -> "Snapshot":
        """A snapshot of the same roots as they are now."""
        return Snapshot(self.roots, self._seen, self.kept)

    def doubt_about(self, call: Observation) -> Doubt | None:
        """The gravest reason to think that a snapshot could miss what this call depends on."""
        doubts = Walk(self.roots, call, self.kept, exact=True).doubts
        return max(doubts, key=lambda doubt: doubt.needs, default=None)

    def change(self) -> str | None:
        """The name of something that has changed since the snapshot was taken."""
        return None if self.holds(self.roots) else self.first_difference(self.again())

    def place_of(self, name: str) -> str:
        """A phrase that points to the user's function that mentions ``name``, if there is one."""
        codes = sorted(
            self._codes,
            key=lambda code: (
                name not in mentions(code).names | {*code.co_freevars, *code.co_varnames}
            ),
        )
        return "".join(
            f" (in the function at {c.co_filename}:{c.co_firstlineno})" for c in codes[:1]
        )

    def first_difference(self, other: "Snapshot") -> str | None:
        """The name of something that the two snapshots disagree on, addresses included."""
        for (name, fact), (_, other_fact) in zip(self._facts, other._facts, strict=False):
            if fact != other_fact:
                return name
        if self.key != other.key:
            return "an attribute"
        for position, name in enumerate(self._tensor_names):
            is_same = self.tensors[position] is other.tensors[position]
            if not is_same or self._addresses[position] != other._addresses[position]:
                return name
        return None

    def _place_tensors(self) -> None:
        regions = find_regions(self.tensors)
        for name, tensor, region in zip(self._tensor_names, self.tensors, regions, strict=True):
            self._facts.append((name, (region.source, byte_range(tensor)[0] - region.start)))
        self.sources = [region.source for region in regions]  # One for each tensor.
        self.regions = list(dict(zip(self.sources, regions, strict=True)).values())
