"""A scan against the Python loop with a site for each step, and against closed forms."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl import poutine
from ppl.compiler.run import recurrence
from ppl.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO, infer_discrete
from ppl.infer.autoguide import AutoDelta, AutoMultivariateNormal, AutoNormal
from ppl.infer.reparam import LocScaleReparam

t = torch.tensor
each_length = pytest.mark.parametrize("length", [3, 20])  # In Python, and not.


def unrolled(f, carry, xs, length=None, reverse=False):
    ys = []
    for step in range(len(xs))[:: -1 if reverse else 1]:
        carry, y = f(carry, xs[step])
        ys.append(y)
    return carry, torch.stack(ys[:: -1 if reverse else 1])


@pytest.fixture
def never_in_python(monkeypatch):
    monkeypatch.setattr(recurrence, "in_python", None)


MOVES = [
    lambda c, x, w: (c[0] * w[0] + x, c[1]),
    lambda c, x, w: (c[1].sin(), c[0] + x * w[1]),
    lambda c, x, w: (x * w, c[0]),
    lambda c, x, w: (torch.where(x > 0, c[0], c[1] * 0.5), c[1].tanh() @ w * w),
    lambda c, x, w: (c[0].detach() + c[1].flip(0) / 3, (c[1] * x).softmax(0)),
    lambda c, x, w: (c[0] + w[c[1].argmax()] * 0.1, c[1].roll(1) + x),
]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(MOVES), min_size=1, max_size=3), st.booleans(), st.integers(16, 19))
def test_random_recurrences_and_their_gradients(moves, reverse, length):
    leaves = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(2, 3), (length, 3), (3,)]
    ]

    def results(loop, init, xs, base):
        w = base.tanh()  # The body reads both a tensor and one that was computed from it.

        def body(carry, x):
            for move in moves:
                carry = move(carry, x, w)
            return carry, carry[0] * base

        last, ys = loop(body, tuple(init), xs, reverse=reverse)
        total = (last[0] * last[1]).sum() + ys.cos().sum()
        return ys, torch.autograd.grad(total, (init, xs, base), materialize_grads=True)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recurrence, "in_python", None)
        assert_close(results(ppl.scan, *leaves), results(unrolled, *leaves))


def test_second_derivatives_and_torch_func():
    def total(loop, a):
        return loop(lambda c, x: (a * c.sin() + x, c), t(0.3), torch.linspace(0, 1, 20))[1].sum()

    expected = torch.autograd.functional.hessian(lambda a: total(unrolled, a), t(0.7))
    assert_close(torch.autograd.functional.hessian(lambda a: total(ppl.scan, a), t(0.7)), expected)
    assert_close(torch.func.grad(torch.func.grad(lambda a: total(ppl.scan, a)))(t(0.7)), expected)


def test_nests_branches_and_changed_closures():
    def body(carry, x):
        total = carry["total"] + (x["a"] if x["a"] > 1 else step_size)
        return {"total": total, "none": None}, (total, None)

    for step_size in (0.5, 2.0):
        last, (ys, _) = ppl.scan(body, {"total": 0, "none": None}, {"a": torch.arange(20.0)})
        assert last["total"] == ys[-1] == 189 + 2 * step_size


def test_compiled_function_keeps_the_loop_whole(never_in_python):
    def slope(a, xs):
        a = a.detach().requires_grad_()
        return torch.autograd.grad(ppl.scan(lambda c, x: (a * c + x, None), 0.0, xs)[0], a)[0]

    compiled = ppl.compiler.jit(slope, strict=True)
    for a in (0.5, 0.9):
        assert_close(compiled(t(a), torch.ones(100_000)), t((1 - a) ** -2))


def walk(y, length=None, drift=1.0):
    def step(z, y):
        z = ppl.sample("z", dist.Normal(z + slope, drift))
        ppl.sample("y", dist.Normal(z, 1.0), obs=y, missing="skip")
        return z, z

    slope = ppl.sample("slope", dist.Normal(0.0, 1.0))
    return ppl.scan(step, 0.0, y, length)[1]


def exact_walk(y, length):
    """The mean and covariance of the states, given the data that are not NaN."""
    steps, seen = torch.arange(1.0, length + 1), (~y.isnan()).nonzero()[:, 0]
    prior = torch.minimum(steps[:, None], steps) + steps[:, None] * steps
    gain = prior[:, seen] @ (prior[seen][:, seen] + torch.eye(len(seen))).inverse()
    return gain @ y[seen], prior - gain @ prior[seen]


@each_length
def test_prior_draws_and_density(length):
    with ppl.plate("series", 2000):
        trace = poutine.trace(walk).get_trace(None, length)
    slope, z, y = (trace.nodes[name]["value"] for name in ("slope", "z", "y"))
    moves = z.diff(dim=0, prepend=torch.zeros(1, 2000)) - slope
    assert z.shape == (length, 2000) and torch.equal(z, trace.nodes["_RETURN"]["value"])
    assert_close(torch.cat([moves, y - z]).cov(), torch.eye(2 * length), atol=0.12, rtol=0)
    expected = sum(dist.Normal(0.0, 1.0).log_prob(x).sum() for x in (slope, moves, y - z))
    assert_close(trace.log_prob_sum(), expected, rtol=1e-4, atol=0)


@each_length
def test_handlers(length):
    y, z = torch.randn(length), torch.randn(length)
    values, mask = {"slope": t(0.5), "z": z}, torch.arange(length) != 1
    terms = (
        dist.Normal(torch.cat([t([0.0]), z[:-1]]) + 0.5, 1.0).log_prob(z),
        dist.Normal(z, 1.0).log_prob(y),
    )
    model = poutine.condition(poutine.scale(walk, 2.0), values | {"y": y})
    trace = poutine.trace(poutine.block(poutine.mask(model, mask), hide=["slope"])).get_trace(
        None, length
    )
    assert_close(trace.log_prob_sum(), 2 * sum(terms)[mask].sum())
    trace = poutine.trace(poutine.do(walk, {"slope": t(0.0), "z": 100 + z})).get_trace(None, length)
    assert (
        (trace.nodes["y"]["value"] - 100 - z).abs().max() < 5 > trace.nodes["z"]["value"][0].abs()
    )
    trace = poutine.trace(poutine.uncondition(walk)).get_trace(y + 1000)
    assert trace.nodes["y"]["value"].max() < 500
    trace = poutine.trace(poutine.reparam(walk, {"z": LocScaleReparam(0)})).get_trace(y)
    noise, slope = trace.nodes["z_decentered"]["value"], trace.nodes["slope"]["value"]
    assert_close(trace.nodes["z"]["value"], (noise + slope).cumsum(0))


def test_nuts_with_gaps_and_a_forecast():
    y = torch.arange(20.0) + torch.randn(20)
    y[5:8] = torch.nan
    mcmc = MCMC(NUTS(walk), 2000, 300, disable_progbar=True)
    mcmc.run(y)
    mean, covariance = exact_walk(y, 25)
    assert mcmc.compile_report.compiled and not mcmc.compile_report.torch_operators
    for z in (
        Predictive(walk, mcmc.get_samples(), return_sites=["z"])(None, 25)["z"],
        mcmc.posterior().predict(None, 25, num_samples=2000)["z"],
    ):
        assert_close(z.mean(0), mean, atol=0.25, rtol=0)
        assert_close(z.var(0), covariance.diagonal(), atol=0, rtol=0.2)


@pytest.mark.parametrize("particles", [1, 8])
def test_autoguide(particles):
    y, guide = torch.randn(16).cumsum(0), AutoMultivariateNormal(walk)
    optimizer = ppl.optim.ClippedAdam(lr=0.05, lrd=0.999)
    SVI(walk, guide, optimizer, Trace_ELBO(particles, vectorize_particles=True)).run(
        5000, y, compile=True, progress_bar=False
    )
    z = Predictive(walk, guide=guide, num_samples=1000, return_sites=["z"])(None, 18)["z"]
    mean, covariance = exact_walk(y, 18)
    assert_close(z.mean(0), mean, atol=0.25, rtol=0)
    assert_close(z.std(0), covariance.diagonal().sqrt(), atol=0, rtol=0.15)


def test_short_scan_is_unrolled_by_the_compiler():
    svi = SVI(walk, AutoNormal(walk), ppl.optim.Adam(lr=0.01), Trace_ELBO())
    assert svi.run(5, torch.ones(3), compile=True, progress_bar=False).compiled


def test_guide_that_is_a_scan_draws_natively_with_gradients(never_in_python):
    def chain(decay):
        def step(z, _):
            return ppl.sample("z", dist.Normal(decay * z, 1.0)), None

        with ppl.plate("series", 4):
            ppl.scan(step, 0.0, None, 50)

    svi = SVI(
        lambda: chain(0.7),
        lambda: chain(ppl.param("decay", t(0.0))),
        ppl.optim.Adam(lr=0.003),
        Trace_ELBO(),
    )
    result = svi.run(1000, compile=True, progress_bar=False)
    assert result.torch_operators == () and ppl.param("decay").item() == pytest.approx(
        0.7, abs=0.05
    )


def test_score_function_terms_answer_for_later_steps():
    def guide():
        with ppl.plate("time", 2):
            ppl.sample("b", dist.Bernoulli(logits=ppl.param("logits", torch.zeros(2))))

    def model():
        ppl.scan(lambda b, _: (ppl.sample("b", dist.Bernoulli(logits=4 * b)), None), 0.0, None, 2)

    Trace_ELBO(20_000, vectorize_particles=True).loss_and_grads(model, guide)
    change = torch.nn.functional.logsigmoid(t([4.0, -4.0])).mean() - t(0.5).log()
    assert ppl.param("logits").unconstrained().grad[0] == pytest.approx(
        -change.item() / 4, abs=0.02
    )


def test_parameters_plates_imputation_and_computed_sites_in_the_body():
    y = torch.randn(20, 3)
    seen = torch.rand(20, 3) > 0.2

    def model():
        def step(last, row):
            with ppl.plate("columns", 3):
                mean = ppl.deterministic("mean", ppl.param("decay", t(0.5)) * last.expand(3))
                return ppl.sample("y", dist.Normal(mean, 1.0), obs=row[0], obs_mask=row[1]), None

        ppl.scan(step, 0.0, (y, seen))

    trace = poutine.trace(model).get_trace()
    whole, means = trace.nodes["y"]["value"], trace.nodes["mean"]["value"]
    assert torch.equal(whole[seen], y[seen]) and torch.equal(means[1:], whole[:-1] / 2)
    assert_close(trace.log_prob_sum(), dist.Normal(means, 1.0).log_prob(whole).sum())
    result = SVI(model, AutoDelta(model), ppl.optim.Adam(lr=0.05), Trace_ELBO()).run(
        200, compile=True, progress_bar=False
    )
    assert result.losses[-1] < result.losses[0] - 5 and ppl.param("decay") != 0.5


def regimes(y, lengths, loop, pair=False):
    moves = ppl.param("moves", t([[0.8, 0.2], [0.3, 0.7]]), dist.constraints.simplex)
    flip = ppl.sample("flip", dist.Bernoulli(0.4), infer={"enumerate": "parallel"}) if pair else 0

    def step(carry, row, tag=""):
        (z, w), (y, time) = carry, row
        with poutine.mask(mask=time < lengths):
            new = ppl.sample(f"z{tag}", dist.Categorical(moves[z]), infer={"enumerate": "parallel"})
            if pair:
                w = ppl.sample(
                    f"w{tag}", dist.Bernoulli(0.2 + 0.5 * w), infer={"enumerate": "parallel"}
                )
            ppl.sample(f"y{tag}", dist.Normal(2.0 * new - 0.5 * z + w * flip, 1.0), obs=y)
        return (new, w), None

    with ppl.plate("series", y.shape[1]):
        if loop:
            carry = 0, 0.0
            for time in ppl.markov(range(len(y))):
                carry, _ = step(carry, (y[time], time), time)
        else:
            ppl.scan(step, (0, 0.0), (y, torch.arange(len(y))))


@each_length
@pytest.mark.parametrize("pair", [False, True])
def test_enumerated_chain_equals_the_markov_loop(length, pair):
    y, lengths, found = torch.randn(length, 2), t([length, 2]), []
    for loop in (False, True):
        loss = TraceEnum_ELBO().differentiable_loss(
            regimes, lambda *_: None, y, lengths, loop, pair
        )
        found.append((loss, torch.autograd.grad(loss, ppl.param("moves").unconstrained())))
    assert_close(*found, atol=1e-4, rtol=1e-4)


def test_posterior_of_an_enumerated_chain():
    y, moves = t([[0.0], [1.5], [1.0]]), t([[0.8, 0.2], [0.3, 0.7]])
    paths = t(list(itertools.product([0, 1], repeat=3)))
    earlier = torch.cat([0 * paths[:, :1], paths[:, :-1]], 1)
    chances = (
        (moves[earlier, paths].log() + dist.Normal(2.0 * paths - 0.5 * earlier, 1.0).log_prob(y.T))
        .sum(1)
        .softmax(0)
    )

    def drawn(temperature, count):
        model = infer_discrete(regimes, temperature=temperature)
        return poutine.trace(model).get_trace(y.expand(3, count), t(3), False).nodes["z"]["value"].T

    shares = (drawn(1, 4000)[:, None] == paths).all(-1).float().mean(0)
    assert_close(shares, chances, atol=0.03, rtol=0)
    assert torch.equal(drawn(0, 1)[0], paths[chances.argmax()])
    marginal = TraceEnum_ELBO().compute_marginals(regimes, lambda *_: None, y, t(3), False)["z"]
    assert_close(marginal.probs[:, 0, 1], chances @ paths.float())


def test_fit_of_a_hidden_markov_model():
    def model(y):
        stay = ppl.sample("stay", dist.Beta(2.0, 2.0))

        def step(z, y):
            z = ppl.sample("z", dist.Bernoulli(z * stay + (1 - z) * (1 - stay)))
            ppl.sample("y", dist.Normal(10 * z, 1.0), obs=y)
            return z, None

        ppl.scan(step, 0.0, y)

    states = (torch.arange(40) // 10 % 2).float()
    fit = ppl.fit(model, 10 * states + torch.randn(40), progress_bar=False)
    draws = fit.sample(400)
    assert draws["stay"].mean() == pytest.approx(39 / 44, abs=0.01) and (draws["z"] == states).all()


def test_mistakes_are_named():
    def bounded():
        ppl.scan(lambda z, _: (ppl.sample("z", dist.Uniform(z, z + 1)), None), 0.0, None, 20)

    def noisy(z, _):
        return ppl.sample("z", dist.Normal(z + torch.randn(()), 1.0)), None

    for mistake, message in [
        (lambda: ppl.scan(lambda c, x: (c, x), 0.0, (torch.ones(2), torch.ones(3))), "one number"),
        (lambda: ppl.scan(lambda c, x: c, 0.0, torch.ones(2)), r"return \(carry, y\)"),
        (lambda: ppl.scan(lambda c, x: ((c, c), x), 0.0, torch.ones(2)), "of the form"),
        (
            lambda: ppl.scan(lambda c, x: (torch.cat([c, c]), x), torch.ones(2), torch.ones(2)),
            "keep its shapes",
        ),
        (lambda: AutoNormal(bounded)(), "support of site 'z' differs"),
        (lambda: ppl.scan(noisy, 0.0, None, 20), "outside them"),
        (lambda: walk(None, 20, drift=-1.0), "scale"),
        (lambda: poutine.condition(walk, {"z": np.zeros(9)})(None, 4), "has 4 steps"),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            mistake()


@pytest.mark.parametrize("length", [5, 40])
def test_replicas_of_data_follow_each_step(length):
    def model(y):
        slope = ppl.sample("slope", dist.Normal(1.0, 0.001))

        def step(total, reading):
            ppl.sample("y", dist.Normal(total, 0.01), obs=reading)
            return total + slope, None

        ppl.scan(step, 0.0, y)

    y = torch.arange(float(length))
    result = ppl.prior(model, y)
    torch.testing.assert_close(result.predict(num_samples=50)["y"].mean(0), y, atol=0.1, rtol=0)
