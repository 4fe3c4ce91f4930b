"""Masks, shapes and minibatches, in every ELBO."""

import math
from functools import partial

import pytest
import torch
from scipy import stats

import ppl
import ppl.distributions as dist
from ppl import infer, poutine

KINDS = ["Trace_ELBO", "TraceMeanField_ELBO", "TraceGraph_ELBO", "TraceEnum_ELBO", "RenyiELBO"]
GAPPY = torch.tensor([1.0, math.nan, 2.0])
SEEN = ~GAPPY.isnan()
UNIT = dist.Normal(0.0, 1.0)


@pytest.fixture(params=KINDS)
def kind(request):
    return partial(getattr(infer, request.param), strict_enumeration_warning=False)


@pytest.fixture(params=[False, True], ids=["looped", "vectorized"])
def elbo(kind, request):
    return kind(num_particles=2, vectorize_particles=request.param)


def no_guide():
    pass


class Shapeless(dist.TorchDistribution):
    """A user's class that does not declare its batch shape."""

    support = dist.constraints.real

    def __init__(self, loc):
        super().__init__()
        self.loc = loc

    def log_prob(self, value):
        return -((value - self.loc) ** 2)


@pytest.mark.parametrize("how", ["handler", "nested", "method", "scaled", "skip", "obs_mask"])
def test_masked_nan_reaches_neither_loss_nor_gradient(elbo, how):
    level = torch.tensor(0.0, requires_grad=True)

    def model():
        fn = dist.Normal(level, 1.0)
        with ppl.plate("rows", 3), poutine.mask(mask=SEEN if how == "nested" else True):
            if how == "method":
                ppl.sample("reading", fn.mask(SEEN), obs=GAPPY)
            elif how == "skip":
                ppl.sample("reading", fn, obs=GAPPY, missing="skip")
            elif how == "obs_mask":
                ppl.sample("reading", fn, obs=GAPPY, obs_mask=SEEN)
            else:
                scale = torch.tensor([1.0, math.inf, 1.0]) if how == "scaled" else 1.0
                with poutine.mask(mask=SEEN | (how == "nested")), poutine.scale(scale=scale):
                    ppl.sample("reading", fn, obs=GAPPY)

    def guide():
        if how == "obs_mask":
            with ppl.plate("rows", 3), poutine.mask(mask=~SEEN):
                ppl.sample("reading_unobserved", dist.Delta(torch.full((3,), 4.0)))

    values = [1.0, 2.0, 4.0] if how == "obs_mask" else [1.0, 2.0]
    assert elbo.loss_and_grads(model, guide) == pytest.approx(-stats.norm.logpdf(values).sum())
    assert level.grad.item() == pytest.approx(-sum(values))


def test_unmasked_nan_data_is_an_error_with_the_remedy(elbo):
    def model():
        with ppl.plate("rows", 3):
            ppl.sample("reading", UNIT, obs=GAPPY)

    with pytest.raises(ValueError, match=r"(?s)reading.*missing="):
        elbo.loss(model, no_guide)


def test_nan_density_is_reported_by_site(elbo):
    def model():
        ppl.factor("fine", torch.tensor(1.0))
        ppl.factor("broken", torch.tensor(math.nan))

    with pytest.warns(UserWarning, match="NaN.*at site 'broken'"):
        assert math.isnan(elbo.loss(model, no_guide))


@pytest.mark.parametrize("nesting", [None, 1, 2])
@pytest.mark.parametrize("column", ["obs", "loc", "mask", "scale", "custom"])
def test_column_in_a_plate_is_an_error_with_the_fix(kind, nesting, column):
    def part(name, dtype=None):
        return torch.ones((4, 1) if name == column else (4,), dtype=dtype)

    def model():
        fn = Shapeless(part("custom")) if column == "custom" else dist.Normal(part("loc"), 1.0)
        with (
            ppl.plate("rows", 4),
            poutine.mask(mask=part("mask", torch.bool)),
            poutine.scale(scale=part("scale")),
        ):
            ppl.sample("height", fn, obs=part("obs"))

    with pytest.raises(ValueError, match=r"height.*squeeze"):
        kind(max_plate_nesting=nesting).loss(model, no_guide)


def test_dim_without_a_plate(kind):
    with pytest.raises(ValueError, match=r"weights.*plate.*to_event"):
        kind().loss(lambda: ppl.sample("weights", UNIT, obs=torch.ones(3)), no_guide)


def test_data_longer_than_a_plate_of_one(elbo):
    def model():
        with ppl.plate("rows", 1):
            ppl.sample("height", UNIT, obs=torch.ones(3))

    with pytest.raises(ValueError, match=r"height.*'rows' needs 1"):
        elbo.loss(model, no_guide)


def test_plate_beyond_max_plate_nesting(kind):
    def model():
        with ppl.plate("rows", 3):
            ppl.sample("height", UNIT, obs=torch.ones(3))

    with pytest.raises(ValueError, match=r"height.*max_plate_nesting"):
        kind(max_plate_nesting=0, num_particles=3, vectorize_particles=True).loss(model, no_guide)


def effects(*plates, event=()):
    def program():
        contexts = [ppl.plate(name, size, **options) for name, size, options in plates]
        with contexts[0], contexts[1] if len(contexts) > 1 else poutine.scale(scale=1.0):
            ppl.sample("effect", UNIT.expand(event).to_event())

    return program


@pytest.mark.parametrize(
    ("model", "guide"),
    [
        (effects(("a", 3, {})), effects(("a", 5, {}))),
        (effects(("a", 3, {})), effects(("b", 1, {}))),
        (effects(("a", 3, {}), event=[2]), effects(("a", 3, {}), event=[1])),
        (effects(("a", 3, {}), event=[1]), effects(("a", 3, {}))),
        (effects(("a", 3, {}), ("b", 3, {})), effects(("b", 3, {}), ("a", 3, {}))),
        (effects(("a", 9, {"subsample_size": 3})), effects(("b", 9, {"subsample_size": 3}))),
        (effects(("a", 99, {"subsample": [0, 1]})), effects(("a", 99, {"subsample_size": 2}))),
    ],
)
def test_model_and_guide_that_disagree(elbo, model, guide):
    with pytest.raises(ValueError, match="effect"):
        elbo.loss(model, guide)


def test_sites_that_one_side_lacks(kind):
    with pytest.warns(UserWarning) as caught:
        kind().loss(lambda: ppl.sample("level", UNIT), lambda: ppl.sample("levle", UNIT))
    assert "but not guide: ['level']" in str(caught[0].message)
    assert "but not model: ['levle']" in str(caught[1].message)


def test_factor_in_a_guide(kind):
    def guide(**options):
        ppl.factor("penalty", torch.tensor(2.0), **options)

    assert kind().loss(no_guide, partial(guide, has_rsample=True)) == pytest.approx(2.0)
    with pytest.raises(ValueError, match=r"penalty.*has_rsample"):
        kind().loss(no_guide, guide)


def test_model_sees_the_guides_minibatch(elbo):
    def model():
        with ppl.plate("rows", 50, subsample_size=4) as rows:
            ppl.sample("effect", dist.Normal(rows.float(), 1.0))

    def guide():
        with ppl.plate("rows", 50, subsample_size=4) as rows:
            ppl.sample("effect", dist.Delta(rows.float()))

    assert elbo.loss(model, guide) == pytest.approx(-50 * stats.norm.logpdf(0.0))


def test_empty_program(elbo):
    assert elbo.loss_and_grads(no_guide, no_guide) == 0.0


def test_enumeration_marks_and_estimator_must_agree():
    def coin():
        ppl.sample("coin", dist.Bernoulli(0.5))

    with pytest.warns(UserWarning, match="coin.*TraceEnum_ELBO"):
        infer.Trace_ELBO().loss(coin, infer.config_enumerate(coin))
    with pytest.warns(UserWarning, match="no site to enumerate"):
        infer.TraceEnum_ELBO().loss(coin, coin)


COLUMN, VECTOR = torch.arange(4.0)[:, None], torch.arange(4.0)


def in_rows(fn, data):
    with ppl.plate("rows", 4):
        ppl.sample("height", fn, obs=data)


@pytest.mark.parametrize(
    "model",
    [
        lambda: in_rows(dist.Normal(COLUMN, 1.0).to_event(1), VECTOR),
        lambda: in_rows(dist.Normal(VECTOR, 1.0).to_event(1), COLUMN),
        lambda: ppl.sample("height", dist.Normal(COLUMN, 1.0).to_event(2), obs=VECTOR),
        lambda: ppl.sample("height", dist.Normal(VECTOR, 1.0).to_event(1), obs=COLUMN),
    ],
)
def test_column_against_a_vector_inside_an_event(model):
    with pytest.raises(ValueError, match=r"'height'.*squeeze"):
        infer.Trace_ELBO().loss(model, lambda: None)


def test_dim_that_is_both_a_plate_and_an_event_is_reported():
    fn = dist.Normal(VECTOR, 1.0).to_event(1)
    with pytest.warns(UserWarning, match="'height', each of its 4 data is scored 4 times"):
        repeated = infer.Trace_ELBO().loss(lambda: in_rows(fn, VECTOR), lambda: None)
    assert (
        infer.Trace_ELBO().loss(lambda: in_rows(fn, VECTOR.expand(4, 4)), lambda: None) == repeated
    )


def test_event_may_be_as_long_as_there_are_particles():
    def model():
        ppl.sample("height", dist.Normal(torch.zeros(1), 1.0).to_event(1), obs=VECTOR)

    loss = infer.Trace_ELBO(4, vectorize_particles=True).loss(model=model, guide=lambda: None)
    assert loss == pytest.approx(-stats.norm.logpdf(VECTOR).sum())
