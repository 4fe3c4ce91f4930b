"""Whether a fit's means and spreads can be trusted, and if not, why and what to do."""

import math
import textwrap
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppl.common.messages import listing
from ppl.compiler import jit
from ppl.distributions.validation import is_out_of_bounds
from ppl.infer.autoguide import AutoGuide
from ppl.infer.density.hierarchy import funnels
from ppl.infer.density.modes import differing_site, missed_modes
from ppl.infer.density.surface import Array
from ppl.infer.mcmc.checks import rounding_problems
from ppl.infer.posterior.summary import entry_names
from ppl.infer.tracing.draws import Values
from ppl.ops.psis import effective_share, pareto_khat
from ppl.poutine.messenger import unwrap
from ppl.workflow import chains
from ppl.workflow.approximation import Approximation
from ppl.workflow.density import Density
from ppl.workflow.guide import WhitenedNormal
from ppl.workflow.sampling import MAX_DIVERGENT, Run
from ppl.workflow.training import UNDEFINED, network_params

_KHAT_LIMIT = 0.7
_MAX_LATENTS_FOR_KHAT = 1000
_MAX_LATENTS_FOR_CHAINS = 20_000
# The error allowed in a mean, in sds, and in an sd, as a share. Short chains see less of it
# where k-hat says that the fit misses a tail.
_TOLERANCE, _TOLERANCE_WITH_HEAVY_TAIL = 0.2, 0.15
_SECOND_EFFORT = 4
_WILD_KURTOSIS = 15
_USE_NUTS = 'Call ppl.fit with method="nuts", or measure the error with fit.check_against_nuts().'
_HOLD_OUT = "Judge it by its predictions of held-out data, or compare with NUTS on a subset."
_USE_IT = "Use the results, and check the model itself with fit.plot_predictive()."
_RESCALE = "Centre and scale the covariates, and use float64."
_POINTS = "The model's parameters are point estimates, with no uncertainty of their own."
_RELABELLED = (
    "Other modes hold the same values in another order, as when a mixture's components swap "
    "labels. The fit describes one labelling."
)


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
    nuts_helps: bool = True
    step_size: float | None = None  # That of the short chains.


class Verdict(NamedTuple):
    diagnosis: Diagnosis
    calls_for_nuts: bool
    step_size: float | None = None


def can_sample(fitted: Approximation) -> bool:
    return isinstance(fitted.guide, WhitenedNormal) and fitted.density is not None


def _points(fitted: Approximation, draws: Values) -> list[str]:
    """The latents most of whose draws coincide. A simplex of one entry has no choice."""
    latents = fitted.problem.structure.names("latent")
    rows = {n: x.reshape(len(x), -1) for n, x in draws.items() if n in latents and x.numel()}
    same = [n for n, x in rows.items() if 2 * (x[1:] == x[:-1]).all(1).sum() > len(x)]
    return [n for n in same if fitted.density is None or fitted.density.space.shapes[n].numel()]


def breakdown(fitted: Approximation) -> Diagnosis | None:
    """The verdict on a default guide whose draws overflow, coincide or leave the model's domain."""
    names = fitted.problem.structure.names("latent")
    try:
        draws = fitted.sample(20, names)
        broken = [name for name, x in draws.items() if not x.isfinite().all()]
        reason = f"its draws of {listing(map(repr, broken))} are not finite." if broken else ""
        if not reason and (points := _points(fitted, draws)):
            reason = f"its draws of {listing(map(repr, points))} have collapsed to one value."
    except (ValueError, RuntimeError) as error:
        if not is_out_of_bounds(error):
            raise
        reason = f"the model rejects its draws. {str(error).splitlines()[0]}"
    if not reason and fitted.trainer.schedule.reason == UNDEFINED:
        reason = f"{UNDEFINED}."
    advice = (
        f"{_RESCALE} Look for a prior that is improper, or that allows values that the model "
        "cannot take."
    )
    return Diagnosis(False, math.nan, reason, advice) if reason else None


def diagnose(fitted: Approximation) -> Verdict:
    problem, schedule = fitted.problem, fitted.trainer.schedule
    notes, khat = [_POINTS] * bool(problem.params), math.nan
    if isinstance(fitted.guide, WhitenedNormal) and (broken := breakdown(fitted)):
        return Verdict(broken, False)
    if schedule.failures:
        notes.append(f"The loss was undefined at {schedule.failures} draws, which were skipped.")
    size, drawn = problem.structure.size("latent"), problem.structure.names("discrete")
    if not size and len(drawn) == len(problem.summed):
        finding = _Finding(True, "it converged, and approximates no posterior.", "Use the results.")
    elif (is_amortised := _is_amortised(fitted)) or (problem.batches > 1 and not fitted.density):
        why = "its guide is amortised" if is_amortised else "it sees only minibatches"
        finding = _Finding(False, f"it cannot be checked: {why}, so k-hat means little.", _HOLD_OUT)
    else:
        try:
            khat, finding = _examine(fitted, notes)
        except (ValueError, RuntimeError) as error:
            if not is_out_of_bounds(error):
                raise
            reason = f"the model rejects some of its draws. {str(error).splitlines()[0]}"
            finding = _Finding(False, reason, _USE_NUTS)
    if not schedule.converged:
        steps = sum(map(len, fitted.trainer.losses))
        reason = f"it did not converge in {steps:,} steps, as {schedule.reason}."
        if not finding.is_good and fitted.trainer.gave_up:
            reason = f"it did not converge in {steps:,} steps, and {finding.reason}"
        finding = _Finding(False, reason, _how_to_converge(fitted), True, finding.step_size)
    diagnosis = Diagnosis(finding.is_good, khat, finding.reason, finding.advice, tuple(notes))
    is_ours = isinstance(fitted.guide, WhitenedNormal) and fitted.density is not None
    return Verdict(
        diagnosis, is_ours and finding.nuts_helps and not finding.is_good, finding.step_size
    )


def _how_to_converge(fitted: Approximation) -> str:
    """More steps help a fit that was cut short, but not one that has had many already."""
    guide, trainer = fitted.guide, fitted.trainer
    if trainer.schedule.reason == UNDEFINED:
        return "Look for a prior or a guide that allows values that the model cannot take."
    if not trainer.gave_up or not isinstance(guide, WhitenedNormal):
        return "Go on with fit.resume()." + " Or leave out optim=." * (not trainer.tunes)
    draws = fitted.sample(50, fitted.problem.structure.names("latent"))
    sizes = {n: float(x.abs().median(0).values.max()) for n, x in draws.items() if x.numel()}
    name = max(sizes, key=sizes.__getitem__)
    if sizes[name] > 1e8:
        return f"Site {name!r} has run off to {sizes[name]:.0e}. Give it a proper prior."
    return _USE_NUTS if fitted.density else _HOLD_OUT


def over_budget(diagnosis: Diagnosis, seconds: float, budget: float) -> Diagnosis:
    needed, enough = float(f"{seconds:.2g}"), float(f"{2 * max(seconds, budget, 1):.1g}")
    advice = (
        f"NUTS would take about {needed:,g} s, and the budget is {budget:,g} s. To run it, call "
        f'ppl.fit with nuts_budget={enough:.0f} or method="nuts".'
    )
    return replace(diagnosis, advice=advice)


def diagnose_chains(fitted: Approximation, run: Run, earlier: Diagnosis | None) -> Diagnosis:
    """The verdict on draws from NUTS. ``earlier`` is that on the fit from which it started."""
    assert fitted.density is not None
    notes, mixture = [_POINTS] * bool(fitted.problem.params), fitted.mixture
    if earlier is not None:
        notes.insert(0, f"The variational fit was not kept, as {earlier.reason}")
    if mixture is not None and run.is_weighed:
        notes.append(_describe_modes(mixture.weights))
    if 0 < run.divergent <= MAX_DIVERGENT:
        notes.append(f"{run.divergent:.2%} of the transitions diverged, too few to matter much.")
    finding = _missed_mode(fitted, fitted.density, run.positions, notes)
    rounding = " ".join(rounding_problems(run.samples, run.stats["lp"]))
    if finding is None and run.divergent > MAX_DIVERGENT:
        reason = f"{run.divergent:.1%} of the transitions of NUTS diverged{_where_divergent(run)}."
        advice = (
            "The posterior has a narrow or cut-off region there. Keep the site away from it with "
            "a prior, or declare a hard bound as the site's support."
        )
        finding = _Finding(False, reason, rounding or advice)
    elif finding is None and run.problems:
        advice = (
            "fit.resume() runs chains twice as long. If that does not help, look for several "
            "modes, or for something that neither the priors nor the data pin down."
        )
        finding = _Finding(
            False, " ".join(["NUTS has not mixed.", *run.problems]), rounding or advice
        )
    elif finding is None and mixture is not None and run.is_weighed and not mixture.is_precise:
        reason = "the chains stay in separate modes, whose weights are known only roughly."
        finding = _Finding(
            False, reason, "Rule out all modes but one with a constraint or a prior."
        )
    elif finding is None:
        reason = (
            f"the chains of NUTS agree, and are worth at least {run.ess:,.0f} independent draws."
        )
        finding = _Finding(True, reason, _USE_IT)
    khat = math.nan if earlier is None else earlier.khat
    return Diagnosis(finding.is_good, khat, finding.reason, finding.advice, tuple(notes))


def _where_divergent(run: Run) -> str:
    """Names the site whose ranks most tell the divergent draws from the others."""
    diverging, best = run.stats["diverging"].flatten(), (0.15, "")
    for name, draws in run.samples.items() if diverging.sum() >= 3 else ():
        if 0 < draws[0, 0].numel() <= 100:
            ranks = draws.reshape(len(diverging), -1).argsort(0).argsort(0) / len(diverging)
            shifts = ranks[diverging].mean(0) - 0.5
            shift = float(shifts[shifts.abs().argmax()])
            side = "large" if shift > 0 else "small"
            best = max(best, (abs(shift), f", mostly where {name!r} is {side}"))
    return best[1]


def _describe_modes(weights: list[float]) -> str:
    shares = ", ".join(f"{weight:.2f}" for weight in sorted(weights, reverse=True))
    return f"The posterior has {len(weights)} separate modes, with weights {shares}."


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
    reported = names if structure.names("discrete") else structure.compact("latent")
    if isinstance(fitted.guide, WhitenedNormal) and density and size <= _MAX_LATENTS_FOR_CHAINS:
        clouds = fitted.clouds(count)
        draws = fitted.sites_at(clouds[0], reported)
    else:
        clouds, draws = [], fitted.sample(count, reported)
    if points := _points(fitted, draws):
        reason = f"its guide gives {points[0]!r} one value and no spread, so k-hat means nothing."
        advice = (
            _RESCALE if fitted.choices.guide is None else "Leave out guide= to get a posterior."
        )
        return math.nan, _Finding(False, reason, advice)

    log_weights = _log_weights(fitted, density, count)
    khat, share = pareto_khat(log_weights), effective_share(log_weights)
    tolerance = _TOLERANCE if khat <= _KHAT_LIMIT or share > 0.9 else _TOLERANCE_WITH_HEAVY_TAIL
    notes.insert(0, _explain_khat(khat, share, size, len(log_weights)))
    weights_agree = share > 0.9 or (share > 0.7 and khat <= _KHAT_LIMIT)

    can_walk = density is not None and 0 < size <= _MAX_LATENTS_FOR_CHAINS
    if density and can_walk and not clouds and (free := density.model.unconstrain(draws)):
        clouds = [density.space.flatten(free, (count,)).numpy()]
    if not clouds and not weights_agree:
        reason = f"its importance weights are uneven, and worth only {share:.1%} of their number."
        return khat, _Finding(
            False, reason, _HOLD_OUT if size > 1000 or not density else _better(fitted)
        )
    if not clouds or density is None:
        return khat, _Finding(True, "its importance weights are nearly even.", "Use the results.")
    finite = [cloud[(np.abs(cloud) < 1e150).all(1)] for cloud in clouds]
    if any(len(cloud) < 0.9 * count or not cloud.std(0).all() for cloud in finite):
        return khat, _Finding(False, "its draws overflow, or lie at a bound.", _better(fitted))
    if mixture := fitted.mixture:
        notes.append(_describe_modes(mixture.weights))
    missed = _missed_mode(fitted, density, np.concatenate([x[:1000] for x in finite]), notes)
    for number, cloud in enumerate(finite):
        own = fitted.sites_at(cloud, reported) if number else draws
        finding = _compare_with_chains(fitted, density, cloud, own, tolerance)
        if not finding.is_good:  # Where the fit is too narrow, chains may reach the other modes.
            return khat, missed._replace(
                nuts_helps=True, step_size=finding.step_size
            ) if missed else finding
    if mixture and not (mixture.is_precise and mixture.converged):
        finding = _Finding(False, "the weights of its modes are known only roughly.", _USE_NUTS)
    return khat, missed or finding


def _better(fitted: Approximation, site: str | None = None) -> str:
    """What would mend a guide of the wrong shape, which shows most at ``site``."""
    density = fitted.density
    if fitted.choices.guide is None or density is None:
        return (
            _USE_NUTS
            if fitted.choices == (None, None, None)
            else f"Leave out optim= and loss=. {_USE_NUTS}"
        )
    advice = "Leave out guide=: ppl.fit's own follows correlations and skew, or goes on to NUTS."
    for child, scales in funnels(density).items():
        if site == child or site in scales:
            return (
                f"The spread of {child!r} depends on {listing(map(repr, sorted(scales)))}, which "
                f"makes a funnel. Leave out guide=, and ppl.fit will recentre {child!r}."
            )
    return advice


def _log_weights(fitted: Approximation, density: Density | None, count: int) -> Tensor:
    if density is not None and isinstance(fitted.guide, WhitenedNormal):
        weights = []
        for part in density.batches(density.affordable(0.4, 1500, 3 * count)):
            flat, log_q = fitted.guide.draw_flat(len(part))
            values = density.at(flat.cpu().double().numpy())[0]
            weights.append(torch.from_numpy(values) - log_q.cpu())
        return torch.cat(weights)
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


def _missed_mode(
    fitted: Approximation, density: Density, positions: Array, notes: list[str]
) -> _Finding | None:
    """Local checks cannot see a mode that the draws have missed, but the searches may have."""
    positions = density.to_base(positions[:: 1 + positions.size // 2_000_000])
    missed, is_relabelled = missed_modes(density.base, fitted.modes, positions)
    notes += [_RELABELLED] * is_relabelled
    if not missed:
        return None
    site = differing_site(density.base, missed[0], positions.mean(0))
    advice = "Rule out all modes but one with a constraint or a prior."
    if fitted.choices.guide is not None:
        advice += " Or leave out guide=, as ppl.fit's own can weigh several."
    reason = (
        f"the posterior has another mode of similar or greater weight, with a different {site!r}, "
        "which the fit does not cover."
    )
    return _Finding(False, reason, advice, nuts_helps=False)


class _Gap(NamedTuple):
    """The largest difference between a fit and its chains, less much or some of their noise."""

    least: float
    likely: float
    site: str
    reason: str


def _compare_with_chains(
    fitted: Approximation, density: Density, positions: Array, draws: Values, tolerance: float
) -> _Finding:
    """Chains whose noise leaves the answer open are followed by more of them."""
    for effort in (1, _SECOND_EFFORT):
        walk = chains.walk(density, positions, effort)
        if walk is None:
            return _Finding(False, "the model is undefined at many of its draws.", _better(fitted))
        gap = _largest_gap(fitted, walk, draws)
        if gap.least > tolerance or gap.likely < tolerance:
            break
    assert walk is not None
    if gap.likely > tolerance:
        reason = f"short Markov chains move away from it: {gap.reason}."
        return _Finding(False, reason, _better(fitted, gap.site), True, walk.step_size)
    if walk.memory > 0.3:
        reason = "Markov chains from its draws hardly move, so the posterior has another shape."
        return _Finding(False, reason, _better(fitted), True, walk.step_size)
    reason = "it converged, and short Markov chains from its draws keep its means and spreads."
    return _Finding(True, reason, _USE_IT, True, walk.step_size)


def _largest_gap(fitted: Approximation, walk: chains.Walk, draws: Values) -> _Gap:
    steps, count, size = walk.positions.shape
    kept = walk.positions[:: 1 + steps * count * size // 10_000_000]
    moved = fitted.sites_at(kept.reshape(-1, size), list(draws))
    entries = sum(values[0].numel() for values in moved.values())
    chance = math.sqrt(2 * math.log(2 * entries))  # The largest of so many errors, in their sds.
    gap = _Gap(0.0, 0.0, "", "")
    for name, values in moved.items():
        if not (values.is_floating_point() and values.numel()):
            continue
        chain_values = values.cpu().double().reshape(*kept.shape[:2], -1)
        own = draws[name].cpu().double().reshape(len(draws[name]), -1)
        shift, ratio, (least, likely) = _errors(
            own, chain_values, (chance + 1, max(chance - 1.5, 0))
        )
        index, gap = int(likely.argmax()), gap._replace(least=max(gap.least, float(least.max())))
        if likely[index] > gap.likely:
            entry = entry_names(name, fitted.problem.structure)[index]
            reason = f"the mean of {entry} is off by {shift[index]:.2f} sd"
            if abs(ratio[index] - 1) > shift[index]:
                reason = f"the fit gives {entry} {ratio[index]:.0%} of the sd that they find"
            gap = gap._replace(likely=float(likely[index]), site=name, reason=reason)
    return gap


def _errors(
    own: Tensor, walked: Tensor, allowances: tuple[float, ...]
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Each entry's shift of mean and ratio of sds, and the worse, less so many standard errors."""
    # So few draws cannot pin the sd of an entry with long tails, even if they are exact.
    centred = own - own.mean(0)
    is_wild = centred.square().square().mean(0) > _WILD_KURTOSIS * centred.square().mean(0) ** 2
    if is_wild.any():
        ends = own.new_tensor([-math.inf, math.inf])[:, None].repeat(1, own.shape[1])
        ends[:, is_wild] = own[:, is_wild].sort(0).values[[len(own) // 100, -1 - len(own) // 100]]
        own, walked = own.clamp(*ends), walked.clamp(*ends)
    mean, sd, own_sd = walked.mean((0, 1)), walked.std((0, 1)), own.std(0)
    standard = (walked - mean) / sd
    shift, ratio = (own.mean(0) - mean).abs() / sd, own_sd / sd
    root = math.sqrt(walked.shape[1])  # The chains are independent.
    shift_noise = standard.mean(0).std(0) / root
    ratio_noise = ratio * standard.square().mean(0).std(0) / (2 * root)
    is_constant = torch.maximum(sd, own_sd) <= 1e-6 * mean.abs()
    errors = (
        (shift - x * shift_noise).maximum(
            (ratio - 1).abs() - (x * ratio_noise).clamp(max=0.12 * max(x / 2, 1))
        )
        for x in allowances
    )
    return shift, ratio, [x.nan_to_num(math.inf).masked_fill(is_constant, 0) for x in errors]
