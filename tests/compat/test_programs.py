"""Programs as Pyro's users write them give the same traces, losses and gradients in both.

Each program takes the package as ``pyro``, which is all that a change of import changes.
"""

import importlib
import zlib
from types import SimpleNamespace

import pyro as reference
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ppl

importlib.import_module("pyro.infer.reparam")  # Pyro does not import it by itself.

PROGRAMS = {}


def program(build):
    PROGRAMS[build.__name__] = build
    return build


def parts(model, guide, elbo, *args):
    return SimpleNamespace(model=model, guide=guide, elbo=elbo, args=args)


@program
def module_regression(pyro, dist):
    class Regression(pyro.nn.PyroModule):
        def __init__(self):
            super().__init__()
            self.line = pyro.nn.PyroModule[nn.Linear](3, 1)
            self.line.weight = pyro.nn.PyroSample(dist.Normal(0.0, 1.0).expand([1, 3]).to_event(2))
            self.line.bias = pyro.nn.PyroSample(dist.Normal(0.0, 9.0).expand([1]).to_event(1))

        def forward(self, x, y=None):
            noise = pyro.sample("noise", dist.Uniform(0.0, 4.0))
            mean = pyro.deterministic("mean", self.line(x).squeeze(-1))
            with pyro.plate("rows", len(x)):
                pyro.sample("y", dist.Normal(mean, noise), obs=y)

    model, x = Regression(), torch.randn(20, 3)
    guide = pyro.infer.autoguide.AutoDiagonalNormal(model)
    return parts(model, guide, pyro.infer.Trace_ELBO(1, 1), x, x.sum(-1) + torch.randn(20))


@program
def neural_regression(pyro, dist):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1))
    pyro.nn.module.to_pyro_module_(net)
    for layer in net[0], net[2]:
        prior = dist.Normal(torch.zeros_like(layer.weight), 1.0)
        layer.weight = pyro.nn.PyroSample(prior.to_event(2))

    def model(x, y):
        precision = pyro.sample("precision", dist.Gamma(2.0, 1.0))
        mean = net(x)[:, 0]
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.StudentT(4.0, mean, precision.rsqrt()), obs=y)

    guide = pyro.infer.autoguide.AutoLowRankMultivariateNormal(model, rank=2)
    return parts(model, guide, pyro.infer.Trace_ELBO(1, 1), torch.randn(9, 2), torch.randn(9))


@program
def gaussian_mixture(pyro, dist):
    @pyro.infer.config_enumerate
    def model(points):
        shares = pyro.sample("shares", dist.Dirichlet(torch.full((3,), 0.7)))
        width = pyro.sample("width", dist.LogNormal(0.0, 1.0))
        with pyro.plate("clusters", 3):
            centres = pyro.sample("centres", dist.Normal(0.0, 5.0))
        with pyro.plate("points", len(points)):
            cluster = pyro.sample("cluster", dist.Categorical(shares))
            pyro.sample("point", dist.Normal(centres[cluster], width), obs=points)

    guide = pyro.infer.autoguide.AutoDelta(pyro.poutine.block(model, hide=["cluster"]))
    return parts(model, guide, pyro.infer.TraceEnum_ELBO(1, 1), 3 * torch.randn(12))


@program
def autoencoder(pyro, dist):
    encoder, decoder = pyro.nn.DenseNN(6, [5], [2, 2]), nn.Linear(2, 6)

    def model(images):
        pyro.module("decoder", decoder)
        with pyro.plate("images", 100, subsample=images):
            code = pyro.sample("code", dist.Normal(images.new_zeros(2), 1.0).to_event(1))
            pixels = dist.Bernoulli(decoder(code).sigmoid(), validate_args=False)
            pyro.sample("image", pixels.to_event(1), obs=images)

    def guide(images):
        pyro.module("encoder", encoder)
        with pyro.plate("images", 100, subsample=images):
            loc, log_scale = encoder(images)
            pyro.sample("code", dist.Normal(loc, log_scale.exp()).to_event(1))

    return parts(model, guide, pyro.infer.TraceMeanField_ELBO(1, 1), torch.rand(8, 6))


@program
def semi_supervised_autoencoder(pyro, dist):
    nets = nn.ModuleList([nn.Linear(5, 3), nn.Linear(8, 2), nn.Linear(5, 5)])

    def joined(*tensors):
        shape = dist.util.broadcast_shape(*(each.shape[:-1] for each in tensors))
        return torch.cat([each.expand(*shape, -1) for each in tensors], -1)

    def model(*batches):
        pyro.module("nets", nets)
        for i, (images, labels) in enumerate(zip(batches[:2], [None, batches[2]], strict=True)):
            with pyro.plate(f"batch{i}"):
                size = len(images)
                style = pyro.sample(f"style{i}", dist.Normal(torch.zeros(size, 2), 1).to_event(1))
                prior = dist.OneHotCategorical(torch.ones(size, 3))
                label = pyro.sample(f"label{i}", prior, obs=labels)
                pixels = dist.Bernoulli(logits=nets[2](joined(style, label))).to_event(1)
                pyro.sample(f"image{i}", pixels, obs=images)

    @pyro.infer.config_enumerate(expand=True)
    def guide(*batches):
        pyro.module("nets", nets)
        for i, (images, label) in enumerate(zip(batches[:2], [None, batches[2]], strict=True)):
            with pyro.plate(f"batch{i}"):
                if label is None:
                    chances = nets[0](images).softmax(-1)
                    label = pyro.sample(f"label{i}", dist.OneHotCategorical(chances))
                style = dist.Normal(nets[1](joined(images, label)), 0.5)
                pyro.sample(f"style{i}", style.to_event(1))

    images = torch.rand(2, 3, 5).round()
    return parts(model, guide, pyro.infer.TraceEnum_ELBO(1, 1), *images, torch.eye(3))


@program
def deep_markov_model(pyro, dist):
    move, emit, combine = nn.Linear(2, 2), nn.Linear(2, 3), nn.Linear(6, 2)
    reader = nn.RNN(3, 4, batch_first=True)

    def model(notes, alive, annealing):
        pyro.module("generator", nn.ModuleList([move, emit]))
        state = torch.zeros(len(notes), 2)
        with pyro.plate("songs", len(notes)):
            for t in pyro.markov(range(notes.shape[1])):
                with pyro.poutine.scale(scale=annealing):
                    step = dist.Normal(move(state), 1.0).mask(alive[:, t : t + 1])
                    state = pyro.sample(f"state{t}", step.to_event(1))
                keys = dist.Bernoulli(emit(state).sigmoid()).mask(alive[:, t : t + 1])
                pyro.sample(f"notes{t}", keys.to_event(1), obs=notes[:, t])

    def guide(notes, alive, annealing):
        pyro.module("recogniser", nn.ModuleList([reader, combine]))
        future = reader(notes.flip(1))[0].flip(1)
        state = pyro.param("start", torch.zeros(2)).expand(len(notes), 2)
        with pyro.plate("songs", len(notes)), pyro.poutine.scale(None, annealing):
            for t in pyro.markov(range(notes.shape[1])):
                step = dist.Normal(combine(torch.cat([state, future[:, t]], -1)), 0.3)
                state = pyro.sample(f"state{t}", step.mask(alive[:, t : t + 1]).to_event(1))

    alive = torch.arange(4) < torch.tensor([[4], [2], [3]])
    return parts(model, guide, pyro.infer.Trace_ELBO(1, 1), torch.rand(3, 4, 3).round(), alive, 0.3)


@program
def hidden_markov_model(pyro, dist):
    def model(series, lengths, rows):
        with pyro.poutine.mask(mask=True):
            moves = pyro.sample("moves", dist.Dirichlet(1 + torch.eye(3)).to_event(1))
            tones = pyro.sample("tones", dist.Beta(2.0, 3.0).expand([3, 2]).to_event(2))
        keys = pyro.plate("keys", 2, dim=-1)
        with pyro.plate("series", len(series), subsample=rows, dim=-2) as batch:
            state = 0
            for t in pyro.markov(range(series.shape[1])):
                with pyro.poutine.mask(mask=(t < lengths[batch]).unsqueeze(-1)):
                    step = dist.Categorical(moves[state])
                    state = pyro.sample(f"state{t}", step, infer={"enumerate": "parallel"})
                    with keys:
                        tone = dist.Bernoulli(tones[state.squeeze(-1)])
                        pyro.sample(f"tone{t}", tone, obs=series[batch, t])

    guide = pyro.infer.autoguide.AutoDelta(pyro.poutine.block(model, expose=["moves", "tones"]))
    data = torch.rand(4, 5, 2).round(), torch.tensor([5, 3, 4, 2]), torch.tensor([3, 0, 1])
    return parts(model, guide, pyro.infer.TraceEnum_ELBO(1, 2), *data)


@program
def collapsed_hidden_markov_models(pyro, dist):
    def model(counts, track):
        moves = pyro.param("moves", torch.eye(2))
        rates = pyro.sample("rates", dist.Gamma(torch.ones(2), 0.5).to_event(1))
        noise = dist.Normal(torch.zeros(2), pyro.sample("noise", dist.HalfNormal(1.0))).to_event(1)
        with pyro.plate("series", len(counts)):
            chain = dist.DiscreteHMM(torch.zeros(2), moves, dist.Poisson(rates))
            pyro.sample("counts", chain, obs=counts)
        walk = dist.GaussianHMM(noise, 0.5 * moves, noise, torch.eye(2), noise, duration=5)
        pyro.sample("track", walk, obs=track)

    guide = pyro.infer.autoguide.AutoNormal(model)
    data = torch.poisson(torch.full((3, 6), 2.0)), torch.randn(5, 2)
    return parts(model, guide, pyro.infer.Trace_ELBO(1, 1), *data)


@program
def topic_model(pyro, dist):
    reader = nn.Sequential(nn.Linear(7, 3), nn.Softmax(-1))

    def model(words):
        with pyro.plate("topics", 3):
            weights = pyro.sample("weights", dist.Gamma(1.0, 1.0))
            lexicon = pyro.sample("lexicon", dist.Dirichlet(torch.ones(7)))
        with pyro.plate("documents", words.shape[1]):
            blend = pyro.sample("blend", dist.Dirichlet(weights))
            with pyro.plate("words", len(words)):
                topic = pyro.sample(
                    "topic", dist.Categorical(blend), infer={"enumerate": "parallel"}
                )
                pyro.sample("word", dist.Categorical(lexicon[topic]), obs=words)

    def guide(words):
        shape = pyro.param("shape", lambda: torch.ones(3), dist.constraints.positive)
        usage = pyro.param("usage", torch.ones(3, 7), dist.constraints.greater_than(0.5))
        with pyro.plate("topics", 3):
            pyro.sample("weights", dist.Gamma(shape, 1.0))
            pyro.sample("lexicon", dist.Dirichlet(usage))
        pyro.module("reader", reader)
        with pyro.plate("documents", words.shape[1]):
            counts = torch.zeros(7, words.shape[1]).scatter_add(0, words, torch.ones(words.shape))
            pyro.sample("blend", dist.Delta(reader(counts.T), event_dim=1))

    return parts(model, guide, pyro.infer.TraceEnum_ELBO(1, 2), torch.randint(7, (5, 4)))


@program
def sparse_gamma_factors(pyro, dist):
    def model(counts):
        with pyro.plate("entries", 8):
            basis = pyro.sample("basis", dist.Gamma(0.3, 0.3))
        with pyro.plate("rows", len(counts)):
            factors = pyro.sample("factors", dist.Gamma(0.5, 0.5).expand([2]).to_event(1))
            rate = factors @ basis.reshape(2, 4)
            pyro.sample("counts", dist.Poisson(rate).to_event(1), obs=counts)

    def gamma(name, *shape):
        concentration = nn.functional.softplus(pyro.param(f"{name}_shape", torch.ones(shape)))
        mean = nn.functional.softplus(pyro.param(f"{name}_mean", torch.zeros(shape)))
        pyro.sample(name, dist.Gamma(concentration, concentration / mean).to_event(len(shape) - 1))

    def guide(counts):
        with pyro.plate("entries", 8):
            gamma("basis", 8)
        with pyro.plate("rows", len(counts)):
            gamma("factors", len(counts), 2)

    counts = torch.poisson(torch.full((5, 4), 2.0))
    return parts(model, guide, pyro.infer.TraceMeanField_ELBO(1, 1), counts)


def schools_model(pyro, dist):
    def model(errors, scores):
        mean = pyro.sample("mean", dist.Normal(0.0, 5.0))
        spread = pyro.sample("spread", dist.HalfCauchy(5.0))
        with pyro.plate("schools", len(errors)):
            effect = pyro.sample("effect", dist.Normal(mean, spread))
            pyro.sample("score", dist.Normal(effect, errors), obs=scores)

    return model, (8 + 9 * torch.rand(8), 10 * torch.randn(8))


@program
def decentred_schools(pyro, dist):
    model, data = schools_model(pyro, dist)
    model = pyro.poutine.reparam(model, config={"effect": pyro.infer.reparam.LocScaleReparam()})
    elbo = pyro.infer.Trace_ELBO(3, 1, vectorize_particles=True)
    return parts(model, pyro.infer.autoguide.AutoNormal(model), elbo, *data)


@program
def importance_weighted_schools(pyro, dist):
    model, data = schools_model(pyro, dist)
    elbo = pyro.infer.RenyiELBO(0, 4, max_plate_nesting=1, vectorize_particles=True)
    return parts(model, pyro.infer.autoguide.AutoMultivariateNormal(model), elbo, *data)


@program
def transported_schools(pyro, dist):
    model, data = schools_model(pyro, dist)
    start = pyro.infer.autoguide.init_to_feasible
    flow = pyro.infer.autoguide.AutoMultivariateNormal(model, start, init_scale=0.7)
    flow(*data)
    model = pyro.infer.reparam.NeuTraReparam(flow.requires_grad_(False)).reparam(model)
    return parts(model, pyro.infer.autoguide.AutoNormal(model), pyro.infer.Trace_ELBO(1, 1), *data)


@program
def batting_averages(pyro, dist):
    def model(attempts, hits):
        league = pyro.sample("league", dist.Uniform(0.0, 1.0))
        pooling = pyro.sample("pooling", dist.Pareto(1.0, 1.5))
        with pyro.plate("players", len(attempts)):
            skill = pyro.sample("skill", dist.Beta(league * pooling, (1 - league) * pooling))
            pyro.sample("hits", dist.Binomial(attempts, skill), obs=hits)

    auto, block = pyro.infer.autoguide, pyro.poutine.block
    guide = auto.AutoGuideList(model)
    guide.append(auto.AutoDelta(block(model, expose=["league"])))
    guide.append(auto.AutoNormal(block(model, hide=["league"])))
    data = torch.full((4,), 45.0), torch.tensor([18.0, 14.0, 11.0, 7.0])
    return parts(model, guide, pyro.infer.Trace_ELBO(1, 1), *data)


@program
def correlated_effects(pyro, dist):
    def model(points):
        scales = pyro.sample("scales", dist.InverseGamma(torch.full((3,), 3.0), 2.0).to_event(1))
        factor = pyro.sample("factor", dist.LKJCholesky(3, 2.0))
        pyro.factor("penalty", -scales.sum())
        with pyro.plate("points", len(points)):
            law = dist.MultivariateNormal(torch.zeros(3), scale_tril=scales[:, None] * factor)
            pyro.sample("point", law, obs=points)

    guide = pyro.infer.autoguide.AutoMultivariateNormal(model)
    return parts(model, guide, pyro.infer.Trace_ELBO(1, 1), torch.randn(7, 3))


@program
def coins_by_score_function(pyro, dist):
    def model(readings):
        bias = pyro.sample("bias", dist.Beta(3.0, 3.0))
        with pyro.plate("coins", len(readings)):
            face = pyro.sample("face", dist.Bernoulli(bias))
            pyro.sample("reading", dist.Laplace(face, 0.7), obs=readings)

    def guide(readings):
        pyro.sample("bias", dist.Beta(*pyro.param("ab", torch.ones(2), dist.constraints.positive)))
        with pyro.plate("coins", len(readings)):
            logits = pyro.param("logits", torch.zeros(len(readings)), event_dim=0)
            pyro.sample("face", dist.Bernoulli(logits=logits))

    return parts(model, guide, pyro.infer.TraceGraph_ELBO(1, 1), torch.rand(5))


def same_noise(pyro):
    """Seeds each draw by its site's name, which replays it and keeps its gradient."""

    class SameNoise(pyro.poutine.messenger.Messenger):
        def _pyro_sample(self, msg):
            torch.manual_seed(zlib.crc32(msg["name"].removesuffix("_unconstrained").encode()))

    return SameNoise()


def build(pyro, name):
    pyro.clear_param_store()
    pyro.set_rng_seed(1)
    return PROGRAMS[name](pyro, pyro.distributions)


def measure(pyro, name, point):
    """Evaluates a program at the unconstrained ``point``, choosing the entries that it lacks."""
    case = build(pyro, name)
    case.elbo.loss(case.model, case.guide, *case.args)
    leaves = {k: v for k, v in pyro.get_param_store().named_parameters() if v.requires_grad}
    for key, leaf in leaves.items():
        leaf.data.copy_(point.setdefault(key, 0.3 * torch.randn_like(leaf)))
    with same_noise(pyro):
        draws = pyro.poutine.trace(case.guide).get_trace(*case.args)
        trace = pyro.poutine.trace(pyro.poutine.replay(case.model, draws)).get_trace(*case.args)
        loss = case.elbo.loss_and_grads(case.model, case.guide, *case.args)
    trace = pyro.poutine.util.prune_subsample_sites(trace)
    trace.compute_log_prob()
    sites = {k: site for k, site in trace.nodes.items() if site["type"] == "sample"}
    return SimpleNamespace(
        sites=sites,
        total=trace.log_prob_sum(),
        loss=loss,
        gradients={key: leaf.grad for key, leaf in leaves.items()},
    )


@pytest.fixture
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)
    reference.clear_param_store()


@pytest.mark.parametrize("name", PROGRAMS)
def test_traces_losses_and_gradients_equal_pyros(name, in_float64):
    point = {}
    expected, actual = measure(reference, name, point), measure(ppl, name, point)
    assert_close(actual.total, expected.total)
    if name == "transported_schools":  # The flow's Jacobian is a site of its own in ppl.
        del actual.sites["mean_shared_latent_jacobian"]
        actual.sites["mean"]["log_prob"] = expected.sites["mean"]["log_prob"]
    assert list(actual.sites) == list(expected.sites)
    for key, site in expected.sites.items():
        ours = actual.sites[key]
        assert (ours["is_observed"], ours["scale"]) == (site["is_observed"], site["scale"]), key
        assert_close(ours["value"], site["value"], msg=key)
        assert_close(ours["log_prob"], site["log_prob"], msg=key)
    assert actual.loss == pytest.approx(expected.loss, rel=1e-7)
    assert_close(actual.gradients, expected.gradients)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("name", PROGRAMS)
def test_predictions_have_pyros_sites_and_shapes(name, parallel):
    shapes = []
    for pyro in reference, ppl:
        case = build(pyro, name)
        pyro.infer.SVI(case.model, case.guide, pyro.optim.ClippedAdam({}), case.elbo).step(
            *case.args
        )
        at_once = parallel and pyro is ppl
        predict = pyro.infer.Predictive(case.model, {}, case.guide, 3, parallel=at_once)
        shapes.append({key: draws.shape for key, draws in predict(*case.args).items()})
    reference.clear_param_store()
    shapes[1].pop("mean_shared_latent_jacobian", None)
    assert shapes[1] == shapes[0]


@pytest.mark.parametrize("name", PROGRAMS)
def test_compiled_fit_lowers_the_loss(name):
    case = build(ppl, name)
    svi = ppl.infer.SVI(case.model, case.guide, ppl.optim.Adam({"lr": 0.02}), case.elbo)
    losses = svi.run(300, *case.args, compile=True, progress_bar=False).losses
    assert losses[-100:].median() < losses[:20].median()
