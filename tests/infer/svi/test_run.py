"""``svi.run`` and the steps of ``Jit`` ELBOs: compiled steps equal eager ones."""

import copy
import gc
import math
import re
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import ppl
import ppl.distributions as dist
from ppl import infer, optim, poutine
from ppl.compiler import CompileError
from ppl.compiler.run.policy import STRICT
from ppl.infer import SVI, JitTrace_ELBO, Trace_ELBO
from ppl.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal

DATA = torch.tensor([0.5, 1.5, 2.5, 3.5])


def no_guide(*args, **kwargs):
    pass


def level_model(data=DATA):
    level = ppl.param("level", torch.tensor(0.0))
    with ppl.plate("rows", len(data)):
        ppl.sample("reading", dist.Normal(level, 1.0), obs=data)


def conjugate_model(data=DATA):
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    with ppl.plate("rows", len(data)):
        ppl.sample("reading", dist.Normal(level, 1.0), obs=data)


def run(svi, steps, *args, compile=True, **kwargs):
    return svi.run(steps, *args, compile=compile, progress_bar=False, **kwargs)


def parameters():
    return {name: value.detach().clone() for name, value in ppl.get_param_store().items()}


def both_ways(script):
    """Runs ``script(compiled)`` eagerly and compiled from one seed, and compares everything."""
    outcomes = []
    for compiled in (False, True):
        ppl.clear_param_store()
        ppl.set_rng_seed(0)
        outcomes.append((script(compiled), parameters()))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-4)


def test_conjugate_posterior():
    guide = AutoNormal(conjugate_model)
    elbo = Trace_ELBO(path_derivative=True)
    result = run(SVI(conjugate_model, guide, optim.Adam(lr=0.01), elbo), 3000, compile="auto")
    assert (result.compiled, result.reason, result.torch_operators) == (True, None, ())
    assert result.losses.shape == (3000,)
    assert guide.median()["level"].item() == pytest.approx(DATA.sum().item() / 5, abs=0.02)
    evidence = stats.multivariate_normal(np.zeros(4), np.eye(4) + 1).logpdf(DATA.numpy())
    assert result.losses[-100:].mean().item() == pytest.approx(-evidence, abs=0.01)


OPTIMIZERS = {
    "Adam": lambda: optim.Adam(lr=0.05, amsgrad=True, weight_decay=0.01),
    "ClippedAdam": lambda: optim.ClippedAdam(lr=0.05, lrd=0.9, clip_norm=0.5),
    "clipped SGD": lambda: optim.SGD({"lr": 0.01, "momentum": 0.9}, {"clip_norm": 1.0}),
    "by name": lambda: optim.RMSprop(lambda name: {"lr": 0.01 if "weights" in name else 0.03}),
    "torch's Adamax": lambda: optim.Adamax(lr=0.05),
    "torch's LBFGS": lambda: optim.LBFGS(lr=0.01, max_iter=2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_enumerated_mixture_follows_the_eager_path(name):
    data = torch.randn(50) + 3 * (torch.arange(50) % 2)

    def model():
        weights = ppl.sample("weights", dist.Dirichlet(torch.ones(2)))
        scale = ppl.sample("scale", dist.Gamma(2.0, 2.0))
        locs = ppl.param("locs", torch.tensor([-1.0, 1.0]))
        with ppl.plate("rows", 50):
            z = ppl.sample("z", dist.Categorical(weights), infer={"enumerate": "parallel"})
            ppl.sample("y", dist.Normal(locs[z], scale), obs=data)

    def script(compiled):
        svi = SVI(model, AutoDelta(model), OPTIMIZERS[name](), infer.TraceEnum_ELBO())
        first = run(svi, 7, compile=compiled)
        assert first.compiled == compiled
        return first.losses, svi.step(), run(svi, 4, compile=compiled).losses, svi.step_count

    both_ways(script)


def test_network_with_buffers_follows_the_eager_path():
    x, y = torch.randn(300, 40), torch.randn(300)

    def script(compiled):
        net = nn.Sequential(nn.Linear(40, 30), nn.BatchNorm1d(30), nn.Tanh(), nn.Linear(30, 1))

        def model():
            mean = ppl.module("net", net)(x).squeeze(-1)
            ppl.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=y)

        svi = SVI(model, no_guide, optim.SGD(lr=1e-3), Trace_ELBO())
        losses = [run(svi, 3, compile=compiled).losses]
        net.eval()
        net[0].requires_grad_(False)
        return [*losses, run(svi, 2, compile=compiled).losses], net.state_dict()

    both_ways(script)


def grouped_model():
    spread = ppl.sample("spread", dist.HalfNormal(1.0))
    with ppl.plate("groups", 3):
        level = ppl.sample("level", dist.Normal(0.0, spread))
    with ppl.plate("rows", 4, subsample_size=2) as rows:
        ppl.sample("y", dist.StudentT(4.0, level[rows % 3], 1.0), obs=DATA[rows])


def coin_model():
    bias = ppl.sample("bias", dist.Beta(2.0, 2.0))
    with ppl.plate("coins", 4):
        ppl.sample("y", dist.Normal(ppl.sample("side", dist.Bernoulli(bias)), 1.0), obs=DATA)


def coin_guide():
    shape = ppl.param("shape", torch.tensor([2.0, 3.0]), constraint=dist.constraints.positive)
    ppl.sample("bias", dist.Beta(*shape))
    with ppl.plate("coins", 4):
        ppl.sample("side", dist.Bernoulli(logits=ppl.param("logits", torch.zeros(4))))


@pytest.mark.parametrize(
    ("model", "make_guide", "elbo"),
    [
        (grouped_model, AutoNormal, Trace_ELBO(num_particles=2)),
        (grouped_model, AutoNormal, infer.TraceMeanField_ELBO()),
        (grouped_model, AutoMultivariateNormal, Trace_ELBO(path_derivative=True)),
        (conjugate_model, AutoNormal, infer.RenyiELBO(num_particles=3, vectorize_particles=True)),
        (coin_model, lambda model: coin_guide, Trace_ELBO()),
        (coin_model, lambda model: coin_guide, infer.TraceGraph_ELBO()),
    ],
)
def test_random_step_equals_the_eager_step_at_the_same_draws(model, make_guide, elbo):
    svi = SVI(model, make_guide(model), optim.SGD(lr=0.01), elbo)
    run(svi, 2)
    before = copy.deepcopy(ppl.get_param_store().get_state())
    loss, after = run(svi, 1).losses[0], parameters()
    ppl.get_param_store().set_state(before)
    step = svi._step
    call = step.prepare((), {})
    torch.testing.assert_close(step._replay(call, call.variants[0], STRICT), loss)
    torch.testing.assert_close(parameters(), after, rtol=1e-3, atol=1e-4)


def test_result_does_not_depend_on_how_steps_are_split():
    outcomes = []
    for counts in ([9], [1, 5, 3], [2, None, None, 5]):
        ppl.clear_param_store()
        ppl.set_rng_seed(0)
        svi = SVI(grouped_model, AutoNormal(grouped_model), optim.Adam(lr=0.1), JitTrace_ELBO())
        losses = [run(svi, n).losses if n else torch.tensor([svi.step()]) for n in counts]
        assert svi.compile_report.compilations == 1
        outcomes.append((torch.cat(losses), parameters(), torch.get_rng_state()))
    for outcome in outcomes[1:]:
        torch.testing.assert_close(outcome, outcomes[0], rtol=0, atol=0)


RESUME = """
import sys, torch, ppl, ppl.distributions as dist
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoNormal

def model():
    level = ppl.sample("level", dist.Gamma(2.0, 1.0))
    with ppl.plate("rows", 9, subsample_size=3) as rows:
        ppl.sample("y", dist.Normal(level, 1.0), obs=rows.float())

elbo = Trace_ELBO(kl_weight=lambda step: min(step / 700, 1))
svi = SVI(model, AutoNormal(model), ppl.optim.ClippedAdam(lr=0.01, lrd=0.999), elbo)
def run(steps, **options):
    return svi.run(steps, compile=True, progress_bar=False, **options).losses
if sys.argv[1] == "load":
    svi.load(sys.argv[2])
else:
    run(500, checkpoint=sys.argv[2], checkpoint_every=200)
print(run(500).tolist(), [value.tolist() for value in ppl.get_param_store().values()])
"""


def test_compiled_fit_resumes_bit_for_bit_in_a_new_process(tmp_path):
    outputs = [
        subprocess.check_output([sys.executable, "-c", RESUME, mode, tmp_path / "fit"], text=True)
        for mode in ("save", "load")
    ]
    assert outputs[0] == outputs[1]


def test_kl_schedule_stays_compiled():
    def script(compiled):
        elbo = Trace_ELBO(kl_weight=lambda step: min(step / 20, 1.0))
        svi = SVI(conjugate_model, AutoDelta(conjugate_model), optim.SGD(lr=0.05), elbo)
        results = [run(svi, count, compile=compiled) for count in (12, 1, 15)]
        assert results[-1].compilations == compiled
        return [result.losses for result in results]

    both_ways(script)


def test_jit_step_with_batches_a_schedule_and_a_changing_float():
    data = torch.randn(23) + 2

    def model(batch, weight):
        level = ppl.param("level", torch.tensor(0.0))
        with ppl.plate("rows", len(data), subsample=batch), poutine.scale(scale=weight):
            ppl.sample("reading", dist.Normal(level, 1.0), obs=batch)

    def script(compiled):
        schedule = optim.ExponentialLR(optimizer=optim.Adam, optim_args={"lr": 0.1}, gamma=0.9)
        svi = SVI(model, no_guide, schedule, JitTrace_ELBO() if compiled else Trace_ELBO())
        losses = []
        for batch in data.split(5) * 6:
            losses.append(svi.step(batch, weight=1 / (1 + len(losses))))
            schedule.step()
        assert svi.compile_report.compiled == compiled
        assert svi.compile_report.compilations == 3 * compiled
        return losses

    both_ways(script)


def test_changes_between_runs_are_seen():
    def script(compiled):
        data = DATA.clone()
        svi = SVI(level_model, no_guide, optim.Adam(lr=0.1), Trace_ELBO())
        changes = [
            lambda: data.mul_(2),
            lambda: ppl.get_param_store().__setitem__("level", torch.tensor(-3.0)),
            lambda: ppl.param("level").unconstrained().register_hook(lambda grad: -grad),
            ppl.clear_param_store,
            lambda: setattr(svi, "optim", optim.SGD(lr=0.01)),
            lambda: setattr(svi, "model", poutine.scale(level_model, 3.0)),
        ]
        losses = [run(svi, 3, data, compile=compiled).losses]
        for change in changes:
            change()
            losses.append(run(svi, 3, data, compile=compiled).losses)
        with poutine.scale(scale=2.0):
            return [*losses, run(svi, 3, data, compile=compiled).losses]

    both_ways(script)


def test_branch_on_a_parameter_is_followed():
    def model():
        level = ppl.param("level", torch.tensor(0.0))
        ppl.sample("y", dist.Normal(level, 1.0 if level < 1 else 2.0), obs=torch.tensor(3.0))

    def script(compiled):
        return run(
            SVI(model, no_guide, optim.SGD(lr=0.1), Trace_ELBO()), 9, compile=compiled
        ).losses

    both_ways(script)


def counting_model():
    steps = []

    def model():
        steps.append(None)
        with poutine.scale(scale=1.0 if len(steps) < 100 else 2.0):
            conjugate_model()

    return model


def reading_model():
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ppl.sample("y", dist.Normal(level, math.exp(level.item())), obs=DATA[0])


def numpy_model():
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ppl.sample("y", dist.Normal(level, 1.0), obs=DATA[np.random.randint(4)])


def selecting_model():
    level = ppl.sample("level", dist.Normal(0.0, 1.0))
    ppl.factor("tail", -DATA[level + 2 < DATA].sum() * level**2)


@pytest.mark.parametrize(
    ("make_model", "reason"),
    [
        (counting_model, "changes Python state, namely 'steps'"),
        (lambda: reading_model, "reads a number"),
        (lambda: numpy_model, "outside torch"),
        (lambda: selecting_model, "shape|different operators"),
    ],
)
def test_model_that_cannot_compile_gets_the_eager_run(make_model, reason):
    def fit(compile):
        model = make_model()
        return run(SVI(model, AutoNormal(model), optim.Adam(), Trace_ELBO()), 200, compile=compile)

    def script(compiled):
        result = fit("auto" if compiled else False)
        assert not result.compiled
        assert re.search(reason if compiled else "compile=False", result.reason)
        return result.losses

    both_ways(script)
    ppl.clear_param_store()
    with pytest.raises(CompileError, match=r"test_run\.py:\d+"):
        fit(True)


def test_rare_random_branch_is_not_biased():
    def model():
        if ppl.sample("u", dist.Uniform(0.0, 1.0)) > 0.97:
            ppl.factor("penalty", torch.tensor(-1.0))

    svi = SVI(model, lambda: ppl.sample("u", dist.Uniform(0.0, 1.0)), optim.Adam(), Trace_ELBO())
    result = run(svi, 2000, compile="auto")
    assert "branches on a random value" in result.reason
    assert stats.binomtest(int(result.losses.sum()), 2000, 0.03).pvalue > 0.001


def test_short_run_stays_eager_and_says_why():
    svi = SVI(level_model, no_guide, optim.Adam(), Trace_ELBO())
    assert "does not pay" in run(svi, 5, compile="auto").reason
    run(svi, 1)
    assert run(svi, 5, compile="auto").compiled
    assert run(svi, 0).losses.shape == (0,)


def test_invalid_value_in_mid_run_raises_the_eager_error():
    def model():
        edge = ppl.param("edge", torch.tensor(3.0))
        ppl.sample("inside", dist.Uniform(0.0, edge), obs=torch.tensor(2.0))

    def script(compiled):
        svi = SVI(model, no_guide, optim.SGD(lr=0.3), Trace_ELBO())
        with pytest.raises(ValueError, match="inside"):
            run(svi, 100, compile=compiled)
        return svi.step_count

    both_ways(script)


def test_invalid_batch_raises_by_site_and_changes_nothing():
    svi = SVI(level_model, no_guide, optim.Adam(), JitTrace_ELBO())
    svi.step(DATA)
    before = parameters()
    with pytest.raises(ValueError, match="reading"):
        svi.step(DATA * math.nan)
    assert parameters() == before
    svi.step(DATA)
    assert svi.compile_report.compiled


def test_non_finite_steps_are_skipped_at_their_own_rate():
    def model():
        gain = ppl.param("gain", torch.tensor(1.0))
        u = ppl.sample("u", dist.Uniform(0.0, 1.0))
        ppl.factor("root", (gain * (u - 0.05).relu()).sqrt())

    svi = SVI(model, lambda: ppl.sample("u", dist.Uniform(0.0, 1.0)), optim.Adam(), Trace_ELBO())
    with pytest.warns(RuntimeWarning, match="'gain'.*'root'") as warned:
        result = run(svi, 600)
    assert result.compiled
    assert len(warned) == (result.losses == 0).sum()
    assert stats.binomtest(len(warned), 600, 0.05).pvalue > 0.001
    assert ppl.param("gain") > 1


def test_tensor_of_another_optimizer_keeps_its_gradient():
    shift = torch.zeros((), requires_grad=True)
    theirs = torch.optim.SGD([shift], lr=0.1)
    svi = SVI(lambda: level_model(DATA - shift), no_guide, optim.SGD(lr=0.0), JitTrace_ELBO())
    for _ in range(3):
        theirs.zero_grad()
        svi.step()
        assert shift.grad == pytest.approx(-(DATA - shift).sum().item(), abs=1e-4)
        theirs.step()
    assert "optimizer outside SVI" in svi.compile_report.reason


def test_tensor_that_is_trained_by_hand_keeps_its_gradient_until_it_is_frozen():
    shift = torch.zeros((), requires_grad=True)
    svi = SVI(lambda: level_model(DATA - shift), no_guide, optim.SGD(lr=0.0), JitTrace_ELBO())
    svi.step()
    with pytest.warns(UserWarning, match="no optimizer has updated"):
        svi.step()
    assert shift.grad == -2 * DATA.sum()
    shift.requires_grad_(False)
    svi.step()
    assert svi.compile_report.compiled


@pytest.mark.parametrize("calls_torch", [False, True])
def test_interrupt_stops_at_a_whole_step(calls_torch):
    def model():
        steps = ppl.param("steps", torch.zeros(50, dtype=torch.float64))
        ppl.factor("climb", (steps.sort().values if calls_torch else steps).sum())

    sgd = optim.SGD(lr=1.0)
    svi = SVI(model, no_guide, sgd, Trace_ELBO())
    run(svi, 1)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
        while True:
            run(svi, 10**6)
    assert ppl.param("steps").tolist() == [svi.step_count] * 50
    assert sgd.get_state()["steps"]["state"][0]["step"] == svi.step_count


def test_interrupt_that_follows_a_jit_step_leaves_it_counted(monkeypatch):
    svi = SVI(level_model, no_guide, optim.Adam(), JitTrace_ELBO())
    svi.step()
    program = svi._step._latest.program
    native = program.run
    for commits in (0, 1):
        monkeypatch.setattr(
            program,
            "run",
            lambda _, n=commits: (n and native(n), signal.raise_signal(signal.SIGINT)),
        )
        with pytest.raises(KeyboardInterrupt):
            svi.step()
        assert svi.optim.get_state()["level"]["state"][0]["step"] == svi.step_count == 1 + commits


@pytest.mark.parametrize("compile", [False, True])
def test_network_that_is_forgotten_late_is_reported(compile):
    net = nn.Linear(1, 1)

    def model(uses_net):
        level_model(net(DATA[:, None])[:, 0] if uses_net else DATA)

    svi = SVI(model, no_guide, optim.Adam(), Trace_ELBO())
    run(svi, 5, False, compile=compile)
    with pytest.warns(UserWarning, match="Linear.weight") as warned:
        run(svi, 20, True, compile=compile and "auto")
    assert len(warned) == 1


def test_programs_are_freed_with_their_svi_and_not_copied():
    svi = SVI(level_model, no_guide, optim.Adam(), Trace_ELBO())
    run(svi, 2)
    assert copy.deepcopy(svi).compile_report.compilations == 0
    program = weakref.ref(svi._step._latest.program)
    del svi
    gc.collect()
    assert program() is None


def test_progress_bar_shows_steps_and_loss(capsys):
    SVI(level_model, no_guide, optim.SGD(lr=0.0), Trace_ELBO()).run(300)
    assert re.search(r"300/300.*loss 14\.17", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"num_steps": -1}, "num_steps"),
        ({"num_steps": 1e3}, "num_steps"),
        ({"num_steps": 1, "compile": "yes"}, "compile"),
        ({"num_steps": 1, "checkpoint_every": 5}, "checkpoint"),
        ({"num_steps": 1, "checkpoint": "absent/fit"}, "directory"),
    ],
)
def test_bad_options(options, name):
    with pytest.raises((TypeError, ValueError, FileNotFoundError), match=name):
        SVI(level_model, no_guide, optim.Adam(), Trace_ELBO()).run(**options)
    assert not parameters()


def test_blocked_parameter_of_a_torch_optimizer_keeps_its_gradient():
    shift = ppl.param("shift", torch.tensor(0.0)).unconstrained()
    theirs = torch.optim.SGD([shift], lr=0.0)

    def model():
        with ppl.poutine.block():
            offset = ppl.param("shift")
        level_model(DATA - offset)

    svi = SVI(model, no_guide, optim.SGD(lr=0.0), JitTrace_ELBO())
    for _ in range(3):
        theirs.zero_grad(set_to_none=False)
        svi.step()
        assert shift.grad == -DATA.sum()
        theirs.step()
