"""Runs a model once and keeps a small record of each latent site."""

import re
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import nearest
from ppl.distributions import constraints
from ppl.distributions.steps import Steps
from ppl.distributions.transforms import Transform
from ppl.infer.density.initialization import InitFn, InitMessenger, init_to_feasible
from ppl.infer.density.supports import bijection, bounds_of, core_of, has_own_bounds, map_bounds
from ppl.ops.dependence import HIDDEN, DependenceTracker
from ppl.ops.provenance import tensors_in
from ppl.poutine.devices import beside
from ppl.poutine.labels import Labels
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample
from ppl.util import user_stacklevel

_BATCH = "<batch>"  # The source of the model's arguments and of its plates' indices.


class Plate(NamedTuple):
    """A vectorised plate of the model."""

    name: str
    dim: int
    size: int  # -1 if the plate has none.
    subsample_size: int | None  # None unless the plate was subsampled.
    labels: Labels | None = None


class Latent(NamedTuple):
    """A latent site of the model, at the full size of its plates."""

    name: str
    plates: tuple[Plate, ...]
    shape: torch.Size
    event_dim: int
    support: constraints.Constraint
    transform: Transform | None  # None for the identity, and for a discrete site.
    start: Tensor  # Unconstrained.
    mask: Tensor | None
    masked: bool  # If so and mask is None, the mask differs from batch to batch.
    moving: bool  # Whether the support has to be read from the model at each call.
    parents: frozenset[str]  # The sites that the support depends on.

    @property
    def batch_dim(self) -> int:
        return len(self.shape) - self.event_dim

    @property
    def free_event_dim(self) -> int:
        """The number of event dims in unconstrained space."""
        return self.start.dim() - self.batch_dim

    def subsampled_in(self, names: Collection[str]) -> "Latent":
        """This site, without the mask or bounds that a minibatch of the named plates outdates."""
        dims = [plate.dim - self.event_dim for plate in self.plates if plate.name in names]
        bounds = bounds_of(self.support)
        per_row = any(b.dim() >= -dim and b.shape[dim] > 1 for b in bounds for dim in dims)
        return self._replace(moving=self.moving or per_row, mask=None if dims else self.mask)

    def tile(self, batch: Tensor) -> Tensor:
        """Repeats the rows of one minibatch until they fill the site's plates."""
        for plate in self.plates:
            dim = self.batch_dim + plate.dim
            if plate.subsample_size and batch.shape[dim] != plate.size:
                rows = torch.arange(plate.size, device=batch.device) % batch.shape[dim]
                batch = batch.index_select(dim, rows)
        return batch


class Survey(InitMessenger):
    """Starts each latent site by ``init_fn`` and notes what its support depends on.

    If ``only`` is given, other sites take their value in ``known`` or any feasible one.
    """

    def __init__(
        self,
        init_fn: InitFn,
        only: Collection[str] | None = None,
        known: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(init_fn)
        self.sites: dict[str, Message] = {}
        self.latents: dict[str, Latent] = {}
        self.indices: dict[str, Tensor] = {}
        self.problems: list[str] = []
        self._only, self._known = only, known or {}
        self._explicit: set[str] = set()
        self._seen: set[str] = set()
        #: Whether the model has a numerical method that checks its own accuracy.
        self.is_numerical = False
        self._labels: dict[str, Labels | None] = {}
        self._whole_starts: dict[str, Tensor] = {}
        self._tracker = DependenceTracker()

    def run(self, model: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> "Survey":
        for tensor in tensors_in((args, kwargs)):
            self._tracker.name(tensor, _BATCH)
        # Autograd shows which bounds come from parameters, even ones hidden by poutine.block.
        with poutine.block(), torch.enable_grad(), self._tracker, self, beside(args, kwargs):
            model(*args, **kwargs)
        self._warn_of_misspelt()
        return self

    def _warn_of_misspelt(self) -> None:
        """Starting values may name sites that the model lacks, but not nearly match one."""
        given = getattr(self.init_fn, "keywords", {}).get("values") or ()
        unstarted = [name for name in self.sites if name not in given]
        for name in (name for name in given if name not in self._seen):
            # Names that differ only in a number are siblings, of which one may be hidden.
            others = [x for x in unstarted if re.sub(r"\d", "", x) != re.sub(r"\d", "", name)]
            if near := nearest(name, others):
                warnings.warn(
                    f"There is a starting value for {name!r}, which is not in the model, and none "
                    f"for site {near!r}. Correct the name, or remove the entry.",
                    stacklevel=user_stacklevel(),
                )

    def sees_all(self) -> bool:
        """Whether no site that a support or a subsample needs was hidden by ``poutine.block``."""
        return not any(
            HIDDEN in latent.parents
            or any(p.subsample_size and p.name not in self.indices for p in latent.plates)
            for latent in self.latents.values()
        )

    def _is_wanted(self, msg: Message) -> bool:
        return not (
            msg["fn"].support.is_discrete
            or msg["infer"].get("enumerate")
            or (self._only is not None and msg["name"] not in self._only)
        )

    def initial_value(self, msg: Message) -> Tensor | None:
        if msg["fn"].support.is_discrete:
            return None
        name, shape = msg["name"], msg["fn"].batch_shape + msg["fn"].event_shape
        is_replaced = msg["infer"].get("_is_replaced")
        if not self._is_wanted(msg):
            known = self._known.get(name)
            fits = known is not None and known.shape == shape
            return (self._known[name] if fits else init_to_feasible(msg)).detach()
        try:
            bijection(msg["fn"].support)
        except NotImplementedError:
            if is_replaced:  # The sites that take its place may be fine. Only a given start helps.
                with suppress(NotImplementedError):
                    return super().initial_value(msg)
                return None
            raise NotImplementedError(
                f"Site {name!r} has the support {msg['fn'].support}, onto which no bijection is "
                "known. Register one with ppl.distributions.biject_to.register."
            ) from None
        value = super().initial_value(msg)
        value = msg["fn"].sample() if value is None else value
        value = value.detach() if isinstance(value, Tensor) else torch.as_tensor(value)
        plates = self._plates_of(msg)
        whole_shape = _whole_shape(shape, plates, len(msg["fn"].event_shape))
        if value.shape == whole_shape != shape:
            self._whole_starts[name] = value
            for plate in (plate for plate in plates if plate.subsample_size):
                index = self.indices.get(plate.name, torch.arange(plate.subsample_size or 0))
                value = value.index_select(
                    plate.dim - len(msg["fn"].event_shape), index.to(value.device)
                )
        try:
            # Plates outside a reparameteriser have yet to expand the site.
            value = value.expand(
                torch.broadcast_shapes(shape, value.shape) if is_replaced else shape
            )
        except RuntimeError:
            raise ValueError(
                f"The starting value of site {name!r} has shape {tuple(value.shape)}, but the site "
                f"has shape {tuple(whole_shape)}."
            ) from None
        if _unconstrain(msg["fn"].support, value) is None:
            # Not raised yet: the support may be wrong, if it depends on a hidden site.
            self.problems.append(_outside(name, msg["fn"].support))
            return init_to_feasible(msg)
        return value

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and msg["value"] is not None:
            self._explicit.add(msg["name"])
        super()._pyro_sample(msg)

    def _pyro_post_sample(self, msg: Message) -> None:
        name = msg["name"]
        self._seen.add(name)
        if site_is_subsample(msg):
            self.indices[name], self._labels[name] = msg["value"], msg["fn"].labels
            for index in tensors_in(msg["value"]):
                self._tracker.name(index, _BATCH)
        elif not msg["is_observed"]:
            if name in self.sites:
                raise RuntimeError(f"Multiple sample sites named {name!r}: give each its own name.")
            if (
                isinstance(msg["fn"], Steps)
                and self._is_wanted(msg)
                and not msg["fn"].has_one_support()
            ):
                raise NotImplementedError(
                    f"The support of site {name!r} differs between the steps of its scan, which "
                    "only a guide of your own can follow. Sample on a fixed support, and rescale."
                )
            msg["value"] = msg["value"].detach().clone()
            self._tracker.name(msg["value"], name)
            self.sites[name] = msg
            self.latents[name] = self._describe(msg)

    def _pyro_accuracy(self, msg: Message) -> None:
        self.is_numerical = msg["done"] = True  # A start need not be accurate.

    def _plates_of(self, msg: Message) -> tuple[Plate, ...]:
        plates = []
        for frame in msg["cond_indep_stack"]:
            size = frame.full_size or frame.size
            subsampled = frame.size != size or frame.name in self._explicit
            if frame.vectorized:
                batch, labels = frame.size if subsampled else None, self._labels.get(frame.name)
                plates.append(Plate(frame.name, frame.dim, size, batch, labels))
            elif frame.size != size and self._is_wanted(msg):
                raise NotImplementedError(
                    f"Site {msg['name']!r} is in the subsampled sequential plate {frame.name!r}, "
                    "which an autoguide cannot follow. Use the plate in a with statement."
                )
        return tuple(plates)

    def _describe(self, msg: Message) -> Latent:
        name, support, start = msg["name"], msg["fn"].support, msg["value"]
        event_dim, plates = len(msg["fn"].event_shape), self._plates_of(msg)
        subsampled = any(plate.subsample_size for plate in plates)
        shape = _whole_shape(start.shape, plates, event_dim)

        bounds = bounds_of(support)
        sources = self._tracker.names(bounds)
        if self._tracker.escaped and has_own_bounds(support):
            sources |= self._tracker.names([], escaped=True) & self._continuous()
        parents = sources - {_BATCH}
        moving = bool(parents) or any(bound.requires_grad for bound in bounds)
        moving = moving or (subsampled and _BATCH in sources)

        # A mask that depends on latents marks sites that exist only sometimes, not padding.
        mask = msg["mask"]
        mask_sources = self._tracker.names(tensors_in(mask))
        masked = isinstance(mask, Tensor) and mask_sources <= {_BATCH}

        transform = None
        if not support.is_discrete and not msg["infer"].get("enumerate"):
            whole = None if moving else self._whole_starts.get(name)
            support = map_bounds(support, _compact)
            free = _unconstrain(support, start if whole is None else whole)
            if free is None:
                self.problems.append(_outside(name, support))
            start = start if free is None else free
            transform = None if core_of(support) is constraints.real else bijection(support)
        mask = mask if masked and not mask_sources else None  # The next call may bring another.
        latent = Latent(
            name, plates, shape, event_dim, support, transform, start, mask, masked, moving, parents
        )
        latent = latent._replace(start=latent.tile(start))
        return latent.subsampled_in({plate.name for plate in plates if plate.subsample_size})

    def _continuous(self) -> set[str]:
        return {name for name, site in self.sites.items() if self._is_wanted(site)}


def _whole_shape(shape: torch.Size, plates: tuple[Plate, ...], event_dim: int) -> torch.Size:
    sizes = list(shape)
    for plate in plates:
        if plate.subsample_size:
            sizes[plate.dim - event_dim] = plate.size
    return torch.Size(sizes)


def _compact(bound: Tensor) -> Tensor:
    """A copy of ``bound`` with size 1 at each dim where it is constant, so it suits any batch."""
    for dim in range(bound.dim()):
        if bound.shape[dim] > 1 and (bound == bound.narrow(dim, 0, 1)).all():
            bound = bound.narrow(dim, 0, 1)
    return bound.detach().clone()


def _unconstrain(support: constraints.Constraint, value: Tensor) -> Tensor | None:
    """The preimage of ``value``, or None unless it lies in the interior of ``support``."""
    with torch.no_grad():
        if not support.check(value).all():
            return None
        free = bijection(support).inv(value)
    return free.clone() if free.isfinite().all() else None


def _outside(name: str, support: constraints.Constraint) -> str:
    return (
        f"The starting value of site {name!r} is not finite, or not strictly inside its support "
        f"{support}. Choose another with init_loc_fn=init_to_value(values=...)."
    )
