"""Guides that are partly written by hand, and partly built from the model."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.aliases import install_shadowed
from ppl.distributions.util import sum_rightmost
from ppl.infer.density.initialization import InitMessenger
from ppl.nn import PyroModule, PyroParam
from ppl.ops.tensor_utils import periodic_repeat
from ppl.poutine.indep_messenger import CondIndepStackFrame
from ppl.poutine.runtime import InferDict, Message, get_plates
from ppl.poutine.util import prune_subsample_sites

__all__ = ["EasyGuide", "Group", "easy_guide"]


def _frames(site: Message) -> list[Any]:
    return [frame for frame in site["cond_indep_stack"] if frame.vectorized]


class EasyGuide(PyroModule):
    """The base of guides whose :meth:`guide` method covers whole groups of the model's sites.

    That method mixes ordinary statements with :meth:`group`, :meth:`map_estimate` and
    :meth:`plate`. The model is run once, at the first call, so its supports must not depend on
    other latents.
    """

    prototype_trace: Any = None

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__(type(self).__name__)
        self._model = (model,)  # A tuple keeps torch from adopting the model's parameters.
        self.frames: dict[str, CondIndepStackFrame] = {}
        self.plates: dict[str, ppl.plate] = {}
        self._groups: dict[str, Group] = {}
        self._estimates: dict[str, str] = {}

    @property
    def model(self) -> Callable[..., Any]:
        """The model that this guide approximates."""
        return self._model[0]

    def guide(self, *args: Any, **kwargs: Any) -> Any:
        """The guide itself, which gets the model's arguments. Subclasses define it."""
        raise NotImplementedError(f"{type(self).__name__} must define guide().")

    def init(self, site: Message) -> Tensor:
        """The starting value of a point estimate; by default, a draw from the prior."""
        return site["fn"]()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.prototype_trace is None:
            with poutine.block(), poutine.trace() as tracer, InitMessenger(self.init):
                self.model(*args, **kwargs)
            self.prototype_trace = prune_subsample_sites(tracer.trace)
            for _, site in self.prototype_trace.iter_stochastic_nodes():
                self.frames.update({frame.name: frame for frame in _frames(site)})
        try:
            return self.guide(*args, **kwargs)
        finally:
            self.plates.clear()

    def plate(
        self,
        name: str,
        size: int | None = None,
        subsample_size: int | None = None,
        subsample: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> ppl.plate:
        """Like ``ppl.plate``, but made once in each call, with the model's size and dim."""
        if name not in self.plates:
            if (frame := self.frames.get(name)) is not None:
                if size is None and frame.size >= 0:
                    size = frame.full_size
                    subsample_size = subsample_size or (frame.size if subsample is None else None)
                kwargs = kwargs if args else {"dim": frame.dim, **kwargs}
            self.plates[name] = ppl.plate(name, size, subsample_size, subsample, *args, **kwargs)
        return self.plates[name]

    @contextmanager
    def _plates_of(self, site: Message) -> Iterator[None]:
        active = {frame.name for frame in get_plates()}
        with ExitStack() as stack:
            for frame in _frames(site):
                if frame.name not in active:
                    stack.enter_context(self.plate(frame.name))
            yield

    def _latents(self) -> dict[str, Message]:
        if self.prototype_trace is None:
            raise RuntimeError("The model's sites are not known until the guide has been called.")
        return dict(self.prototype_trace.iter_stochastic_nodes())

    def group(self, match: str = ".*") -> "Group":
        """The latent sites whose names start with a match of the regular expression ``match``."""
        if match not in self._groups:
            latents = self._latents()
            sites = [site for name, site in latents.items() if re.match(match, name)]
            if not sites:
                raise ValueError(f"The pattern {match!r} matches none of {list(latents)}.")
            self._groups[match] = Group(self, sites)
        return self._groups[match]

    def map_estimate(self, name: str) -> Tensor:
        """Gives the site ``name`` a learnable point estimate, and returns it."""
        if name not in (latents := self._latents()):
            raise ValueError(f"Site {name!r} is not one of the model's latents, {list(latents)}.")
        site = latents[name]
        event_dim = len(site["fn"].event_shape)
        if name not in self._estimates:
            start = site["value"].detach()
            for frame in _frames(site):
                if frame.size != frame.full_size:
                    start = periodic_repeat(start, frame.full_size, frame.dim - event_dim)
            key = name.replace(".", "_")
            while key in self._estimates.values() or hasattr(self, key):
                key += "_"
            setattr(self, key, PyroParam(start, _support(site), event_dim))
            self._estimates[name] = key
        with self._plates_of(site):
            value = getattr(self, self._estimates[name])
            return ppl.sample(name, dist.Delta(value, event_dim=event_dim))


def _support(site: Message) -> Any:
    if site["fn"].support.is_discrete:
        raise ValueError(
            f"Site {site['name']!r} is discrete. Leave it out of groups and point estimates, and "
            "enumerate it or draw it with ppl.sample."
        )
    return site["fn"].support


class Group:
    """Some of a model's sites, laid out as one unconstrained vector of shape ``event_shape``.

    Plates that hold all the sites stay outside the vector: enter them before :meth:`sample`.
    ``prototype_sites`` lists the sites, as they were in the model's first run.
    """

    def __init__(self, guide: EasyGuide, sites: list[Message]) -> None:
        self.guide, self.prototype_sites = guide, sites
        shared = set.intersection(*({frame.name for frame in _frames(site)} for site in sites))
        self.common_frames = {f.dim: f for f in _frames(sites[0]) if f.name in shared}
        self._shapes: list[tuple[torch.Size, torch.Size]] = []
        for site in sites:
            batch = list(site["fn"].batch_shape)
            for frame in _frames(site):
                if frame.name in shared:
                    batch[frame.dim] = 1
                elif frame.size != frame.full_size:
                    raise ValueError(
                        f"Plate {frame.name!r} is subsampled, and holds site {site['name']!r} but "
                        "not the whole group. Give its sites a group of their own."
                    )
            event = dist.biject_to(_support(site)).inverse_shape(site["fn"].shape())[len(batch) :]
            self._shapes.append((torch.Size(batch), torch.Size(event)))
        self._sizes = [batch.numel() * event.numel() for batch, event in self._shapes]
        self.event_shape = torch.Size([sum(self._sizes)])

    def sample(
        self, guide_name: str, fn: Any, infer: InferDict | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Draws the vector from ``fn``, at the auxiliary site ``guide_name``, and then each site.

        Returns the vector, and a dict of the sites' constrained values.
        """
        if fn.event_shape != self.event_shape:
            raise ValueError(
                f"Site {guide_name!r} needs the group's event shape {tuple(self.event_shape)}, but "
                f"has {tuple(fn.event_shape)}. Use group.event_shape, and .to_event(1)."
            )
        active = {frame.name for frame in get_plates()}
        with ExitStack() as stack:  # Without these plates, all their rows would share one draw.
            for frame in self.common_frames.values():
                if frame.name not in active:
                    stack.enter_context(self.guide.plate(frame.name))
            vector = ppl.sample(guide_name, fn, infer={**(infer or {}), "is_auxiliary": True})
        values, parts = {}, vector.split(self._sizes, -1)
        for site, shapes, part in zip(self.prototype_sites, self._shapes, parts, strict=True):
            free, transform = _unpack(part, *shapes), dist.biject_to(site["fn"].support)
            value, event_dim = transform(free), len(site["fn"].event_shape)
            stretch = transform.log_abs_det_jacobian(free, value)
            stretch = sum_rightmost(stretch, event_dim - transform.codomain.event_dim)
            with self.guide._plates_of(site):
                delta = dist.Delta(value, -stretch, event_dim)
                values[site["name"]] = ppl.sample(site["name"], delta)
        return vector, values

    def map_estimate(self) -> dict[str, Tensor]:
        """Gives each site a point estimate, and returns them by name."""
        return {
            site["name"]: self.guide.map_estimate(site["name"]) for site in self.prototype_sites
        }


def _unpack(part: Tensor, batch: torch.Size, event: torch.Size) -> Tensor:
    """Unflattens the last dim, and merges each dim of ``batch`` with the part's at that place."""
    rank = max(part.dim() - 1, len(batch))
    outer, inner = ((1,) * (rank - len(shape)) + tuple(shape) for shape in (part.shape[:-1], batch))
    paired = part.reshape(outer + inner + event).movedim(
        tuple(range(rank)), tuple(range(0, 2 * rank, 2))
    )
    return paired.reshape([*(a * b for a, b in zip(outer, inner, strict=True)), *event])


def easy_guide(model: Callable[..., Any]) -> Callable[[Callable[..., Any]], EasyGuide]:
    """Makes a function the ``guide`` method of a new :class:`EasyGuide` for ``model``.

    >>> def model():
    ...     ppl.sample("scale", dist.LogNormal(0.0, 1.0))
    >>> @ppl.contrib.easyguide.easy_guide(model)
    ... def guide(self):
    ...     return self.map_estimate("scale")
    >>> bool(guide() > 0)
    True
    """
    return lambda fn: type(fn.__name__, (EasyGuide,), {"guide": fn, "__doc__": fn.__doc__})(model)


install_shadowed(globals())
