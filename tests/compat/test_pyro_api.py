"""The suite and the models that the pyro-api package ships, with ppl as the backend."""

import pyroapi
import pytest
from pyroapi import handlers, infer
from pyroapi.testing import MODELS
from pyroapi.tests import *  # noqa: F403

pyroapi.register_backend(
    "ppl",
    {
        "distributions": "ppl.distributions",
        "handlers": "ppl.poutine",
        "infer": "ppl.infer",
        "ops": "torch",
        "optim": "ppl.optim",
        "pyro": "ppl",
    },
)


@pytest.fixture
def backend():
    with pyroapi.pyro_backend("ppl"):
        yield


@pytest.mark.filterwarnings("ignore::ppl.infer.mcmc.checks.ConvergenceWarning")  # Five draws.
@pytest.mark.parametrize("name", MODELS)
def test_mcmc_draws_every_latent_of_a_shipped_model(backend, name):
    case = MODELS[name]()
    model, args, kwargs = case["model"], case["model_args"], case.get("model_kwargs", {})
    trace = handlers.trace(model).get_trace(*args, **kwargs)
    mcmc = infer.MCMC(infer.NUTS(model, max_tree_depth=3), num_samples=5, warmup_steps=5)
    mcmc.run(*args, **kwargs)
    latents = handlers.util.prune_subsample_sites(trace).iter_stochastic_nodes()
    expected = {name: (5, *site["value"].shape) for name, site in latents}
    assert {name: draws.shape for name, draws in mcmc.get_samples().items()} == expected
