"""Each guide recovers a posterior that its family contains, and reports it correctly."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.distributions import constraints
from ppl.distributions.flows import import_zuko
from ppl.infer import SVI, Trace_ELBO, TraceEnum_ELBO, TraceMeanField_ELBO
from ppl.infer import autoguide as ag
from ppl.optim import ClippedAdam

MEAN_FIELD = [ag.AutoNormal, ag.AutoDiagonalNormal]
CORRELATED = [ag.AutoMultivariateNormal, ag.AutoLowRankMultivariateNormal]
close = partial(assert_close, rtol=0, check_dtype=False)


def fit(model, guide, steps=150, lr=0.15, elbo=None):
    elbo = elbo or Trace_ELBO(num_particles=256, vectorize_particles=True)
    svi = SVI(
        model, guide, ClippedAdam({"lr": lr, "lrd": 0.03 ** (1 / steps), "betas": (0.8, 0.9)}), elbo
    )
    for _ in range(steps):
        svi.step()


def independent_model():
    """level is N(y / 2, 1 / 2) and log(width) is N(1 / 2, 1 / 2)."""
    width = ppl.sample("width", dist.LogNormal(0.0, 1.0))
    ppl.sample("ruler", dist.Normal(width.log(), 1.0), obs=torch.tensor(1.0))
    with ppl.plate("rows", 2):
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        ppl.sample("y", dist.Normal(level, 1.0), obs=torch.tensor([2.0, -1.0]))


def correlated_model():
    a = ppl.sample("a", dist.Normal(0.0, 1.0))
    b = ppl.sample("b", dist.Normal(0.0, 1.0))
    ppl.sample("sum", dist.Normal(a + b, 1.0), obs=torch.tensor(3.0))


COVARIANCE = torch.tensor([[2.0, -1.0], [-1.0, 2.0]]) / 3


def two_parts(model):
    guide = ag.AutoGuideList(model)
    guide.append(ag.AutoDiagonalNormal(poutine.block(model, expose=["width"])))
    guide.add(ag.AutoNormal(poutine.block(model, hide=["width"])))
    return guide


@pytest.mark.parametrize("make", [*MEAN_FIELD, two_parts])
def test_independent_posterior(make):
    guide = make(independent_model)
    fit(independent_model, guide)
    z = torch.tensor(stats.norm.ppf([0.1, 0.5, 0.9], scale=0.5**0.5))
    quantiles = guide.quantiles([0.1, 0.5, 0.9])
    close(quantiles["width"].log(), 0.5 + z, atol=0.07)
    close(quantiles["level"], torch.tensor([1.0, -0.5]) + z[:, None], atol=0.07)
    assert_close(guide.median(), {name: value[1] for name, value in quantiles.items()})


def masked_flow(model):
    flows = import_zuko().flows
    return ag.AutoNormalizingFlow(model, partial(flows.MAF, transforms=1, hidden_features=[4]))


@pytest.mark.parametrize("make", [*CORRELATED, ag.AutoIAFNormal, masked_flow])
def test_correlated_posterior(make):
    guide = make(correlated_model)
    fit(correlated_model, guide, lr=0.1)
    draws = guide.get_posterior().sample((20_000,))
    close(draws.mean(0), torch.ones(2), atol=0.06)
    close(draws.T.cov(), COVARIANCE, atol=0.07)
    close(guide.median()["b"], torch.tensor(1.0), atol=0.1)
    noise = guide.get_base_dist().sample((20_000,))
    close(guide.get_transform()(noise).T.cov(), COVARIANCE, atol=0.07)


def test_laplace_approximation_is_exact_for_a_normal_posterior():
    guide = ag.AutoLaplaceApproximation(correlated_model)
    fit(correlated_model, guide, elbo=Trace_ELBO())
    normal = guide.laplace_approximation()
    close(normal.get_posterior().mean, torch.ones(2), atol=0.01)
    close(normal.get_posterior().covariance_matrix, COVARIANCE, atol=1e-5)
    evidence = stats.norm.logpdf(3.0, scale=3**0.5)
    assert Trace_ELBO().loss(correlated_model, normal) == pytest.approx(-evidence, abs=0.03)
    assert list(ppl.get_param_store()) == ["AutoLaplaceApproximation.loc"]


def test_laplace_variance_at_even_odds():
    def model():
        logit = ppl.sample("logit", dist.Normal(0.0, 10.0))
        ppl.sample("wins", dist.Binomial(40, logits=logit), obs=torch.tensor(20.0))

    guide = ag.AutoLaplaceApproximation(model, init_loc_fn=ag.init_to_mean)
    variance = guide.laplace_approximation().get_posterior().variance
    close(variance, torch.tensor([1 / (40 / 4 + 1 / 100)]), atol=1e-5)


def test_laplace_approximation_sums_out_enumerated_sites():
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        side = ppl.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        ppl.sample("y", dist.Normal(level + side - 0.5, 1.0), obs=torch.tensor(0.0))

    guide = ag.AutoLaplaceApproximation(model, init_loc_fn=ag.init_to_mean)
    variance = guide.laplace_approximation().get_posterior().variance
    close(variance, torch.tensor([1 / (2 - 0.25)]), atol=1e-5)  # From -log cosh(level / 2).


def test_laplace_approximation_refuses_a_saddle_and_a_minibatch():
    def model(batch=None):
        ppl.sample("fine", dist.Normal(0.0, 1.0))
        dip = ppl.sample("dip", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 4, subsample_size=batch):
            ppl.factor("push", dip**2)

    guide = ag.AutoLaplaceApproximation(model)
    with pytest.raises(ValueError, match="'dip'"):
        guide.laplace_approximation()
    with pytest.raises(ValueError, match="'rows'"):
        guide.laplace_approximation(2)


def test_delta_finds_the_mode_in_constrained_space():
    def model():
        bias = ppl.sample("bias", dist.Beta(2.0, 2.0))
        ppl.sample("heads", dist.Binomial(10, bias), obs=torch.tensor(8.0))

    guide = ag.AutoDelta(model)
    fit(model, guide, elbo=Trace_ELBO())
    close(ppl.param("AutoDelta.bias"), torch.tensor(9 / 12), atol=0.005)
    close(guide.quantiles([0.1, 0.9])["bias"], torch.full((2,), 9 / 12), atol=0.005)


def test_discrete_parallel_finds_bayes_rule():
    def model():
        with ppl.plate("rows", 2):
            kind = ppl.sample(
                "kind", dist.Categorical(torch.ones(3)), infer={"enumerate": "parallel"}
            )
            ppl.sample("y", dist.Normal(kind.float(), 1.0), obs=torch.tensor([0.0, 2.5]))

    guide = ag.AutoDiscreteParallel(model)
    fit(model, guide, elbo=TraceEnum_ELBO())
    expected = (-0.5 * (torch.arange(3) - torch.tensor([[0.0], [2.5]])) ** 2).softmax(-1)
    close(ppl.param("AutoDiscreteParallel.kind_probs"), expected, atol=0.01)
    assert guide.median()["kind"].tolist() == [0, 2]


@pytest.mark.parametrize("make", [ag.AutoNormal, ag.AutoDelta, ag.AutoMultivariateNormal])
def test_enumerated_sites_are_left_to_the_model(make):
    def model():
        level = ppl.sample("level", dist.Normal(0.0, 1.0))
        side = ppl.sample("side", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        ppl.sample("y", dist.Normal(level + side, 1.0), obs=torch.tensor(0.0))

    guide = make(model)
    assert list(guide()) == ["level"]
    assert math.isfinite(TraceEnum_ELBO().loss(model, guide))


@pytest.mark.parametrize("prior", [dist.Normal(1.0, 1.0), dist.LogNormal(1.0, 1.0)])
def test_mean_field_loss_is_the_kl_in_unconstrained_space(prior):
    def model():
        ppl.sample("width", prior)

    start = dist.biject_to(prior.support)(torch.tensor(2.0))
    guide = ag.AutoNormal(model, init_loc_fn=ag.init_to_value(values={"width": start}))
    elbo = TraceMeanField_ELBO(num_particles=40_000, vectorize_particles=True, max_plate_nesting=1)
    tolerance = 1e-4 if prior.support is constraints.real else 0.02
    kl = math.log(1 / 0.1) + (0.1**2 + 1) / 2 - 0.5
    assert elbo.loss(model, guide) == pytest.approx(kl, abs=tolerance)


PRIORS = {
    "interval": lambda: dist.Uniform(torch.tensor([1.0, 2.0]), 5.0).to_event(1),
    "simplex": lambda: dist.Dirichlet(torch.full((3,), 4.0)),
    "correlation": lambda: dist.LKJCholesky(3, 4.0),
    "covariance": lambda: dist.Wishart(torch.tensor(9.0), torch.eye(2) / 9),
    "mixture": lambda: dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)), dist.Gamma(torch.tensor([3.0, 4.0]), 3.0)
    ),
}


@pytest.mark.parametrize("make", MEAN_FIELD)
@pytest.mark.parametrize("kind", PRIORS)
@pytest.mark.filterwarnings("ignore:Singular sample")  # Torch's Wishart says so of sound draws.
def test_importance_weights_average_to_one(make, kind):
    """They do only if the guide's density has the right Jacobian."""

    def model():
        with ppl.plate("rows", 2):
            ppl.sample("x", PRIORS[kind]())

    scale = {"interval": 2.5, "correlation": 0.5, "covariance": 0.45}.get(kind, 0.9)
    guide = make(model, init_loc_fn=ag.init_to_feasible, init_scale=scale)
    with ppl.plate("particles", 20_000, dim=-2):
        q = poutine.trace(guide).get_trace()
        p = poutine.trace(poutine.replay(model, trace=q)).get_trace()

    def per_particle(trace):
        trace = poutine.util.prune_subsample_sites(trace)
        trace.compute_log_prob()
        return sum(site["log_prob"].sum(-1) for _, site in trace.iter_stochastic_nodes())

    assert (per_particle(p) - per_particle(q)).exp().mean().item() == pytest.approx(1.0, abs=0.1)


@settings(derandomize=True, max_examples=10, deadline=None)
@given(st.floats(-3, 3), st.floats(0.1, 2), st.floats(0.01, 0.99))
def test_quantiles_below_an_upper_bound(bound, scale, level):
    def model():
        ppl.sample("x", dist.ImproperUniform(constraints.less_than(bound), (), ()))

    ppl.clear_param_store()
    actual = ag.AutoNormal(model, init_scale=scale).quantiles([level])["x"].item()
    assert actual == pytest.approx(bound - stats.lognorm.isf(level, scale), rel=1e-4, abs=1e-4)


def test_quantiles_of_a_simplex_are_marginal():
    guide = ag.AutoNormal(lambda: ppl.sample("w", dist.Dirichlet(torch.ones(2))), init_scale=1.0)
    expected = torch.tensor(stats.norm.ppf([0.1, 0.9])).sigmoid()
    close(guide.quantiles([0.1, 0.9])["w"], expected[:, None].expand(2, 2), atol=0.03)
    with pytest.raises(ValueError, match="quantiles"):
        guide.quantiles([5, 95])
