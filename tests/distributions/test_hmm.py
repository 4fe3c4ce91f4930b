"""Hidden Markov models against sums over all paths and against one joint normal."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy import linalg, special, stats

import ppl
import ppl.distributions as dist


def log_joint_by_brute_force(initial, transition, locs, data):
    size = len(initial)
    joint = np.zeros(size)
    for path in itertools.product(range(size), repeat=len(data) + 1):
        moves = [transition[t, old, new] for t, (old, new) in enumerate(itertools.pairwise(path))]
        fit = np.exp(-((data - locs[list(path[1:])]) ** 2) / 2) / math.sqrt(2 * math.pi)
        joint[path[-1]] += initial[path[0]] * np.prod(moves) * fit.prod()
    return np.log(joint)


@pytest.mark.parametrize("states, steps", [(3, 1), (3, 4), (2, 7), (17, 2)])
@pytest.mark.parametrize("varying", [False, True])
def test_discrete_hmm_sums_over_paths(states, steps, varying):
    initial, locs, data = torch.randn(states), torch.randn(states), torch.randn(steps)
    transition = torch.randn(steps if varying else 1, states, states)
    fn = dist.DiscreteHMM(initial, transition, dist.Normal(locs, 1.0)).expand([2])
    moves = transition.softmax(-1).expand(steps, -1, -1)
    expected = log_joint_by_brute_force(
        *(x.double().numpy() for x in (initial.softmax(-1), moves, locs, data))
    )
    assert fn.log_prob(data).tolist() == pytest.approx([special.logsumexp(expected)] * 2, abs=1e-4)
    assert fn.filter(data).probs[0].tolist() == pytest.approx(special.softmax(expected), abs=1e-5)


def test_discrete_hmm_draws_follow_its_density():
    emission = dist.OneHotCategorical(torch.tensor([[0.9, 0.1], [0.2, 0.8]]))
    fn = dist.DiscreteHMM(torch.tensor([2.0, 0.0]), torch.randn(3, 2, 2) * 2, emission)
    series, counts = fn([20_000]).unique(dim=0, return_counts=True)
    assert (counts / 20_000).tolist() == pytest.approx(
        fn.log_prob(series).exp().tolist(), abs=0.012
    )


def test_forbidden_transitions_keep_gradients_finite():
    locs = torch.tensor([0.0, 50.0, 100.0], requires_grad=True)
    cycle = torch.eye(3).roll(1, -1).log()
    fn = dist.DiscreteHMM(cycle[2], cycle, dist.Normal(locs, 1.0))
    fn.log_prob(torch.tensor([51.0, 0.0, 3.0])).backward()
    assert locs.grad.tolist() == pytest.approx([3.0, 1.0, -100.0])


def test_time_errors():
    parts = torch.zeros(2), torch.zeros(2, 2), dist.Normal(torch.zeros(2), 1.0)
    with pytest.raises(ValueError, match="Pass duration="):
        dist.DiscreteHMM(*parts).sample()
    with pytest.raises(ValueError, match="time first"):
        dist.DiscreteHMM(*parts, duration=3).log_prob(torch.zeros(4))


def random_normal(*shape):
    factor = torch.randn(*shape, shape[-1]).double()
    return dist.MultivariateNormal(
        torch.randn(shape).double(), factor @ factor.mT + torch.eye(shape[-1])
    )


@pytest.mark.parametrize("steps", [1, 2, 5, 6])
@pytest.mark.parametrize("varying", [False, True])
def test_gaussian_hmm_equals_one_joint_normal(steps, varying):
    time = (steps,) if varying else ()
    initial, shock = random_normal(3), random_normal(*time, 3)
    noise = dist.Normal(torch.randn(2).double(), 0.5).to_event(1)
    move, look = torch.randn(*time, 3, 3).double() / 2, torch.randn(3, 2).double()
    fn = dist.GaussianHMM(initial, move, shock, look, noise, duration=steps).expand([2])

    # Every observation, and the last state, is linear in the first state and the shocks.
    shock = shock.expand([steps])
    state, outputs = np.eye(3 + 3 * steps)[:, :3], []
    for t, matrix in enumerate(move.expand(steps, 3, 3).numpy(), 1):
        state = state @ matrix + np.eye(3 + 3 * steps)[:, 3 * t : 3 * t + 3]
        outputs.append(state @ look.numpy())
    design, seen = np.hstack([*outputs, state]), 2 * steps
    mean = torch.cat([initial.mean, *shock.mean]).numpy() @ design
    mean[:seen] += np.tile(noise.mean.numpy(), steps)
    cov = design.T @ linalg.block_diag(initial.covariance_matrix, *shock.covariance_matrix) @ design
    cov[:seen, :seen] += 0.25 * np.eye(seen)

    draws = fn([3000])
    flat = draws.reshape(-1, seen).numpy()
    expected = stats.multivariate_normal.logpdf(flat[:2], mean[:seen], cov[:seen, :seen])
    assert fn.log_prob(draws[0]).tolist() == pytest.approx(expected)
    white = np.linalg.solve(np.linalg.cholesky(cov[:seen, :seen]), (flat - mean[:seen]).T)
    assert white @ white.T / len(flat) == pytest.approx(np.eye(seen), abs=0.08)
    gain = np.linalg.solve(cov[:seen, :seen], cov[:seen, seen:])
    posterior = fn.filter(draws[0])
    assert posterior.mean.numpy() == pytest.approx(mean[seen:] + (flat[:2] - mean[:seen]) @ gain)
    assert posterior.covariance_matrix[0].numpy() == pytest.approx(
        cov[seen:, seen:] - cov[seen:, :seen] @ gain
    )


@pytest.mark.parametrize("time", [(), (5,)])
def test_forecast_is_the_joint_density_over_that_of_the_past(time):
    initial, shock, noise = random_normal(3), random_normal(*time, 3), random_normal(2)
    move, look = torch.randn(*time, 3, 3).double() / 2, torch.randn(3, 2).double()
    fn = dist.GaussianHMM(initial, move, shock, look, noise, duration=5)
    shock = shock.expand([5])
    first_shocks = dist.MultivariateNormal(shock.mean[:3], shock.covariance_matrix[:3])
    past = dist.GaussianHMM(initial, move.expand(5, 3, 3)[:3], first_shocks, look, noise)
    series = fn([4])
    forecast = fn.prefix_condition(series[:, :3])
    assert forecast().shape == (4, 2, 2)
    expected = fn.log_prob(series) - past.log_prob(series[:, :3])
    assert forecast.log_prob(series[:, 3:]).tolist() == pytest.approx(expected.tolist())
    with pytest.raises(ValueError, match="fewer steps"):
        fn.prefix_condition(series)


def test_posterior_path_of_a_random_walk():
    unit, one = dist.Normal(torch.full((1,), 0.2), 1.0).to_event(1), torch.eye(1)
    series, time = np.array([1.0, -2.0, 0.5, 3.0]), np.arange(1, 5)
    prior_mean, prior = 0.2 * (1 + time), 1.0 + np.minimum.outer(time, time)
    gain = prior @ np.linalg.inv(prior + np.eye(4))
    fn = dist.GaussianHMM(unit, one, unit, one, unit)
    paths = fn.rsample_posterior(torch.tensor(series).float()[:, None], [20000])[..., 0].numpy()
    assert paths.mean(0) == pytest.approx(prior_mean + gain @ (series - 0.2 - prior_mean), abs=0.03)
    assert np.cov(paths.T) == pytest.approx(prior - gain @ prior, abs=0.03)


def test_gaussian_hmm_gradient():
    unit, data = random_normal(2), torch.randn(5, 2).double()

    def log_prob(matrix):
        return dist.GaussianHMM(unit, matrix, unit, matrix.T, unit).log_prob(data)

    assert torch.autograd.gradcheck(log_prob, torch.randn(2, 2).double().requires_grad_())


def test_gaussian_hmm_skips_missing_readings_and_compiles_whole():
    noise, y = torch.tensor([[1.0, 0.5], [0.5, 2.0]]), torch.randn(5, 2)
    y[1], y[3, 0] = torch.nan, torch.nan

    def log_density(scale, y):
        step = dist.Normal(torch.zeros(1), scale).to_event(1)
        fn = dist.GaussianHMM(
            step,
            torch.eye(1),
            step,
            torch.ones(1, 2),
            dist.MultivariateNormal(torch.ones(2), noise),
        )
        with ppl.poutine.trace() as tracer:
            ppl.sample("y", fn, obs=y, missing="skip")
        return tracer.trace.log_prob_sum()

    times, seen = torch.arange(2.0, 7), ~y.isnan().flatten()
    joint = torch.kron(torch.minimum(times[:, None], times) / 4, torch.ones(2, 2)) + torch.kron(
        torch.eye(5), noise
    )
    expected = torch.distributions.MultivariateNormal(torch.ones(7), joint[seen][:, seen]).log_prob(
        y.flatten()[seen]
    )
    torch.testing.assert_close(
        ppl.compiler.jit(log_density, strict=True)(torch.tensor(0.5), y), expected
    )
