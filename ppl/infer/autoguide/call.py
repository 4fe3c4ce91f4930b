"""One call of an autoguide: its plates, and the visit that it pays to each latent site."""

import contextvars
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ppl import poutine, primitives
from ppl.distributions import Delta
from ppl.distributions.circular import WrapAngle, log_share_of_turn
from ppl.distributions.transforms import Transform
from ppl.distributions.util import sum_rightmost
from ppl.infer.density.prototype import Latent, Plate
from ppl.infer.density.supports import bijection
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample

Values = dict[str, Tensor]


class Visit(NamedTuple):
    """A latent site as it stands in one call of a guide."""

    latent: Latent
    transform: Transform | None
    mask: Tensor | None
    rows: tuple[tuple[int, Tensor], ...]  # The dim and indices of each subsampled plate.

    def select(self, whole: Tensor, event_dim: int | None = None) -> Tensor:
        """The rows of this call, from a tensor that covers whole plates."""
        for dim, index in self.rows:
            offset = self.latent.free_event_dim if event_dim is None else event_dim
            whole = whole.index_select(dim - offset, index.to(whole.device))
        return whole

    @property
    def is_angle(self) -> bool:
        return isinstance(self.transform, WrapAngle)

    def constrain(self, free: Tensor) -> Tensor:
        return free if self.transform is None else self.transform(free)

    def log_jacobian(self, free: Tensor, value: Tensor, normal: Sequence[Tensor] = ()) -> Tensor:
        """The batch-shaped log determinant of the map from ``free`` to ``value``.

        Given the location and scale of a ``normal`` that drew it, an angle is a wrapped normal.
        """
        batch_shape = value.shape[: value.dim() - self.latent.event_dim]
        if self.transform is None:
            return value.new_zeros(batch_shape)
        if normal and self.is_angle:
            term = log_share_of_turn(free, *normal)
        else:
            term = self.transform.log_abs_det_jacobian(free, value)
        term = sum_rightmost(term, self.latent.event_dim - self.transform.codomain.event_dim)
        return term if term.shape == batch_shape else term.expand(batch_shape)

    def padding_cost(self, free: Tensor) -> Tensor:
        """Minus the log density of a standard normal prior, for entries that a mask hides.

        A joint density cannot leave them out. This keeps their spread finite, and costs nothing
        at the optimum.
        """
        return sum_rightmost(free.square() + math.log(2 * math.pi), self.latent.free_event_dim) / 2

    def emit(self, value: Tensor, log_density: Tensor | float = 0.0) -> Tensor:
        """Records ``value`` as the guide's draw of this site."""
        fn = Delta(value, log_density, self.latent.event_dim, validate_args=False)
        return primitives.sample(self.latent.name, fn)


@dataclass
class GuideCall:
    """The state of one call, which the parts of a composite guide share."""

    root: object  # The outermost guide.
    whole: bool  # Whether to ignore subsampling.
    plates: dict[str, primitives.plate] = field(default_factory=dict)
    values: Values = field(default_factory=dict)

    def open(self, plate: Plate, **subsampling: Any) -> primitives.plate:
        """The run's one plate of this name, made on first use."""
        if plate.name not in self.plates:
            if self.whole:
                subsampling = {}
            elif not subsampling and plate.subsample_size is not None:
                subsampling = {"subsample_size": plate.subsample_size}
            size = None if plate.size < 0 else plate.size
            made = primitives.plate(plate.name, size, dim=plate.dim, **subsampling)
            self.plates[plate.name] = made
        opened = self.plates[plate.name]
        if opened.dim is None:  # One from create_plates must land where the model's does.
            opened.dim = plate.dim
        return opened

    def visit(
        self, draw: "Draw", latent: Latent, transform: Transform | None, mask: Tensor | None
    ) -> Tensor:
        plates = [self.open(plate) for plate in latent.plates]
        rows = tuple(_rows(plate, latent) for plate in plates if not plate.is_whole)
        value = _inside(plates, draw, Visit(latent, transform, mask, rows))
        self.values[latent.name] = value
        return value


Draw = Callable[[Visit], Tensor]


def _rows(plate: primitives.plate, latent: Latent) -> tuple[int, Tensor]:
    index = plate.indices
    if not isinstance(index, Tensor) or index.dim() != 1 or index.is_floating_point():
        raise ValueError(
            f"The guide holds site {latent.name!r} for each row of plate {plate.name!r}, so that "
            "plate needs a vector of row numbers as subsample=."
        )
    assert plate.dim is not None
    return plate.dim, index


def _inside(plates: Sequence[primitives.plate], draw: Draw, visit: Visit) -> Tensor:
    if not plates:
        return draw(visit)
    with plates[0]:
        return _inside(plates[1:], draw, visit)


class _Finished(BaseException):
    """Ends a run of the model early. Not an ``Exception``, which the model might catch."""


class Follower(Messenger):
    """Runs the model to learn each site's present support, mask and rows, and draws it there.

    The model's own sites are blocked; the guide's go to the handlers that were active outside.
    """

    def __init__(self, latents: Iterable[Latent], run: GuideCall, draw: Draw) -> None:
        super().__init__()
        self.pending = {latent.name: latent for latent in latents}
        self._plates = {p.name: p for latent in self.pending.values() for p in latent.plates}
        self._run, self._draw = run, draw
        self._outside = contextvars.copy_context()

    def follow(self, model: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> None:
        with suppress(_Finished), poutine.block(), self:
            model(*args, **kwargs)

    def _pyro_sample(self, msg: Message) -> None:
        name = msg["name"]
        if site_is_subsample(msg):
            if name in self._plates:
                self._share_rows(self._plates[name], msg)
        elif name in self.pending:
            latent = self.pending.pop(name)
            if missing := sorted(latent.parents - self._run.values.keys()):
                raise ValueError(
                    f"The support of site {name!r} depends on {missing}, which the guide has not "
                    "drawn yet. In an AutoGuideList, append the part that draws them first."
                )
            transform = bijection(msg["fn"].support) if latent.moving else latent.transform
            mask = msg["mask"] if latent.masked and isinstance(msg["mask"], Tensor) else None
            msg["value"] = self._outside.run(self._run.visit, self._draw, latent, transform, mask)
            if not self.pending:
                raise _Finished
        elif msg["value"] is None:
            msg["value"] = self._run.values.get(name)

    def _share_rows(self, plate: Plate, msg: Message) -> None:
        if msg["fn"].size != plate.size:
            raise ValueError(
                f"Plate {plate.name!r} now has size {msg['fn'].size}, but the guide holds latent "
                f"values for {plate.size} rows. Build a new guide for other rows."
            )
        explicit = msg["value"] is not None and not self._run.whole
        how = (
            {"subsample": msg["value"]}
            if explicit
            else {"subsample_size": msg["fn"].subsample_size}
        )
        opened = self._outside.run(self._run.open, plate, **how)
        if not explicit:
            msg["value"] = opened.indices
