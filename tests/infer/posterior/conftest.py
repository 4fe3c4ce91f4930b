import matplotlib
import pytest
import torch
from matplotlib import pyplot

from ppl.infer.posterior.engines import from_chains

matplotlib.use("Agg")


@pytest.fixture
def posterior_at():
    """Makes a result of given draws, so that a test needs no fit and knows the exact answer."""

    def make(model, draws, *args, **kwargs):
        values = {name: torch.as_tensor(x) for name, x in draws.items()}
        chains = {name: x.expand(2, 100, *x.shape[1:]) for name, x in values.items()}
        return from_chains(model, chains, {}, args, kwargs)

    yield make
    pyplot.close("all")
