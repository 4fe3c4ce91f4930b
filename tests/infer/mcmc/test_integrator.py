"""The native leapfrog integrator and the adaptation around it, against mathematics."""

import math

import numpy as np
import pytest
import torch

from ppl.infer.density.target import Evaluator, Gradient
from ppl.infer.mcmc.adaptation import estimate_metric, metric_windows
from ppl.infer.mcmc.chain import Chain, Tuning
from ppl.infer.mcmc.native.metric import Metric
from ppl.infer.mcmc.native.state import Stat

START = np.array([0.3, -0.8, 1.1])
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
METRICS = [
    Metric.diagonal(np.array([0.5, 1.0, 1.5])),
    Metric(np.array([0.5, 1.0, 1.5]), ROTATION[:2], np.array([1.4, 0.6])),
]


def log_density(x):
    return -(x**4).sum() / 4 - (x[0] - x[1]) ** 2 / 2


def force(x):
    return -(x**3) - (x[0] - x[1]) * np.array([1, -1, 0])


def trajectory(metric, step, steps):
    """The positions of one transition of plain HMC, the start first, and its statistics."""
    visited = []

    def gradient(position):
        visited.append(position.numpy().copy())
        return Gradient(log_density)(position)

    tuning = Tuning(
        step, False, False, 0.8, trajectory_length=step * steps, max_steps=steps, metric=metric
    )
    chain = Chain(tuning, 7, START, 0, 1)
    chain.advance(Evaluator(gradient, 3), math.inf, 1)
    return np.array(visited), chain.stats[0]


def inverse_mass(metric):
    stretch = np.eye(3) + (metric.directions.T * (metric.stretches - 1)) @ metric.directions
    root = np.diag(metric.scale) @ stretch
    return root @ root.T


@pytest.mark.parametrize("metric", METRICS)
def test_trajectory_retraces_itself_backwards(metric):
    path, _ = trajectory(metric, 0.1, 20)
    assert len(path) == 21
    later, here = path[-1], path[-2]
    for expected in path[-3::-1]:  # Verlet's form of the leapfrog, run from the far end.
        later, here = here, 2 * here - later + 0.1**2 * inverse_mass(metric) @ force(here)
        np.testing.assert_allclose(here, expected, atol=1e-10)


@pytest.mark.parametrize("metric", METRICS)
def test_energy_is_reported_rightly_and_its_error_is_of_second_order(metric):
    errors, mass = [], np.linalg.inv(inverse_mass(metric))
    for steps in (50, 100):
        step = 1 / steps
        path, stats = trajectory(metric, step, steps)
        ends = (path[0], path[1]), (path[-1], path[-2])
        momenta = [mass @ (near - end) / step - step / 2 * force(end) for end, near in ends]
        first, last = (
            p @ inverse_mass(metric) @ p / 2 - log_density(end)
            for p, (end, _) in zip(momenta, ends, strict=True)
        )
        assert stats[Stat.accepted] and stats[Stat.energy] == pytest.approx(last, abs=1e-9)
        assert stats[Stat.acceptance_rate] == pytest.approx(min(math.exp(first - last), 1))
        errors.append(last - first)
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize("target", [0.65, 0.9])
def test_dual_averaging_reaches_its_target(target):
    chain = Chain(Tuning(10.0, True, False, target, max_depth=2), 3, START, 400, 0)
    chain.advance(Evaluator(Gradient(lambda x: -(x @ x) / 2), 3), math.inf, 400)
    assert chain.stats[100:, Stat.acceptance_rate].mean() == pytest.approx(target, abs=0.03)


@pytest.mark.parametrize("dense", [False, True])
def test_metric_of_a_normal_is_its_covariance_whatever_the_draws(dense):
    root = np.diag([0.01, 1.0, 30.0]) @ (np.eye(3) + 0.6 * dense * np.tri(3, k=-1))
    covariance = root @ root.T
    positions = torch.rand(60, 3).double().numpy() * np.diag(root)  # Far from mixed.
    gradients = -positions @ np.linalg.inv(covariance)
    blocks = [np.arange(3)] * dense
    metric = estimate_metric(METRICS[0], positions, gradients, blocks, searches=False)
    np.testing.assert_allclose(inverse_mass(metric), covariance, rtol=1e-3, atol=1e-12)


@pytest.mark.parametrize("steps", [20, 57, 150, 1000, 10_000])
def test_windows_grow_and_leave_steps_for_the_step_size(steps):
    windows = metric_windows(steps)
    assert windows == sorted(windows) and 10 <= steps - sum(windows) <= max(0.15 * steps, 10)
