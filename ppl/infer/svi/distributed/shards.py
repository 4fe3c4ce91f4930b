"""Compares what the ranks' models make of their data, to catch shards that are used wrongly.

Each rank runs guide and model once, with equal parameters and equal noise, so that whatever
differs between ranks comes from their data.
"""

import math
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppl import poutine
from ppl.common.messages import listing
from ppl.compiler.run.function import Args, Kwargs
from ppl.infer.svi.checkpoint import Fitting
from ppl.ops.dependence import DependenceTracker
from ppl.params import get_param_store
from ppl.poutine.messenger import Messenger
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_subsample
from ppl.util import set_rng_seed, user_stacklevel

_MAX_PROBES = 32  # Each costs four backward passes.
AMORTISE = (
    "Amortise it: let the guide compute each row's distribution from that row's data, with a "
    "network. Or size its plate for all ranks, and pass each rank's own row numbers as subsample=."
)


class _Site(NamedTuple):
    plates: frozenset[str]
    scale: float  # Without the part that only makes up for a minibatch drawn by a plate.
    contents: tuple[float, ...] | None  # A digest of an observed site.


class _Summary(NamedTuple):
    sites: dict[str, _Site]
    batches: dict[str, tuple[int, int]]  # The rows and full size of plates that scale up a batch.


class _NameIndices(Messenger):
    """Makes each plate's indices a source for ``tracker``."""

    def __init__(self, tracker: DependenceTracker) -> None:
        self._tracker = tracker

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg) and not msg["fn"].explicit:
            self._tracker.name(msg["value"], msg["name"])


def inspect_shards(
    fit: Fitting,
    leaves: list[Tensor],
    args: Args,
    kwargs: Kwargs,
    share: Callable[[Any], list[Any]],
) -> None:
    """Refuses latents that only one rank's rows explain.

    :param share: gives every rank's value, as ``all_gather`` does.
    """
    store = get_param_store()
    known = set(store)
    with fit.preserved(), torch.enable_grad():
        set_rng_seed(0)
        guide: dict[str, Message] = {}
        observed: dict[str, Message] = {}
        own = _Summary({}, {})
        # A custom loss may call them in its own way; a real fault has been raised already.
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            guide, observed, own = _run(fit, args, kwargs)
        for name in set(store) - known:  # The loss itself has not declared these.
            del store[name]
        summaries: list[_Summary] = share(own)
        data = {name: site for name, site in own.sites.items() if _differs(name, summaries)}
        latents = {name: own.sites[name] for name in guide if name in own.sites}
        probes = {
            (name, plate): None
            for name, latent in latents.items()
            for site in data.values()
            if math.isclose(site.scale, latent.scale)
            for plate in sorted(latent.plates & site.plates)
        }
        found = {key: _own_entries(guide, *key, leaves) for key in list(probes)[:_MAX_PROBES]}
        # A latent need not be in the data's plate to have an entry for each of its rows.
        rows = [(name, plate) for name in data for plate in own.batches.keys() & data[name].plates]
        read = {key: _own_entries(observed, *key, leaves) for key in sorted(rows)[:_MAX_PROBES]}
    if local := _alike(share(found)):
        name, plate = local[0]
        raise ValueError(
            f"Latent site {name!r} is local to a shard: plate {plate!r} holds other data on "
            f"each rank, but the guide uses the same per-row parameters on all. {AMORTISE}"
        )
    for name, plate in _alike(share(read))[:1]:
        warnings.warn(
            f"Site {name!r} observes other data on each rank, but each row of plate {plate!r} has "
            "parameters of its own that are the same on all. Unless the ranks hold repeated "
            f"measurements of those rows, a latent is local to a shard. {AMORTISE}",
            stacklevel=user_stacklevel(),
        )
    _warn_if_unscaled(data, latents.values(), own.batches.keys())


def _alike(found: list[dict[tuple[str, str], Any]]) -> list[tuple[str, str]]:
    """The sites and plates for which rank 0 found entries, and another rank the same ones."""
    first, *others = found
    return [key for key, x in first.items() if x and any(other.get(key) == x for other in others)]


def _run(
    fit: Fitting, args: Args, kwargs: Kwargs
) -> tuple[dict[str, Message], dict[str, Message], _Summary]:
    """The guide's latents, the model's observations, and a summary of the model."""
    guide = poutine.trace(fit.guide).get_trace(*args, **kwargs)
    guide.compute_log_prob()
    with DependenceTracker() as tracker, _NameIndices(tracker):
        model = poutine.trace(poutine.replay(fit.model, trace=guide)).get_trace(*args, **kwargs)
        model.compute_log_prob()
    samples = {name: site for name, site in model.nodes.items() if site["type"] == "sample"}
    # A plate whose drawn indices pick no data only scales up a batch, as if it were given it.
    scores = [site["log_prob"] for site in samples.values() if not site_is_subsample(site)]
    picking = tracker.names(scores, escaped=True)
    batches = {
        name: (len(site["value"]), site["fn"].size)
        for name, site in samples.items()
        if site_is_subsample(site)
        and (site["fn"].explicit or (len(site["value"]) < site["fn"].size and name not in picking))
    }
    sites, latents, observed = {}, {}, {}
    for name, site in samples.items():
        if site_is_subsample(site) or site["infer"].get("_deterministic"):
            continue
        frames, contents = site["cond_indep_stack"], None
        drawn = math.prod(f.full_size / f.size for f in frames if f.name not in batches and f.size)
        scale = torch.as_tensor(site["scale"]).cpu().double().mean().item() / drawn
        if site["is_observed"]:
            contents = _digest(site["value"]) + _digest(site["log_prob"])
            observed[name] = site
        elif name in guide.nodes:
            latents[name] = guide.nodes[name]
        sites[name] = _Site(frozenset(frame.name for frame in frames), scale, contents)
    return latents, observed, _Summary(sites, batches)


def _digest(tensor: Tensor) -> tuple[float, float]:
    values = tensor.detach().cpu().double().nan_to_num(0, 0, 0)
    return values.numel(), _mix([values]).item()


def _mix(tensors: Iterable[Tensor]) -> Tensor:
    """A sum with unequal weights, so that order matters and a simplex is not constant."""
    flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
    return flat @ (2 + torch.arange(len(flat), device=flat.device).sin()).to(flat)


def _differs(name: str, summaries: Sequence[_Summary]) -> bool:
    digests = [s.sites[name].contents if name in s.sites else None for s in summaries]
    first, *others = [digest for digest in digests if digest is not None] or [()]
    # Unlike processors may round differently.
    pairs = (pair for other in others for pair in zip(first, other, strict=True))
    return not all(math.isclose(a, b, rel_tol=1e-6) for a, b in pairs)


def _own_entries(
    sites: dict[str, Message], name: str, plate: str, leaves: list[Tensor]
) -> tuple[int, ...] | None:
    """Identifies the parameter entries that move only a site's first row, or only its last.

    An amortised guide has none, or ones that depend on the data.
    """
    rows = _rows(sites, name, plate)
    if len(rows) < 2 or not leaves:
        return None
    found = []
    for row, rest in ((rows[0], rows[1:]), (rows[-1], rows[:-1])):
        own = _reached([row], leaves) & ~_reached(rest, leaves)
        if not own.any():
            return None
        found.append(zlib.crc32(own.numpy().data))
    return tuple(found)


def _rows(sites: dict[str, Message], name: str, plate: str) -> list[Tensor]:
    """The draws in a plate's first row, in its middle rows and in its last row."""
    steps: dict[int, list[Tensor]] = {}
    for site in sites.values():
        for frame in (frame for frame in site["cond_indep_stack"] if frame.name == plate):
            has_path = site["value"].requires_grad
            drawn = site["value"] if has_path else site["log_prob"]
            if not frame.vectorized:
                steps.setdefault(frame.counter, []).append(drawn)
            elif site["name"] == name and frame.size > 1:
                dim = frame.dim - has_path * len(site["fn"].event_shape)
                is_whole = drawn.dim() >= -dim and drawn.shape[dim] == frame.size
                return list(drawn.split([1, frame.size - 2, 1], dim)) if is_whole else []
    return [_mix(drawn) for drawn in steps.values()]


def _reached(outputs: list[Tensor], leaves: list[Tensor]) -> Tensor:
    total = _mix(outputs)
    grads: Sequence[Tensor] = [torch.zeros_like(leaf) for leaf in leaves]
    if total.requires_grad:
        grads = torch.autograd.grad(total, leaves, retain_graph=True, materialize_grads=True)
    return torch.cat([grad.to_dense().reshape(-1).cpu() != 0 for grad in grads])


def _warn_if_unscaled(
    data: dict[str, _Site], latents: Iterable[_Site], batched: Iterable[str]
) -> None:
    shared = {latent for latent in latents if latent.plates.isdisjoint(batched)}
    unscaled = [
        repr(name)
        for name, site in data.items()
        if any(
            s.plates.isdisjoint(site.plates) and math.isclose(s.scale, site.scale) for s in shared
        )
    ]
    if unscaled:
        warnings.warn(
            f"Site {listing(unscaled)} observes other data on each rank, but is not scaled up to "
            "all of them, so the posterior will be as wide as one shard's. Give its plate the rows "
            "of all ranks, as in ppl.plate('rows', total, subsample=shard).",
            stacklevel=user_stacklevel(),
        )
