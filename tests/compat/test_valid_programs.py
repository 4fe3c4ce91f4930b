"""Unusual programs that Pyro accepts, with its results."""

import pytest
import torch

import ppl
import ppl.distributions as dist
from ppl import infer, poutine
from ppl.infer import autoguide
from ppl.poutine.runtime import active_handlers

COUNTS = torch.arange(12.0).reshape(4, 3)


def cells(has_event):
    def model():
        with ppl.plate("rows", 4, dim=-1 if has_event else -2) as rows:
            rate = ppl.sample("rate", dist.Gamma(torch.ones(4, 3), 1.0).to_event(int(has_event)))
            ppl.deterministic("twice", 2 * rate, event_dim=int(has_event))
            ppl.sample("y", dist.Poisson(rate).to_event(int(has_event)), obs=COUNTS[rows])

    return model


@pytest.mark.parametrize("particles", [1, 3])
@pytest.mark.parametrize(
    "elbo",
    [infer.Trace_ELBO, infer.TraceMeanField_ELBO, infer.TraceGraph_ELBO, infer.TraceEnum_ELBO],
)
@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoDiagonalNormal])
def test_a_dim_to_the_right_of_a_plate_counts_as_an_event(kind, elbo, particles):
    def fit(has_event):
        ppl.clear_param_store()
        ppl.set_rng_seed(0)
        model, loss = (
            cells(has_event),
            elbo(particles, vectorize_particles=True, strict_enumeration_warning=False),
        )
        svi = infer.SVI(model, kind(model), ppl.optim.SGD({"lr": 0.01}), loss)
        return [svi.step() for _ in range(3)]

    assert fit(False) == pytest.approx(fit(True), rel=1e-5)


def test_such_a_model_has_its_exact_posterior():
    fit = ppl.fit(cells(False), seed=0, progress_bar=False)
    torch.testing.assert_close(fit.sample(4000)["rate"].mean(0), (COUNTS + 1) / 2, atol=0.2, rtol=0)
    assert fit.predict(num_samples=5)["y"].shape == (5, 4, 3)


@pytest.mark.parametrize("data, loc", [((4,), (4, 1)), ((4, 1), (3,)), ((3,), (4, 3))])
def test_but_no_datum_is_scored_twice(data, loc):
    def model():
        with ppl.plate("rows", 4, dim=-2):
            ppl.sample("y", dist.Normal(torch.zeros(loc), 1.0), obs=torch.zeros(data))

    with pytest.raises(ValueError, match="belongs to no plate"):
        infer.Trace_ELBO().loss(model, lambda: None)


def weight():
    return ppl.param("w", torch.zeros(2))


def test_a_trace_of_parameters_has_nothing_else():
    traced = poutine.trace(weight, param_only=True)
    assert list(traced.get_trace().nodes) == ["w"] and traced().tolist() == [0, 0]


@pytest.mark.parametrize("inner", ["w", "other"])
def test_a_parameter_lifted_to_a_function_stays_in_the_trace(inner):
    def prior(start, **_):
        return ppl.sample(inner, dist.Normal(start, 1.0).to_event(1))

    trace = poutine.trace(poutine.lift(weight, {"w": prior})).get_trace()
    value = trace.nodes["w"]["value"]
    assert trace.nodes["w"]["type"] == "sample" and value.equal(trace.nodes["_RETURN"]["value"])
    torch.testing.assert_close(trace.log_prob_sum(), dist.Normal(0.0, 1.0).log_prob(value).sum())


def test_the_stack_can_be_read():
    with poutine.trace() as outer, poutine.block() as inner:
        assert active_handlers() == (inner, outer)
    assert active_handlers() == ()
