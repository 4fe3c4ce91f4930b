"""Every guide, reparameteriser, module and distribution compiles, with the eager mean loss."""

import pytest
import torch
import zuko
from scipy import stats
from torch import nn

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.distributions.flows import FlowDistribution, import_zuko
from ppl.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, autoguide, reparam
from ppl.nn import PyroModule, PyroModuleList, PyroParam, PyroSample

import_zuko()


def check(model, guide, elbo=None, eager_steps=30):
    """Compares mean losses at fixed parameters, and returns the operators left to torch."""
    svi = SVI(model, guide, ppl.optim.SGD({"lr": 0.0}), elbo or Trace_ELBO())
    eager = torch.tensor([svi.evaluate_loss() for _ in range(eager_steps)])
    result = svi.run(10 * eager_steps, compile=True, progress_bar=False)
    losses = result.losses
    error = losses.std().item() * (1.1 / eager_steps) ** 0.5
    assert losses.mean().item() == pytest.approx(eager.mean().item(), abs=5 * error + 1e-3)
    return result.torch_operators


def tril(a):
    return a.expand(3).diag() + a.new_ones(3, 3).tril(-1) / 4


def vector(a):
    return a * a.new_tensor([1.0, 2.0, 3.0])


def noise(a):
    return dist.Normal(vector(a), a).to_event(1)


# Each builds a distribution from one positive number.
FAMILIES = {
    "AsymmetricLaplace": lambda a: dist.AsymmetricLaplace(a, a, a),
    "Bernoulli": lambda a: dist.Bernoulli(a / 3),
    "Bernoulli logits": lambda a: dist.Bernoulli(logits=a),
    "Beta": lambda a: dist.Beta(a, 2 * a),
    "BetaBinomial": lambda a: dist.BetaBinomial(a, a, 7),
    "Binomial": lambda a: dist.Binomial(7, logits=a),
    "Categorical": lambda a: dist.Categorical(vector(a) + 1),
    "Cauchy": lambda a: dist.Cauchy(a, a),
    "Chi2": lambda a: dist.Chi2(3 * a),
    "ContinuousBernoulli": lambda a: dist.ContinuousBernoulli(logits=a),
    "Dirichlet": lambda a: dist.Dirichlet(vector(a)),
    "DirichletMultinomial": lambda a: dist.DirichletMultinomial(vector(a), 5),
    "DiscreteHMM": lambda a: dist.DiscreteHMM(
        vector(a), tril(a), dist.Normal(vector(a), 1.0), duration=3
    ),
    "Empirical": lambda a: dist.Empirical(vector(torch.ones_like(a)), vector(a)),
    "Exponential": dist.Exponential,
    "FisherSnedecor": lambda a: dist.FisherSnedecor(5 * a, 7 * a),
    "FoldedDistribution": lambda a: dist.FoldedDistribution(dist.Normal(a, a)),
    "Gamma": lambda a: dist.Gamma(a, a),
    "GammaPoisson": lambda a: dist.GammaPoisson(a, a),
    "GaussianHMM": lambda a: dist.GaussianHMM(
        noise(a), tril(a) / 2, noise(a), tril(a), noise(a), duration=2
    ),
    "GeneralizedPareto": lambda a: dist.GeneralizedPareto(0.0, a, a / 9),
    "Geometric": lambda a: dist.Geometric(a / 3),
    "Gumbel": lambda a: dist.Gumbel(a, a),
    "HalfCauchy": dist.HalfCauchy,
    "HalfNormal": dist.HalfNormal,
    "InverseGamma": lambda a: dist.InverseGamma(3 * a, a),
    "Kumaraswamy": lambda a: dist.Kumaraswamy(a, 2 * a),
    "LKJ": lambda a: dist.LKJ(3, 2 * a),
    "LKJCholesky": lambda a: dist.LKJCholesky(3, a),
    "Laplace": lambda a: dist.Laplace(a, a),
    "LogNormal": lambda a: dist.LogNormal(a, a),
    "Logistic": lambda a: dist.Logistic(a, a),
    "LogisticNormal": lambda a: dist.LogisticNormal(vector(a) / 3, a),
    "LowRankMultivariateNormal": lambda a: dist.LowRankMultivariateNormal(
        vector(a), tril(a)[:, :2], vector(a)
    ),
    "MaskedMixture": lambda a: dist.MaskedMixture(
        vector(a) > a, dist.Normal(a, a), dist.Gamma(a, a)
    ).to_event(1),
    "MixtureSameFamily": lambda a: dist.MixtureSameFamily(
        dist.Categorical(logits=vector(a)), dist.Normal(vector(a), a)
    ),
    "Multinomial": lambda a: dist.Multinomial(5, logits=vector(a)),
    "MultivariateNormal": lambda a: dist.MultivariateNormal(vector(a), tril(a) @ tril(a).T),
    "MultivariateStudentT": lambda a: dist.MultivariateStudentT(5 * a, vector(a), tril(a)),
    "NegativeBinomial": lambda a: dist.NegativeBinomial(a, logits=a),
    "Normal": lambda a: dist.Normal(a, a),
    "OneHotCategorical": lambda a: dist.OneHotCategorical(logits=vector(a)),
    "OneHotCategoricalStraightThrough": lambda a: dist.OneHotCategoricalStraightThrough(vector(a)),
    "OrderedLogistic": lambda a: dist.OrderedLogistic(a, vector(a)),
    "Pareto": lambda a: dist.Pareto(1.0, 3 * a),
    "Poisson": dist.Poisson,
    "RelaxedBernoulli": lambda a: dist.RelaxedBernoulli(a, logits=a),
    "RelaxedBernoulliStraightThrough": lambda a: dist.RelaxedBernoulliStraightThrough(a, a / 3),
    "RelaxedOneHotCategorical": lambda a: dist.RelaxedOneHotCategorical(a, vector(a)),
    "RelaxedOneHotCategoricalStraightThrough": lambda a: (
        dist.RelaxedOneHotCategoricalStraightThrough(a, vector(a))
    ),
    "StudentT": lambda a: dist.StudentT(3 * a, a, a),
    "TransformedDistribution": lambda a: dist.TransformedDistribution(
        noise(a / 3), dist.transforms.OrderedTransform()
    ),
    "TruncatedNormal": lambda a: dist.TruncatedNormal(a, a, 0.0, 3.0),
    "Uniform": lambda a: dist.Uniform(-2 / a, 2 / a),
    "VonMises": lambda a: dist.VonMises(a, a),
    "Weibull": lambda a: dist.Weibull(a, a),
    "Wishart": lambda a: dist.Wishart(6 * a, scale_tril=tril(a)),
    "ZeroInflatedDistribution": lambda a: dist.ZeroInflatedDistribution(
        dist.LogNormal(a, a), gate=a / 3
    ),
    "ZeroInflatedNegativeBinomial": lambda a: dist.ZeroInflatedNegativeBinomial(
        a, logits=a, gate_logits=-a
    ),
    "ZeroInflatedPoisson": lambda a: dist.ZeroInflatedPoisson(a, gate=a / 3),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_distribution_as_guide_prior_and_likelihood(name):
    family = FAMILIES[name]
    data = family(torch.tensor(1.3)).sample((4,))

    def model():
        law = family(ppl.param("p", torch.tensor(1.0)))
        with ppl.plate("latents", 20):
            ppl.sample("z", law)
        with ppl.plate("rows", 4):
            ppl.sample("x", law, obs=data)

    def guide():
        with ppl.plate("latents", 20):
            ppl.sample("z", family(ppl.param("q", torch.tensor(1.3))))

    check(model, guide)


@pytest.mark.parametrize("name", FAMILIES)
def test_distribution_follows_its_parameters_dtype_and_device(name):
    number, keep = torch.tensor(1.3, dtype=torch.float64), torch.tensor([True, False])
    with torch.device("meta"):
        fn = FAMILIES[name](number).expand([2])
        draw = fn()
        scores = [fn.mask(mask).log_prob(draw) for mask in (True, keep, False)]
    assert draw.is_cpu and draw.dtype in (torch.float64, torch.int64)
    assert all(score.is_cpu and score.dtype == torch.float64 for score in scores)


@pytest.mark.parametrize("name", FAMILIES)
def test_parallel_prediction_runs_at_once_and_keeps_draws_apart(name):
    runs = []

    def model():
        runs.append(None)
        ppl.sample("x", FAMILIES[name](ppl.sample("p", dist.LogNormal(0.0, 1.0))))

    numbers = torch.tensor([0.7, 2.0]).repeat(1000)
    draws = Predictive(model, {"p": numbers}, parallel=True)()["x"]
    assert len(runs) == 2
    for start, number in enumerate(numbers[:2]):
        law = FAMILIES[name](number)
        for summary in law.log_prob, lambda x: x.reshape(len(x), -1)[:, -1]:
            ours, direct = (summary(x.clone()).double() for x in (draws[start::2], law([1000])))
            assert (
                stats.ks_2samp(
                    ours.round(decimals=3), direct.round(decimals=3), method="asymp"
                ).pvalue
                > 1e-4
            )


SCORES = torch.tensor([1.0, -0.5, 2.0, 0.3])


def hierarchy():
    mean = ppl.sample("mean", dist.Normal(0.0, 1.0))
    spread = ppl.sample("spread", dist.LogNormal(0.0, 0.3))
    with ppl.plate("groups", 4):
        effect = ppl.sample("effect", dist.Normal(mean, spread))
        ppl.sample("score", dist.Normal(effect, 1.0), obs=SCORES)


def awkward_supports():
    top = ppl.sample("top", dist.LogNormal(0.0, 0.3))
    shares = ppl.sample("shares", dist.Dirichlet(torch.ones(3)))
    factor = ppl.sample("factor", dist.LKJCholesky(3, 2.0))
    with ppl.plate("groups", 4, subsample_size=2) as rows:
        level = ppl.sample("level", dist.Uniform(0.0, top))
        score = dist.Normal(level + shares[0] + factor[1, 0], 1.0)
        ppl.sample("score", score, obs=SCORES[rows])


def in_parts(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDelta(poutine.block(model, expose=["mean", "top"])))
    guide.append(autoguide.AutoNormal(poutine.block(model, hide=["mean", "top"])))
    return guide


GUIDES = {
    "AutoNormal": autoguide.AutoNormal,
    "AutoDelta": autoguide.AutoDelta,
    "AutoDiagonalNormal": autoguide.AutoDiagonalNormal,
    "AutoMultivariateNormal": autoguide.AutoMultivariateNormal,
    "AutoLowRankMultivariateNormal": autoguide.AutoLowRankMultivariateNormal,
    "AutoLaplaceApproximation": autoguide.AutoLaplaceApproximation,
    "AutoGuideList": in_parts,
    "AutoIAFNormal": autoguide.AutoIAFNormal,
    "AutoNormalizingFlow": lambda model: autoguide.AutoNormalizingFlow(
        model, lambda size: zuko.flows.MaskedAutoregressiveTransform(size, hidden_features=[8])
    ),
}


@pytest.mark.parametrize("model", [hierarchy, awkward_supports])
@pytest.mark.parametrize("name", GUIDES)
def test_guide(name, model):
    check(model, GUIDES[name](model))


@pytest.mark.parametrize(
    "name", [name for name in GUIDES if "IAF" not in name and "Flow" not in name]
)
def test_guide_follows_the_models_dtype_and_device(name):
    one, elbo = torch.ones((), dtype=torch.float64), Trace_ELBO()

    def model():
        top = ppl.sample("top", dist.LogNormal(0.0, one))
        ppl.sample("factor", dist.LKJCholesky(3, one))
        with ppl.plate("groups", 3, device="cpu"):
            ppl.sample("level", dist.Uniform(0.0, top))

    with torch.device("meta"):
        guide = GUIDES[name](model)
        results = [elbo.differentiable_loss(model, guide), *guide.median().values()]
        results += Predictive(model, guide=guide, num_samples=2, parallel=True)().values()
    assert all(each.is_cpu and each.dtype == torch.float64 for each in results)


def test_discrete_and_callable_parts():
    def model():
        mean = ppl.sample("mean", dist.Normal(0.0, 1.0))
        with ppl.plate("groups", 4):
            kind = ppl.sample("kind", dist.Bernoulli(0.3), infer={"enumerate": "parallel"})
            ppl.sample("score", dist.Normal(mean + kind, 1.0), obs=SCORES)

    guide = autoguide.AutoGuideList(model)
    guide.append(lambda: ppl.sample("mean", dist.Normal(ppl.param("m", torch.zeros(())), 0.3)))
    guide.append(autoguide.AutoDiscreteParallel(poutine.block(model, expose=["kind"])))
    assert not check(model, guide, TraceEnum_ELBO())


def transported(model):
    flow = autoguide.AutoIAFNormal(model)
    flow()
    return reparam.NeuTraReparam(flow.requires_grad_(False)).reparam(model)


REPARAMETERISERS = {
    "LocScaleReparam": poutine.reparam(config={"effect": reparam.LocScaleReparam()}),
    "TransformReparam": poutine.reparam(config={"spread": reparam.TransformReparam()}),
    "AutoReparam": reparam.AutoReparam(),
    "NeuTraReparam": transported,
}


@pytest.mark.parametrize("name", REPARAMETERISERS)
def test_reparameteriser(name):
    model = REPARAMETERISERS[name](hierarchy)
    assert not check(model, autoguide.AutoNormal(model))


@pytest.mark.parametrize("local", [False, True])
def test_module(local):
    class Network(PyroModule):
        def __init__(self):
            super().__init__()
            self.layers = PyroModuleList([PyroModule[nn.Linear](1, 3), nn.Linear(3, 1)])
            self.layers[0].bias = PyroSample(dist.Normal(torch.zeros(3), 1.0).to_event(1))
            self.noise = PyroParam(torch.tensor(1.0), dist.constraints.positive)

        def forward(self):
            mean = self.layers[1](self.layers[0](SCORES[:, None]).tanh())[:, 0]
            with ppl.plate("rows", 4):
                ppl.sample("score", dist.Normal(mean, self.noise), obs=SCORES)

    with ppl.settings.context(module_local_params=local):
        model = Network()
        assert not check(model, autoguide.AutoNormal(model))


def test_flow_as_a_likelihood():
    flow = zuko.flows.NSF(2, transforms=1, hidden_features=[4])

    def model():
        ppl.module("flow", flow)
        with ppl.plate("rows", 2):
            ppl.sample("x", FlowDistribution(flow()), obs=SCORES.reshape(2, 2))

    check(model, lambda: None)
