"""What a model's sites are: their kinds, their shapes, and the plates behind their dims."""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.infer.discrete import infer_discrete
from ppl.infer.enum import config_enumerate
from ppl.infer.tracing.draws import Given, Values
from ppl.infer.tracing.sites import split_mask
from ppl.poutine.labels import Labels
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.trace_struct import Trace
from ppl.poutine.util import site_is_factor, site_is_subsample

Model = Callable[..., Any]

_LARGEST_COMPACT = 5000


class SiteInfo(NamedTuple):
    kind: str  # "latent", "discrete", "deterministic", "observed" or "factor".
    shape: tuple[int, ...]
    plates: tuple[str | None, ...]  # One for each dim.
    steps: Labels  # The labels of the enclosing sequential plates, where they have any.
    labels: dict[int, Labels] | None = None  # Of event dims, counted from the right.
    part_of: str | None = None  # The site with an obs_mask that it was split from.
    gaps: Tensor | None = None  # Where such a latent part is more than a placeholder.


class PlateInfo(NamedTuple):
    size: int
    labels: Labels | None
    holds_data: bool


class Structure(NamedTuple):
    """The sites and plates of one run of a model."""

    sites: dict[str, SiteInfo]
    plates: dict[str, PlateInfo]

    @classmethod
    def of(cls, trace: Trace) -> "Structure":
        indices = {name: site for name, site in trace.nodes.items() if site_is_subsample(site)}
        sites, with_data = {}, set()
        sizes = {name: len(index["value"]) for name, index in indices.items()}
        for name, site in value_sites(trace).items():
            plates = _plate_of_each_dim(site)
            shape, whole = tuple(site["value"].shape), site["infer"].get("_part_of")
            sites[name] = SiteInfo(
                kind_of(site),
                shape,
                plates,
                step_labels(site, indices),
                site["infer"].get("_labels"),
                whole,
                counted_entries(site) if whole and kind_of(site) != "observed" else None,
            )
            sizes |= {p: n for p, n in zip(plates, shape, strict=True) if p}
            if kind_of(site) in ("observed", "factor"):
                with_data |= {frame.name for frame in site["cond_indep_stack"]}
        return cls(
            sites,
            {p: PlateInfo(n, row_labels(indices.get(p)), p in with_data) for p, n in sizes.items()},
        )

    def names(self, *kinds: str) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def size(self, *kinds: str) -> int:
        """The number of entries in the sites of these kinds; by default, in all."""
        names = self.names(*kinds) if kinds else self.sites
        return sum(math.prod(self.sites[name].shape) for name in names)

    def compact(self, *kinds: str) -> list[str]:
        """The sites of these kinds, and the deterministic ones of which many draws are cheap."""
        return [
            name
            for name, site in self.sites.items()
            if site.kind in kinds
            or (site.kind == "deterministic" and math.prod(site.shape) <= _LARGEST_COMPACT)
        ]

    def labels(self, plate: str | None) -> Labels | None:
        return None if plate is None else self.plates[plate].labels

    def axes(self, name: str, shape: Sequence[int]) -> dict[int, tuple[str | None, Labels]]:
        """The plate and the labels of each axis of a value, but for room left for other plates."""
        site = self.sites.get(name)
        if site is None or site.shape[: len(shape)] != tuple(shape):  # A density has no event dims.
            return {axis: (None, tuple(range(size))) for axis, size in enumerate(shape)}
        found = {}
        for axis, (plate, size) in enumerate(zip(site.plates, shape, strict=False)):
            labels = self.labels(plate) or (site.labels or {}).get(axis - len(site.shape)) or ()
            if plate or labels or size != 1 or not any(site.plates[:axis]):
                found[axis] = plate, labels if len(labels) == size else tuple(range(size))
        return found

    def check_same_latents(self, present: "Structure", action: str) -> None:
        """Raises unless draws of this structure's latents suit ``present`` as they are."""
        for name in {*self.names("latent"), *present.names("latent")}:
            old, new = (
                site and (site.shape, site.labels, [*map(structure.labels, site.plates)])
                for structure in (self, present)
                for site in [structure.sites.get(name)]
            )
            if old != new:
                raise ValueError(
                    f"Cannot {action}: with these arguments, site {name!r} is new, missing, or has "
                    "another shape or other labels. Use the fitted groups in their fitted order, "
                    "or start a new ppl.fit."
                )


class LabelledDraws(dict[str, Tensor]):
    """Draws by site, which know the ``labels`` of each plate that they were made for."""

    def __init__(self, draws: Mapping[str, Tensor], labels: Mapping[str, Labels | None]) -> None:
        super().__init__(draws)
        self.labels = labels

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the labels behind, as ``torch.load`` refuses classes that it does not know."""
        return OrderedDict, (), None, None, iter(self.items())


def value_sites(trace: Trace) -> dict[str, Message]:
    """The sample sites that hold tensors, but for the indices of plates."""
    return {
        name: site
        for name, site in trace.nodes.items()
        if site["type"] == "sample"
        and not site_is_subsample(site)
        and isinstance(site["value"], Tensor)
    }


def kind_of(site: Message) -> str:
    infer = site["infer"]
    if infer.get("_deterministic") or (site["is_observed"] and infer.get("_reparameterized")):
        return "deterministic"
    if site_is_factor(site):
        return "factor"
    if site["is_observed"] or infer.get("was_observed"):
        return "observed"
    try:
        return "discrete" if site["fn"].support.is_discrete else "latent"
    except (AttributeError, NotImplementedError):
        return "latent"


def counted_entries(site: Message) -> Tensor:
    """Which entries of a site's value no mask hides."""
    mask = torch.as_tensor(split_mask(site)[1], device=site["value"].device)
    return mask.reshape(mask.shape + (1,) * len(getattr(site["fn"], "event_shape", ())))


def row_labels(index: Message | None) -> Labels | None:
    """The labels of the rows that a plate's site has chosen."""
    if index is None or (labels := index["fn"].labels) is None:
        return None
    if index["value"] is index["fn"].whole_range:
        return labels
    return tuple(labels[row] for row in index["value"].tolist())


def step_labels(site: Message, indices: Mapping[str, Message]) -> Labels:
    loops = [frame for frame in site["cond_indep_stack"] if not frame.vectorized]
    found = [(row_labels(indices.get(frame.name)), frame.counter) for frame in loops]
    return tuple(labels[counter - 1] for labels, counter in found if labels)


def _plate_of_each_dim(site: Message) -> tuple[str | None, ...]:
    shape = site["value"].shape
    frames = [frame for frame in site["cond_indep_stack"] if frame.vectorized]
    event_dims = [len(getattr(site["fn"], "event_shape", ()))]
    if kind_of(site) == "deterministic":  # Its event includes the plates, unless it says not.
        event_dims += range(len(shape))
    for event_dim in event_dims:
        axes = {len(shape) - event_dim + frame.dim: frame for frame in frames}
        if all(axis >= 0 and frame.size in (-1, shape[axis]) for axis, frame in axes.items()):
            return tuple(axes[axis].name if axis in axes else None for axis in range(len(shape)))
    return (None,) * len(shape)


class WholePlates(Messenger):
    """Makes the plates that would draw a minibatch cover all their rows."""

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and not msg["fn"].explicit:
            msg["fn"].subsample_size = None


def trace_at(model: Model, values: Values, args: tuple, kwargs: dict[str, Any]) -> Trace:
    """Runs ``model`` with its unobserved sites at ``values``, where that has them."""
    return poutine.trace(Given(values)(model)).get_trace(*args, **kwargs)


def enumerating(model: Model, names: Collection[str]) -> Model:
    """``model`` with these sites marked for enumeration, and no others."""

    def mark(site: Message) -> dict[str, Any]:
        strategy = site["infer"].get("enumerate") or "parallel"
        return {"enumerate": strategy if site["name"] in names else None}

    return poutine.infer_config(model, mark)


def with_discrete_posterior(model: Model, values: Values, nesting: int | None = None) -> Model:
    """``model`` at ``values``, with the discrete sites that it lacks drawn from their posterior."""

    def unmark(site: Message) -> dict[str, Any]:
        return {"enumerate": None} if site["name"] in values else {}

    marked = poutine.infer_config(config_enumerate(model), unmark)
    first_dim = None if nesting is None else -1 - nesting
    return infer_discrete(Given(values)(marked), first_dim, strict_enumeration_warning=False)
