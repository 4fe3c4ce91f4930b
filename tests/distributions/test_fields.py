"""Walks, zero sums and neighbours, against the (singular) normal with the same covariance."""

import numpy as np
import pytest
import torch
from scipy import linalg, sparse, stats
from torch.testing import assert_close

import ppl
import ppl.distributions as dist
from ppl.infer import SVI, Trace_ELBO
from ppl.infer.autoguide import AutoDelta

# A weighted triangle with a tail, a pair, and an island, in a mixed order.
ORDER = [4, 0, 6, 2, 5, 1, 3]
BLOCKS = [[0, 1, 2, 0], [1, 0, 1, 0], [2, 1, 0, 1], [0, 0, 1, 0]], [[0, 1], [1, 0]], [[0]]
MAP = linalg.block_diag(*BLOCKS)[ORDER][:, ORDER]
CASES = {
    "walk": (lambda s: dist.GaussianRandomWalk(s, 4), np.minimum.outer(*[np.arange(1.0, 5)] * 2)),
    "zero sum": (lambda s: dist.ZeroSumNormal(s, (4,)), np.eye(4) - 1 / 4),
    "two sums": (
        lambda s: dist.ZeroSumNormal(s, (2, 3)),
        np.kron(np.eye(2) - 1 / 2, np.eye(3) - 1 / 3),
    ),
    "map": (
        lambda s: dist.ICAR(AREAS, s),
        np.linalg.pinv(np.diag(np.maximum(MAP.sum(0), 1)) - MAP, 1e-9),
    ),
}
AREAS = dist.Neighbours(sparse.csr_array(MAP))


@pytest.mark.parametrize("name", CASES)
def test_density_draws_and_bijection(name):
    build, covariance = CASES[name]
    fn, oracle = (
        build(torch.tensor(2.0).double()).expand([3]),
        stats.multivariate_normal(cov=4 * covariance, allow_singular=True),
    )
    draws = fn([5000])
    flat = draws.reshape(15_000, -1).numpy()
    assert np.cov(flat.T) == pytest.approx(4 * covariance, abs=0.05 * 4 * covariance.max())
    assert fn.variance[0].flatten().numpy() == pytest.approx(4 * covariance.diagonal())
    assert fn.log_prob(draws[0]).numpy() == pytest.approx(oracle.logpdf(flat[:3]))
    assert fn.entropy()[0].item() == pytest.approx(oracle.entropy())
    onto = dist.biject_to(fn.support)
    free = onto.inv(draws[0])
    assert free.shape == onto.inverse_shape(draws[0].shape)
    assert_close(onto(free), draws[0])
    assert_close(free.norm(), draws[0].norm())


@pytest.mark.parametrize("name", CASES)
def test_compiled_fit_finds_the_posterior_mode(name):
    build, covariance = CASES[name]
    y = torch.randn(len(covariance))

    def model():
        ppl.sample("y", dist.Normal(ppl.sample("x", build(1.0)).flatten(), 1.0).to_event(1), obs=y)

    guide = AutoDelta(model)
    SVI(model, guide, ppl.optim.Adam(lr=0.02), Trace_ELBO()).run(
        600, compile=True, progress_bar=False
    )
    expected = covariance @ np.linalg.solve(covariance + np.eye(len(y)), y.numpy())
    assert guide.median()["x"].flatten().numpy() == pytest.approx(expected, abs=0.01)


def test_values_and_maps_are_checked():
    assert dist.ICAR(torch.tensor(MAP)).log_prob(torch.zeros(7)) == dist.ICAR(AREAS).log_prob(
        torch.zeros(7)
    )
    for fn in (dist.ICAR(MAP), dist.ZeroSumNormal(1.0, (7,))):
        with pytest.raises(ValueError, match="support"):
            fn.log_prob(torch.ones(7))
    with pytest.raises(ValueError, match="add its transpose"):
        dist.ICAR(np.triu(MAP))
