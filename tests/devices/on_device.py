"""What must work on an accelerator. ``PPL_TEST_DEVICE`` names a real one, and else one is emulated.

The emulation changes torch for good, so ``test_devices.py`` gives this file a process of its own.
"""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from torch import nn

import ppl
import ppl.distributions as dist
from ppl.compiler import jit
from ppl.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, autoguide
from ppl.infer.importance import psis_diagnostic
from ppl.ops import precision, stats


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


HERE = Path(__file__).parent
REAL = os.environ.get("PPL_TEST_DEVICE")
emulated = None if REAL else load(HERE / "emulated.py")
DEVICE = torch.device(REAL) if REAL else emulated.DEVICE
BACKEND = "inductor" if REAL else "fx"
programs = load(HERE.parent / "compiler" / "test_random_programs.py")
# Three data with unit noise and a standard prior give the level this posterior.
DATA, MEAN, SD = torch.tensor([1.0, 2.0, 3.0]), 1.5, 0.5


@pytest.fixture(params=["real"] if REAL else ["float64", "no float64"])
def y(request):
    if not REAL:
        emulated.rules.has_float64 = request.param == "float64"
    precision.has_float64.cache_clear()
    yield DATA.to(DEVICE)
    if not REAL:
        emulated.rules.has_float64 = True
    precision.has_float64.cache_clear()


# What works without float64 works with it, and eager gradients on the emulation are slow.
slow = pytest.mark.parametrize("y", ["real" if REAL else "no float64"], indirect=True)


def model(y):
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    with ppl.plate("rows", len(y)):
        ppl.sample("unused", dist.Gamma(20.0, 10.0))
        ppl.sample("y", dist.Normal(level, 1.0), obs=y)


def build(kind=autoguide.AutoNormal, lr=0.03, **options):
    return SVI(model, kind(model), ppl.optim.Adam(lr=lr), Trace_ELBO(**options))


def check(draws, tolerance=0.2):
    assert draws.device.type == DEVICE.type
    assert (draws.mean().item(), draws.std().item()) == pytest.approx((MEAN, SD), abs=tolerance)


@pytest.mark.parametrize("kind", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal])
def test_svi_and_prediction(y, kind):
    svi = build(kind, lr=0.1, num_particles=32, vectorize_particles=True)
    assert not svi.run(60, y, progress_bar=False).compiled
    check(Predictive(model, guide=svi.guide, num_samples=500, parallel=True)(y)["level"])
    middle = svi.guide.quantiles([0.5], y)["level"].item()
    assert middle == pytest.approx(MEAN, abs=0.2)
    assert svi.posterior(y).summary()["level"]["mean"] == pytest.approx(middle, abs=0.1)


def test_plain_priors_meet_data_that_a_model_holds(y):
    def closed():
        with ppl.plate("rows", 3):
            ppl.sample("y", dist.StudentT(3.0, 0.0, 1.0), obs=y)

    expected = -dist.StudentT(3.0, 0.0, 1.0).log_prob(DATA).sum().item()
    assert Trace_ELBO().loss(closed, lambda: None) == pytest.approx(expected, rel=1e-5)


def test_enumeration(y):
    def mixture(y):
        with ppl.plate("rows", 3):
            k = ppl.sample("k", dist.Bernoulli(0.25), infer={"enumerate": "parallel"})
            ppl.sample("y", dist.Normal(2 * k, 1.0), obs=y)

    chances = sum(w * dist.Normal(m, 1.0).log_prob(DATA).exp() for w, m in [(0.75, 0), (0.25, 2)])
    loss = TraceEnum_ELBO().loss(mixture, lambda y: None, y)
    assert loss == pytest.approx(-chances.log().sum().item(), rel=1e-5)


def only_level(y):
    ppl.sample(
        "y", dist.Normal(ppl.sample("level", dist.Normal(0.0, 1.0)), 1.0), obs=y.mean() * 1.5
    )


@slow
@pytest.mark.filterwarnings("ignore::ppl.infer.mcmc.ConvergenceWarning")
def test_nuts(y):
    mcmc = MCMC(NUTS(only_level), 120, 40, disable_progbar=True)
    mcmc.run(y)
    assert mcmc.get_samples()["level"].device.type == DEVICE.type
    assert mcmc.posterior().summary()["level"]["mean"] == pytest.approx(MEAN, abs=0.35)


@slow
def test_fit(y, tmp_path):
    fit = ppl.fit(only_level, y, steps=20, restarts=1, seed=0, progress_bar=False)
    assert fit.summary()["level"]["mean"] == pytest.approx(MEAN, abs=0.2)
    assert fit.predict(num_samples=7)["y"].device.type == DEVICE.type
    fit.save(tmp_path / "fit")
    loaded = ppl.load(tmp_path / "fit", only_level)
    assert loaded.predict(y)["y"].mean().item() == pytest.approx(MEAN, abs=0.3)


def test_laplace(y):
    guide = autoguide.AutoLaplaceApproximation(model)
    SVI(model, guide, ppl.optim.SGD(lr=0.04), Trace_ELBO()).run(30, y, progress_bar=False)
    normal = guide.laplace_approximation(y)
    check(Predictive(model, guide=normal, num_samples=1000, parallel=True)(y)["level"], 0.1)


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: stats.quantile(x, [0.1, 0.5]),
        lambda x: stats.hpdi(x, 0.8),
        lambda x: stats.effective_sample_size(x.reshape(2, 100, 2)),
        lambda x: stats.split_gelman_rubin(x.reshape(2, 100, 2)),
        lambda x: stats.weighed_quantile(x, [0.3], x[:, 0]),
        lambda x: torch.tensor(stats.fit_generalized_pareto(x[:, 0].exp())),
    ],
)
def test_statistics(y, statistic):
    draws = torch.randn(200, 2)
    torch.testing.assert_close(statistic(draws.to(DEVICE)).cpu(), statistic(draws))


def test_psis(y):
    def guide(y):
        ppl.sample("level", dist.Normal(MEAN, 1.0))

    assert psis_diagnostic(only_level, guide, y, num_particles=1000, max_plate_nesting=0) < 0.5


def test_seeds_and_checkpoints_cover_the_generator(y, tmp_path):
    def start():
        ppl.clear_param_store()
        ppl.set_rng_seed(3)
        return (svi := build()), svi.step(y)

    svi, first = start()
    svi.save(tmp_path / "svi")
    later = [svi.step(y) for _ in range(2)]
    assert start()[1] == first
    ppl.clear_param_store()
    (svi := build()).load(tmp_path / "svi")
    assert [svi.step(y) for _ in range(2)] == later


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(1, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 2)
        )

    def guide(self, y):
        ppl.module("network", self)
        loc, log_scale = self.layers(y[:, None]).unbind(-1)
        with ppl.plate("rows", 3):
            ppl.sample("z", dist.Normal(loc, log_scale.exp()))

    def model(self, y):
        with ppl.plate("rows", 3):
            ppl.sample("y", dist.Normal(ppl.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def network_svi(**options):
    ppl.clear_param_store()
    ppl.set_rng_seed(0)
    network = Network().to(DEVICE)
    return SVI(network.model, network.guide, ppl.optim.Adam(lr=0.01), Trace_ELBO(), **options)


@pytest.mark.skipif(bool(REAL), reason="only the emulation counts waits")
@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_waits_once(y, compiles):
    with ppl.settings.context(validate=compiles, backend=BACKEND):
        svi = network_svi(compile=compiles)
        for _ in range(4):
            before = int(emulated.rules.waits)
            svi.step(y)
    assert emulated.rules.waits - before == 1 + compiles  # A compiled step has a status too.


def test_graph_steps_equal_eager_steps(y):
    with ppl.settings.context(backend="fx"):
        eager = network_svi().run(8, y, compile=False, progress_bar=False)
        expected = {name: x.detach().cpu() for name, x in ppl.get_param_store().items()}
        svi = network_svi()
        graph = svi.run(8, y, compile=True, progress_bar=False)
        assert graph.compiled
        torch.testing.assert_close(graph.losses, eager.losses)
        with pytest.raises(ValueError, match="nan"):
            svi.run(3, y * torch.nan, compile=True, progress_bar=False)
    found = {name: x.detach().cpu() for name, x in ppl.get_param_store().items()}
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_the_graph_back_end_fits(y):
    with ppl.settings.context(backend=BACKEND):
        svi = build(lr=0.1, num_particles=32, vectorize_particles=True)
        assert svi.run(60, y, compile=True, progress_bar=False).compiled
    check(Predictive(model, guide=svi.guide, num_samples=500, parallel=True)(y)["level"])


@pytest.mark.parametrize("seed", [s for s in range(32) if s % 16 < 12])
def test_random_programs(seed):
    dtype = precision.widest_float(torch.zeros(1, device=DEVICE))
    inputs = [x.to(DEVICE) for x in programs.random_inputs(seed, dtype)]
    with ppl.settings.context(backend=BACKEND), torch.device(DEVICE):
        actual = jit(programs.program(seed), strict=True)(*inputs)
        expected = programs.program(seed)(*inputs)
    torch.testing.assert_close([x.cpu() for x in actual], [x.cpu() for x in expected])
