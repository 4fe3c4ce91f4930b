"""Masks, data, minibatches and failures mean the same under every objective, eager and compiled."""

import itertools
import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import infer, poutine
from ppl.infer import autoguide

NAN = math.nan
RATE, STEPS = 0.01, 3
ESTIMATORS = ["Trace_ELBO", "TraceMeanField_ELBO", "TraceEnum_ELBO", "TraceGraph_ELBO", "RenyiELBO"]
PARTICLES = {
    "one": {"num_particles": 1},
    "looped": {"num_particles": 2},
    "vectorized": {"num_particles": 4, "vectorize_particles": True},
}
OBJECTIVES = list(itertools.product(ESTIMATORS, PARTICLES))


def over_all_ways(programs):
    """Runs each program under every objective eagerly, and compiled under one of them in turn."""
    turns = itertools.cycle(OBJECTIVES[::4] + OBJECTIVES[2::4] + OBJECTIVES[1::4])
    modes = itertools.cycle(["jit", "run"])
    ways = [(name, *objective, "eager") for name in programs for objective in OBJECTIVES]
    ways += [(name, *next(turns), next(modes)) for name in programs]
    return pytest.mark.parametrize(("name", "estimator", "particles", "mode"), ways)


def make_svi(model, guide, estimator, particles, mode, optimizer=ppl.optim.SGD):
    elbo = getattr(infer, f"Jit{estimator}" if mode == "jit" else estimator)
    options = PARTICLES[particles] | {"strict_enumeration_warning": False}
    return infer.SVI(model, guide, optimizer(lr=RATE), elbo(**options))


def take_steps(svi, mode, steps=STEPS):
    if mode == "run":
        return svi.run(steps, compile=True, progress_bar=False).losses.tolist()
    return [svi.step() for _ in range(steps)]


def with_level(likelihood):
    return lambda: likelihood(ppl.sample("level", dist.Normal(0.0, 1.0)))


def point_guide():
    ppl.sample("level", dist.Delta(ppl.param("loc", torch.tensor(0.5))))


def rows(fn, data, mask=True, scale=1.0, **options):
    with ppl.plate("rows", 4), poutine.mask(mask=mask), poutine.scale(scale=scale):
        ppl.sample("y", fn, obs=data, **options)


def normal(level):
    return dist.Normal(level, 1.0)


GAPPY = torch.tensor([1.0, NAN, 2.0, NAN])
PADDED = torch.tensor([1.0, -7.5, 2.0, math.inf])
KEEP = torch.tensor([True, False, True, False])
FIRST, SECOND = torch.tensor([True, False, True, True]), torch.tensor([True, True, True, False])
ONE_TWO = [1.0, 2.0]


def nested_masks(level):
    with poutine.mask(mask=FIRST):
        rows(normal(level), GAPPY, SECOND)


def sequential(level):
    for i in ppl.plate("rows", 4):
        with poutine.mask(mask=KEEP[i]):
            ppl.sample(f"y_{i}", normal(level), obs=GAPPY[i])


def grid(level):
    with ppl.plate("columns", 2), ppl.plate("rows", 2), poutine.mask(mask=KEEP[:2]):
        ppl.sample("y", normal(level), obs=GAPPY.view(2, 2))


def event(level, mask=KEEP, **options):
    fn = normal(level[..., None] + torch.zeros(4)).mask(mask).to_event(1)
    ppl.sample("y", fn, obs=GAPPY, **options)


def minibatch(level):
    plate = ppl.plate("rows", 4, subsample=torch.tensor([2, 1, 0]))
    with plate as batch, poutine.mask(mask=KEEP[batch]), poutine.scale(scale=0.75):
        ppl.sample("y", normal(level), obs=ppl.subsample(GAPPY, 0))


def masked_factor(level):
    with ppl.plate("rows", 4), poutine.mask(mask=KEEP):
        ppl.factor(
            "y", normal(level).log_prob(PADDED.clamp(max=0) + PADDED.clamp(0, 2)) + GAPPY * 0
        )


def conditioned(level):
    with poutine.condition(data={"y": GAPPY.numpy()}):
        rows(normal(level), None, missing="skip")


def switched_off(level):
    with poutine.mask(mask=False):
        ppl.sample("unseen", normal(level), obs=torch.tensor(NAN))
    rows(normal(level), GAPPY, KEEP)


def normal_rows(loc):
    return stats.norm.logpdf(ONE_TWO, loc)


def poisson_rows(loc):
    return stats.poisson.logpmf(ONE_TWO, np.exp(loc))


def coin_rows(loc):
    return stats.bernoulli.logpmf([1, 0], 1 / (1 + np.exp(-loc)))


def die(level):
    return dist.Categorical(logits=level[..., None] * torch.arange(3.0))


def die_rows(loc):
    return loc * np.array(ONE_TWO) - np.log(np.exp(loc * np.arange(3)).sum())


NULLABLE = pd.Series([True, None, False, None], dtype="boolean")
LABELS = pd.Series(["b", None, "c", None], dtype=pd.CategoricalDtype(["a", "b", "c"]))
GAPS = {
    "handler": (lambda z: rows(normal(z), GAPPY, KEEP), normal_rows),
    "method": (lambda z: rows(normal(z).mask(KEEP), GAPPY), normal_rows),
    "both": (lambda z: rows(normal(z).mask(FIRST), GAPPY, SECOND), normal_rows),
    "nested": (nested_masks, normal_rows),
    "sequential": (sequential, normal_rows),
    "grid": (grid, normal_rows),
    "event": (event, normal_rows),
    "skip in event": (lambda z: event(z, True, missing="skip"), normal_rows),
    "minibatch": (minibatch, normal_rows),
    "factor": (masked_factor, normal_rows),
    "conditioned": (conditioned, normal_rows),
    "switched off": (switched_off, normal_rows),
    "float64": (lambda z: rows(normal(z), GAPPY.double(), missing="skip"), normal_rows),
    "weights": (lambda z: rows(normal(z), GAPPY, KEEP, [1.0, 9.0, 1.0, 9.0]), normal_rows),
    "counts": (lambda z: rows(dist.Poisson(z.exp()), PADDED, KEEP.numpy()), poisson_rows),
    "positive": (
        lambda z: rows(dist.LogNormal(z, 1.0), PADDED, KEEP),
        lambda loc: stats.lognorm.logpdf(ONE_TWO, 1.0, scale=np.exp(loc)),
    ),
    "categories": (lambda z: rows(die(z), torch.tensor([1, -1, 2, 99]), KEEP), die_rows),
    "labels": (lambda z: rows(die(z), LABELS, missing="skip"), die_rows),
    "nullable": (lambda z: rows(dist.Bernoulli(logits=z), NULLABLE, missing="skip"), coin_rows),
    "integers": (lambda z: rows(dist.Bernoulli(logits=z), [1, 5, 0, -1], KEEP), coin_rows),
}


@over_all_ways(GAPS)
def test_gaps_take_no_part(name, estimator, particles, mode):
    likelihood, log_likelihood = GAPS[name]

    def loss(loc):
        return -stats.norm.logpdf(loc) - log_likelihood(loc).sum()

    loc, losses = 0.5, []
    for _ in range(STEPS):
        losses.append(loss(loc))
        loc -= RATE * (loss(loc + 1e-5) - loss(loc - 1e-5)) / 2e-5
    for validate in (True, False):
        ppl.clear_param_store()
        ppl.enable_validation(validate)
        svi = make_svi(with_level(likelihood), point_guide, estimator, particles, mode)
        assert take_steps(svi, mode) == pytest.approx(losses, abs=1e-4)
        assert ppl.param("loc").item() == pytest.approx(loc, abs=1e-5)


CLEAN = torch.arange(4.0)


def in_minibatch(level):
    with ppl.plate("rows", 4, subsample_size=2):
        ppl.sample("y", normal(level), obs=CLEAN)


def column_factor(level):
    with ppl.plate("rows", 4):
        ppl.factor("y", -(level + CLEAN - CLEAN[:, None]).square())


MISSHAPEN = {
    "column of data": lambda z: rows(normal(z), CLEAN[:, None]),
    "data frame": lambda z: rows(normal(z), pd.DataFrame({"y": CLEAN.numpy()})),
    "column of means": lambda z: rows(normal(CLEAN[:, None]), CLEAN),
    "column as mask": lambda z: rows(normal(z), CLEAN, KEEP[:, None]),
    "column as mask method": lambda z: rows(normal(z).mask(KEEP[:, None]), CLEAN),
    "column of weights": lambda z: rows(normal(z), CLEAN, scale=1 + CLEAN[:, None]),
    "column with gaps": lambda z: rows(normal(z), GAPPY[:, None], missing="skip"),
    "column of a factor": column_factor,
    "no plate": lambda z: ppl.sample("y", normal(z), obs=CLEAN),
    "short data": lambda z: rows(normal(z), CLEAN[:3]),
    "all data in a minibatch": in_minibatch,
    "NaN": lambda z: rows(normal(z), GAPPY, FIRST),
    "outside the support": lambda z: rows(dist.Poisson(z.exp()), PADDED, SECOND),
}


@over_all_ways(MISSHAPEN)
def test_data_that_do_not_fit_are_refused_by_site(name, estimator, particles, mode):
    svi = make_svi(with_level(MISSHAPEN[name]), point_guide, estimator, particles, mode)
    with pytest.raises(ValueError, match="'y'"):
        take_steps(svi, mode)
    assert ppl.param("loc") == 0.5 and ppl.param("loc").unconstrained().grad is None
    assert svi.step_count == 0


FAILURES = {
    "NaN gradient": lambda z: ppl.factor("y", (z * 0).sqrt()),
    "infinite gradient": lambda z: ppl.factor("y", (z - 0.5).sqrt()),
    "NaN loss": lambda z: ppl.factor("y", z + NAN),
    "impossible": lambda z: ppl.factor("y", z - math.inf),
    "certain": lambda z: ppl.factor("y", z + math.inf),
    "overflow": lambda z: rows(normal(z), 1e30 * CLEAN),
}


@over_all_ways(FAILURES)
def test_non_finite_step_is_named_and_reaches_nothing(name, estimator, particles, mode):
    for validate in (True, False):
        ppl.enable_validation(validate)
        model = with_level(FAILURES[name])
        svi = make_svi(model, point_guide, estimator, particles, mode, ppl.optim.Adam)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            take_steps(svi, mode, 2)
        assert any("'y'" in str(warning.message) for warning in caught)
        assert {warning.filename for warning in caught} == {__file__}
        assert ppl.param("loc") == 0.5
        assert all(state["state"][0]["step"] == 0 for state in svi.optim.get_state().values())


TARGETS = torch.tensor([10.0, 20.0, 30.0, 40.0, 50.0, 60.0])
CHOSEN = torch.tensor([4, 1])


def local_model(**options):
    def model():
        with ppl.plate("rows", 6, **options) as batch:
            effect = ppl.sample("effect", dist.Normal(0.0, 1.0).mask(False))
            ppl.sample("y", normal(effect), obs=TARGETS[batch])

    return model


def local_guide(**options):
    def guide():
        with ppl.plate("rows", 6, **options):
            ppl.sample("effect", dist.Delta(ppl.param("loc", TARGETS - 1, event_dim=0)))

    return guide


def automatic(model, **options):
    start = autoguide.init_to_value(values={"effect": TARGETS - 1})
    return model, autoguide.AutoDelta(model, init_loc_fn=start, **options)


MINIBATCHES = {
    "both draw": lambda: (local_model(subsample_size=2), local_guide(subsample_size=2)),
    "guide draws": lambda: (local_model(), local_guide(subsample_size=2)),
    "guide chooses": lambda: (local_model(subsample_size=2), local_guide(subsample=CHOSEN)),
    "both choose": lambda: (local_model(subsample=CHOSEN), local_guide(subsample=CHOSEN.numpy())),
    "automatic": lambda: automatic(local_model(subsample_size=2)),
    "automatic, chosen": lambda: automatic(local_model(subsample=CHOSEN)),
    "created": lambda: automatic(
        local_model(), create_plates=lambda: ppl.plate("rows", 6, subsample_size=2)
    ),
}


@over_all_ways(MINIBATCHES)
def test_each_latent_meets_its_own_row(name, estimator, particles, mode):
    """Every latent starts 1 below its datum, so any other pairing costs far more."""
    svi = make_svi(*MINIBATCHES[name](), estimator, particles, mode)
    losses = take_steps(svi, mode)
    assert losses[0] == pytest.approx(-6 * stats.norm.logpdf(1.0), abs=1e-4)
    assert losses == pytest.approx([losses[0]] * STEPS, abs=0.4)
    (loc,) = ppl.get_param_store().values()
    assert (loc - TARGETS + 1).sum().item() == pytest.approx(STEPS * 6 * RATE, rel=0.05)


def imputing_model(data, seen):
    def likelihood(level):
        with ppl.plate("rows", 4):
            ppl.sample("y", normal(level), obs=data, obs_mask=seen)

    return with_level(likelihood)


IMPUTED = {
    "tensors": imputing_model(GAPPY, KEEP),
    "padding": imputing_model(PADDED, KEEP.tolist()),
    "pandas": imputing_model(pd.Series([1, None, 2, None], dtype="Int64"), pd.Series(KEEP.numpy())),
}


@over_all_ways(IMPUTED)
def test_imputed_entries_are_scored_at_the_guides_values(name, estimator, particles, mode):
    start = autoguide.init_to_value(values={"level": 0.5, "y_unobserved": torch.full((4,), 4.0)})
    guide = autoguide.AutoDelta(IMPUTED[name], init_loc_fn=start)
    losses = take_steps(make_svi(IMPUTED[name], guide, estimator, particles, mode), mode, 2)
    level = 0.5 + RATE * (11 - 5 * 0.5)
    gap = 4 - RATE * 3.5
    expected = [
        -stats.norm.logpdf([0, 1, 2, 4, 4], 0.5).sum(),
        -stats.norm.logpdf([0, 1, 2, gap, gap], level).sum(),
    ]
    assert losses == pytest.approx(expected, abs=1e-4)


@over_all_ways(["rebound"])
def test_step_scores_the_batch_that_the_model_reads_now(name, estimator, particles, mode):
    current = {}

    def model():
        level, batch = ppl.param("level", torch.tensor(0.0)), current["batch"]
        with ppl.plate("rows", 100, subsample_size=len(batch)):
            ppl.sample("y", normal(level), obs=batch)

    svi, level = make_svi(model, lambda: None, estimator, particles, mode), 0.0
    for value, size in [(1.0, 4), (1.0, 4), (1.0, 4), (5.0, 4), (2.0, 2), (3.0, 4)]:
        current["batch"] = torch.full((size,), value)
        expected = -100 * stats.norm.logpdf(value, level)
        assert take_steps(svi, mode, 1) == pytest.approx([expected], rel=1e-5)
        level += RATE * 100 * (value - level)
