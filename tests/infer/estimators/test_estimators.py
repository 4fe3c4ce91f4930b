"""Each estimator's value and gradient, against closed forms."""

import itertools
import math

import pytest
import torch
import torch.distributions as td
from scipy import stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import infer, poutine
from ppl.infer import RenyiELBO, Trace_ELBO, TraceEnum_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from ppl.infer.util import zero_grads

DATA = torch.tensor([0.5, -1.0])
PARALLEL = {"enumerate": "parallel"}
SAMPLING = [Trace_ELBO, TraceGraph_ELBO, TraceEnum_ELBO]
AVERAGING = [*SAMPLING, TraceMeanField_ELBO]


def make(kind, particles=1, **options):
    return kind(
        num_particles=particles,
        vectorize_particles=True,
        strict_enumeration_warning=False,
        **options,
    )


def leaves(*values):
    return [torch.tensor(value, requires_grad=True) for value in values]


def assert_matches(actual, expected, inputs, tol):
    assert actual.item() == pytest.approx(expected.item(), abs=tol)
    gradients = (torch.autograd.grad(x, inputs, materialize_grads=True) for x in (actual, expected))
    assert_close(*gradients, atol=tol, rtol=0)


def normal_model():
    z = ppl.sample("z", dist.Normal(0.0, 1.0))
    with ppl.plate("rows", 2):
        ppl.sample("x", dist.Normal(z, 1.0), obs=DATA)


def normal_loss(loc, scale, kl_weight=1.0):
    fit = (td.Normal(loc, 1.0).log_prob(DATA) - scale**2 / 2).sum()
    return kl_weight * td.kl_divergence(td.Normal(loc, scale), td.Normal(0.0, 1.0)) - fit


@pytest.mark.parametrize("kl_weight", [1.0, 0.3, 0.0])
@pytest.mark.parametrize("path_derivative", [False, True])
@pytest.mark.parametrize("kind", AVERAGING)
def test_pathwise_gradient(kind, path_derivative, kl_weight):
    loc, scale = leaves(0.7, 0.6)
    elbo = make(kind, 50_000, kl_weight=kl_weight, path_derivative=path_derivative)
    loss = elbo.differentiable_loss(normal_model, lambda: ppl.sample("z", dist.Normal(loc, scale)))
    assert_matches(loss, normal_loss(loc, scale, kl_weight), [loc, scale], 0.05)


@pytest.mark.parametrize("kind", SAMPLING)
def test_score_function_gradient_of_a_continuous_site(kind):
    loc, scale = leaves(0.7, 0.6)

    def guide():
        ppl.sample("z", dist.Normal(loc, scale).has_rsample_(False))

    loss = make(kind, 200_000).differentiable_loss(normal_model, guide)
    assert_matches(loss, normal_loss(loc, scale), [loc, scale], 0.15)


@pytest.mark.parametrize(
    ("kind", "outer", "inner"),
    [(kind, None, None) for kind in SAMPLING]
    + [(TraceEnum_ELBO, how, None) for how in ("parallel", "sequential", "samples")]
    + [(TraceEnum_ELBO, None, how) for how in ("parallel", "sequential", "samples")]
    + [(TraceEnum_ELBO, "samples", "sequential"), (TraceEnum_ELBO, "sequential", "samples")],
)
def test_discrete_hierarchy_with_mask_and_scale(kind, outer, inner):
    top, low, shift = leaves(0.3, [-0.5, 0.8], 0.4)
    seen = torch.tensor([True, False])

    def options(how):
        return {**PARALLEL, "num_samples": 2} if how == "samples" else {"enumerate": how}

    def model():
        g = ppl.sample("g", dist.Bernoulli(0.4))
        with ppl.plate("rows", 2), poutine.scale(scale=2.0):
            with poutine.mask(mask=seen):
                z = ppl.sample("z", dist.Bernoulli(0.2 + g / 2))
            ppl.sample("x", dist.Normal(z + shift, 1.0), obs=DATA)

    def guide():
        g = ppl.sample("g", dist.Bernoulli(logits=top), infer=options(outer))
        with ppl.plate("rows", 2), poutine.scale(scale=2.0), poutine.mask(mask=seen):
            ppl.sample("z", dist.Bernoulli(logits=low + g), infer=options(inner))

    expected = 0.0
    for g, *z in itertools.product(torch.tensor([0.0, 1.0]), repeat=3):
        z = torch.stack(z)
        q_g, q_z = td.Bernoulli(logits=top).log_prob(g), td.Bernoulli(logits=low + g).log_prob(z)
        rows = (td.Bernoulli(0.2 + g / 2).log_prob(z) - q_z) * seen
        rows = rows + td.Normal(z + shift, 1.0).log_prob(DATA)
        gain = td.Bernoulli(0.4).log_prob(g) - q_g + 2 * rows.sum()
        expected = expected - (q_g + q_z.sum()).exp() * gain
    loss = make(kind, 60_000).differentiable_loss(model, guide)
    assert_matches(loss, expected, [top, low, shift], 0.07)


@pytest.mark.parametrize("kind", SAMPLING)
def test_cost_outside_a_plate_reaches_the_sites_inside(kind):
    (logits,) = leaves([0.2, -0.4])

    def guide():
        with ppl.plate("rows", 2):
            return ppl.sample("z", dist.Bernoulli(logits=logits))

    def model():
        ppl.factor("bonus", 3 * guide().sum(-1, keepdim=True))

    loss = make(kind, 50_000).differentiable_loss(model, guide)
    assert_matches(loss, -3 * logits.sigmoid().sum(), [logits], 0.04)


@pytest.mark.parametrize("kind", SAMPLING)
def test_rows_of_a_plate_add_no_noise_to_one_another(kind):
    def gradient(last):
        (logits,) = leaves([0.0, 0.0])

        def guide():
            with ppl.plate("rows", 2):
                return ppl.sample("z", dist.Bernoulli(logits=logits))

        def model():
            with ppl.plate("rows", 2):
                z = ppl.sample("z", dist.Bernoulli(0.3))
                ppl.sample("x", dist.Normal(z, 1.0), obs=torch.tensor([1.0, last]))

        torch.manual_seed(0)
        return torch.autograd.grad(make(kind).differentiable_loss(model, guide), logits)[0]

    assert gradient(0.0)[0] == gradient(100.0)[0] != 0


@pytest.mark.parametrize("kind", SAMPLING)
def test_latent_missing_from_the_guide_is_drawn_from_its_prior(kind):
    (logit,) = leaves(0.5)

    def model():
        ppl.factor("bonus", 2 * ppl.sample("coin", dist.Bernoulli(logits=logit)))

    with pytest.warns(UserWarning, match="model but not guide.*coin"):
        loss = make(kind, 50_000).differentiable_loss(model, lambda: None)
    assert_matches(loss, -2 * logit.sigmoid(), [logit], 0.02)


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("kind", [*SAMPLING, RenyiELBO])
def test_loss_at_exact_posterior_is_negative_log_evidence(kind, vectorize):
    def guide():
        ppl.sample("z", dist.Normal(DATA.sum() / 3, 3**-0.5))

    elbo = kind(num_particles=3, vectorize_particles=vectorize, strict_enumeration_warning=False)
    expected = -stats.multivariate_normal.logpdf(DATA, cov=[[2, 1], [1, 2]])
    assert elbo.loss(normal_model, guide) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("kind", SAMPLING)
def test_path_derivative_vanishes_at_the_posterior_of_a_chain(kind):
    def chain(loc, slope, scale):
        last = 0.0
        for step in range(3):
            last = ppl.sample(f"z{step}", dist.Normal(loc + slope * last, scale))

    inputs = leaves(0.3, 0.8, 0.5)
    loss = make(kind, path_derivative=True).differentiable_loss(
        lambda: chain(0.3, 0.8, 0.5), lambda: chain(*inputs)
    )
    assert_matches(loss, 0 * sum(inputs), inputs, 1e-5)


@pytest.mark.parametrize("form", ["uniform", "transformed", "delta"])
def test_path_derivative_keeps_the_score_where_its_mean_is_not_zero(form):
    (width,) = leaves(2.0)

    def guide():
        unit = dist.Uniform(0.0, 1.0)
        if form == "delta":
            u = ppl.sample("u", unit, infer={"is_auxiliary": True})
            fn = dist.Delta(u * width, log_density=-width.log().expand(u.shape))
        elif form == "transformed":
            fn = dist.TransformedDistribution(unit, [td.AffineTransform(0.0, width)])
        else:
            fn = dist.Uniform(0.0, width)
        ppl.sample("z", fn)

    elbo = make(Trace_ELBO, 20_000, path_derivative=True)
    loss = elbo.differentiable_loss(lambda: ppl.sample("z", dist.Exponential(1.0)), guide)
    assert_matches(loss, width / 2 - width.log(), [width], 0.02)


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.parametrize("alpha", [0.0, 0.5, 2.0])
def test_renyi_bound_and_gradient_for_each_row(alpha, vectorize):
    """Identical rows each get a bound of their own, so one call averages many."""
    logit, shift = leaves(0.4, 0.2)
    rows = 100_000

    def model():
        with ppl.plate("rows", 2 * rows, subsample_size=rows):
            z = ppl.sample("z", dist.Bernoulli(0.3))
            ppl.sample("x", dist.Normal(2 * z + shift, 1.0), obs=torch.tensor(1.5))

    def guide():
        with ppl.plate("rows", 2 * rows, subsample_size=rows):
            ppl.sample("z", dist.Bernoulli(logits=logit))

    z = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    log_q = td.Bernoulli(logits=logit).log_prob(z)
    log_p = td.Bernoulli(0.3).log_prob(z) + td.Normal(2 * z + shift, 1).log_prob(torch.tensor(1.5))
    bounds = ((log_p - log_q) * (1 - alpha)).exp().mean(1).log() / (1 - alpha)
    elbo = RenyiELBO(alpha, 3, vectorize_particles=vectorize)
    loss = elbo.differentiable_loss(model, guide) / (2 * rows)
    assert_matches(loss, -log_q.sum(1).exp() @ bounds, [logit, shift], 0.01)


def test_importance_weighted_bound_nears_the_evidence():
    loc, scale = leaves(0.2, 1.0)
    elbo = RenyiELBO(num_particles=100_000, vectorize_particles=True)
    loss = elbo.differentiable_loss(normal_model, lambda: ppl.sample("z", dist.Normal(loc, scale)))
    expected = -stats.multivariate_normal.logpdf(DATA, cov=[[2, 1], [1, 2]])
    assert_matches(loss, expected + 0 * loc, [loc, scale], 0.02)


def test_renyi_particles_share_their_minibatch():
    batches = []

    def model():
        with ppl.plate("rows", 1000, subsample_size=5) as rows:
            batches.append(rows.tolist())
            ppl.sample("x", dist.Normal(0.0, 1.0), obs=rows / 1000)

    elbo = RenyiELBO(num_particles=3)
    loss = elbo.loss(model, lambda: None)
    assert loss == pytest.approx(-200 * stats.norm.logpdf([x / 1000 for x in batches[0]]).sum())
    elbo.loss(model, lambda: None)
    assert batches[0] == batches[1] == batches[2] != batches[3]


def point_guide():
    ppl.sample("z", dist.Delta(ppl.param("loc", torch.tensor(2.0))))


FIT, PRIOR = -stats.norm.logpdf(DATA, 2.0).sum(), -stats.norm.logpdf(2.0)


@pytest.mark.parametrize("kind", [*AVERAGING, RenyiELBO])
def test_kl_schedule_advances_in_hand_written_loops(kind):
    elbo = make(kind, 2, kl_weight=lambda step: step / 4)
    module = elbo(normal_model, point_guide)
    losses = [elbo.loss_and_grads(normal_model, point_guide), module().item()]
    losses += [elbo.loss(normal_model, point_guide), module.eval()().item()]
    elbo.set_step(8)
    losses += [elbo.loss_and_grads(normal_model, point_guide) for _ in range(2)]
    assert losses == pytest.approx([FIT + PRIOR * step / 4 for step in (0, 1, 2, 2, 8, 9)])


def test_module_gradient_uses_the_weight_of_its_own_step():
    loss = Trace_ELBO(kl_weight=lambda step: 0.5 + step)(normal_model, point_guide)()
    loss.backward()
    assert loss.dtype == torch.float32
    assert_close(ppl.param("loc").unconstrained().grad, (2.0 - DATA).sum() + 0.5 * 2.0)


def test_kl_weight_follows_a_tensor_and_assignment():
    weight = torch.tensor(0.5)
    elbo = Trace_ELBO(kl_weight=weight)
    weight.fill_(3.0)
    assert elbo.loss(normal_model, point_guide) == pytest.approx(FIT + 3 * PRIOR)
    elbo.kl_weight = 0
    assert elbo.loss(normal_model, point_guide) == pytest.approx(FIT)


@pytest.mark.parametrize("weight", [0.0, lambda step: 0.0])
def test_zero_kl_weight_silences_an_infinite_divergence(weight):
    def model():
        z = ppl.sample("z", dist.Uniform(0.0, 1.0, validate_args=False))
        ppl.factor("fit", -z)

    assert Trace_ELBO(kl_weight=weight).loss(model, point_guide) == 2.0


def test_kl_weight_under_a_mixture_prior():
    def model():
        k = ppl.sample("k", dist.Bernoulli(0.3), infer=PARALLEL)
        z = ppl.sample("z", dist.Normal(k, 1.0))
        ppl.sample("x", dist.Normal(z + k, 1.0), obs=torch.tensor(1.0))

    prior = [0.7, 0.3] * stats.norm.pdf(2.0, [0, 1])
    fit = math.log(prior @ stats.norm.pdf(1.0, [2, 3]) / prior.sum())
    loss = TraceEnum_ELBO(kl_weight=0.25).loss(model, point_guide)
    assert loss == pytest.approx(-fit - 0.25 * math.log(prior.sum()))


def test_module_trains_in_a_plain_loop():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = torch.nn.Parameter(torch.tensor(0.0))

        def forward(self, x):
            z = ppl.sample("z", dist.Normal(0.0, 1.0))
            ppl.sample("x", dist.Normal(z + self.bias, 1.0), obs=x)

    module = Trace_ELBO()(Model(), lambda x: point_guide())
    module(torch.tensor(3.0))
    parameters = list(module.parameters())
    for _ in range(100):
        zero_grads(parameters)
        module(torch.tensor(3.0)).backward()
        for parameter in parameters:
            parameter.data -= 0.3 * parameter.grad
    assert len(parameters) == len(module.state_dict()) == 2
    assert [module.model.bias.item(), ppl.param("loc").item()] == pytest.approx([3, 0], abs=1e-3)


def test_retain_graph_allows_a_graph_built_outside():
    (leaf,) = leaves(1.0)
    shared = leaf.exp()
    elbo = Trace_ELBO(retain_graph=True)
    for _ in range(2):
        elbo.loss_and_grads(lambda: ppl.factor("gain", shared), lambda: None)
    assert leaf.grad.item() == pytest.approx(-2 * math.e)


def test_inferring_the_nesting_draws_nothing_and_follows_the_model():
    def deeper():
        with ppl.plate_stack("grid", [2, 3]):
            ppl.factor("one", torch.tensor(-1.0))

    def seeded_loss(elbo):
        torch.manual_seed(1)
        return elbo.loss(normal_model, lambda: ppl.sample("z", dist.Normal(0.0, 1.0)))

    elbo = make(Trace_ELBO, 4)
    assert seeded_loss(elbo) == seeded_loss(make(Trace_ELBO, 4, max_plate_nesting=1))
    assert elbo.loss(deeper, lambda: None) == 6.0


@pytest.mark.parametrize("kind", [*AVERAGING, RenyiELBO])
def test_jit_names_differ_only_in_their_flag(kind):
    jit = getattr(infer, f"Jit{kind.__name__}")
    elbo = make(jit, ignore_jit_warnings=True, jit_options={"check_trace": True})
    assert (kind.jit, jit.jit) == (False, True)
    assert elbo.loss(normal_model, point_guide) == pytest.approx(FIT + PRIOR)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Trace_ELBO, {"num_particles": 0}),
        (Trace_ELBO, {"max_plate_nesting": -1}),
        (Trace_ELBO, {"kl_weight": -1.0}),
        (Trace_ELBO, {"kl_weight": torch.ones(2)}),
        (Trace_ELBO, {"kl_weight": lambda step: math.nan}),
        (RenyiELBO, {"alpha": 1}),
        (RenyiELBO, {"path_derivative": True}),
    ],
)
def test_bad_option_is_refused_by_name(kind, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kind(**options)
