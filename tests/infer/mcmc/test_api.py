"""Running chains: options, streams, interruptions, warnings and errors."""

import math
import pickle
import random
import signal
import threading

import pytest
import torch
from scipy import stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.infer import HMC, MCMC, NUTS
from ppl.infer.autoguide import init_to_value
from ppl.infer.mcmc import ConvergenceWarning, MCMCKernel, runs
from ppl.infer.mcmc import threads as scheduling
from ppl.infer.mcmc.util import initialize_model, summary

pytestmark = pytest.mark.filterwarnings("ignore::ppl.infer.mcmc.ConvergenceWarning")
Y = torch.tensor([0.5, 1.5, 1.2, 0.1])


def model(y=Y):
    loc = ppl.sample("loc", dist.Normal(torch.zeros(2), 1.0))
    scale = ppl.sample("scale", dist.LogNormal(0.0, 0.3))
    ppl.sample("y", dist.Normal(loc.sum(), scale), obs=y)


def run(kernel, draws=50, warmup=100, seed=0, **options):
    ppl.set_rng_seed(seed)
    mcmc = MCMC(kernel, draws, warmup, disable_progbar=True, **options)
    mcmc.run()
    return mcmc


@pytest.mark.filterwarnings("error")
def test_healthy_run_is_silent_and_reports_itself(capsys):
    mcmc = MCMC(NUTS(model), 1500, 500, num_chains=2)
    mcmc.run(y=Y)
    assert "4000/4000" in capsys.readouterr().err and mcmc.compile_report.compiled
    grouped = mcmc.get_samples(group_by_chain=True)
    assert grouped["loc"].shape == (2, 1500, 2)
    assert_close(mcmc.get_samples()["scale"], grouped["scale"].flatten())
    assert mcmc.get_samples(7, group_by_chain=True)["loc"].shape == (2, 7, 2)
    found = mcmc.diagnostics()
    assert found["divergences"] == {"chain 0": [], "chain 1": []}
    assert found["acceptance rate"]["chain 1"] > 0.8 and found["loc"]["r_hat"].shape == (2,)
    columns = ["mean", "std", "median", "25.0%", "75.0%", "n_eff", "r_hat"]
    assert list(summary(grouped, prob=0.5)["loc"]) == columns
    mcmc.summary(prob=0.5)
    printed = capsys.readouterr().out.split()
    assert printed[:8] == [*columns, "loc[0]"] and printed[-2:] == ["divergences:", "0"]
    assert float(printed[8]) == pytest.approx(grouped["loc"][..., 0].mean().item(), abs=0.006)


def test_draws_depend_on_the_seed_and_not_on_how_the_work_is_cut(monkeypatch):
    def draws(**options):
        mcmc = run(NUTS(model), 600, num_chains=3, **options)
        return mcmc.get_samples(group_by_chain=True)["loc"]

    expected = draws()
    assert not torch.equal(expected, draws(seed=1)) and not torch.equal(expected[0], expected[1])
    assert torch.equal(expected, draws(hook_fn=lambda *_: None))
    threads, advance = set(), runs.Chain.advance
    monkeypatch.setattr(scheduling, "_cores", lambda: 2)
    monkeypatch.setattr(scheduling, "_rounds_alone", lambda report: 0)
    monkeypatch.setattr(scheduling, "_ROUND_SECONDS", 1e-3)
    monkeypatch.setattr(
        runs.Chain, "advance", lambda *args: threads.add(threading.get_ident()) or advance(*args)
    )
    assert torch.equal(expected, draws())
    assert threads - {threading.get_ident()}


def test_model_that_cannot_compile_takes_the_same_path_eagerly():
    def counting():
        calls.append(None)
        model()

    calls, options = [], {"step_size": 0.2, "adapt_step_size": False}
    compiled = run(NUTS(model, **options), 5, 0)
    with pytest.warns(UserWarning, match="eagerly.*calls"):
        refused = run(NUTS(counting, jit_compile=True, **options), 5, 0)
    for eager in (refused, run(NUTS(model, jit_compile=False, **options), 5, 0)):
        assert not eager.compile_report.compiled
        assert_close(eager.get_samples(), compiled.get_samples(), atol=1e-3, rtol=1e-3)


def test_hook_sees_each_unconstrained_step():
    seen = []
    mcmc = run(NUTS(model), 2, 2, hook_fn=lambda kernel, *step: seen.append(step))
    assert [x[1:] for x in seen] == [("Warmup", 0), ("Warmup", 1), ("Sample", 0), ("Sample", 1)]
    assert_close(seen[-1][0]["scale"].exp(), mcmc.get_samples()["scale"][-1])


def test_starts_are_honoured():
    still = {"step_size": 1e-6, "num_steps": 1, "adapt_step_size": False}
    start = {"loc": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "scale": torch.tensor([0.0, 1.0])}
    draws = run(HMC(model, **still), 1, 0, initial_params=start, num_chains=2).get_samples()
    assert_close(draws, start | {"scale": start["scale"].exp()}, atol=1e-4, rtol=0)
    kernel = HMC(model, init_strategy=init_to_value(values={"scale": 5.0}), **still)
    draws = run(kernel, 1, 0, save_params=["scale"]).get_samples()
    assert_close(draws, {"scale": torch.tensor([5.0])}, atol=1e-4, rtol=0)


def test_potential_is_minus_the_log_joint_with_its_jacobian():
    params, potential, transforms, trace = initialize_model(model, (Y,))
    loc, scale = params["loc"], transforms["scale"].inv(params["scale"])
    expected = stats.norm.logpdf(loc).sum() + stats.norm.logpdf(params["scale"], scale=0.3)
    expected += stats.norm.logpdf(Y, loc.sum(), scale).sum()
    assert potential(params).dtype == torch.float32
    assert potential(params).item() == pytest.approx(-expected, rel=1e-5)
    assert_close(trace.nodes["scale"]["value"], scale)


def test_kernel_driven_by_hand_sees_its_data_change():
    centre = torch.zeros(())
    kernel = NUTS(lambda: ppl.sample("x", dist.Normal(centre, 1.0)))
    kernel.setup(50)
    params, path = kernel.initial_params, []
    for step in range(400):
        centre.fill_(10.0 * (step >= 200))
        path.append((params := kernel.sample(params))["x"])
    means = torch.stack(path).view(4, 100).mean(1)[1::2]
    assert means.tolist() == pytest.approx([0, 10], abs=0.5)


def test_users_own_kernel():
    class Count(MCMCKernel):
        def setup(self, warmup_steps):
            self.initial_params = {"n": torch.zeros(())}

        def sample(self, params):
            return {"n": params["n"] + 1}

        def diagnostics(self):
            return {"mood": "fine"}

    mcmc = run(Count(), 2, 3, num_chains=2)
    assert mcmc.get_samples()["n"].tolist() == [4, 5, 4, 5]
    assert mcmc.diagnostics()["mood"] == {"chain 0": "fine", "chain 1": "fine"}


def test_ctrl_c_keeps_the_draws_so_far(monkeypatch):
    def show(self, bar, done, slowest, details):
        if slowest > 200:
            signal.raise_signal(signal.SIGINT)

    mcmc = MCMC(NUTS(model), 1_000_000, 100, num_chains=2, disable_progbar=True)
    ppl.set_rng_seed(0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.RunPlan, "show", show)
        patch.setattr(scheduling, "_ROUND_SECONDS", 0.01)
        mcmc.run()
    kept = mcmc.get_samples(group_by_chain=True)["loc"]
    assert 100 < kept.shape[1] < 1_000_000 and (mcmc.get_samples()["loc"] != 0).all()
    whole = run(NUTS(model), 100, num_chains=2).get_samples(group_by_chain=True)["loc"]
    assert torch.equal(kept[:, :100], whole)


def test_error_of_the_model_is_not_a_divergence():
    def fussy():
        if ppl.sample("x", dist.Normal(0.0, 1.0)) > 2.2:
            raise ValueError("too large")

    with pytest.raises(ValueError, match="too large"):
        run(NUTS(fussy), 5000)


@pytest.mark.parametrize("jit_compile", [None, False])
@pytest.mark.parametrize(
    "wall",
    [
        lambda x: ppl.sample("y", dist.Uniform(-x, x), obs=torch.tensor(0.0)),
        lambda x: ppl.sample("y", dist.Uniform(-5.0, x), obs=torch.tensor(0.0)),
        lambda x: ppl.factor("y", torch.linalg.cholesky(x.reshape(1, 1)).sum()),
        lambda x: ppl.factor("y", x.sqrt()),
        lambda x: ppl.factor("y", torch.where(x > 0, 0, math.inf)),
    ],
    ids=["parameter", "support", "factorisation", "NaN", "infinity"],
)
def test_invalid_region_is_a_divergence(wall, jit_compile):
    kernel = NUTS(
        lambda: wall(ppl.sample("x", dist.Normal(0.5, 1.0))),
        step_size=0.7,
        adapt_step_size=False,
        jit_compile=jit_compile,
    )
    with pytest.warns(ConvergenceWarning, match="divergence"):
        mcmc = run(kernel, 20, 0)
    assert (mcmc.get_samples()["x"] > 0).all() and mcmc.diagnostics()["divergences"]["chain 0"]


def two_modes():
    choice = dist.Categorical(torch.ones(2))
    ppl.sample("x", dist.MixtureSameFamily(choice, dist.Normal(torch.tensor([-9.0, 9.0]), 1.0)))


@pytest.mark.parametrize(
    ("kernel", "options", "words"),
    [
        (lambda: NUTS(model, max_tree_depth=1), {}, "maximum tree depth"),
        (lambda: NUTS(model), {}, "effective sample size"),
        (lambda: NUTS(model, step_size=1e3, adapt_step_size=False), {}, "never moved"),
        (lambda: NUTS(lambda: ppl.sample("x", dist.Normal(1e6, 0.5))), {}, "'x'.*float32"),
        (
            lambda: NUTS(two_modes),
            {"num_chains": 2, "initial_params": {"x": torch.tensor([-9.0, 9.0])}},
            r"R-hat is \S+ for x",
        ),
    ],
)
def test_unsound_run_says_why(kernel, options, words):
    with pytest.warns(ConvergenceWarning, match=words) as caught:
        run(kernel(), warmup=300, **options)
    assert caught[0].filename == __file__


def test_unsound_run_with_a_huge_float32_density_is_told_of_float64():
    def huge():
        ppl.factor("sum", -1e8 - ppl.sample("x", dist.Normal(0.0, 1.0)) ** 2)

    with pytest.warns(ConvergenceWarning, match="1.0e.08, where float32"):
        run(NUTS(huge, max_tree_depth=3))


def subsampled(x):
    with ppl.plate("rows", 4, subsample_size=2) as rows:
        ppl.sample("y", dist.Normal(x, 1.0), obs=Y[rows])


def crossed(x):
    ppl.sample("y", dist.Normal(x.expand(4, 1), 1.0), obs=Y)


def discrete_bound(x):
    ppl.sample("y", dist.Uniform(0.0, 1 + ppl.sample("z", dist.Bernoulli(0.5))))


@pytest.mark.parametrize(
    ("rest", "words"),
    [
        (subsampled, "'y' is in the subsampled plate 'rows'"),
        (crossed, "(?s)'y'.*squeeze"),
        (discrete_bound, "'y' depends on a discrete site"),
        (lambda x: ppl.sample("count", dist.Poisson(3.0)), "'count' is discrete"),
        (lambda x: ppl.factor("never", -math.inf), "no finite starting point.*'never'"),
        (lambda x: ppl.sample("y", dist.HalfNormal(x.exp()), obs=-Y), "(?s)no finite.*'y'"),
        (lambda x: ppl.sample("y", dist.Normal(x, 1.0), obs=Y * math.nan), "'y'"),
        (lambda x: ppl.sample("y", dist.Normal(0.0, -x.exp())), '(?s)scale.*sample."y"'),
        (lambda x: ppl.factor("kink", (x - x.detach()).sqrt()), r"gradient.*\['x'\]"),
        (lambda x: ppl.factor("noise", x * torch.randn(())), "differs between two calls"),
        (lambda x: ppl.factor("noise", x + random.random()), "differs between two calls"),
        (lambda x: x > 0 and ppl.sample("maybe", dist.Normal(0.0, 1.0)), "'maybe' occurs in some"),
    ],
)
def test_model_that_cannot_be_sampled_is_refused(rest, words):
    with pytest.raises(ValueError, match=words):
        run(NUTS(lambda: rest(ppl.sample("x", dist.Normal(0.0, 1.0)))))


@pytest.mark.parametrize(
    ("attempt", "words"),
    [
        (lambda: NUTS(), "model or potential_fn"),
        (lambda: NUTS(model, target_accept_prob=80), "target_accept_prob"),
        (lambda: MCMC(NUTS(model), 1e3), "num_samples"),
        (lambda: run(NUTS(lambda: ppl.sample("z", dist.Bernoulli(0.5)))), "no continuous latent"),
        (lambda: run(NUTS(potential_fn=lambda x: x["a"])), "initial_params"),
        (lambda: run(NUTS(model, full_mass=[("lco",)])), "lco"),
        (lambda: run(NUTS(model), save_params=["lco"]), "lco"),
        (lambda: run(NUTS(model), initial_params={"loc": torch.zeros(2)}), "scale"),
        (lambda: run(NUTS(model), initial_params={"loc": Y, "scale": Y}), r"'loc'.*\(2,\)"),
        (lambda: run(NUTS(model), initial_params={"loc": Y}, num_chains=2), "2 chains"),
        (lambda: run(NUTS(model, init_strategy=init_to_value(values={"scale": -1}))), "'scale'"),
    ],
)
def test_bad_argument_is_named(attempt, words):
    with pytest.raises(ValueError, match=words):
        attempt()


def moving_support(y=Y):
    ppl.sample("below", dist.Uniform(0.0, ppl.sample("top", dist.Gamma(2.0, 1.0))))
    model(y)


def test_inference_mode_does_not_hide_the_gradient():
    with torch.inference_mode():
        mcmc = run(NUTS(model, max_tree_depth=3))
    assert_close(mcmc.get_samples(), run(NUTS(model, max_tree_depth=3)).get_samples())


def test_finished_run_can_be_pickled_and_survives_a_run_that_cannot_start():
    mcmc = run(NUTS(moving_support))
    expected = mcmc.get_samples()
    with pytest.raises(ValueError, match="'y'"):
        mcmc.run(Y * math.nan)
    assert_close(pickle.loads(pickle.dumps(mcmc)).get_samples(), expected)


def test_export_to_arviz():
    def plated():
        loc = ppl.sample("loc", dist.Normal(0.0, 1.0))
        with ppl.plate("rows", 4):
            ppl.sample("y", dist.Normal(loc, 1.0), obs=Y)

    mcmc = run(NUTS(plated), num_chains=2)
    data, loc = mcmc.to_arviz(), mcmc.get_samples(group_by_chain=True)["loc"]
    assert data.sample_stats["diverging"].shape == (2, 50)
    expected = stats.norm.logpdf(Y, loc[..., None])
    assert data.log_likelihood["y"].values == pytest.approx(expected, abs=1e-5)


def test_shape_error_of_the_model_is_not_a_bad_start():
    def mismatched():
        x = ppl.sample("x", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        ppl.sample("y", dist.Normal(x, torch.ones(4)).to_event(1), obs=torch.zeros(4))

    with pytest.raises((RuntimeError, ValueError), match=r"must match|broadcast") as caught:
        run(NUTS(mismatched), 10)
    assert "finite" not in str(caught.value)
