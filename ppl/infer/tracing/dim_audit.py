"""Catches a program that misuses the dims of enumeration or of vectorized particles.

Their meaning is read from shapes. A sum over such a dim, a value kept past markov's history, or
data that happen to have the dim's size would give a wrong result with every shape in order.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch.distributions as td
from torch import Tensor

from ppl.infer.tracing.checks import check_site_shape
from ppl.infer.tracing.sites import batch_shape_of, declares_shape
from ppl.ops.factors import PlateDim
from ppl.ops.provenance import ProvenanceTracker
from ppl.poutine.enum_messenger import LAYOUT
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample
from ppl.util import user_stacklevel

_PARTICLES = "vectorized particles"


class _CollapseTracker(ProvenanceTracker):
    """Gives each dim two sources: one follows it, and the next marks results too small for it."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        for output in result if isinstance(result, tuple) else (result,):
            if isinstance(output, Tensor) and (sources := self.sources(output)):
                rest = sources & ~self.escaped  # Rows picked by a mask may be put back in place.
                while bit := rest & -rest:
                    rest ^= bit
                    sources |= bit << 1 if output.numel() % self.sizes.get(bit, 1) else 0
                self.mark(output, sources)
        return result


class DimAudit(Messenger):
    """Follows draws through torch calls. Enter it outside ``enum`` and the plate of particles."""

    def __init__(self, particles: PlateDim | None, count: int) -> None:
        self._particles = particles
        self._tracker = _CollapseTracker()
        self._bits: dict[str, int] = {}
        self._particle_bit = self._bit(_PARTICLES, count) if particles else 0

    def __enter__(self) -> Any:
        self._tracker.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._tracker.__exit__(*exception)

    def _bit(self, owner: str, size: int) -> int:
        bit = self._bits.setdefault(owner, 1 << 2 * len(self._bits))
        self._tracker.sizes[bit] = size
        return bit

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) or msg["infer"].get("_deterministic") or msg["mask"] is False:
            return
        layout, value = msg["infer"].get(LAYOUT), msg["value"]
        owners = dict(layout.visible) if layout else {}
        if self._particles:
            owners[self._particles.dim] = _PARTICLES
        if declares_shape(msg["fn"]):
            try:
                batch_shape_of(msg)
            except ValueError:
                check_site_shape(msg, None)  # Which says the same by name.
            self._check_dependencies(msg, owners)
            self._check_data(msg, owners)
        if msg["is_observed"] or not isinstance(value, Tensor):
            return
        own_dim = layout.own_dim if layout else None
        if own_dim is not None and (size := batch_shape_of(msg)[own_dim]) > 1:
            self._tracker.mark(value, self._bit(msg["name"], size))
        elif self._particles and _size_at(value, self._particles.dim, msg) > 1:
            collapsed = sum(self._bits.values()) << 1  # Reported once, at this site.
            sources = self._tracker.sources(value) & ~collapsed
            self._tracker.mark(value, sources | self._particle_bit)

    def _check_dependencies(self, msg: Message, owners: dict[int, str]) -> None:
        sources, keys = 0, ["fn", "mask", "scale"]
        if getattr(msg["infer"].get(LAYOUT), "own_dim", None) is None:
            keys.append("value")  # Or else ppl itself made it, from the distribution.
        for tensor in _tensors_in([msg[key] for key in keys]):
            sources |= self._tracker.sources(tensor)
        shape, lost = batch_shape_of(msg), sources
        for dim, owner in owners.items():
            if -dim <= len(shape) and shape[dim] > 1:
                lost &= ~self._bits.get(owner, 0)
        if names := self._owners_of(lost & ~self._particle_bit):
            raise ValueError(
                f"Site {msg['name']!r} depends on enumerated sites {names}, but does not have "
                "their dims. Do not sum over, index or reshape a dim of enumeration; keep the site "
                "inside their plates, and within markov's history of them."
            )
        if names := self._owners_of(sources >> 1):
            warnings.warn(
                f"Site {msg['name']!r} depends on a sum or an index over the dim of "
                f"{', '.join(map(_describe, names))}, which mixes values that stand for separate "
                "runs. Count dims from the right, as in x.sum(-1) and x[..., 0].",
                stacklevel=user_stacklevel(),
            )

    def _check_data(self, msg: Message, owners: dict[int, str]) -> None:
        for key in ("value", "mask", "scale") if msg["is_observed"] else ("mask", "scale"):
            data = msg[key]
            if not isinstance(data, Tensor) or self._tracker.sources(data) or self._tracker.escaped:
                continue
            event_dim = len(msg["fn"].event_shape) if key == "value" else 0
            for dim, owner in owners.items():
                axis = dim - event_dim
                if -axis <= data.dim() and data.shape[axis] > 1 and _varies(data, axis):
                    raise ValueError(
                        f"Site {msg['name']!r} has a {key} of shape {tuple(data.shape)}, whose "
                        f"batch dim {dim} belongs to no plate and is paired with "
                        f"{_describe(owner)}. Remove an extra dim with .squeeze(-1), or declare "
                        "it with ppl.plate or .to_event()."
                    )

    def _owners_of(self, sources: int) -> list[str]:
        return [owner for owner, bit in self._bits.items() if bit & sources] if sources else []


def _describe(owner: str) -> str:
    return f"the {owner}" if owner == _PARTICLES else f"enumerated site {owner!r}"


def _size_at(value: Tensor, dim: int, msg: Message) -> int:
    axis = dim - len(getattr(msg["fn"], "event_shape", ()))
    return value.shape[axis] if -axis <= value.dim() else 1


def _varies(data: Tensor, axis: int) -> bool:
    """Whether the slices differ: ``zeros_like(draw)`` has the dim, but pairs nothing with it."""
    return not data.isclose(data.narrow(axis, 0, 1), rtol=0, atol=0, equal_nan=True).all()


def _tensors_in(holder: object) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, list | td.Distribution):
        for part in holder if isinstance(holder, list) else vars(holder).values():
            yield from _tensors_in(part)
