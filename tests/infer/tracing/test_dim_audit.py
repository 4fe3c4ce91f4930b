"""Sums over, and data along, the dims of particles and enumeration do not pass in silence."""

import pytest
import torch
from scipy import stats

import ppl
from ppl import distributions as dist
from ppl import infer, poutine
from ppl.infer import autoguide

ESTIMATORS = ["Trace_ELBO", "TraceMeanField_ELBO", "TraceEnum_ELBO", "TraceGraph_ELBO", "RenyiELBO"]
X, Y = torch.arange(8.0).view(4, 2), torch.arange(4.0)


def vectorized(estimator="Trace_ELBO", count=3, **options):
    return getattr(infer, estimator)(
        num_particles=count, vectorize_particles=True, strict_enumeration_warning=False, **options
    )


def regression(mean):
    def model():
        weight = ppl.sample("weight", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        offset = ppl.sample("offset", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 4):
            ppl.sample("y", dist.Normal(offset + mean(weight), 1.0), obs=Y)

    return model


def point_guide():
    ppl.sample("weight", dist.Delta(torch.ones(2), event_dim=1))
    ppl.sample("offset", dist.Delta(torch.tensor(0.0)))


MIXING = {
    "sum": lambda w: w.sum(),
    "norm": lambda w: w.norm(),
    "row": lambda w: (w[0] * X).sum(-1),
    "loop": lambda w: sum((part * X).sum(-1) for part in w),
    "recorded": lambda w: ppl.deterministic("total", w.sum()),
}


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("mean", MIXING.values(), ids=MIXING)
def test_sum_or_index_over_particles_is_reported_once(mean, estimator):
    elbo, model = vectorized(estimator), regression(mean)
    with pytest.warns(UserWarning, match="'y'.*vectorized particles") as caught:
        elbo.loss(model, point_guide)
    assert [warning.filename for warning in caught] == [__file__]
    elbo.loss(poutine.scale(model, 2.0), point_guide)


def by_mask(weight):
    mean = (weight * X).sum(-1)
    kept = torch.zeros_like(mean)
    kept[mean > 0] = mean[mean > 0]
    return kept


@pytest.mark.parametrize(
    "mean",
    [
        lambda w: (w * X).sum(-1),
        lambda w: w[..., 0] * X[:, 0] + w[..., 1] * X[:, 1],
        lambda w: (w.reshape(-1, 2) @ X.T).reshape(*w.shape[:-2], 4),
        lambda w: sum(a * b for a, b in zip(w.unbind(-1), X.T, strict=True)),
        by_mask,
    ],
)
def test_code_that_broadcasts_is_left_alone(mean):
    expected = -stats.norm.logpdf([1, 1, 0]).sum() - stats.norm.logpdf(Y, X.sum(-1)).sum()
    assert vectorized().loss(regression(mean), point_guide) == pytest.approx(expected)


@pytest.mark.parametrize(
    "guide_class",
    ["AutoNormal", "AutoDelta", "AutoMultivariateNormal", "AutoLowRankMultivariateNormal"],
)
def test_automatic_guides_keep_particles_apart(guide_class):
    def model():
        ceiling = ppl.sample("ceiling", dist.LogNormal(0.0, 1.0))
        ppl.sample("shares", dist.Dirichlet(torch.ones(2)))
        with ppl.plate("rows", 4):
            ppl.sample("amount", dist.Uniform(0.0, ceiling))

    guide = getattr(autoguide, guide_class)(model)
    assert vectorized().differentiable_loss(model, guide).isfinite()


def test_data_without_a_plate_are_not_paired_with_as_many_particles():
    def model():
        ppl.sample("y", dist.Normal(0.0, 1.0), obs=Y)

    with pytest.raises(ValueError, match=r"'y'.*paired with the vectorized particles"):
        vectorized(count=4, max_plate_nesting=0).loss(model, lambda: None)


def test_constant_data_may_take_the_shape_of_a_draw():
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        ppl.sample("y", dist.Normal(level, 1.0), obs=torch.zeros_like(level))

    loss = vectorized().loss(model, lambda: ppl.sample("level", dist.Delta(torch.tensor(1.0))))
    assert loss == pytest.approx(-2 * stats.norm.logpdf(1))


def test_error_under_particles_says_where_their_dim_is():
    with pytest.raises(RuntimeError) as caught:
        vectorized().loss(regression(lambda w: X @ w), point_guide)
    assert "size 3 at batch dim -2" in caught.value.__notes__[0]
    assert "weight dist" in caught.value.__notes__[1]


def mixture(mean, data, states=3):
    def model():
        with ppl.plate("rows", 4):
            z = ppl.sample("z", dist.Categorical(torch.ones(states)))
            ppl.sample("y", dist.Normal(mean(z.float()), 1.0), obs=data)

    return infer.config_enumerate(model)


@pytest.mark.parametrize("mean", [lambda z: z, lambda z: 0.0], ids=["dependent", "free"])
@pytest.mark.parametrize(("states", "validate"), [(3, True), (3, False), (4, True)])
def test_column_of_data_is_not_taken_for_an_enumerated_dim(mean, states, validate):
    ppl.enable_validation(validate)
    with pytest.raises(ValueError, match=r"'y'.*squeeze"):
        infer.TraceEnum_ELBO(max_plate_nesting=1).loss(mixture(mean, Y[:, None], states), print)


def test_sum_over_states_is_reported_where_the_site_has_their_dim_too():
    with pytest.warns(UserWarning, match="'y'.*enumerated site 'z'"):
        infer.TraceEnum_ELBO().loss(mixture(lambda z: z - z.mean(), Y), lambda: None)
