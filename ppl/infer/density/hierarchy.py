"""Finds the hierarchical sites of a model, and measures how their children pull on them."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ppl.distributions.validation import is_out_of_bounds
from ppl.infer.density.centring import Outline, Pull, outline
from ppl.infer.density.log_density import ModelDensity, Params
from ppl.infer.density.search import Mode
from ppl.infer.density.surface import Surface, normals
from ppl.infer.tracing.sites import split_mask
from ppl.ops.dependence import HIDDEN, DependenceTracker

# A longer line of descent is a time series, which a sparse factor serves better.
_MAX_GENERATIONS = 4
_MAX_PROBED_ALONE = 4  # More sites of one generation are probed together.
_MAX_FULL_CURVATURE = 6  # A longer event gets a diagonal one.
_NEGLIGIBLE = 0.003  # In the prior's sds.


def _parents(
    density: ModelDensity, params: Params, of_scale: bool = False
) -> dict[str, frozenset[str]]:
    """The sites that could be standardised, and the latents on which each one's prior depends."""
    with torch.no_grad(), DependenceTracker() as tracker:
        for name, value in params.items():
            tracker.name(value, name)
        nodes, parents = density.trace(params).nodes, {}
        for name in density.latents:
            prior = outline(nodes[name]["fn"])
            if prior is not None and split_mask(nodes[name])[1] is True and params[name].numel():
                parents[name] = tracker.names([prior.scale] if of_scale else prior[:2])
    # A prior that depends on a discrete site differs for each of that site's values.
    return {name: found for name, found in parents.items() if found and HIDDEN not in found}


def funnels(surface: Surface) -> dict[str, frozenset[str]]:
    """The centred sites whose spread depends on other latents, with those latents."""
    density = surface.function
    if not isinstance(density, ModelDensity) or density.pulls:
        return {}
    return _parents(density, surface.space.unflatten(torch.from_numpy(surface.origin)), True)


def find_pulls(surface: Surface, mode: Mode) -> dict[str, Pull]:
    """The pull on each site that gains by it, given a mean-field fit in the model's coordinates.

    Children go first, so that a parent feels only what the data tell it through them.
    """
    density, space = surface.function, surface.space
    assert isinstance(density, ModelDensity) and not density.pulls
    loc, scale = (space.unflatten(torch.from_numpy(x)) for x in (mode.loc, mode.scale))
    count = int(min(max(0.05 / surface.eager_seconds, 1), 4))
    half = torch.from_numpy(normals(count, space.size) * mode.scale)
    draws = [space.unflatten(torch.from_numpy(mode.loc) + x) for x in (*half, *-half)]
    pulls: dict[str, Pull] = {}
    try:
        parents = _parents(density, loc)
        priors = _curved(density, parents, [loc, draws[0], draws[count]])
        for generation in _generations({name: parents[name] for name in priors}):
            is_few = len(generation) <= _MAX_PROBED_ALONE
            for names in [[name] for name in generation] if is_few else [generation]:
                centres = [draw | {name: loc[name] for name in names} for draw in draws]
                steps = {name: scale[name] for name in names}
                pulls |= _measure(density.with_pulls(pulls), centres, steps, priors)
                surface.tick(0)
    except (ValueError, RuntimeError) as error:
        if not is_out_of_bounds(error):
            raise
    return pulls


def _curved(
    density: ModelDensity, names: Collection[str], points: list[Params]
) -> dict[str, Outline]:
    """The priors whose scale moves or whose location bends, between a point and two either side.

    Standardising the others would be a linear map, which guides and metrics learn anyway.
    """
    with torch.no_grad():
        traces = [density.trace(point).nodes for point in points] if names else []
    found = {}
    for name in names:
        middle, left, right = (outline(nodes[name]["fn"]) for nodes in traces)
        assert middle and left and right
        unit = middle.scale.norm(dim=-1) if middle.is_joint else middle.scale
        bend = (left.loc + right.loc - 2 * middle.loc).abs() / unit
        stretch = (left.scale - middle.scale).abs().max() / unit.min()
        if bend.max() > _NEGLIGIBLE or stretch > 0:
            found[name] = middle
    return found


def _generations(parents: Mapping[str, frozenset[str]]) -> list[list[str]]:
    """The sites by their longest line of descendants, from the childless up."""
    heights = dict.fromkeys(parents, 0)
    for name in reversed(list(parents)):
        for parent in parents[name] & heights.keys():
            heights[parent] = max(heights[parent], heights[name] + 1)
    levels = ([n for n in parents if heights[n] == level] for level in range(_MAX_GENERATIONS))
    return [names for names in levels if names]


def _measure(
    density: ModelDensity, centres: Sequence[Params], steps: Params, priors: Mapping[str, Outline]
) -> dict[str, Pull]:
    """Averages differences of the children's gradient, one step either side of each centre.

    Random signs make the pull of one entry on another cancel. The entries of a short joint
    event take turns instead, which gives the whole matrix.
    """
    turns = {
        name: step.shape[-1]
        for name, step in steps.items()
        if priors[name].is_joint and step.shape[-1] <= _MAX_FULL_CURVATURE
    }
    rounds = max(turns.values(), default=1)
    slopes: dict[str, list[Tensor]] = {name: [] for name in steps}
    columns: dict[str, list[Tensor]] = {name: [] for name in steps}
    for centre in map(density.standardise, centres):
        for turn in range(rounds):
            moves = {name: step * torch.randn_like(step).sign() for name, step in steps.items()}
            units = {
                n: moves[n][..., turn % turns[n], None] if n in turns else moves[n] for n in steps
            }
            for name, size in turns.items():
                moves[name] = moves[name] * (torch.arange(size).to(units[name]) == turn % size)
            up, down = (
                density.children_slopes(
                    centre | {n: centre[n] + sign * moves[n] for n in steps}, steps
                )
                for sign in (1, -1)
            )
            for name in steps:
                slopes[name].append((up[name] + down[name]) / 2)
                if turn < turns.get(name, rounds):
                    columns[name].append((down[name] - up[name]) / (2 * units[name]))
    pulls = {}
    for name in steps:
        slope, loc = torch.stack(slopes[name]).mean(0), centres[0][name]
        q = torch.stack(columns[name]).unflatten(0, (-1, turns.get(name, 1))).mean(0).movedim(0, -1)
        if not (q.isfinite().all() and slope.isfinite().all()):
            continue
        # Where the children do not curve downwards, their slope would push without bound.
        if name in turns:
            values, axes = torch.linalg.eigh((q + q.mT) / 2)
            q = (axes * values.clamp(min=0).unsqueeze(-2)) @ axes.mT
            held = axes * (values > 0).unsqueeze(-2)
            pulls[name] = Pull(q, (q @ loc[..., None] + held @ held.mT @ slope[..., None])[..., 0])
        else:
            q = q[..., 0].clamp(min=0)
            slope = q * loc + slope * (q > 0)
            pulls[name] = Pull(q.diag_embed() if priors[name].is_joint else q, slope)
    return pulls
