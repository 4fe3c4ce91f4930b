"""Checks that each site's shape fits its plates, and that a model and a guide fit each other."""

import warnings
from collections.abc import Collection, Mapping
from itertools import zip_longest
from typing import NoReturn

from torch import Tensor

from ppl.distributions.util import broadcast_shape
from ppl.infer.tracing.sites import PARTICLE_PLATE, batch_shape_of, declares_shape, is_subsampled
from ppl.poutine.enum_messenger import LAYOUT
from ppl.poutine.runtime import Message
from ppl.poutine.util import site_is_factor
from ppl.util import user_stacklevel

Sites = Mapping[str, Message]


def check_site_shape(site: Message, nesting: int | None) -> None:
    """Raises unless each batch dim of a site belongs to a plate or to an enumerated site.

    This comes before scoring, where a column against a row could fill the memory.
    """
    for frame in site["cond_indep_stack"] if nesting is not None else ():
        if frame.dim is not None and -frame.dim > nesting:
            raise ValueError(
                f"At site {site['name']!r}, plate stack overflow: plate {frame.name!r} is at dim "
                f"{frame.dim}, beyond the dims kept for plates. Pass a larger max_plate_nesting, "
                "or a lower first_available_dim."
            )
    if declares_shape(site["fn"]):
        try:
            problem = _shape_problem(site, batch_shape_of(site))
        except ValueError:
            problem = (
                "its distribution, value, mask and scale do not broadcast together. In a "
                "minibatch, index the data with the plate; remove the last dim of a column with "
                ".squeeze(-1)."
            )
        if problem:
            _refuse(site, problem)
        if site["is_observed"] and site["fn"].event_shape:
            _check_not_outer_product(site)


def _check_not_outer_product(site: Message) -> None:
    """Reports n data that meet n by n densities, where a plate or an event owns both dims."""
    fn = site["fn"]
    given = (1, 1, *getattr(site["value"], "shape", ()))[-2:]
    declared = (1, *fn.batch_shape, *fn.event_shape)[-2:]
    count = max(given)
    if min(given) != 1 or count == 1 or tuple(map(max, given, declared)) != (count, count):
        return
    plates = (f for f in site["cond_indep_stack"] if f.dim == -1 and f.name != PARTICLE_PLATE)
    if len(fn.event_shape) == 1 and not any(plates):
        return
    problem = f"each of its {count} data is scored {count} times."
    if 1 in (given[1], declared[1]):
        _refuse(
            site,
            f"{problem} A column of shape ({count}, 1) has met a vector of shape ({count},): "
            "remove the extra dim with .squeeze(-1), or give both that dim.",
        )
    else:
        warnings.warn(
            f"At site {site['name']!r}, {problem} A dim belongs to a plate or to .to_event(), not "
            "to both: remove one of them. If the repetition is meant, .expand() the data.",
            stacklevel=user_stacklevel(),
        )


def refuse_stray_dim(site: Message, dim: int) -> NoReturn:
    """Raises for a batch dim of a site that neither a plate nor an enumerated site explains."""
    _refuse(site, _stray_dim(site, dim, batch_shape_of(site)))


def check_log_prob_shape(site: Message, log_prob: Tensor) -> None:
    """Completes :func:`check_site_shape` for a distribution that does not declare its shape."""
    shape = broadcast_shape(log_prob.shape, getattr(site["scale"], "shape", ()))
    if problem := _shape_problem(site, shape):
        _refuse(site, problem)


def _refuse(site: Message, problem: str) -> NoReturn:
    shapes = {
        "batch_shape": getattr(site["fn"], "batch_shape", None),
        "event_shape": getattr(site["fn"], "event_shape", None),
        **{
            key: site[key].shape
            for key in ("value", "mask", "scale")
            if isinstance(site[key], Tensor)
        },
    }
    found = ", ".join(f"{key} {tuple(shape)}" for key, shape in shapes.items() if shape is not None)
    raise ValueError(
        f"Site {site['name']!r} has an invalid log_prob shape: {problem}\nIt has {found}."
    )


def _shape_problem(site: Message, shape: tuple[int, ...]) -> str | None:
    frames = [frame for frame in site["cond_indep_stack"] if frame.dim is not None]
    if shape:
        owned = [frame.dim for frame in frames]
        owned += site["infer"][LAYOUT].visible if LAYOUT in site["infer"] else ()
        for dim, size in enumerate(shape, -len(shape)):
            if size != 1 and dim not in owned and not _is_implied_event(site, dim, shape):
                return _stray_dim(site, dim, shape)
    for frame in frames:
        size = shape[frame.dim] if -frame.dim <= len(shape) else 1
        if frame.size not in (size, -1):
            return (
                f"it has size {size} at dim {frame.dim}, where plate {frame.name!r} needs "
                f"{frame.size}. Index the data with the plate, or correct the plate's size."
            )
    return None


def _is_implied_event(site: Message, dim: int, shape: tuple[int, ...]) -> bool:
    """Whether a dim lies to the right of a plate's, and nothing is scored twice along it.

    Enumeration reads a meaning from every dim, so it has no such room.
    """
    frames = [f for f in site["cond_indep_stack"] if f.name != PARTICLE_PLATE]
    dims = [frame.dim for frame in frames if frame.dim is not None]
    if dim < min(dims, default=0) or site["infer"].get("enumerate"):
        return False
    if LAYOUT in site["infer"] and site["infer"][LAYOUT].visible:
        return False
    if not site["is_observed"] or site["infer"].get("_deterministic"):
        return True
    if site_is_factor(site):  # Its value tells nothing, but a column against a row is square.
        return all(shape[other] != shape[dim] for other in dims if -other <= len(shape))
    given = getattr(site["value"], "shape", ())
    given = (1,) * len(shape) + given[: len(given) - len(site["fn"].event_shape)]
    return given[min(dims) :] == ((1,) * len(given) + tuple(shape))[min(dims) :]


def _stray_dim(site: Message, dim: int, shape: tuple[int, ...]) -> str:
    advice = (
        f"If its entries are independent, add `with ppl.plate(name, {shape[dim]}, dim={dim})`; if "
        "they form one event, use .to_event()"
        + (", or sum the factor." if site_is_factor(site) else ".")
    )
    full = (*shape, *getattr(site["fn"], "event_shape", ()))
    if full[len(shape) + dim :][1:2] == (shape[dim],):
        advice = (
            f"A column of shape ({shape[dim]}, 1) may have met a vector of shape ({shape[dim]},): "
            f"remove the extra dim with .squeeze(-1). {advice}"
        )
    if LAYOUT in site["infer"]:
        advice += (
            " If it comes from an enumerated site, index with Vindex, and keep that site within "
            "markov's history."
        )
    return f"dim {dim} of {tuple(shape)} belongs to no plate. {advice}"


def check_model_guide_match(
    model: Sites, guide: Sites, unguided: Collection[str], nesting: int | None
) -> None:
    """Warns of sites that one side lacks, and raises if the two disagree on a site's shape."""
    if unguided:
        warnings.warn(
            f"Found vars in model but not guide: {sorted(unguided)}. They are drawn from their "
            "prior. Add them to the guide, observe them, or enumerate them with TraceEnum_ELBO.",
            stacklevel=user_stacklevel(),
        )
    extra = []
    for name, q in guide.items():
        p = model.get(name)
        if site_is_factor(q):
            if "has_rsample" not in vars(q["fn"]):
                raise ValueError(
                    f"Factor {name!r} in the guide needs has_rsample=True if it is computed from "
                    "reparameterised draws only, and has_rsample=False otherwise."
                )
        elif p is not None and not p["is_observed"]:
            _check_same_shape(name, p, q, nesting)
        elif not q["infer"].get("is_auxiliary"):
            extra.append(name)
    if extra:
        warnings.warn(
            f"Found non-auxiliary vars in guide but not model: {extra}. Check their spelling and "
            "that the model does not observe them, or mark them infer={'is_auxiliary': True}.",
            stacklevel=user_stacklevel(),
        )


def _check_same_shape(name: str, p: Message, q: Message, nesting: int | None) -> None:
    if not (hasattr(p["fn"], "event_shape") and hasattr(q["fn"], "event_shape")):
        return
    p_batch, q_batch = p["fn"].batch_shape, q["fn"].batch_shape
    p_event, q_event = p["fn"].event_shape, q["fn"].event_shape
    if p_event != q_event:
        what = "event_dims" if len(p_event) != len(q_event) else "shapes"
        raise ValueError(
            f"Model and guide {what} disagree at site {name!r}: the event shape is "
            f"{tuple(p_event)} in the model and {tuple(q_event)} in the guide. Give both the same "
            "sizes and the same .to_event()."
        )
    if p["cond_indep_stack"] != q["cond_indep_stack"]:
        _check_same_plates(name, p, q)
    if p_batch != q_batch:
        p_batch, q_batch = batch_shape_of(p), batch_shape_of(q)
        sizes = list(zip_longest(p_batch[::-1], q_batch[::-1], fillvalue=1))[:nesting]
        if any(in_model != in_guide for in_model, in_guide in sizes):
            raise ValueError(
                f"Model and guide shapes disagree at site {name!r}: the batch shape is {p_batch} "
                f"in the model and {q_batch} in the guide. Put it in the same plates in both."
            )


def _check_same_plates(name: str, p: Message, q: Message) -> None:
    """Plates may be named differently, unless that pairs an entry with another row."""
    p_frames, q_frames = (
        {frame.name: frame for frame in site["cond_indep_stack"] if frame.vectorized}
        for site in (p, q)
    )
    for plate, frame in (p_frames | q_frames).items():
        shared = plate in p_frames and plate in q_frames
        if p_frames[plate].dim != frame.dim if shared else is_subsampled(frame):
            raise ValueError(
                f"Model and guide shapes disagree at site {name!r}: plate {plate!r} must hold it "
                "in both, at the same dim, or its entries are paired with the wrong rows."
            )
