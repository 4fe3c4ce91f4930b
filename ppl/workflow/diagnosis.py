"""Whether a fit's means and spreads can be trusted, and if not, why and what to do."""

import math
import textwrap
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl.compiler import jit
from ppl.infer.autoguide import AutoGuide
from ppl.infer.posterior.structure import for_each_draw
from ppl.infer.posterior.summary import entry_names
from ppl.infer.tracing.draws import Values
from ppl.ops.psis import effective_share, pareto_khat
from ppl.poutine.messenger import unwrap
from ppl.workflow import chains
from ppl.workflow.approximation import Approximation
from ppl.workflow.density import Density
from ppl.workflow.guide import WhitenedNormal
from ppl.workflow.search import are_apart
from ppl.workflow.training import network_params

_KHAT_LIMIT = 0.7
_MAX_LATENTS_FOR_KHAT = 1000
_MAX_LATENTS_FOR_CHAINS = 20_000
# The error allowed in a mean, in sds, and in an sd, as a share. Short chains see less of it
# where k-hat says that the fit misses a tail.
_TOLERANCE, _TOLERANCE_WITH_HEAVY_TAIL = 0.2, 0.17
_USE_NUTS = "Sample with ppl.infer.NUTS, or measure the error with fit.check_against_nuts()."
_HOLD_OUT = "Judge it by its predictions of held-out data, or compare with NUTS on a subset."


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """The verdict on a fit. Print it for the reason and a next step."""

    trustworthy: bool
    """Whether it converged, and the checks found its means and spreads to be near the truth."""
    khat: float
    """The Pareto shape of its importance weights: good below 0.7, and NaN if there are none."""
    reason: str
    advice: str
    notes: tuple[str, ...] = ()

    def __repr__(self) -> str:
        verdict = "Trustworthy" if self.trustworthy else "Not trustworthy"
        parts = [f"{verdict}: {self.reason}", *self.notes, f"Next: {self.advice}"]
        return "\n".join(textwrap.fill(part, 100, subsequent_indent="  ") for part in parts)


class _Finding(NamedTuple):
    is_good: bool
    reason: str
    advice: str


def diagnose(fitted: Approximation) -> Diagnosis:
    problem, schedule = fitted.problem, fitted.trainer.schedule
    notes, khat = [], math.nan
    if problem.params:
        notes.append(
            "The model's parameters are point estimates, with no uncertainty of their own."
        )
    if schedule.failures:
        notes.append(f"The loss was undefined at {schedule.failures} draws, which were skipped.")
    size, drawn = problem.structure.size("latent"), problem.structure.names("discrete")
    if not size and len(drawn) == len(problem.summed):
        finding = _Finding(True, "it converged, and approximates no posterior.", "Use the results.")
    elif (is_amortised := _is_amortised(fitted)) or (problem.batches > 1 and not fitted.density):
        why = "its guide is amortised" if is_amortised else "it sees only minibatches"
        finding = _Finding(False, f"it cannot be checked: {why}, so k-hat means little.", _HOLD_OUT)
    else:
        khat, finding = _examine(fitted, notes)
    if not schedule.converged:
        finding = _Finding(
            False,
            f"it did not converge in {sum(map(len, fitted.trainer.losses)):,} steps, as "
            f"{schedule.reason}.",
            "Go on with fit.resume(). If that does not help, look for an unknown that neither its "
            "prior nor the data pin down, or whose prior allows values that the model cannot take.",
        )
    return Diagnosis(finding.is_good, khat, finding.reason, finding.advice, tuple(notes))


def _is_amortised(fitted: Approximation) -> bool:
    """Whether a network of the guide's stands in for the parameters of each row's latents."""
    structure, guide = fitted.problem.structure, unwrap(fitted.guide)
    plates = (p for n in structure.names("latent", "discrete") for p in structure.sites[n].plates)
    if isinstance(guide, AutoGuide) or not any(
        p and structure.plates[p].holds_data for p in plates
    ):
        return False
    fitted.guide_values()  # The store learns from a run which module holds each parameter.
    program, own = getattr(guide, "__self__", guide), set(fitted.problem.params.values())
    return any(name not in own and x is not program for name, x in network_params().items())


def _examine(fitted: Approximation, notes: list[str]) -> tuple[float, _Finding]:
    density, structure = fitted.density, fitted.problem.structure
    size = structure.size("latent")
    count = min(4000, max(20_000_000 // max(size, 1), 200))
    # A site that is computed from discrete ones is as noisy as they are.
    names = structure.names("latent")
    draws = fitted.sample(
        count, names if structure.names("discrete") else structure.compact("latent")
    )
    if points := [n for n, x in draws.items() if n in names and x.numel() and (x == x[0]).all()]:
        reason = f"its guide gives {points[0]!r} one value and no spread, so k-hat means nothing."
        return math.nan, _Finding(False, reason, "Leave out guide= to get a posterior.")

    log_weights = _log_weights(fitted, density, count)
    khat, share = pareto_khat(log_weights), effective_share(log_weights)
    tolerance = _TOLERANCE if khat <= _KHAT_LIMIT or share > 0.9 else _TOLERANCE_WITH_HEAVY_TAIL
    notes.insert(0, _explain_khat(khat, share, size, len(log_weights)))
    weights_agree = share > 0.9 or (share > 0.7 and khat <= _KHAT_LIMIT)

    flat = None
    if density is not None and 0 < size <= _MAX_LATENTS_FOR_CHAINS:
        if isinstance(fitted.guide, WhitenedNormal):
            flat = fitted.guide.draw_flat(count)[0]
        elif (free := density.model.unconstrain(draws)) is not None:
            flat = density.space.flatten(free, (count,))
    if flat is None and not weights_agree:
        reason = f"its importance weights are uneven, and worth only {share:.1%} of their number."
        return khat, _Finding(False, reason, _HOLD_OUT if size > 1000 else _USE_NUTS)
    if flat is None or density is None:
        return khat, _Finding(True, "its importance weights are nearly even.", "Use the results.")
    positions = flat.cpu().double().numpy()
    positions = positions[(np.abs(positions) < 1e150).all(1)]
    if len(positions) < 0.9 * count or not positions.std(0).all():
        return khat, _Finding(False, "its draws overflow, or lie at a bound.", _USE_NUTS)
    return khat, (
        _rival_mode(fitted, density, positions, notes)
        or _compare_with_chains(fitted, density, positions, draws, tolerance)
    )


def _log_weights(fitted: Approximation, density: Density | None, count: int) -> Tensor:
    if density is not None and isinstance(fitted.guide, WhitenedNormal):
        rounds = density.affordable(0.4, 1500, 3 * count)
        flat, log_q = fitted.guide.draw_flat(rounds)
        return torch.from_numpy(density.at(flat.cpu().double().numpy())[0]) - log_q.cpu()
    problem, elbo = fitted.problem, fitted.problem.elbo()
    model, guide = problem.on_all_rows(problem.model), problem.on_all_rows(fitted.guide)
    loss = jit(lambda: elbo.differentiable_loss(model, guide, *problem.args, **problem.kwargs))
    with torch.no_grad():
        losses = [loss(), loss()]
        is_quick = loss.report.compiled and problem.structure.size() < 100_000
        losses += [loss() for _ in range(2 * count if is_quick else min(count, 1500))]
    return -torch.stack(losses).cpu()


def _explain_khat(khat: float, share: float, size: int, count: int) -> str:
    found = f"k-hat is {khat:.2f}, from {count:,} draws"
    if size >= _MAX_LATENTS_FOR_KHAT:
        return (
            f"{found}. With {size:,} latents it means little, as harmless errors add up in the "
            "importance weights."
        )
    if khat <= _KHAT_LIMIT:
        return f"{found}; below {_KHAT_LIMIT} is good."
    if share > 0.9:
        return (
            f"The importance weights of {count:,} draws are nearly equal, so k-hat is not needed."
        )
    return (
        f"{found}. Above {_KHAT_LIMIT}, the fit misses part of the joint posterior: do not rely "
        "on it for far tails, or for importance sampling."
    )


def _rival_mode(
    fitted: Approximation, density: Density, positions: np.ndarray, notes: list[str]
) -> _Finding | None:
    """Local checks cannot see a mode that the fit has missed, but the searches may have."""
    center, spread = positions.mean(0), positions.std(0)
    shapes = density.space.shapes
    owners = [name for name, shape in shapes.items() for _ in range(shape.numel())]

    def sorted_sites(position: np.ndarray) -> Tensor:
        sites = density.sites_at(position[None])
        return torch.cat([_without_order(x.flatten()) for x in sites.values()])

    for mode in fitted.modes:
        distance = np.abs(mode.loc - center) / np.maximum(spread, mode.scale)
        if mode.elbo < fitted.modes[0].elbo - 4 or distance.max() < 4:
            continue
        if not are_apart(density, center, mode.loc):
            continue
        here = torch.stack([sorted_sites(position) for position in positions[:30]])
        is_alike = (sorted_sites(mode.loc) - here.mean(0)).abs() <= 2 * here.std(0) + 1e-6
        if is_alike.all() and any(
            shapes[owners[i]].numel() > 1 for i in np.flatnonzero(distance > 2)
        ):
            note = (
                "Other modes hold the same values in another order, as when a mixture's components "
                "swap labels. The fit describes one labelling."
            )
            notes += [note] if note not in notes else []
            continue
        return _Finding(
            False,
            f"the posterior has another mode of similar or greater weight, with a different "
            f"{owners[distance.argmax()]!r}, and the fit covers only one.",
            "Rule out all modes but one with a constraint or a prior, or compare fits made with "
            "restarts= and different seeds.",
        )
    return None


def _without_order(value: Tensor) -> Tensor:
    """What a swap of components leaves as it is. It turns the one weight p of two into 1 - p."""
    return 1 - value if len(value) == 1 and 0.5 < value < 1 else value.sort().values


def _compare_with_chains(
    fitted: Approximation, density: Density, positions: np.ndarray, draws: Values, tolerance: float
) -> _Finding:
    problem, walk = fitted.problem, chains.walk(density, positions)
    if walk is None:
        return _Finding(False, "the model is undefined at many of its draws.", _USE_NUTS)
    flat, names = walk.positions.reshape(-1, density.space.size), list(draws)
    complete = partial(fitted.complete, names=names)
    moved = for_each_draw(complete, density.sites_at(flat), len(flat), fitted.work(names))
    entries = sum(values[0].numel() for values in moved.values())
    # The largest of many noisy errors is large by chance.
    allowance = max(math.sqrt(2 * math.log(2 * entries)) - 1.5, 0)
    worst, reason = 0.0, ""
    for name, values in moved.items():
        if not (values.is_floating_point() and values.numel()):
            continue
        chain_values = values.double().reshape(*walk.positions.shape[:2], -1)
        own = draws[name].double().reshape(len(draws[name]), -1)
        shift, ratio, errors = _errors(own, chain_values, allowance)
        index = int(errors.argmax())
        if errors[index] > worst:
            entry = entry_names(name, problem.structure)[index]
            worst, reason = float(errors[index]), f"the mean of {entry} is off by "
            reason += f"{shift[index]:.2f} sd"
            if abs(ratio[index] - 1) > shift[index]:
                reason = f"the fit gives {entry} {ratio[index]:.0%} of the sd that they find"
    if worst > tolerance:
        advice = f"{_USE_NUTS} If a scale governs other latents, LocScaleReparam may help."
        if not isinstance(fitted.guide, WhitenedNormal):
            advice += " Or leave out guide=: the default one can also follow skew and funnels."
        return _Finding(False, f"short Markov chains move away from it: {reason}.", advice)
    if walk.memory > 0.3:
        reason = "Markov chains from its draws hardly move, so the posterior has another shape."
        return _Finding(False, reason, _USE_NUTS)
    return _Finding(
        True,
        "it converged, and short Markov chains from its draws keep its means and spreads.",
        "Use the results, and check the model itself with fit.plot_predictive().",
    )


def _errors(own: Tensor, walked: Tensor, allowance: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each entry's shift of mean and ratio of sds, and the worse, less ``allowance`` errors."""
    mean, sd = walked.mean((0, 1)), walked.std((0, 1))
    standard = (walked - mean) / sd
    shift, ratio = (own.mean(0) - mean).abs() / sd, own.std(0) / sd
    noise = allowance / math.sqrt(walked.shape[1])  # The chains are independent.
    errors = torch.maximum(
        shift - noise * standard.mean(0).std(0),
        (ratio - 1).abs() - (noise * ratio * standard.square().mean(0).std(0) / 2).clamp(max=0.12),
    )
    is_constant = torch.maximum(sd, own.std(0)) <= 1e-6 * mean.abs()
    return shift, ratio, errors.nan_to_num(math.inf).masked_fill(is_constant, 0)
