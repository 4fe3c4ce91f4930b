"""The density that MCMC samples, in the coordinates that ``ppl.fit`` has chosen for it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl.infer.density.centring import Pull
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.space import FlatSpace
from ppl.infer.density.start import is_repeatable
from ppl.infer.density.surface import Array, Surface
from ppl.infer.density.transport import SparseTransport
from ppl.workflow.problem import Problem


class Coordinates(NamedTuple):
    """Standardised hierarchical sites, and then perhaps a map from noise onto those."""

    pulls: dict[str, Pull]
    transport: SparseTransport | None = None

    @property
    def is_plain(self) -> bool:
        """Whether the flat vector is that of every joint autoguide."""
        return not self.pulls and self.transport is None

    def as_data(self) -> dict[str, Any]:
        pulls = {name: tuple(pull) for name, pull in self.pulls.items()}
        return {"pulls": pulls, "transport": self.transport and self.transport.parts}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Coordinates":
        parts = {name: x.cpu() for name, x in (data.get("transport") or {}).items()}
        pulls = {name: Pull(*pair) for name, pair in data.get("pulls", {}).items()}
        return cls(pulls, SparseTransport(parts) if parts else None)


class FlatDensity(NamedTuple):
    """All that a compiled gradient or step needs to see."""

    model: ModelDensity
    space: FlatSpace
    transport: SparseTransport | None

    def __call__(self, flat: Tensor) -> Tensor:
        if self.transport is None:
            return self.model(self.space.unflatten(flat))
        flat, log_det = self.transport.forward(flat.cpu().double())
        return self.model(self.space.unflatten(flat)) + log_det


class Density(Surface):
    """The log density on all the data. ``base`` is the same without the transport."""

    def __init__(
        self,
        model: ModelDensity,
        start: Params,
        leaves: Sequence[Tensor],
        base: "Density | None" = None,
        transport: SparseTransport | None = None,
    ) -> None:
        super().__init__(model, start, True, leaves)
        self.model, self.base, self.transport = model, base or self, transport
        self.flat: Any = FlatDensity(model, self.space, transport)
        if transport is not None:
            self.origin = 0 * self.origin

    @classmethod
    def of(cls, problem: Problem, leaves: Sequence[Tensor]) -> "Density | None":
        """In the model's own coordinates; None if the density is random."""
        whole = problem.on_all_rows(problem.model)
        model = ModelDensity(whole, problem.args, problem.kwargs, method="ppl.fit")
        start = model.draw_start(problem.start)
        model.find_unused(start)
        density = cls(model, start, leaves)
        density.entries = problem.structure.size()
        return density if is_repeatable(model, start) else None

    def changed_to(self, coordinates: Coordinates) -> "Density":
        """It is compiled when it is first used."""
        found, start = self, self.space.unflatten(torch.from_numpy(self.origin))
        if coordinates.pulls:
            model = self.model.with_pulls(coordinates.pulls)
            found = Density(
                model, {n: 0 * x if n in model.pulls else x for n, x in start.items()}, self.leaves
            )
        found.entries, found.tick = self.entries, self.tick
        if coordinates.transport is not None:
            found = Density(found.model, start, self.leaves, found, coordinates.transport)
        found.entries, found.tick = self.entries, self.tick
        return found

    def to_base(self, positions: Array) -> Array:
        if self.transport is None:
            return positions
        return self.transport(torch.from_numpy(positions)).numpy()

    def sites_at(self, positions: Array) -> dict[str, Tensor]:
        """The values of the latent sites at each row."""
        return self.model.constrain(self.space.unflatten(torch.from_numpy(self.to_base(positions))))
